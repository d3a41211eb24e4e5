//! Links through proxies, to relays with a company's certificate, and past broken IPv6.

use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Output;
use std::time::Duration;

use teletensor::{DType, Device, LinkPath, Tensor};
use tensor_comm::websocket::WebSocketUrl;
use tensor_comm::{Connector, DialRule, LinkError};
use tensor_testkit::{
    CompanyCa, CompanyProxy, ProxyRule, Relay, Server, Transport, clean_command, error_line,
};

use crate::assert_works;
use crate::own_network::{CAMPUS, FAR, LAN, LINK_LOCAL, is_in_own_network};

/// For the tests that connect from their own process.
const PROXY_PORT: u16 = 3128;
const BEHIND_PROXY: &[(&str, &str)] = &[("HTTPS_PROXY", "http://127.0.0.1:3128")];

/// Of `ada:hush@1`.
const PASSWORD: ProxyRule = ProxyRule::Password("Basic YWRhOmh1c2hAMQ==");

fn with_password(proxy: &CompanyProxy) -> String {
    format!("http://ada:hush%401@{}", proxy.address)
}

fn start_proxy(rule: ProxyRule) -> CompanyProxy {
    CompanyProxy::start(0, rule, None).unwrap()
}

fn status(spec: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = clean_command(env!("CARGO_BIN_EXE_teletensor"));
    command.args(["status", spec]).envs(variables.iter().copied()).output().unwrap()
}

#[track_caller]
fn assert_reaches(spec: &str, variables: &[(&str, &str)]) {
    let output = status(spec, variables);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[track_caller]
fn assert_refused(spec: &str, variables: &[(&str, &str)], words: &[&str]) {
    let line = error_line(&status(spec, variables));
    assert!(words.iter().all(|it| line.contains(it)) && !line.contains("hush"), "{line}");
}

/// The string of a server on loopback, for those who know it as `host`.
fn known_as(host: &str, server: &Server) -> String {
    server.spec.replace("127.0.0.1", host)
}

fn port_of(server: &Server) -> u16 {
    server.address().parse::<SocketAddr>().unwrap().port()
}

/// A server that is reached through the relay at `url` alone.
fn behind_relay(url: &str, variables: &[(&str, &str)]) -> (Server, tempfile::TempDir) {
    let home = tempfile::tempdir().unwrap();
    let flags = ["--iroh", "--relay-only", "--relays", url, "--open", "--log-level", "debug"];
    let mut command = Server::command(Transport::Ws, &flags);
    command.env("TELETENSOR_HOME", home.path()).envs(variables.iter().copied());
    (Server::from_command(&mut command, Transport::Iroh), home)
}

/// Holds `address` so that packets to it get no answer: a listener whose backlog is full.
fn swallow(address: SocketAddr) -> (TcpListener, Vec<TcpStream>) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _inside = runtime.enter();
    let socket = match address {
        SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4().unwrap(),
        SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6().unwrap(),
    };
    socket.bind(address).unwrap();
    let listener = socket.listen(1).unwrap().into_std().unwrap();
    let mut waiting = Vec::new();
    loop {
        match TcpStream::connect_timeout(&address, Duration::from_millis(200)) {
            Ok(stream) => waiting.push(stream),
            Err(error) => {
                assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
                return (listener, waiting);
            }
        }
    }
}

#[test]
fn a_session_runs_through_a_proxy_that_is_the_only_way_out() {
    if !is_in_own_network("", BEHIND_PROXY) {
        return;
    }
    let proxy = CompanyProxy::start(PROXY_PORT, ProxyRule::Open, None).unwrap();
    for transport in [Transport::Ws, Transport::Wss] {
        let server = Server::start(transport, &[]);
        for host in ["box.test", FAR, "[2001:db8::9]"] {
            let device: Device = known_as(host, &server).parse().unwrap();
            let sent = Tensor::arange(0, 1 << 19, 1, DType::I64, &device).unwrap();
            let back = Tensor::from_vec(sent.to_vec::<i64>().unwrap(), [1 << 19], &device).unwrap();
            assert_eq!(back.sum().unwrap().item::<i64>().unwrap(), (1 << 18) * ((1 << 19) - 1));
            let path = LinkPath::Proxied(proxy.address.to_string());
            assert_eq!(device.link_path().unwrap(), Some(path));
            assert_eq!(proxy.asked(), [format!("{host}:{}", port_of(&server))]);
        }
    }
}

