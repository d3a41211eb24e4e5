//! A server without tokens lets in its own user, and nobody else.

use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use teletensor::transport::memory;
use teletensor::{
    DType, Device, ErrorKind, IrohIdentity, IrohRelays, IrohTransport, RemoteHost, RemoteOptions,
    RemoteServer, RpcOptions, Tensor, WeightData, Workers,
};
use tensor_testkit::{DelayProxy, Server, Transport, error_line, eventually};

use crate::moves::{counting, is_counting, moves};
use crate::users::{Recorder, User, assert_let_in, assert_refused, set_mode};
use crate::{assert_fails, assert_works};

/// The folder of the store in which the first release keeps the weights of a server without tokens.
const NAMELESS_USER: &str = "anyone-d2bcc784955803c3187c4606";

#[test]
fn the_command_lets_in_its_own_user_and_whoever_has_the_printed_token() {
    for transport in [Transport::Ws, Transport::Wss, Transport::Iroh] {
        let owner = User::new();
        let mut server = owner.serve(transport, &[]);
        let spec = server.spec.clone();
        assert_let_in(owner.visit(&spec));
        // A token for some other server is no hindrance.
        let mut status = owner.teletensor(&["status"]);
        status.env("TELETENSOR_DEVICE", &spec).env("TELETENSOR_TOKEN", "for-elsewhere");
        assert_let_in(status.output().unwrap());

        assert_refused(owner.visit_by_stranger(&spec));
        assert_refused(User::new().visit(&spec));
        assert_fails(server.options().credential("").init(), "did not let this client in");
        let token = server.printed_token.clone().unwrap();
        assert_works(&server.options().credential(&*token).init().unwrap());
        assert!(!server.log().contains(&token) && !owner.token_files().is_empty());

        server.signal("INT");
        assert!(server.wait().success());
        assert!(owner.token_files().is_empty());
    }
}

#[test]
fn the_library_lets_in_its_own_user_on_each_transport_unless_it_is_open() {
    let iroh = IrohTransport::new(IrohIdentity::generate()).with_relays(IrohRelays::Disabled);
    let (connector, listener) = memory::transport();
    let on_loopback = || RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0");
    let server = on_loopback().with_iroh(iroh.with_address(([127, 0, 0, 1], 0).into()));
    let server = server.with_listener(listener).start().unwrap();
    let token = str::from_utf8(server.token().unwrap().expose()).unwrap();
    assert_works(&Device::remote_options(&RemoteHost::custom("own", connector)).init().unwrap());
    assert_eq!(server.device_strings().len(), 2);
    for spec in server.device_strings() {
        assert_works(&spec.parse().unwrap());
        let other = User::new();
        assert_refused(other.visit_by_stranger(spec));
        let mut told = other.teletensor(&["devices", spec]);
        assert_let_in(told.env("TELETENSOR_TOKEN", token).output().unwrap());
    }
    let file = server.token_file().unwrap();
    drop(server);
    assert!(!file.exists());

    let open = on_loopback().open_to_anyone().start().unwrap();
    assert_let_in(User::new().visit_by_stranger(&open.device_strings()[0]));
    assert_eq!(open.token(), None);
}

#[test]
fn a_proxy_on_loopback_opens_the_server_to_nobody() {
    let owner = User::new();
    let server = owner.serve(Transport::Ws, &[]);
    let proxy = DelayProxy::start(server.address(), Duration::ZERO).unwrap();
    let spec = format!("ws://{}", proxy.address);
    assert_refused(owner.visit_by_stranger(&spec));
    assert_refused(owner.visit(&spec));
    let tunnelled = spec.parse::<RemoteOptions>().unwrap();
    assert_works(&tunnelled.credential(server.printed_token.clone().unwrap()).init().unwrap());
}

#[test]
fn a_token_goes_to_its_own_server_under_any_name_and_to_no_other() {
    let owner = User::new();
    let [first, second] = [(); 2].map(|()| owner.serve(Transport::Ws, &[]));
    let port = first.address().rsplit(':').next().unwrap();
    for host in ["127.0.0.1", "localhost", "0.0.0.0"] {
        assert_let_in(owner.visit(&format!("ws://{host}:{port}")));
    }
    assert_let_in(owner.visit(&second.spec));
    assert_fails(
        second.options().credential(first.printed_token.clone().unwrap()).init(),
        "did not let",
    );

    let neighbour = Recorder::at(&format!("127.0.0.2:{port}"));
    assert_refused(owner.visit(&format!("ws://{}", neighbour.address)));
    assert_eq!(neighbour.shown(), [None]);
}

