//! With default settings, nobody locks the others out of a server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use teletensor::{ConnectError, DType, Device, ErrorKind, Tensor, TokenInfo};
use tensor_comm::DialRule;
use tensor_compute::TransferToken;
use tensor_ir::TensorId;
use tensor_protocol::{HandshakeReply, Head, Message, Purpose, Refusal};
use tensor_testkit::{Server, Transport, eventually};

use crate::flaky::connector;
use crate::resuming::{greet, new_session};
use crate::{assert_fails, assert_works, block_on, file_with};

/// A server whose tokens are `root`, an admin's, and `ada`, `bob` and `cy`.
pub fn shared_server(flags: &[&str]) -> Server {
    let tokens = file_with("root root admin\nada ada\nbob bob\ncy cy\n");
    let flags = [&["--token-file", tokens.to_str().unwrap()], flags].concat();
    let mut server = Server::start(Transport::Ws, &flags);
    server.token = Some("root".into());
    server
}

pub fn connect_as(server: &Server, token: &str) -> Result<Device, ConnectError> {
    server.options().credential(token).new_session().init()
}

/// Opens sessions until the server is full.
fn hoard(server: &Server, token: &str) -> Vec<Device> {
    let next = || match connect_as(server, token) {
        Err(ConnectError::ServerFull { .. }) => None,
        opened => Some(opened.unwrap()),
    };
    std::iter::from_fn(next).collect()
}

pub fn kibibytes(count: usize, device: &Device) -> teletensor::Result<Tensor> {
    let x = Tensor::from_vec(vec![1u8; count << 10], [count << 10], device)?;
    device.sync().map(|()| x)
}

#[test]
fn a_token_cannot_take_the_last_sessions_and_an_admin_gets_into_a_full_server() {
    rlimit::increase_nofile_limit(1 << 16).unwrap();
    let server = shared_server(&[]);
    let hoards = ["ada", "bob", "cy"].map(|token| hoard(&server, token));
    assert_eq!(hoards.each_ref().map(Vec::len), [960, 60, 3]);
    hoards.iter().for_each(|sessions| assert_works(&sessions[0]));

    let admin = server.host().admin();
    let [last, late] = ["last", "late"].map(|name| admin.add_token(&TokenInfo::new(name)).unwrap());
    let _last = server.options().credential(last).init().unwrap();
    assert_eq!(server.status().sessions, 1024);
    assert_fails(server.options().credential(late).init(), "is full");
    let roots = hoard(&server, "root");
    assert_eq!(roots.len(), 8);
    assert_works(&roots[0]);
    admin.kill_session(server.status().session_list[0].id).unwrap();
}

#[test]
fn the_only_token_of_a_server_has_all_of_it() {
    let flags = ["--max-sessions", "3", "--memory-limit", "256MiB"];
    let server = Server::with_token(Transport::Ws, "only", &flags);
    let sessions = hoard(&server, "only");
    assert_eq!(sessions.len(), 3);
    assert_eq!(sessions[0].memory().unwrap().limit, 256 << 20);
    kibibytes(248 << 10, &sessions[0]).unwrap();
}

#[test]
fn a_token_cannot_take_the_last_links_for_transfers() {
    let server = shared_server(&["--max-sessions", "4"]);
    let hoard_links = |token, transfer_token| {
        let (mut session, HandshakeReply::Welcome { server: id, .. }) =
            greet(&server, token, new_session(None))
        else {
            panic!()
        };
        let message = Message::Export { id: TensorId(0), transfer_token };
        block_on(session.send(Head { sequence: 1, ack: 0, consumed: 0, message }.encode()))
            .unwrap();
        let next = || match greet(&server, "", Purpose::Transfers { server: id, transfer_token }) {
            (link, HandshakeReply::Transfers { .. }) => Some(link),
            (_, HandshakeReply::Refused { refusal: Refusal::Full }) => None,
            (_, other) => panic!("{other:?}"),
        };
        (Vec::from_iter(std::iter::from_fn(next)), session)
    };
    let ada = hoard_links("ada", TransferToken([1; 16]));
    let bob = hoard_links("bob", TransferToken([2; 16]));
    assert_eq!((ada.0.len(), bob.0.len()), (3, 1));
}

#[test]
fn a_token_that_takes_all_the_memory_it_can_leaves_others_room_to_connect_and_work() {
    let server = shared_server(&["--memory-limit", "256MiB"]);
    let ada = connect_as(&server, "ada").unwrap();
    assert_eq!(ada.memory().unwrap().limit, 240 << 20);
    let mut held = Vec::new();
    for size in [16 << 10, 1 << 10, 16] {
        held.extend(std::iter::from_fn(|| kibibytes(size, &ada).ok()));
    }
    assert_fails(kibibytes(1024, &ada), "of the token share's 240.00 MiB are free");
    assert!(server.status().memory_used_bytes > 230 << 20);

    let bob = connect_as(&server, "bob").unwrap();
    let _bobs = kibibytes(8 << 10, &bob).unwrap();
    assert_works(&connect_as(&server, "cy").unwrap());
    let large = Tensor::ones([100 << 20], DType::U8, &bob).and_then(|x| x.to_vec::<u8>());
    assert_eq!(large.unwrap_err().kind(), ErrorKind::OutOfMemory);
    server.host().admin().kill_session(server.status().session_list[0].id).unwrap();
    eventually("its memory is free", || kibibytes(100 << 10, &bob).is_ok());
}

/// Sockets that have sent `bytes`, and say no more.
fn idle_sockets(address: &str, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
    rlimit::increase_nofile_limit(1 << 16).unwrap();
    let open = |_| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    (0..count).map(open).collect()
}

/// Whether the server has not closed it.
fn is_open(mut socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

#[test]
fn of_1600_idle_sockets_the_oldest_are_evicted() {
    let server = Server::with_token(Transport::Ws, "secret", &[]);
    let session = server.connect();
    let idle = idle_sockets(server.address(), 1600, b"");
    assert_works(&server.connect());
    assert!(!is_open(&idle[0]) && is_open(&idle[1599]));
    assert_works(&session);
    assert_eq!(session.stats().unwrap().reconnects, 0);
}

#[test]
fn unfinished_requests_are_evicted_on_the_http_port() {
    let (_server, address) = Server::with_page(Transport::Ws, "secret", &[]);
    let idle = idle_sockets(&address, 600, b"GET /healthz HTTP/1.1\r\n");
    let mut answer = String::new();
    let mut real = idle_sockets(&address, 1, b"GET /healthz HTTP/1.1\r\n\r\n").remove(0);
    real.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    // Had the request waited for these to time out, none of the first 512 would be left.
    assert!(!is_open(&idle[0]) && is_open(&idle[500]));
}

#[test]
fn links_that_never_say_hello_are_evicted_on_each_transport() {
    for transport in [Transport::Ws, Transport::Wss, Transport::Iroh] {
        let flags = ["--max-handshakes", "8", "--log-level", "debug"];
        let server = Server::with_token(transport, "secret", &flags);
        let open = |_| {
            let opening = connector(&server).connect(DialRule::Any);
            let (sender, opened) = mpsc::channel();
            tensor_platform::spawn(async move { drop(sender.send(opening.await)) }).unwrap();
            opened.recv().unwrap()
        };
        let _silent = Vec::from_iter((0..16).map(open));
        assert_works(&server.connect());
        eventually("the oldest were evicted", || server.log().matches("was evicted").count() >= 4);
    }
}
