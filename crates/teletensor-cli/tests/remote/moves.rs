//! `to_device`, between any two devices.

use std::time::Duration;

use teletensor::{CustomOp, CustomOpClient, DType, Device, ErrorKind, RemoteServer, Tensor};
use tensor_testkit::{DelayProxy, Server, Transport, eventually};

use crate::{assert_fails, assert_works};

tensor_testkit::on_every_transport!(
    small_and_large_tensors_arrive_whole_over_one_link,
    three_servers_pass_tensors_round_a_ring_both_ways_at_once,
    on_one_server_a_tensor_moves_in_process,
    a_source_that_the_destination_may_not_dial_goes_through_the_client,
    a_source_that_the_destination_cannot_reach_goes_through_the_client,
    poison_moves_with_its_first_cause,
);

/// The moves into `device`: within its server, direct, and through the client.
pub fn moves(device: &Device) -> [u64; 3] {
    let stats = device.stats().unwrap();
    [stats.moves_in_server, stats.moves_direct, stats.moves_through_client]
}

pub fn counting(len: usize, device: &Device) -> Tensor {
    Tensor::arange(0, len, 1, DType::I32, device).unwrap()
}

/// Compares where the tensor is, so that its bytes stay off the client's link.
pub fn is_counting(x: &Tensor) -> bool {
    x.eq(&counting(x.numel(), &x.device())).unwrap().all().unwrap().item().unwrap()
}

fn client_bytes(devices: &[&Device]) -> u64 {
    devices
        .iter()
        .map(|device| device.stats().unwrap())
        .map(|it| it.bytes_sent + it.bytes_received)
        .sum()
}

fn small_and_large_tensors_arrive_whole_over_one_link(transport: Transport) {
    let (source, destination) = (
        Server::with_token(transport, "one", &[]),
        Server::with_token(Transport::Ws, "other", &[]),
    );
    let (from, to) = (source.connect(), destination.connect());
    let large = if transport.is_layered() { 40 << 20 } else { 300 << 20 };
    for bytes in [0, 4, 5 << 20, large] {
        assert!(is_counting(&counting(bytes / 4, &from).to_device(&to).unwrap()));
    }
    assert_eq!((moves(&to), source.status().server_links), ([0, 4, 0], 1));
    assert!(client_bytes(&[&from, &to]) < 10_000);
    eventually("nothing stays pinned", || source.status().memory_used_bytes == 0);
}

fn three_servers_pass_tensors_round_a_ring_both_ways_at_once(transport: Transport) {
    let servers = [(); 3].map(|()| Server::start(transport, &[]));
    let devices = servers.each_ref().map(Server::connect);
    std::thread::scope(|scope| {
        for (start, turn) in (0..3usize).flat_map(|start| [(start, 1), (start, 2)]) {
            let devices = &devices;
            scope.spawn(move || {
                let hop = |x: Tensor, n: usize| {
                    x.add(1).unwrap().to_device(&devices[(start + n * turn) % 3]).unwrap()
                };
                assert!(is_counting(
                    &(1..=12).fold(counting(300_000, &devices[start]), hop).sub(12).unwrap()
                ));
            });
        }
    });
    assert_eq!(devices.each_ref().map(moves), [[0, 24, 0]; 3]);
}

fn on_one_server_a_tensor_moves_in_process(transport: Transport) {
    let server =
        Server::start(transport, &["--device", "cpu", "--device", "cpu", "--peers", "none"]);
    let (first, second) = (server.connect(), server.options().device_index(1).init().unwrap());
    let mut x = counting(1 << 20, &first);
    let moved = x.reshape([1024, 1024]).unwrap().t().unwrap().to_device(&second).unwrap();
    x.add_(1).unwrap();
    assert!(is_counting(&moved.t().unwrap().reshape(-1).unwrap()));
    assert_eq!((moves(&second), server.status().server_links), ([1, 0, 0], 0));
    assert!(client_bytes(&[&first, &second]) < 10_000);
}

fn a_source_that_the_destination_may_not_dial_goes_through_the_client(transport: Transport) {
    let [listed, unlisted] = [(); 2].map(|()| Server::start(transport, &[]));
    for (peers, expected) in [("none", [0, 0, 2]), (&*listed.spec, [0, 1, 1])] {
        let destination = Server::start(transport, &["--peers", peers]);
        let to = destination.connect();
        for source in [&listed, &unlisted] {
            assert!(is_counting(&counting(5 << 18, &source.connect()).to_device(&to).unwrap()));
        }
        assert_eq!((moves(&to), unlisted.status().server_links), (expected, 0));
    }
}

