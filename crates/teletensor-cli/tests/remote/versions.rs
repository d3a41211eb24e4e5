//! Peers of protocol version 1, as the bytes that release 0.1.0 sends and expects.

use std::future::poll_fn;

use bytes::Bytes;
use teletensor::{ConnectError, Device, RemoteHost};
use tensor_comm::websocket::{WebSocketListener, WebSocketUrl};
use tensor_comm::{Connector, DialRule, Listener};
use tensor_testkit::{Server, Transport, eventually};

/// Versions 1 to 1, no credential, no features, and a request for the status.
const HELLO: &[u8] = b"TLTN\x01\x01\x00\x00\x01";
/// `Refused`, as `Incompatible` with versions 1 to 1.
const REFUSAL: &[u8] = b"TLTN\x00\x00\x01\x01";

#[test]
fn a_client_of_version_1_is_refused_in_its_format_and_the_log_names_both_versions() {
    let server = Server::start(Transport::Ws, &[]);
    let url: WebSocketUrl = server.spec.parse().unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let reply = runtime.block_on(async {
        let mut link = url.connect(DialRule::Any).await.unwrap();
        link.send(Bytes::from_static(HELLO)).await.unwrap();
        link.receive(4096).await.unwrap()
    });
    assert_eq!(&reply[..], b"TLTN\x00\x00\x02\x02");
    let line = "it speaks protocol version 1 and this server version 2; upgrade both ends";
    eventually("the refusal is logged", || server.log().contains(line));
}

#[test]
fn a_server_of_version_1_is_named_with_both_versions() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut listener = runtime.block_on(WebSocketListener::bind("127.0.0.1:0", None, &[])).unwrap();
    let host = RemoteHost::websocket(listener.local_addr().unwrap().to_string());
    let served = runtime.spawn(async move {
        let mut link = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap().await.unwrap();
        let hello = link.receive(4096).await.unwrap();
        link.send(Bytes::from_static(REFUSAL)).await.unwrap();
        (hello, link)
    });

    let error = Device::remote_options(&host).init().unwrap_err();
    let (hello, _link) = runtime.block_on(served).unwrap();
    // Such a server reads no further than this.
    assert_eq!(&hello[..6], b"TLTN\x02\x02");
    assert_eq!(
        error.to_string(),
        format!(
            "{host} speaks protocol version 1 and this client version 2; upgrade both ends to the same release"
        )
    );
    let ConnectError::IncompatibleProtocol { client, server, .. } = error else {
        panic!("{error:?}")
    };
    assert_eq!((client, server), (2..=2, 1..=1));
}
