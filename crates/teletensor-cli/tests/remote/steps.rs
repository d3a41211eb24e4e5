//! What steps and transfers cost on the wire, in bytes and round trips.

use std::future::poll_fn;
use std::time::Duration;

use teletensor::{DType, Device, Tensor};
use tensor_comm::iroh::{IROH_ALPN, IrohHost, IrohProtocol, IrohRelays, SecretKey, Sockets, bind};
use tensor_comm::{Connector, DialRule, Listener};
use tensor_testkit::{Server, Transport, eventually, status_field};

use crate::flaky::flaky;
use crate::resuming::{greet, new_session};
use crate::{assert_works, is_alone_on_linux};

/// Forty layers, each with its own weight. The result is `len * (start + 40 * scalar + 780)`.
fn step(weights: &[Tensor], start: &Tensor, len: usize, scalar: i64) -> Tensor {
    let layer = |x: Tensor, weight| x.add(weight).unwrap().add(scalar).unwrap();
    weights.iter().fold(start.expand([len]).unwrap(), layer).sum().unwrap()
}

fn numbers(device: &Device) -> Vec<Tensor> {
    (0..40).map(|value| Tensor::full([1], value, DType::I64, device).unwrap()).collect()
}

#[test]
fn steps_that_differ_in_a_shape_a_scalar_or_a_tensor_each_give_their_own_result() {
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    let (weights, sent) = (numbers(&device), || device.stats().unwrap().bytes_sent);
    let check = |start: usize, len, scalar| {
        let expected = len as i64 * (start as i64 + 40 * scalar + 780);
        assert_eq!(step(&weights, &weights[start], len, scalar).item::<i64>(), Ok(expected));
    };
    let before = sent();
    check(0, 3, 1);
    let first = sent() - before;
    (0..400).for_each(|round| check(round % 40, round % 7 + 1, 1));
    let later = (sent() - before - first) / 400;
    assert!(later < first / 5, "the first step took {first} bytes, and each later one {later}");
    (0..100).for_each(|scalar| check(1, 3, scalar));
}

#[test]
fn a_new_shape_at_each_of_100_000_steps_makes_no_cache_grow() {
    if !is_alone_on_linux() {
        return;
    }
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    let one = Tensor::ones([1], DType::I32, &device).unwrap();
    let run = |steps: std::ops::Range<usize>| {
        for len in steps {
            let x = one.expand([len]).unwrap().narrow(0, len - 1, 1).unwrap().mul(len).unwrap();
            if len % 100 == 0 {
                assert_eq!(x.item::<i32>(), Ok(len as i32));
            }
        }
        [server.pid(), std::process::id()].map(|pid| status_field(pid, "VmRSS").unwrap())
    };
    let (early, late) = (run(1..20_000), run(20_000..100_000));
    assert!((0..2).all(|side| late[side] < early[side] + (1 << 20)), "{early:?} and then {late:?}");
    assert_eq!(device.stats().unwrap().tensors, 1);
}

/// A server that is stopped is an endless round trip away, so only the windows let bytes leave.
#[test]
fn quic_lets_15_mib_leave_within_one_round_trip() {
    let server = Server::start(Transport::Iroh, &["--keep-alive", "100ms"]);
    let (mut link, _) = greet(&server, "", new_session(None));
    // The wider window was announced before this keep-alive.
    crate::block_on(link.receive(1 << 10)).unwrap();
    server.signal("STOP");
    let send = async {
        for _ in 0..15 {
            link.send(vec![0; 1 << 20].into()).await.unwrap();
        }
    };
    tensor_platform::block_on(send, Some(Duration::from_secs(20)), "").unwrap();
}

/// The other way, a client that reads nothing is as far away.
#[test]
fn quic_lets_15_mib_come_to_a_client_that_has_read_none() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let download = async {
        let sockets = Sockets::At(vec!["127.0.0.1:0".parse().unwrap()]);
        let endpoint =
            bind(Some(SecretKey::generate()), &sockets, &IrohRelays::Disabled).await.unwrap();
        let (protocol, mut listener) = IrohProtocol::with_listener();
        let router = iroh::protocol::Router::builder(endpoint).accept(IROH_ALPN, protocol).spawn();
        let mut client =
            IrohHost::new(router.endpoint().addr()).connect(DialRule::Any).await.unwrap();
        client.send(vec![0].into()).await.unwrap();
        let mut server = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap().await.unwrap();
        for _ in 0..15 {
            server.send(vec![0; 1 << 20].into()).await.unwrap();
        }
    };
    runtime.block_on(tensor_platform::within(Duration::from_secs(20), download)).unwrap();
}

#[test]
fn a_read_does_not_wait_for_another_session_whose_upload_is_under_way() {
    for transport in [Transport::Ws, Transport::Iroh] {
        let server = Server::start(transport, &["--keep-alive", "1h"]);
        let stuck = flaky(&server, [5 << 19].into_iter(), true).init().unwrap();
        let _upload = Tensor::from_vec(vec![1u8; 4 << 20], [4 << 20], &stuck).unwrap();
        eventually("a part has arrived", || server.status().bytes_received > 2 << 20);
        assert_works(&server.connect());
        assert!(server.status().bytes_received < 3 << 20);
    }
}