fn poison_moves_with_its_first_cause(transport: Transport) {
    let servers = [(); 2].map(|()| Server::start(transport, &[]));
    let [from, to] = servers.each_ref().map(Server::connect);
    let moved = counting(3, &from).floor_divide(0).unwrap().to_device(&to).unwrap();
    assert_fails(moved.to_vec::<i32>(), "division by zero");
    assert_fails(moved.to_device(&Device::cpu()).unwrap().to_vec::<i32>(), "division by zero");
    assert!(is_counting(&counting(3, &from).to_device(&to).unwrap()));
}

fn a_source_that_the_destination_cannot_reach_goes_through_the_client(transport: Transport) {
    // A server with no relay has no way to one that has nothing else, nor the other way round.
    let apart = if transport == Transport::Iroh { Transport::Relay } else { Transport::Iroh };
    let [source, destination] = [transport, apart].map(|transport| Server::start(transport, &[]));
    // Like a tunnel on a laptop, this address works for the client alone.
    let tunnel =
        DelayProxy::with_delays([Duration::ZERO], source.address()).unwrap().address.to_string();
    let (from, to) =
        (source.spec.replace(source.address(), &tunnel).parse().unwrap(), destination.connect());
    // More than a window of ops waits behind the move, and its bytes pass them.
    let moved = counting(10 << 20, &from).to_device(&to).unwrap();
    (0..40).for_each(|_| drop(Tensor::from_vec(vec![0u8; 1 << 20], [1 << 20], &to).unwrap()));
    assert!(is_counting(&moved));
    assert_eq!(moves(&to), [0, 0, 1]);
    assert!(from.stats().unwrap().bytes_received > 40 << 20);
}

#[test]
fn a_move_stays_direct_though_its_export_comes_late() {
    // This holds its session up for longer than a server waits for a stranger's export.
    let pause = |_: &Device, _: &[Tensor], (): ()| {
        std::thread::sleep(Duration::from_secs(5));
        Ok(Vec::new())
    };
    let source = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0");
    let source = source
        .with_custom_op(CustomOp::new("pause", |_, ()| Ok(Vec::new()), pause))
        .start()
        .unwrap();
    let (from, destination) =
        (source.device_strings()[0].parse().unwrap(), Server::start(Transport::Ws, &[]));
    let to = destination.connect();
    CustomOpClient::new(&from).call("pause", &[], &(), &[]).unwrap();
    // These use up the session's credit, so the export waits on this side.
    (0..33).for_each(|_| drop(Tensor::from_vec(vec![0u8; 1 << 20], [1 << 20], &from).unwrap()));
    assert!(is_counting(&counting(9, &from).to_device(&to).unwrap()));
    assert_eq!(moves(&to), [0, 1, 0]);
}

#[test]
fn a_transfer_token_that_has_expired_opens_nothing_and_the_client_steps_in() {
    let source = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0");
    let source = source.with_capability_lifetime(Duration::ZERO).start().unwrap();
    let (from, destination) =
        (source.device_strings()[0].parse().unwrap(), Server::start(Transport::Ws, &[]));
    let to = destination.connect();
    assert!(is_counting(&counting(9, &from).to_device(&to).unwrap()));
    assert_eq!(moves(&to), [0, 0, 1]);
}

#[test]
fn a_move_returns_at_once_and_fails_alone_if_its_source_dies() {
    let [source, destination] = [(); 2].map(|()| Server::start(Transport::Ws, &["--grace", "1s"]));
    let (x, to) = (counting(9, &source.connect()), destination.connect());
    source.signal("STOP");
    let moved = x.to_device(&to).unwrap();
    let spec = source.spec.clone();
    drop(source);
    assert_fails(moved.to_vec::<i32>(), &format!("{spec}: session lost"));
    assert_works(&to);
}

#[test]
fn tensors_move_between_this_process_and_a_server_and_respect_its_memory() {
    let server = Server::start(Transport::Ws, &["--memory-limit", "32MiB"]);
    let (here, there) = (Device::cpu(), server.connect());
    assert!(is_counting(
        &counting(5 << 18, &here).to_device(&there).unwrap().to_device(&here).unwrap()
    ));
    let too_large = counting(9 << 20, &here).to_device(&there).unwrap();
    assert_eq!(too_large.to_vec::<i32>().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_works(&there);
}
