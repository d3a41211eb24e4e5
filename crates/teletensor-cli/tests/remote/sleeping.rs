//! A session whose client sleeps is kept until its room is needed.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use teletensor::{DType, Device, RemoteOptions, Tensor, WeightData};
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, clean_command, eventually};

use crate::assert_fails;
use crate::moves::{counting, is_counting};
use crate::shares::{connect_as, kibibytes, shared_server};

fn wait_for_evictable(server: &Server, count: usize) {
    eventually("it is past its grace period", || {
        server.log().matches("past its grace period").count() >= count
    });
}

/// The client that the next tests suspend. It reads its tensor once its standard input ends.
#[test]
#[ignore = "a helper process, and no test by itself"]
fn suspended_client() {
    let Ok(spec) = std::env::var("SUSPENDED_CLIENT") else { return };
    let device = spec.parse().unwrap();
    let x = counting(10 << 20, &device);
    assert!(is_counting(&x));
    println!("said: holding");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    println!("said: {:?}", x.max().and_then(|it| it.item::<i32>()));
}

struct Client {
    process: std::process::Child,
    said: std::io::Lines<BufReader<std::process::ChildStdout>>,
}

impl Client {
    fn start(spec: &str) -> Self {
        let mut command = clean_command(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "suspended_client"])
            .env("SUSPENDED_CLIENT", spec);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut client = Self { process, said };
        client.hear();
        client
    }

    fn hear(&mut self) -> String {
        self.said.find_map(|line| Some(line.unwrap().split_once("said: ")?.1.to_owned())).unwrap()
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(clean_command("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Lets it go on, and gives the result of its read.
    fn wake(mut self) -> String {
        self.signal("CONT");
        self.process.stdin = None;
        self.hear()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn a_client_that_is_suspended_past_the_grace_period_finds_its_tensors() {
    for transport in [Transport::Ws, Transport::Iroh] {
        let server = Server::start(transport, &["--grace", "0s", "--keep-alive", "300ms"]);
        let client = Client::start(&server.spec);
        let before = server.log().matches("past its grace period").count();
        client.signal("STOP");
        wait_for_evictable(&server, before + 1);
        assert_eq!(client.wake(), "Ok(10485759)");
    }
}

#[test]
fn the_time_that_a_reconnecting_client_is_suspended_does_not_count() {
    let server = Server::start(Transport::Ws, &["--grace", "4s"]);
    let proxy = Middlebox::start(server.address(), LinkFault::None);
    let client = Client::start(&proxy.before(&server.spec));
    proxy.set_down(true);
    eventually("an attempt has failed", || proxy.refused() > 1);
    client.signal("STOP");
    wait_for_evictable(&server, 1);
    // The network is not back yet when it wakes.
    let refused = proxy.refused();
    client.signal("CONT");
    eventually("it goes on trying", || proxy.refused() > refused + 1);
    proxy.set_down(false);
    assert_eq!(client.wake(), "Ok(10485759)");
}

#[test]
fn a_client_whose_memory_was_needed_is_told_so() {
    let flags = ["--grace", "0s", "--keep-alive", "300ms", "--memory-limit", "128MiB"];
    let server = Server::start(Transport::Ws, &flags);
    let client = Client::start(&server.spec);
    let before = server.log().matches("past its grace period").count();
    client.signal("STOP");
    wait_for_evictable(&server, before + 1);
    kibibytes(100 << 10, &server.connect()).unwrap();
    assert!(client.wake().contains("the grace period, and the server needed its memory"));
}

/// Leaves a session of `token` with so many MiB, whose link is cut, and gives it no grace period.
fn abandon(server: &Server, token: &str, label: &str, mebibytes: usize) {
    let before = server.log().matches("past its grace period").count();
    let proxy = Middlebox::start(server.address(), LinkFault::None);
    let options: RemoteOptions = proxy.before(&server.spec).parse().unwrap();
    let device = options.credential(token).label(label).grace(Duration::ZERO).init().unwrap();
    let _held = kibibytes(mebibytes << 10, &device).unwrap();
    proxy.set_down(true);
    wait_for_evictable(server, before + 1);
}

fn disconnected(server: &Server) -> Vec<String> {
    let sessions = server.status().session_list.into_iter();
    sessions.filter(|it| !it.connected).map(|it| it.label).collect()
}

#[test]
fn an_op_takes_the_memory_of_the_oldest_evictable_sessions_and_of_no_more_than_it_needs() {
    let server = shared_server(&["--memory-limit", "256MiB"]);
    for (label, size) in [("tiny", 1), ("old", 70), ("middle", 70), ("new", 70)] {
        abandon(&server, "ada", label, size);
    }
    let bob = connect_as(&server, "bob").unwrap();
    assert!(bob.memory().unwrap().available() > 230 << 20);
    assert_fails(kibibytes(250 << 10, &bob), "out of memory");
    assert_eq!(disconnected(&server), ["tiny", "old", "middle", "new"]);
    let _first = kibibytes(70 << 10, &bob).unwrap();
    assert_eq!(disconnected(&server), ["tiny", "middle", "new"]);
    let _second = kibibytes(140 << 10, &bob).unwrap();
    assert_eq!(disconnected(&server), ["tiny"]);
}

#[test]
fn an_evictable_session_is_not_ended_for_weights_that_another_session_holds_too() {
    let server = shared_server(&["--memory-limit", "256MiB"]);
    let weight = [WeightData::new([100 << 20], DType::U8, |_, _| Ok(())).unwrap()];
    let load = |device: &Device| {
        let loaded = Tensor::from_weights(&weight, DType::U8, device).unwrap();
        device.sync().map(|()| loaded).unwrap()
    };
    let proxy = Middlebox::start(server.address(), LinkFault::None);
    let options: RemoteOptions = proxy.before(&server.spec).parse().unwrap();
    let options = options.credential("ada").label("asleep").grace(Duration::ZERO);
    let _asleep = load(&options.init().unwrap());
    let awake = load(&connect_as(&server, "ada").unwrap());
    proxy.set_down(true);
    wait_for_evictable(&server, 1);

    let bob = connect_as(&server, "bob").unwrap();
    assert!(bob.memory().unwrap().available() < 156 << 20);
    assert_fails(kibibytes(200 << 10, &bob), "out of memory");
    assert_eq!(disconnected(&server), ["asleep"]);
    drop(awake);
    eventually("only the evictable session holds them", || {
        bob.memory().unwrap().available() > 230 << 20
    });
    kibibytes(200 << 10, &bob).unwrap();
    assert!(disconnected(&server).is_empty());
}

#[test]
fn a_tokens_limit_takes_only_its_own_evictable_sessions_and_none_within_the_grace_period() {
    let server = shared_server(&["--token-memory-limit", "64MiB"]);
    abandon(&server, "bob", "bob's", 40);
    abandon(&server, "ada", "ada's", 40);
    let proxy = Middlebox::start(server.address(), LinkFault::None);
    let options: RemoteOptions = proxy.before(&server.spec).parse().unwrap();
    let cut = options.credential("ada").label("cut").init().unwrap();
    let held = kibibytes(40 << 10, &cut).unwrap();
    assert_eq!(disconnected(&server), ["bob's"]);

    proxy.set_down(true);
    eventually("its link is down", || disconnected(&server) == ["bob's", "cut"]);
    assert_fails(kibibytes(40 << 10, &connect_as(&server, "ada").unwrap()), "of the token's");
    proxy.set_down(false);
    assert_eq!(held.min().unwrap().item::<u8>(), Ok(1));
}

#[test]
fn sessions_that_need_memory_at_once_all_get_it() {
    let server = Server::start(Transport::Ws, &["--memory-limit", "256MiB"]);
    let devices = [(); 6].map(|()| server.connect());
    (0..3).for_each(|_| abandon(&server, "", "", 70));
    let fill = |device: &Device| Tensor::arange(0, 8 << 20, 1, DType::I32, device).unwrap();
    let held = devices.each_ref().map(fill);
    assert!(held.iter().all(|x| x.max().unwrap().item::<i32>() == Ok((8 << 20) - 1)));
}

#[test]
fn a_connect_takes_the_slot_of_the_oldest_evictable_session() {
    let server = Server::start(Transport::Ws, &["--max-sessions", "3"]);
    ["old", "new"].into_iter().for_each(|label| abandon(&server, "", label, 0));
    let _first = server.connect();
    assert_eq!(disconnected(&server), ["old", "new"]);
    let _second = server.connect();
    assert_eq!(disconnected(&server), ["new"]);
    let _third = server.connect();
    assert_fails(server.options().new_session().init(), "is full");
}

#[test]
fn an_evictable_session_is_freed_at_the_longest_grace_period_and_holds_up_no_drain() {
    let brief = Server::start(Transport::Ws, &["--max-grace", "500ms"]);
    abandon(&brief, "", "", 1);
    eventually("it is freed", || brief.status().sessions == 0);

    let mut server = Server::start(Transport::Ws, &["--drain", "1h"]);
    abandon(&server, "", "", 1);
    server.signal("TERM");
    assert!(server.wait().success());
}
