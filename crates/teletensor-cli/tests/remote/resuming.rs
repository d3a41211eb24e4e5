//! Sessions outlive their links.

use std::time::{Duration, Instant};

use teletensor::{
    ConnectionState, ConnectionWatch, DType, Device, ErrorKind, RemoteOptions, Tensor,
};
use tensor_protocol::{
    HandshakeReply, Hello, Purpose, REPLY_LIMIT, Refusal, SessionKey, Versions, WINDOW,
};
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, eventually};

use crate::flaky::{connector, flaky};
use crate::moves::{counting, is_counting, moves};
use crate::{assert_fails, assert_works};

tensor_testkit::on_every_transport!(
    a_link_that_drops_in_a_step_an_upload_or_a_read_changes_no_bit,
    a_link_that_swallows_its_bytes_is_noticed_and_replaced,
    links_that_never_last_for_a_chunk_lose_the_session,
    after_a_restart_old_tensors_are_lost_and_a_new_connect_works,
    a_move_through_the_client_outlives_the_links_of_both_sessions,
    sigterm_refuses_new_sessions_and_lets_the_open_ones_finish,
);

/// Steps in place, an upload and a read. An op that is lost or repeated changes the result.
fn work(device: &Device) -> Vec<u32> {
    let values: Vec<f32> = (0..3 << 20).map(|i| (i % 1009) as f32).collect();
    let (large, mut sum) = (
        Tensor::from_vec(values, [3 << 20], device).unwrap(),
        Tensor::zeros([1], DType::F32, device).unwrap(),
    );
    let mut bits = Vec::new();
    for step in 0..3000 {
        sum.mul_(0.999).and_then(|()| sum.add_(step)).unwrap();
        if step % 100 == 0 {
            bits.push(sum.item::<f32>().unwrap().to_bits());
        }
    }
    bits.extend(large.add(&sum).unwrap().to_vec::<f32>().unwrap().into_iter().map(f32::to_bits));
    bits
}

fn a_link_that_drops_in_a_step_an_upload_or_a_read_changes_no_bit(transport: Transport) {
    let server = Server::start(transport, &[]);
    let mut random = fastrand::Rng::with_seed(3);
    let lengths =
        (0..).map(
            move |link| {
                if link % 4 == 0 { random.i64(2 << 20..4 << 20) } else { random.i64(0..20_000) }
            },
        );
    let device = flaky(&server, lengths, false).init().unwrap();
    assert!(work(&device) == work(&server.connect()));
    assert!(device.stats().unwrap().reconnects > 10);
}

fn a_link_that_swallows_its_bytes_is_noticed_and_replaced(transport: Transport) {
    let server = Server::start(transport, &["--keep-alive", "500ms"]);
    let device = flaky(&server, [5 << 20, 9 << 20].into_iter(), true).init().unwrap();
    assert!(work(&device) == work(&server.connect()));
    assert!(device.stats().unwrap().reconnects >= 2);
}

fn links_that_never_last_for_a_chunk_lose_the_session(transport: Transport) {
    let server = Server::start(transport, &["--grace", "3s"]);
    let [up, down] =
        [(); 2].map(|()| flaky(&server, std::iter::repeat(20_000), false).init().unwrap());
    let cause = "each link broke before a whole message had crossed";
    let upload = Tensor::from_vec(vec![7u8; 1 << 20], [1 << 20], &up);
    assert_fails(upload.and_then(|_| up.sync()), cause);
    assert_fails(counting(1 << 20, &down).to_vec::<i32>(), cause);
}

fn through(proxy: &Middlebox, server: &Server) -> RemoteOptions {
    proxy.before(&server.spec).parse::<RemoteOptions>().unwrap().new_session()
}

fn wait_for(watch: &mut ConnectionWatch, is_it: fn(&ConnectionState) -> bool) -> ConnectionState {
    let mut state = watch.state();
    while !is_it(&state) {
        assert!(!matches!(state, ConnectionState::Ended(_)), "{state:?}");
        state = watch.wait(Duration::from_secs(60)).unwrap();
    }
    state
}

