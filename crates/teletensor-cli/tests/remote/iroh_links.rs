//! What is particular to Iroh: identities, tickets, paths and the application's own endpoint.

use std::net::Ipv4Addr;
use std::time::Duration;

use iroh::protocol::Router;
use teletensor::{
    ConnectError, Device, Endpoint, IROH_ALPN, IrohHost, IrohIdentity, IrohRelays, RemoteHost,
    RemoteServer,
};
use tensor_comm::iroh::{Sockets, bind};
use tensor_testkit::{Server, Transport, error_line, relay_url};

use crate::command::printed;
use crate::{assert_fails, assert_works, file_with};

async fn loopback_endpoint(identity: Option<&IrohIdentity>) -> Endpoint {
    let sockets = Sockets::At(vec![(Ipv4Addr::LOCALHOST, 0).into()]);
    bind(identity.map(IrohIdentity::secret_key), &sockets, &IrohRelays::Disabled).await.unwrap()
}

fn connect(host: impl Into<IrohHost>) -> Result<Device, ConnectError> {
    Device::remote_options(&RemoteHost::iroh(host)).init()
}

#[test]
fn one_process_serves_both_transports_and_its_ticket_outlives_a_restart() {
    for transport in [Transport::Iroh, Transport::Relay] {
        let folder = tempfile::tempdir().unwrap();
        let key = folder.path().join("keys/server.key");
        let start = || Server::start(transport, &["--identity", key.to_str().unwrap()]);
        let ticket = start().spec.clone();
        let server = start();
        let devices = [&ticket, &server.printed[0]].map(|spec| spec.parse::<Device>().unwrap());
        devices.iter().for_each(assert_works);
        assert!(server.printed[0].starts_with("ws://") && server.status().sessions == 2);
    }
}

#[test]
fn servers_of_one_home_keep_their_own_keys_whichever_starts_first() {
    let home = tempfile::tempdir().unwrap();
    let start = |name| {
        let mut command = Server::command(
            Transport::Iroh,
            &["--name", name, "--announce", home.path().to_str().unwrap()],
        );
        Server::from_command(command.env("TELETENSOR_HOME", home.path()), Transport::Iroh)
    };
    let tickets = ["p", "q", "q"].map(start).map(|server| server.spec.clone());
    assert!(tickets[0] != tickets[1] && tickets[1] != tickets[2]);
    assert_eq!(start("q").spec, tickets[1]);
}

#[test]
fn an_id_is_reached_by_the_relays_that_are_given_and_without_any_has_no_address() {
    let server = Server::start(Transport::Relay, &[]);
    let by_id = IrohHost::new(server.spec.parse::<IrohHost>().unwrap().id());
    assert_works(&connect(by_id.clone().with_relays(relay_url().parse().unwrap())).unwrap());
    let nowhere = connect(by_id.with_relays(IrohRelays::Disabled));
    assert!(matches!(nowhere, Err(ConnectError::NoAddress { .. })), "{nowhere:?}");
}

#[test]
fn the_direct_path_is_taken_beside_a_relay_and_doctor_shows_which() {
    let both = ["--iroh", "--iroh-listen", "127.0.0.1:0", "--relays", relay_url(), "--open"];
    let (home, mut command) = (tempfile::tempdir().unwrap(), Server::command(Transport::Ws, &both));
    let both = Server::from_command(command.env("TELETENSOR_HOME", home.path()), Transport::Iroh);
    for spec in &both.printed {
        let report = printed(&["doctor", spec]);
        for words in [
            "path        direct, to 127.0.0.1:",
            "round trip",
            "upload",
            "download",
            "limits this link",
        ] {
            assert!(report.contains(words), "{report}");
        }
    }
    let relayed = Server::start(Transport::Relay, &[]);
    let report = printed(&["doctor", &relayed.spec]);
    assert!(
        report.contains(&format!("relayed, through {}", relay_url()))
            && report.contains("The relay limits"),
        "{report}"
    );
}

