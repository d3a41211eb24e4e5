//! Who gets in.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;
use std::sync::mpsc::channel;
use std::time::Duration;

use teletensor::{
    AccessRequest, ConnectError, DType, Device, Grant, Peer, RemoteHost, RemoteOptions,
    RemoteServer, Tensor, TokenAuthorizer, TokenFile,
};
use tensor_comm::iroh::IrohHost;
use tensor_comm::websocket::WebSocketUrl;
use tensor_comm::{Connector, DialRule};
use tensor_testkit::{Server, Transport, clean_command, eventually};

use crate::unchecked_peer::upgraded;
use crate::{assert_fails, assert_works, file_with, spellings};

tensor_testkit::on_every_transport!(
    a_missing_or_wrong_credential_is_refused_before_anything_is_allocated,
    a_token_for_some_devices_is_refused_at_init_or_on_first_use,
    a_peer_that_is_not_let_in_gets_a_few_kib_and_a_few_seconds,
);

#[track_caller]
fn assert_unauthorized<T: std::fmt::Debug>(result: Result<T, ConnectError>) {
    assert!(matches!(result, Err(ConnectError::Unauthorized { .. })), "{result:?}");
}

fn a_missing_or_wrong_credential_is_refused_before_anything_is_allocated(transport: Transport) {
    let server = Server::with_token(transport, "secret", &[]);
    let bare: RemoteOptions = server.spec.parse().unwrap();
    for options in ["", "secre", "secrets", "Secret"]
        .map(|token| bare.clone().credential(token))
        .into_iter()
        .chain([bare.clone()])
    {
        assert_unauthorized(options.host().status());
        // Not even the number of devices is given away.
        assert_unauthorized(options.clone().device_index(9).init());
        assert_unauthorized(options.init());
    }
    let device = server.connect();
    let status = server.status();
    assert_eq!((status.session_list[0].id, status.sessions, status.memory_used_bytes), (1, 1, 0));
    assert_works(&device);
}

fn a_token_for_some_devices_is_refused_at_init_or_on_first_use(transport: Transport) {
    let tokens = file_with("ada first devices=0 # a guest\nbob #second\n");
    let server = Server::start(
        transport,
        &["--device", "cpu", "--device", "cpu", "--token-file", tokens.to_str().unwrap()],
    );
    assert_unauthorized(server.options().credential("first").device_index(1).init());
    let listed = server.host().with_credential("first").devices().unwrap();
    assert_works(&listed[0]);
    assert_fails(Tensor::ones([1], DType::F32, &listed[1]), "did not let this client in");
    assert_unauthorized(server.options().credential("bob").init());
    assert_works(&server.options().credential("#second").device_index(1).init().unwrap());
}

#[test]
fn an_authorizer_sees_the_peer_the_credential_and_the_device() {
    let (sender, asked) = channel();
    let authorizer = move |request: &AccessRequest| {
        sender.send(request.clone()).unwrap();
        (request.device_index == Some(1)).then(|| Grant::new("guest"))
    };
    let server = RemoteServer::new([Device::cpu(), Device::cpu()]).with_websocket("127.0.0.1:0");
    let server = server.with_authorizer(authorizer).start().unwrap();
    let host = RemoteHost::websocket(&server.device_strings()[0]).with_credential("hunter2");
    assert_unauthorized(Device::remote_options(&host).init());
    assert_works(&Device::remote_options(&host).device_index(1).init().unwrap());

    let request = asked.recv().unwrap();
    assert!(matches!(request.peer, Peer::Socket(address) if address.ip().is_loopback()));
    assert_eq!((&request.credential, request.device_index), (&Some("hunter2".into()), Some(0)));
    let shown = format!("{request:?} {:?}", TokenAuthorizer::new("hunter2"));
    assert!(!shown.contains("hunter2") && !shown.contains("104, 117"), "{shown}");
}