#[test]
fn each_variable_and_kind_of_proxy_is_used_unless_no_proxy_lists_the_host() {
    if !is_in_own_network("", &[]) {
        return;
    }
    let server = Server::start(Transport::Ws, &[]);
    let spec = known_as("box.test", &server);
    let proxy = start_proxy(ProxyRule::Open);
    let url = proxy.url();
    for variable in ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "ALL_PROXY"] {
        assert_reaches(&spec, &[(variable, &url), ("NO_PROXY", "other.test")]);
    }
    assert_reaches(&spec, &[("all_proxy", &format!("socks5h://{}", proxy.address))]);
    assert!(!proxy.asked().is_empty());
    for exempt in [("NO_PROXY", "a.test, box.test"), ("no_proxy", ".test"), ("NO_PROXY", "*")] {
        assert_refused(&spec, &[("HTTPS_PROXY", &url), exempt], &["no address is known"]);
    }
    assert!(proxy.asked().is_empty());

    let ca = CompanyCa::new("localhost").unwrap();
    let secured = CompanyProxy::start(0, ProxyRule::Open, Some(&ca)).unwrap();
    let url = format!("https://localhost:{}", secured.address.port());
    assert_refused(&spec, &[("HTTPS_PROXY", &url)], &["failed in TLS", "SSL_CERT_FILE"]);
    assert_reaches(&spec, &[("HTTPS_PROXY", &url), ("SSL_CERT_FILE", ca.root().to_str().unwrap())]);
}

#[test]
fn a_refusal_of_the_proxy_is_one_line_that_shows_no_password() {
    if !is_in_own_network("", &[]) {
        return;
    }
    let server = Server::start(Transport::Wss, &[]);
    let spec = known_as("box.test", &server);
    let guarded = start_proxy(PASSWORD);
    let forbidding = start_proxy(ProxyRule::Forbidden);
    assert_reaches(&spec, &[("HTTPS_PROXY", &with_password(&guarded))]);
    for (url, words) in [
        (guarded.url(), ["(407 ", "set HTTPS_PROXY to http://USER:PASSWORD@"]),
        (format!("http://ada:hush@{}", guarded.address), ["(407 ", "did not accept the user"]),
        (with_password(&forbidding), ["(403 Forbidden)", "have the proxy allow"]),
        ("http://ada:hush@127.0.0.1:1".into(), ["127.0.0.1:1", "does not answer"]),
        ("http://ada:hush@hush@127.0.0.1:1".into(), ["HTTPS_PROXY is not", "percent-encoded"]),
    ] {
        assert_refused(&spec, &[("HTTPS_PROXY", &url)], &words);
    }
    let down = ["(502 Bad Gateway)", "that the server runs"];
    assert_refused("ws://box.test:1", &[("HTTPS_PROXY", &with_password(&guarded))], &down);

    // A firewall that drops the direct attempt hides neither the refusal nor the way through.
    let _firewall = swallow(format!("{LAN}:{}", port_of(&server)).parse().unwrap());
    let spec = known_as(LAN, &server);
    assert_refused(&spec, &[("HTTPS_PROXY", &guarded.url())], &["(407 ", "(no answer)"]);
    assert_reaches(&spec, &[("HTTPS_PROXY", &with_password(&guarded))]);
}

#[test]
fn loopback_and_the_lan_are_reached_directly_though_no_proxy_does_not_list_them() {
    if !is_in_own_network("127.0.0.1 this-box.test", BEHIND_PROXY) {
        return;
    }
    let proxy = CompanyProxy::start(PROXY_PORT, ProxyRule::Forbidden, None).unwrap();
    let assert_direct = |spec: &str| {
        let device: Device = spec.parse().unwrap();
        assert_works(&device);
        assert!(matches!(device.link_path().unwrap(), Some(LinkPath::Direct(_))), "{spec}");
    };
    let local = Server::start(Transport::Ws, &[]);
    for host in ["127.0.0.1", "localhost", "this-box.test"] {
        assert_direct(&known_as(host, &local));
        assert!(format!("ws://{host}:1").parse::<Device>().is_err());
    }
    assert_direct(&Server::start(Transport::Wss, &["--listen", &format!("{LAN}:0")]).spec);
    assert_eq!(proxy.asked(), [""; 0]);

    // A LAN of public addresses is tried once the proxy has refused.
    let campus = Server::start(Transport::Wss, &["--listen", &format!("{CAMPUS}:0")]);
    assert_direct(&campus.spec);
    assert_eq!(proxy.asked(), [campus.address()]);
}