#[test]
fn the_token_of_a_crashed_server_is_never_sent_and_is_cleared_away() {
    let owner = User::new();
    // No other test takes ports of this address.
    let start = || owner.serve(Transport::Ws, &["--listen", "127.0.0.3:0"]);
    let address = start().address().to_owned();
    let successor = Recorder::at(&address);
    assert_eq!(owner.token_files().len(), 1);
    let mut client = owner.teletensor(&["devices", &format!("ws://{address}")]);
    assert_refused(client.env("TELETENSOR_TOKEN", "for-the-successor").output().unwrap());
    assert_eq!(successor.shown(), [Some("for-the-successor".into())]);
    assert!(owner.token_files().is_empty());

    drop(start());
    let _next = start();
    assert_eq!(owner.token_files().len(), 1);
}

#[test]
fn a_link_that_was_dialled_before_the_server_started_does_not_get_its_token() {
    let owner = User::new();
    let earlier = TcpListener::bind("127.0.0.4:0").unwrap();
    let address = earlier.local_addr().unwrap().to_string();
    let mut client = owner.teletensor(&["devices", &format!("ws://{address}")]);
    let client = client.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (held, _) = earlier.accept().unwrap();
    drop(earlier);
    // A process that another test is starting has a copy of the socket for a moment.
    eventually("the port is free", || TcpListener::bind(&address).is_ok());
    eventually("it is not held by a copy", || TcpStream::connect(&address).is_err());

    let _server = owner.serve(Transport::Ws, &["--listen", &address]);
    let recorder = Recorder::at("127.0.0.1:0");
    let onward = TcpStream::connect(&recorder.address).unwrap();
    for (from, to) in [(&held, &onward), (&onward, &held)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    }
    assert_let_in(client.wait_with_output().unwrap());
    assert_eq!(recorder.shown(), []);
}

#[test]
fn a_home_that_cannot_be_written_or_that_only_the_server_is_given_needs_no_set_up() {
    let owner = User::new();
    let data = owner.home().join("data");
    let mut command = owner.runs(Server::command(Transport::Ws, &[]));
    let server = Server::from_command(command.env("TELETENSOR_HOME", &data), Transport::Ws);
    assert_let_in(owner.visit(&server.spec));
    let mut alike = owner.teletensor(&["devices", &server.spec]);
    assert_let_in(alike.env("TELETENSOR_HOME", &data).output().unwrap());

    // Not even root can make a folder in a file.
    let homeless = User::new();
    std::fs::write(homeless.home().join(".config"), "").unwrap();
    let server = homeless.serve(Transport::Ws, &["--no-store"]);
    assert_let_in(homeless.visit(&server.spec));
    assert_refused(homeless.visit_by_stranger(&server.spec));

    // A folder that others can write is not used, and the printed token still serves.
    let mut entries = homeless.home().read_dir().unwrap().map(|it| it.unwrap().path());
    set_mode(&entries.find(|path| path.is_dir()).unwrap(), 0o777);
    let mut server = homeless.serve(Transport::Ws, &["--no-store"]);
    assert_refused(homeless.visit(&server.spec));
    assert!(server.log().contains("need TELETENSOR_TOKEN"));
    server.token = server.printed_token.clone();
    assert_works(&server.connect());
}

#[test]
fn a_log_that_others_may_read_gets_the_name_of_a_token_file_and_no_token() {
    let owner = User::new();
    let log = owner.home().join("serve.log");
    for (variable, mode, has_token) in [
        ("JOURNAL_STREAM", 0o600, false),
        ("SLURM_JOB_ID", 0o600, false),
        ("OTHER", 0o644, false),
        ("OTHER", 0o600, true),
    ] {
        let file = std::fs::File::create(&log).unwrap();
        set_mode(&log, mode);
        let mut command = owner.runs(Server::command(Transport::Ws, &[]));
        let mut server =
            command.env(variable, "1").stdout(file).stderr(Stdio::null()).spawn().unwrap();
        let said = || std::fs::read_to_string(&log).unwrap();
        eventually("it is ready", || said().ends_with('\n'));

        let file = owner.token_files().remove(0);
        let token = std::fs::read_to_string(&file).unwrap().lines().nth(1).unwrap().to_owned();
        let said = said();
        let spec = said.lines().next().unwrap().strip_prefix("TELETENSOR_DEVICE=").unwrap();
        let mut client = User::new().teletensor(&["devices", spec]);
        let visit = client.env("TELETENSOR_TOKEN_FILE", &file).output().unwrap();
        server.kill().and_then(|()| server.wait()).unwrap();

        assert_let_in(visit);
        assert_eq!(said.contains(&token), has_token, "{variable} {mode:o}: {said}");
        assert_eq!(said.contains(file.to_str().unwrap()), !has_token, "{said}");
    }
}