/// Behind a relay a server counts as exposed, though this relay is on loopback.
#[test]
fn an_exposed_server_makes_a_token_keeps_it_and_never_logs_it() {
    let home = tempfile::tempdir().unwrap();
    let run = || {
        let mut command = Server::command(Transport::Relay, &[]);
        command.env("TELETENSOR_HOME", home.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.env_remove("JOURNAL_STREAM").spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let paste = lines.find(|line| line.contains("cargo run")).unwrap();
        let token = paste.split([' ', '=']).nth(3).unwrap().to_owned();
        let options: RemoteOptions = paste.split('\'').nth(1).unwrap().parse().unwrap();
        assert_unauthorized(options.clone().credential("wrong-token").init());
        assert_works(&options.credential(&*token).init().unwrap());
        child.kill().unwrap();
        let log = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(
            log.contains("refused") && !log.contains(&token) && !log.contains("wrong-token"),
            "{log}"
        );
        token
    };
    let token = run();
    assert_eq!((token.len(), run()), (40, token));
    #[cfg(unix)]
    for name in ["token", "iroh.key"] {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(home.path().join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_web_page_is_refused_unless_its_origin_is_allowed() {
    let status = |server: &Server, origin: &str| {
        upgraded(server, &format!("Origin: {origin}\r\n")).1[9..12].to_owned()
    };
    assert_eq!(status(&Server::start(Transport::Ws, &[]), "https://example.org"), "403");
    let allowed = ["https://example.org/", "HTTPS://Example.net:443", "http://example.net:443"];
    let server = Server::start(Transport::Ws, &allowed.map(|it| ["--allow-origin", it]).concat());
    for origin in ["https://example.org", "https://example.net", "http://example.net:443"] {
        assert_eq!(status(&server, origin), "101", "{origin}");
    }
    for other in
        ["http://example.org", "https://example.org.example.com", "http://example.net", "null", ""]
    {
        assert_eq!(status(&server, other), "403", "{other}");
        let named = format!("its origin {other:?} is not allowed");
        eventually("the operator is told which", || {
            server.status().recent_errors.iter().any(|it| it.message.contains(&named))
        });
    }
}

fn a_peer_that_is_not_let_in_gets_a_few_kib_and_a_few_seconds(transport: Transport) {
    let (server, runtime) =
        (Server::with_token(transport, "secret", &[]), tokio::runtime::Runtime::new().unwrap());
    let open = || match server.spec.parse::<WebSocketUrl>() {
        Ok(url) => url.connect(DialRule::Any),
        Err(_) => server.spec.parse::<IrohHost>().unwrap().connect(DialRule::Any),
    };
    runtime.block_on(async {
        let (silent, mut talkative) = (open().await.unwrap(), open().await.unwrap());
        // A handshake that fitted would be answered, if only with a refusal.
        talkative.send(vec![0; 5000].into()).await.unwrap();
        for mut link in [talkative, silent] {
            let answer = tokio::time::timeout(Duration::from_secs(20), link.receive(4096)).await;
            assert!(answer.expect("the server ends the link").is_err());
        }
    });
    let long_request = upgraded(&server, &format!("Padding: {}\r\n", "x".repeat(9000))).1;
    assert!(!long_request.contains("101"));
    assert_works(&server.connect());
}

#[test]
fn token_files_read_the_same_however_they_are_saved() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (index, text) in
        spellings("# the lab\nada first devices=0,1\nbob second\n").into_iter().enumerate()
    {
        let known = file_with(text);
        let server = Server::start(Transport::Ws, &["--token-file", known.to_str().unwrap()]);
        let lines = format!("{closed} other\n{} first\nwrong\n", server.spec);
        let own = file_with(&spellings(&lines)[index]);
        assert_works(&server.options().token_file(&TokenFile::read(&own).unwrap()).init().unwrap());
        let mut status = clean_command(env!("CARGO_BIN_EXE_teletensor"));
        assert!(
            status
                .args(["status", &server.spec])
                .env("TELETENSOR_TOKEN_FILE", &own)
                .output()
                .unwrap()
                .status
                .success()
        );
    }
}

#[test]
fn a_mistake_in_a_token_file_is_named_by_its_line_and_shows_no_token() {
    let check = |error: teletensor::Error, words: &str| {
        assert!(
            error.to_string().contains(words) && !error.to_string().contains("hush"),
            "{error}"
        );
    };
    for (text, words) in [
        ("# nothing\n", "holds no token"),
        ("hush\n\nhush2\n", "line 3: this is a second token"),
        ("ws://box:1\n", "line 1: a server has no token"),
        ("ws://box:x hush\n", "line 1: its first word"),
        ("box:1 hush\nws://box:1 hush\n", "line 2: this server has a token already"),
        ("hush\0", "not text"),
    ] {
        check(TokenFile::read(file_with(text)).unwrap_err(), words);
    }
    for (text, words) in [
        ("ada hush devices=x\n", "line 1: write NAME TOKEN"),
        ("ada devices=0\n", "line 1: write NAME TOKEN"),
        ("ada hush more\n", "line 1: write NAME TOKEN"),
        ("bob hush\nada\n", "line 2: write NAME TOKEN"),
        ("ada =\n", "line 1: write NAME TOKEN"),
        ("ada # hush\n", "line 1: write NAME TOKEN"),
        ("ws://box:1 hush\n", "line 1: it names a server"),
        ("ada hush\nbob hush\n", "line 2: an earlier line"),
    ] {
        check(TokenAuthorizer::from_file(file_with(text)).unwrap_err(), words);
    }
}