#[test]
fn a_server_joins_the_router_of_an_application_and_a_client_dials_from_its_endpoint() {
    let (runtime, identity) = (tokio::runtime::Runtime::new().unwrap(), IrohIdentity::generate());
    let mut server = RemoteServer::new([Device::cpu()]);
    let protocol = server.iroh_protocol();
    let router = runtime.block_on(async {
        Router::builder(loopback_endpoint(Some(&identity)).await)
            .accept(IROH_ALPN, protocol)
            .spawn()
    });
    let (server, own) = (server.start().unwrap(), runtime.block_on(loopback_endpoint(None)));
    assert_eq!(server.local_addr(), None);

    // The server does not know this endpoint, so it cannot leave its token under its id.
    let refusal = connect(router.endpoint().addr()).unwrap_err();
    assert!(refusal.to_string().contains("did not let this client in"), "{refusal}");
    let connect = |host: IrohHost| {
        let token = server.token().unwrap().clone();
        Device::remote_options(&RemoteHost::iroh(host)).credential(token).init()
    };
    assert_works(&connect(router.endpoint().addr().into()).unwrap());
    let direct =
        IrohHost::new(identity.id()).with_direct_address(router.endpoint().bound_sockets()[0]);
    let device = connect(direct.with_endpoint(own.clone())).unwrap();
    assert_works(&device);
    let peer = format!("iroh:{}", own.id().fmt_short());
    assert!(server.status().session_list.iter().any(|session| session.peer == peer));
}

#[test]
fn an_endpoint_on_a_current_thread_runtime_fails_a_blocking_call_and_serves_an_async_one() {
    let server = Server::start(Transport::Iroh, &["--keep-alive", "1s", "--grace", "1s"]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let host =
            server.spec.parse::<IrohHost>().unwrap().with_endpoint(loopback_endpoint(None).await);
        let options = Device::remote_options(&RemoteHost::iroh(host));
        assert_fails(
            options.clone().connect_timeout(Duration::from_millis(300)).init(),
            "current-thread runtime",
        );
        let device = options.init_async().await.unwrap();
        device.sync_async().await.unwrap();
        // Nothing moves while this blocks, so the session finds its link silent.
        assert_fails(device.sync(), "current-thread runtime");
    });
}

#[test]
fn a_damaged_key_file_is_named_and_never_overwritten() {
    let key = "07".repeat(32);
    let id = IrohIdentity::load_or_create(file_with(format!("teletensor-iroh-key 1 {key}\n")))
        .unwrap()
        .id();
    assert_eq!(id, iroh::SecretKey::from_bytes(&[7; 32]).public());
    let cut = format!("teletensor-iroh-key 1 {}", &key[1..]);
    for (text, words) in [
        ("", "not one line"),
        (&*cut, "64 hexadecimal"),
        ("teletensor-iroh-key 2 x", "newer release"),
        ("\0", "not text"),
    ] {
        let path = file_with(text);
        let line = error_line(
            &Server::command(Transport::Iroh, &["--identity", path.to_str().unwrap()])
                .output()
                .unwrap(),
        );
        assert!(line.contains(words) && line.contains(path.to_str().unwrap()), "{line}");
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn a_mistyped_ticket_says_what_is_wrong_and_where() {
    let ticket = IrohHost::new(IrohIdentity::generate().id())
        .with_direct_address((Ipv4Addr::LOCALHOST, 1).into())
        .to_string();
    assert_fails(ticket[..ticket.len() - 5].parse::<Device>(), "cut short or mistyped");
    assert_fails(
        format!("{}0{}", &ticket[..20], &ticket[21..]).parse::<Device>(),
        "character 14 of the ticket, '0'",
    );
    let server = Server::start(Transport::Iroh, &[]);
    let mut address = server.spec["iroh://".len()..]
        .parse::<iroh_tickets::endpoint::EndpointTicket>()
        .unwrap()
        .endpoint_addr()
        .clone();
    address.id = IrohIdentity::generate().id();
    assert_fails(connect(address), "has another key, so the ticket is mistyped");
    assert_fails("iroh://box".parse::<Device>(), "a ticket starts with");
}