#[test]
fn the_owner_keeps_the_weights_of_a_server_without_tokens_across_restarts() {
    let owner = User::new();
    let fill = |_: u64, out: &mut [u8]| {
        out.fill(7);
        Ok(())
    };
    let weight = [WeightData::new([1 << 20], DType::U8, fill).unwrap()];
    let mib_sent = |arguments: &[&str]| {
        let mut server = owner.serve(Transport::Ws, arguments);
        server.token = server.printed_token.clone();
        let device = server.connect();
        let loaded = Tensor::from_weights(&weight, DType::U8, &device).unwrap();
        assert!(loaded.to_vec::<u8>().unwrap() == [7; 1 << 20]);
        device.stats().unwrap().bytes_sent >> 20
    };
    assert_eq!([mib_sent(&[]), mib_sent(&[]), mib_sent(&["--open"])], [1, 0, 0]);
    let cache = owner.home().join(".local/share/teletensor/store/cache");
    let folders = Vec::from_iter(cache.read_dir().unwrap().map(|it| it.unwrap().file_name()));
    assert_eq!(folders, [NAMELESS_USER]);
}

/// A server of the user that runs the tests, with its keys and its store in `home`.
fn own_server(home: &User, arguments: &[&str]) -> Server {
    let mut command = Server::command(Transport::Ws, arguments);
    Server::from_command(command.env("TELETENSOR_HOME", home.home()), Transport::Ws)
}

#[test]
fn the_owner_names_workers_moves_tensors_and_ends_sessions() {
    let home = User::new();
    let folder = home.home().join("workers");
    let folder = folder.to_str().unwrap();
    let servers =
        ["left", "right"].map(|it| own_server(&home, &["--name", it, "--announce", folder]));
    let mut options = RpcOptions::default();
    let workers =
        Workers::init(options.set_init_method(&format!("file://{folder}")).unwrap()).unwrap();
    let [left, right] = ["left", "right"].map(|name| workers.device(name, "cpu").unwrap());
    assert!(is_counting(&counting(1000, &left).to_device(&right).unwrap()));
    assert_eq!(moves(&right), [0, 1, 0]);

    let session = &servers[0].status().session_list[0];
    assert_eq!(session.token_name, "owner");
    servers[0].host().admin().kill_session(session.id).unwrap();
    assert_eq!(left.sync().unwrap_err().kind(), ErrorKind::EndedByOperator);
}

#[test]
fn the_owner_measures_the_link_and_is_told_how_to_add_users() {
    let owner = User::new();
    let server = owner.serve(Transport::Ws, &["--memory-limit", "1MiB"]);
    assert_let_in(owner.teletensor(&["doctor", &server.spec]).output().unwrap());
    let mut add = owner.teletensor(&["token", "add", "ada", "--server", &server.spec]);
    assert!(error_line(&add.output().unwrap()).contains("--saved-tokens"));

    let saved = owner.home().join("tokens.json");
    let server = owner.serve(Transport::Ws, &["--saved-tokens", saved.to_str().unwrap()]);
    let mut add = owner.teletensor(&["token", "add", "ada", "--server", &server.spec]);
    let ada = String::from_utf8(add.output().unwrap().stdout).unwrap();
    assert_works(&server.options().credential(ada.trim()).init().unwrap());
    // Where there are several tokens, the one that a client is given counts.
    assert!(
        error_line(&add.env("TELETENSOR_TOKEN", ada).output().unwrap()).contains("only an admin")
    );
}

#[test]
fn a_session_resumes_and_a_client_finds_the_token_of_the_next_run() {
    let home = User::new();
    let server = own_server(&home, &["--listen", "127.0.0.5:0", "--keep-alive", "50ms"]);
    let (options, address) = (server.options(), server.address().to_owned());
    let device = server.connect();
    let mut watch = device.watch_connection().unwrap().unwrap();
    server.signal("STOP");
    watch.wait(Duration::from_secs(60)).expect("the client gives the link up");
    server.signal("CONT");
    assert_works(&device);
    assert!(device.stats().unwrap().reconnects > 0);

    drop(server);
    let _next = own_server(&home, &["--listen", &address]);
    assert_works(&options.new_session().init().unwrap());
}