#[test]
fn a_dial_for_a_client_gives_the_proxy_only_an_address_that_the_rule_allows() {
    if !is_in_own_network(&format!("{FAR} far.test\n{LINK_LOCAL} near.test"), BEHIND_PROXY) {
        return;
    }
    let proxy = CompanyProxy::start(PROXY_PORT, ProxyRule::Open, None).unwrap();
    let server = Server::start(Transport::Ws, &[]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let dial = |host: &str| {
        let url: WebSocketUrl = known_as(host, &server).parse().unwrap();
        runtime.block_on(url.connect(DialRule::ForClient)).map(drop)
    };
    for host in [LINK_LOCAL, "near.test", "unknown.test"] {
        assert!(matches!(dial(host), Err(LinkError::NoAddress(_))), "{host}");
    }
    dial("far.test").unwrap();
    assert_eq!(proxy.asked(), [format!("{FAR}:{}", port_of(&server))]);
}

#[test]
fn a_server_and_a_client_reach_their_relay_through_a_proxy() {
    if !is_in_own_network("", &[]) {
        return;
    }
    let ca = CompanyCa::new("relay.test").unwrap();
    let proxy = start_proxy(PASSWORD);
    let url = with_password(&proxy);
    let roots = ("SSL_CERT_FILE", ca.root().to_str().unwrap());
    for ca in [None, Some(&ca)] {
        let relay = Relay::start(ca);
        let relay_url = relay.url("relay.test");
        let (server, _home) = behind_relay(&relay_url, &[("HTTPS_PROXY", &url), roots]);
        assert_reaches(&server.spec, &[("https_proxy", &url), roots]);
        let asked = proxy.asked();
        assert!(asked.iter().any(|target| relay_url.ends_with(target)), "{asked:?}");
        // No public resolver is asked for the name of a private relay.
        assert!(asked.iter().all(|target| target.starts_with("relay.test:")), "{asked:?}");
        assert!(!server.log().contains("hush"), "{}", server.log());
        if ca.is_some() {
            let words = ["for the relay https://relay.test", "(407 ", "USER:PASSWORD@"];
            assert_refused(&server.spec, &[("HTTPS_PROXY", &proxy.url()), roots], &words);
        }
    }
}

#[test]
fn of_the_relays_of_one_endpoint_those_on_loopback_or_in_no_proxy_are_not_proxied() {
    if !is_in_own_network("", &[]) {
        return;
    }
    let relay = Relay::start(None);
    let proxy = start_proxy(ProxyRule::Forbidden);
    let url = proxy.url();
    let relays = ["127.0.0.1", FAR, "relay.test"].map(|host| relay.url(host));
    let variables = [("HTTPS_PROXY", &*url), ("NO_PROXY", FAR)];
    let (server, _home) = behind_relay(&relays.join(","), &variables);
    assert_reaches(&server.spec, &variables);
    let asked = proxy.asked();
    assert!(!asked.is_empty() && asked.iter().all(|it| it.starts_with("relay.test:")), "{asked:?}");
}

#[test]
fn a_relay_with_a_certificate_of_the_company_is_trusted_by_the_roots_of_the_system() {
    if !is_in_own_network("", &[]) {
        return;
    }
    let ca = CompanyCa::new("127.0.0.1").unwrap();
    let relay = Relay::start(Some(&ca));
    let roots = [("SSL_CERT_FILE", ca.root().to_str().unwrap())];
    let (server, _home) = behind_relay(&relay.url("127.0.0.1"), &roots);
    assert_reaches(&server.spec, &roots);
    assert_refused(&server.spec, &[], &["is not trusted", "UnknownIssuer", "SSL_CERT_FILE"]);

    let (untrusting, _home) = behind_relay(&relay.url("127.0.0.1"), &[]);
    assert!(untrusting.log().contains("SSL_CERT_FILE"), "{}", untrusting.log());
}

#[test]
fn ipv4_is_tried_beside_an_ipv6_address_that_swallows_packets() {
    if !is_in_own_network("::1 box.test\n127.0.0.1 box.test", &[]) {
        return;
    }
    let server = Server::start(Transport::Ws, &[]);
    let broken = SocketAddr::from((Ipv6Addr::LOCALHOST, port_of(&server)));
    let _router = swallow(broken);
    let mut resolved =
        std::net::ToSocketAddrs::to_socket_addrs(&("box.test", broken.port())).unwrap();
    assert_eq!(resolved.next(), Some(broken));

    let device: Device = known_as("box.test", &server).parse().unwrap();
    assert_works(&device);
    let path = LinkPath::Direct(server.address().parse().unwrap());
    assert_eq!(device.link_path().unwrap(), Some(path));
}