#[test]
fn an_upload_goes_on_from_where_a_reset_stopped_it() {
    for transport in [Transport::Ws, Transport::Wss] {
        let server = Server::start(transport, &[]);
        let proxy = Middlebox::start(server.address(), LinkFault::ResetAfter(9_000_001));
        let device = through(&proxy, &server).init().unwrap();
        let values: Vec<i32> = (0..16 << 20).collect();
        assert!(is_counting(&Tensor::from_vec(values, [16 << 20], &device).unwrap()));
        assert!(proxy.links() >= 8 && server.status().bytes_received < 65 << 20);
    }
}

#[test]
fn keep_alives_hold_a_link_that_a_middlebox_would_close_and_find_one_that_it_swallows() {
    let server = Server::start(Transport::Ws, &["--keep-alive", "500ms"]);
    let quiet = Server::start(Transport::Ws, &["--keep-alive", "1h"]);
    let [proxy, control] = [&server, &quiet]
        .map(|it| Middlebox::start(it.address(), LinkFault::ResetIdle(Duration::from_secs(2))));
    let (device, unkept) =
        (through(&proxy, &server).init().unwrap(), through(&control, &quiet).init().unwrap());
    eventually("the link without keep-alives was closed twice", || control.links() > 2);
    assert_eq!(proxy.links(), 1);
    proxy.swallow();
    [&device, &unkept].into_iter().for_each(assert_works);
    assert!(proxy.links() > 1);
}

#[test]
fn a_program_watches_its_link_go_and_come_and_past_the_grace_period_loses_its_session() {
    let server = Server::start(Transport::Ws, &["--grace", "1s", "--max-grace", "2min"]);
    let proxy = Middlebox::start(server.address(), LinkFault::None);
    let (brief, patient) = (
        through(&proxy, &server).init().unwrap(),
        through(&proxy, &server).grace(Duration::MAX).init().unwrap(),
    );
    let [lost, kept] = [&brief, &patient].map(|device| counting(1000, device));
    assert!(is_counting(&lost) && is_counting(&kept));
    let mut watch = patient.watch_connection().unwrap().unwrap();
    assert_eq!(watch.state(), ConnectionState::Connected);

    proxy.set_down(true);
    wait_for(&mut watch, |state| matches!(state, ConnectionState::Reconnecting { .. }));
    assert_fails(lost.to_vec::<i32>(), "session lost");
    assert_eq!(lost.neg().unwrap_err().kind(), ErrorKind::SessionLost);
    eventually("the server has lost both links", || {
        server.status().session_list.iter().all(|session| !session.connected)
    });
    proxy.set_down(false);
    wait_for(&mut watch, |state| *state == ConnectionState::Connected);
    assert!(is_counting(&kept));
    assert_works(&through(&proxy, &server).init().unwrap());

    // A clean close does not wait for the grace period.
    drop((kept, patient));
    wait_for(&mut watch, |state| matches!(state, ConnectionState::Ended(_)));
    eventually("only the lost session is kept", || server.status().sessions == 1);
    assert!(Device::cpu().watch_connection().unwrap().is_none());
}

fn after_a_restart_old_tensors_are_lost_and_a_new_connect_works(transport: Transport) {
    let mut server = Server::start(transport, &["--keep-alive", "1s"]);
    let x = Tensor::ones([2], DType::U8, &server.options().init().unwrap()).unwrap();
    server.restart();
    assert_fails(x.to_vec::<u8>(), "session lost: the server no longer knows it");
    assert_eq!(x.neg().unwrap_err().kind(), ErrorKind::SessionLost);
    assert_works(&server.options().init().unwrap());
}

/// Sends one handshake, and keeps the link.
pub fn greet(
    server: &Server,
    token: &str,
    purpose: Purpose,
) -> (tensor_comm::Link, HandshakeReply) {
    try_greet(server, token, purpose).unwrap()
}

fn try_greet(
    server: &Server,
    token: &str,
    purpose: Purpose,
) -> Option<(tensor_comm::Link, HandshakeReply)> {
    let (opening, (sender, answer)) =
        (connector(server).connect(tensor_comm::DialRule::Any), std::sync::mpsc::channel());
    let hello = Hello { credential: Some(token.into()), purpose };
    let shake = async move {
        let mut link = opening.await.unwrap();
        link.send(hello.encode(Versions::OURS)).await.unwrap();
        let Ok(frame) = link.receive(REPLY_LIMIT).await else { return };
        let reply = HandshakeReply::decode(&frame).unwrap();
        sender.send((link, reply)).ok().unwrap();
    };
    tensor_platform::spawn(shake).unwrap();
    answer.recv().ok()
}

