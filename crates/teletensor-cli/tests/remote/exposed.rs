//! Servers beyond loopback. Each test has a network of its own, in which [`OUTER`] is this machine's.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use teletensor::transport::{Connector, DialRule};
use teletensor::{Device, IrohHost, IrohIdentity, RemoteServer, TokenAuthorizer};
use tensor_testkit::{Server, Transport, clean_command, has_program, skips};

use crate::moves::{counting, is_counting, moves};
use crate::users::{Recorder, User, assert_let_in, assert_refused};
use crate::{assert_fails, assert_works, file_with};

const OUTER: &str = "192.0.2.1";

/// Runs the calling test again in a network namespace and a new home, and gives true only there.
fn has_own_network() -> bool {
    if std::env::var_os("OWN_NETWORK").is_some() {
        return true;
    }
    let user = User::new();
    let isolated = |script: &str| {
        let mut command = user.runs(clean_command("unshare"));
        command.args(["--net", "--map-root-user", "sh", "-ec", script]);
        command
    };
    let set_up = format!(
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip link add near type veth peer name far
        ip address add {OUTER}/24 dev near; ip link set near up; ip link set far up"
    );
    if !isolated(&set_up).output().is_ok_and(|it| it.status.success()) {
        return !skips("REQUIRE_TOOLS", "`unshare` and `ip` cannot make a network here");
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut this = isolated(&format!("{set_up}; exec \"$0\" {test} --exact"));
    let output =
        this.arg(std::env::current_exe().unwrap()).env("OWN_NETWORK", "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

/// The answer to a request in the clear.
fn plain_get(address: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn beyond_loopback_the_command_speaks_tls_and_lets_in_its_own_user() {
    if !has_own_network() {
        return;
    }
    let owner = User::new();
    let mut pins = Vec::new();
    for (listen, hosts) in [
        ("0.0.0.0:3000", &[OUTER, "127.0.0.1", "localhost"][..]),
        ("[::]:3000", &[OUTER, "127.0.0.1", "[::1]"]),
        ("192.0.2.1:3000", &[OUTER]),
    ] {
        let server = owner.serve(Transport::Wss, &["--listen", listen]);
        let pin = server.spec.strip_prefix("wss://192.0.2.1:3000?").unwrap();
        for host in hosts {
            assert_let_in(owner.visit(&format!("wss://{host}:3000?{pin}")));
        }
        assert_refused(User::new().visit(&server.spec));
        assert_works(
            &server.options().credential(server.printed_token.clone().unwrap()).init().unwrap(),
        );
        assert_fails("ws://192.0.2.1:3000".parse::<Device>(), "wss://");
        pins.push(pin.to_owned());
    }
    assert!(pins.iter().all(|pin| *pin == pins[0]));
}

#[test]
fn beyond_loopback_the_page_is_served_over_tls() {
    if !has_program("curl") || !has_own_network() {
        return;
    }
    let get = |trusted: &Path, host: &str, path: &str| {
        let mut curl = clean_command("curl");
        curl.args(["--silent", "--show-error", "--noproxy", "*", "--oauth2-bearer", "secret"]);
        curl.args(["--connect-to", &format!("::{OUTER}:"), "--cacert"]).arg(trusted);
        let output = curl.arg(format!("https://{host}:9090{path}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };

    let page = ["--http", "0.0.0.0:9090"];
    let server = Server::with_token(Transport::Ws, "secret", &page);
    assert!(server.log().contains("https://192.0.2.1:9090"));
    let metrics = get(&server.home().join("tls.pem"), "teletensor", "/metrics");
    assert!(metrics.contains("teletensor_sessions 0"), "{metrics}");
    let answer = plain_get("192.0.2.1:9090");
    assert!(answer.starts_with("HTTP/1.1 400") && answer.contains("write https://"), "{answer}");
    drop(server);

    let made = rcgen::generate_simple_self_signed([OUTER.to_owned()]).unwrap();
    let file = file_with(made.cert.pem() + &made.signing_key.serialize_pem());
    let pem = file.to_str().unwrap();
    let given = [&page[..], &["--tls-cert", pem, "--tls-key", pem]].concat();
    let server = Server::with_token(Transport::Wss, "secret", &given);
    assert_eq!(get(&file, OUTER, "/healthz"), "ok\n");
    drop(server);

    let _server = Server::with_token(Transport::Wss, "secret", &["--http", "127.0.0.1:9090"]);
    assert!(plain_get("127.0.0.1:9090").starts_with("HTTP/1.1 200"));
}

#[test]
fn a_flag_or_a_setting_turns_tls_off_and_a_flag_wins() {
    if !has_own_network() {
        return;
    }
    let owner = User::new();
    for (settings, flags, transport) in [
        ("", &["--no-tls"][..], Transport::Ws),
        ("no-tls = true", &[], Transport::Ws),
        ("tls = false", &[], Transport::Ws),
        ("tls = true", &["--no-tls"], Transport::Ws),
        ("no-tls = false", &[], Transport::Wss),
        ("no-tls = true", &["--tls"], Transport::Wss),
        ("tls = false", &["--tls"], Transport::Wss),
    ] {
        let file = file_with(format!("listen = '0.0.0.0:3000'\nhttp = '0.0.0.0:9090'\n{settings}"));
        let mut command =
            owner.teletensor(&["serve", "--device", "cpu", "--config", file.to_str().unwrap()]);
        let server = Server::from_command(command.args(flags), transport);
        assert_let_in(owner.visit(&server.spec));
        let is_plain = plain_get("192.0.2.1:9090").starts_with("HTTP/1.1 200");
        assert_eq!(is_plain, transport == Transport::Ws, "{settings} {flags:?}");
    }
}

#[test]
fn beyond_loopback_the_library_speaks_tls_unless_it_is_told_not_to() {
    if !has_own_network() {
        return;
    }
    let exposed =
        || RemoteServer::new([Device::cpu()]).with_websocket("0.0.0.0:0").with_http("0.0.0.0:0");
    let server = exposed().start().unwrap();
    let spec = &server.device_strings()[0];
    assert!(
        spec.starts_with("wss://192.0.2.1:") && server.http_url().unwrap().starts_with("https://")
    );
    assert_works(&spec.parse().unwrap());
    assert_refused(User::new().visit(spec));

    let guarded = exposed().with_authorizer(TokenAuthorizer::new("secret")).start().unwrap();
    assert_eq!(
        guarded.device_strings()[0].split_once('?').unwrap().1,
        spec.split_once('?').unwrap().1
    );

    let plain = exposed().without_tls().start().unwrap();
    let spec = &plain.device_strings()[0];
    assert!(
        spec.starts_with("ws://192.0.2.1:") && plain.http_url().unwrap().starts_with("http://")
    );
    assert_refused(User::new().visit(spec));
}

#[test]
fn a_token_goes_neither_to_the_other_loopback_nor_to_another_machine_with_the_same_home() {
    if !has_own_network() {
        return;
    }
    let owner = User::new();
    let _here = owner.serve(Transport::Ws, &["--listen", "127.0.0.1:3000"]);
    let on_ipv6 = Recorder::at("[::1]:3000");
    assert_refused(owner.visit("ws://[::1]:3000"));
    // Whichever of the two this name leads to, only the owner's gets the token.
    owner.visit("ws://localhost:3000");
    assert!(on_ipv6.shown().iter().all(Option::is_none));

    let mut command = owner.runs(clean_command("unshare"));
    command.args(["--net", "sh", "-ec", "ip link set lo up; exec \"$@\"", "sh"]);
    command.arg(env!("CARGO_BIN_EXE_teletensor"));
    command.args(["serve", "--device", "cpu", "--listen", "127.0.0.1:3001"]);
    let _elsewhere = Server::from_command(&mut command, Transport::Ws);
    let same_address = Recorder::at("127.0.0.1:3001");
    assert_refused(owner.visit("ws://127.0.0.1:3001"));
    assert_eq!((same_address.shown(), owner.token_files().len()), (vec![None], 2));
}

/// The routes that a move from `source` to `destination` has added to its counts.
fn route(source: &str, destination: &Device) -> [u64; 3] {
    let before = moves(destination);
    assert!(is_counting(&counting(1000, &source.parse().unwrap()).to_device(destination).unwrap()));
    let after = moves(destination);
    [0, 1, 2].map(|index| after[index] - before[index])
}

const DIRECT: [u64; 3] = [0, 1, 0];
const THROUGH_CLIENT: [u64; 3] = [0, 0, 1];

#[test]
fn a_source_on_loopback_is_dialled_only_for_a_client_on_loopback_or_if_it_is_listed() {
    if !has_own_network() {
        return;
    }
    let start = |address: &str, flags: &[&str]| {
        Server::start(Transport::Ws, &[&["--listen", address, "--no-tls"], flags].concat())
    };
    let _destination = start("0.0.0.0:3000", &[]);
    let [distant, near] =
        [OUTER, "127.0.0.1"].map(|host| format!("ws://{host}:3000").parse::<Device>().unwrap());
    let sources =
        [Transport::Ws, Transport::Iroh, Transport::Relay].map(|it| Server::start(it, &[]));
    let by_name = sources[0].spec.replace("127.0.0.1", "localhost");
    for source in sources.iter().map(|it| &it.spec).chain([&by_name]) {
        // Neither client's outcome is kept for the other.
        let routes = [&distant, &near, &distant].map(|client| route(source, client));
        assert_eq!(routes, [THROUGH_CLIENT, DIRECT, THROUGH_CLIENT], "{source}");
    }
    assert_eq!(route(&start("192.0.2.1:3001", &[]).spec, &distant), DIRECT);

    let listing = start("192.0.2.1:3002", &["--peers", &sources[0].spec]);
    assert_eq!(route(&sources[0].spec, &listing.connect()), DIRECT);

    let flags = ["--open", "--iroh", "--iroh-listen", "192.0.2.1:0", "--relays", "disabled"];
    let over_iroh =
        Server::from_command(&mut Server::command(Transport::Ws, &flags), Transport::Iroh);
    assert_eq!(route(&sources[0].spec, &over_iroh.connect()), THROUGH_CLIENT);
    assert_eq!(route(&sources[0].spec, &sources[1].connect()), DIRECT);
}

#[test]
fn a_distant_client_cannot_have_a_relay_looked_up_by_a_name_of_its_choice() {
    if !has_own_network() {
        return;
    }
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let source = IrohHost::new(IrohIdentity::generate().id());
    let dial = |relay: &str| {
        let source = source.clone().with_relays(relay.parse().unwrap());
        runtime.block_on(source.connect(DialRule::ForDistantClient)).map(drop)
    };
    assert_fails(dial("https://relay.test"), "neither a public one nor this server's own");
    assert_fails(dial("http://[::1]:3340"), "no direct address that may be dialled");
}
