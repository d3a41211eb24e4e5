//! What a WebSocket port answers to requests that open no link, and what a client makes of that.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use teletensor::{ConnectError, Device, RemoteHost, RemoteOptions};
use tensor_testkit::{Server, Transport, error_line};

use crate::command::teletensor;
use crate::unchecked_peer::upgraded;
use crate::{assert_fails, assert_works};

const UPGRADE: &str = "GET / HTTP/1.1\r\nHost: box\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
const PLAIN: &str = "GET / HTTP/1.1\r\nHost: box\r\n\r\n";

/// Checks that `request` gets a whole response with `status`, which has `words`.
#[track_caller]
fn assert_answers(server: &Server, request: &str, status: u16, words: &str) -> String {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    let response = std::io::read_to_string(socket).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with(&format!("HTTP/1.1 {status} ")) && body.contains(words), "{response}");
    assert!(head.ends_with(&format!("Content-Length: {}", body.len())), "{response}");
    response
}

#[test]
fn a_request_that_is_no_proper_upgrade_gets_an_http_error_that_says_why() {
    let server = Server::start(Transport::Ws, &[]);
    let long = format!("Host: box\r\nCookie: {}", "x".repeat(20_000));
    for (request, status, words) in [
        (PLAIN.into(), 426, "no WebSocket upgrade"),
        (UPGRADE.replace("Connection: Upgrade", "Connection: close"), 426, "reverse proxy"),
        (UPGRADE.replace("Version: 13", "Version: 8"), 426, "Sec-WebSocket-Version is not 13"),
        (UPGRADE.replace("Sec-WebSocket-Key", "Key"), 400, "Sec-WebSocket-Key"),
        (UPGRADE.replace("GET", "POST"), 405, "not GET"),
        (UPGRADE.replace("HTTP/1.1", "HTTP/1.0"), 505, "HTTP/1.1"),
        (UPGRADE.replace("Host: box", &long), 431, "8192 bytes"),
        ("SSH-2.0-OpenSSH_9.6\r\n".into(), 400, "malformed"),
    ] {
        assert_answers(&server, &request, status, words);
    }
    assert_works(&server.connect());
}

#[test]
fn a_ping_before_the_handshake_gets_a_pong_and_no_more_time() {
    let server = Server::with_token(Transport::Ws, "secret", &[]);
    let (mut socket, _) = upgraded(&server, "");
    let mut pongs = 0u8;
    loop {
        // A mask of zeros leaves the body as it is.
        let mut pong = [0; 3];
        let sent = socket.write_all(&[0x89, 0x81, 0, 0, 0, 0, pongs]);
        if sent.and_then(|()| socket.read_exact(&mut pong)).is_err() {
            break;
        }
        assert_eq!(pong, [0x8a, 1, pongs]);
        pongs += 1;
        assert!(pongs < 200, "pings keep a stranger's link open");
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(pongs >= 2, "{pongs}");
}

#[test]
fn a_client_is_told_whether_the_server_speaks_tls() {
    let secure = Server::start(Transport::Wss, &[]);
    let pin = secure.spec.split_once("?pin=").unwrap().1;
    for request in [PLAIN, UPGRADE] {
        let response =
            assert_answers(&secure, request, 426, "wss://HOST:PORT?pin=HEX that it printed");
        assert!(!response.contains(pin));
    }
    let address = secure.address();
    let line = error_line(&teletensor(&["status", &format!("ws://{address}")]));
    let advice =
        format!("write wss://{address}?pin=…; use the device string that the server printed");
    assert!(line.contains(&advice), "{line}");

    let plain = Server::start(Transport::Ws, &[]);
    let line =
        error_line(&teletensor(&["status", &format!("wss://{}?pin={pin}", plain.address())]));
    assert!(line.contains("does not speak TLS, and its string starts with ws://"), "{line}");
}

#[test]
fn a_plain_client_of_a_server_with_tls_sends_no_token() {
    let server = Server::with_token(Transport::Wss, "hush", &[]);
    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = RemoteHost::websocket(format!("ws://{}", tap.local_addr().unwrap()));
    let mut far = TcpStream::connect(server.address()).unwrap();
    let listening = std::thread::spawn(move || {
        let (mut near, _) = tap.accept().unwrap();
        let mut back = (far.try_clone().unwrap(), near.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut back.0, &mut back.1));
        let mut heard = Vec::new();
        let mut piece = [0; 4096];
        while let Ok(count @ 1..) = near.read(&mut piece) {
            heard.extend(&piece[..count]);
            let _ = far.write_all(&piece[..count]);
        }
        String::from_utf8(heard).unwrap()
    });
    let refused = Device::remote_options(&host.with_credential("hush")).init();
    assert!(matches!(refused, Err(ConnectError::Tls { .. })), "{refused:?}");
    // A frame would be masked, so nothing at all may follow the request.
    let heard = listening.join().unwrap();
    let (request, rest) = heard.split_once("\r\n\r\n").unwrap();
    assert!(rest.is_empty() && !request.contains("hush"), "{heard}");
}

#[test]
fn a_string_that_is_nearly_a_server_gets_the_right_one_suggested() {
    for (text, meant) in [
        ("box:3000", "ws://box:3000,"),
        (" Box:3000/\r\n", "ws://box:3000,"),
        ("192.0.2.7:9", "ws://192.0.2.7:9,"),
        ("192.0.2.7", "ws://192.0.2.7:3000,"),
        ("[2001:db8::7]:3001", "ws://[2001:db8::7]:3001,"),
        ("2001:db8::7", "ws://[2001:db8::7]:3000,"),
        ("localhost", "ws://localhost:3000,"),
        ("box.example.org", "ws://box.example.org:3000,"),
        ("http://box:3000/", "ws://box:3000,"),
        ("tcp://box:3000", "ws://box:3000,"),
        ("https://box.example.org/GPU", "wss://box.example.org/GPU"),
        ("ws:/box:3000", "ws://box:3000,"),
        ("wss//box:3000", "wss://box:3000"),
        ("box:3000?pin=ab&device=1", "wss://box:3000?pin=ab&device=1"),
        ("http://ada:hush@box:3000?token=hush&device=2", "ws://box:3000?device=2,"),
        ("ada:hush@box:3000?token=hush", "ws://box:3000,"),
        (&format!("endpoint{}", "a".repeat(60)), "iroh:// before"),
    ] {
        let errors =
            [text.parse::<Device>().unwrap_err(), text.parse::<RemoteOptions>().unwrap_err()];
        for error in errors.map(|error| error.to_string()) {
            let advice = format!("write {meant}");
            assert!(error.contains(&advice) && !error.contains("hush"), "{text}: {error}");
        }
    }
    for text in
        ["gpu", "gpu:0", "cpu:1", "mps", "cuda:x", "1.5", "./model", "box:99999", "a b:3000"]
    {
        assert_fails(text.parse::<Device>(), "names no device; write cpu");
    }
    let host = RemoteHost::websocket("https://box:3000");
    assert_fails(Device::remote_options(&host).init(), "write wss://box:3000");
    for command in ["status", "devices", "doctor"] {
        assert!(error_line(&teletensor(&[command, "box:3000"])).contains("write ws://box:3000"));
    }
}