pub fn new_session(grace: Option<Duration>) -> Purpose {
    Purpose::Session { device: 0, window: WINDOW, grace, label: String::new() }
}

#[test]
fn only_its_key_and_its_token_together_resume_a_session_and_its_grace_is_capped() {
    let tokens = crate::file_with("ada one\nbob two\n");
    let server = Server::start(
        Transport::Ws,
        &["--token-file", tokens.to_str().unwrap(), "--max-grace", "90 s"],
    );
    let (_link, HandshakeReply::Welcome { key, limits, .. }) =
        greet(&server, "one", new_session(Some(Duration::MAX)))
    else {
        panic!()
    };
    assert_eq!(limits.grace, Duration::from_secs(90));
    let resume =
        |token, key| greet(&server, token, Purpose::Resume { key, attempt: 1, received: 0 }).1;
    for (token, key) in [("one", SessionKey([0; 16])), ("two", key), ("", key)] {
        assert!(matches!(
            resume(token, key),
            HandshakeReply::Refused { refusal: Refusal::Failed { .. } }
        ));
    }
    assert_eq!(resume("one", key), HandshakeReply::Resumed { received: 0 });

    // An attempt that was overtaken by a later one gets no answer, and displaces no link.
    let (_latest, _) = greet(&server, "one", Purpose::Resume { key, attempt: 3, received: 0 });
    assert!(try_greet(&server, "one", Purpose::Resume { key, attempt: 2, received: 0 }).is_none());
    assert!(server.options().credential("one").host().status().unwrap().session_list[0].connected);
}

#[test]
fn a_move_between_servers_goes_on_over_a_new_link() {
    let [source, destination] = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let proxy = Middlebox::start(source.address(), LinkFault::ResetAfter(9_000_001));
    let to = destination.connect();
    assert!(is_counting(
        &counting(10 << 20, &through(&proxy, &source).init().unwrap()).to_device(&to).unwrap()
    ));
    assert!(moves(&to) == [0, 1, 0] && proxy.links() > 4);
}

fn a_move_through_the_client_outlives_the_links_of_both_sessions(transport: Transport) {
    let servers = [(); 2].map(|()| Server::start(transport, &["--peers", "none"]));
    let [from, to] =
        servers.each_ref().map(|it| flaky(it, std::iter::repeat(5 << 20), false).init().unwrap());
    assert!(is_counting(&counting(4 << 20, &from).to_device(&to).unwrap()));
    assert!(
        moves(&to) == [0, 0, 1] && [from, to].iter().all(|it| it.stats().unwrap().reconnects >= 3)
    );
}

fn sigterm_refuses_new_sessions_and_lets_the_open_ones_finish(transport: Transport) {
    let mut server = Server::start(transport, &["--drain", "10min"]);
    let device = flaky(&server, [3 << 20].into_iter(), false).init().unwrap();
    let mut watch = device.watch_connection().unwrap().unwrap();
    server.signal("TERM");
    let state = wait_for(&mut watch, |state| matches!(state, ConnectionState::Draining { .. }));
    let ConnectionState::Draining { deadline, .. } = state else { panic!() };
    assert!((500..=600).contains(&(deadline - Instant::now()).as_secs()));
    assert_fails(server.options().init(), "shutting down");
    // A session that is open may still change its link.
    work(&device);
    assert_eq!((device.stats().unwrap().reconnects, watch.state()), (1, state));
    drop(device);
    assert!(server.wait().success());
}

#[test]
fn a_drain_ends_at_its_deadline_or_at_a_second_signal() {
    for (drain, second) in [("300ms", None), ("1h", Some("TERM")), ("1h", Some("INT"))] {
        let mut server = Server::start(Transport::Ws, &["--drain", drain]);
        let device = server.connect();
        let mut watch = device.watch_connection().unwrap().unwrap();
        server.signal("TERM");
        wait_for(&mut watch, |state| *state != ConnectionState::Connected);
        second.into_iter().for_each(|signal| server.signal(signal));
        assert!(server.wait().success());
        assert_eq!(device.sync().unwrap_err().kind(), ErrorKind::EndedByOperator);
        assert_fails(device.sync(), "session lost: the server was shut down");
    }
}
