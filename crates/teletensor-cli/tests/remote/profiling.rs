//! Profiles, and the word to a program that stalls.

use std::time::Duration;

use serde_json::Value;
use teletensor::{DType, Profile, Tensor};
use tensor_testkit::{Server, Transport, clean_command};

use crate::{assert_fails, assert_works};

const TRIP: Duration = Duration::from_millis(30);

fn events(profile: &Profile) -> Vec<Value> {
    let mut trace = Vec::new();
    profile.write_trace(&mut trace).unwrap();
    serde_json::from_slice::<Value>(&trace).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn a_profile_has_the_client_the_wire_and_each_kernel_on_one_time_line() {
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect_far(TRIP).unwrap();
    let x = Tensor::ones([8, 8], DType::F32, &device).unwrap();
    let step = |_| x.matmul(&x).unwrap().sum().unwrap().item::<f32>().unwrap();
    let (sum, profile) = device.profile(|| (0..5).map(step).sum::<f32>()).unwrap();
    assert_eq!(sum, 5.0 * 512.0);

    let events = events(&profile);
    let times = |name: &str, phase: &str| -> Vec<f64> {
        let named = events.iter().filter(|it| it["name"] == name && it["ph"] == phase);
        named.map(|it| it["ts"].as_f64().unwrap()).collect()
    };
    let order = [("matmul", "X"), ("sum", "X"), ("read", "X"), ("wire: answer", "b")];
    let order = order.map(|(name, phase)| times(name, phase));
    assert!(order.iter().all(|times| times.len() == 5), "{order:?}");
    assert!((0..5).all(|step| order.iter().map(|times| times[step]).is_sorted()), "{order:?}");
    assert!(times("queue ops", "X").len() >= 5);
    assert_eq!(times("queue ops", "X").len(), times("wire: batch", "e").len());
    // The proxy holds each of the five round trips, whatever else the machine does.
    let costs = profile.costs();
    let wire = costs.iter().find(|(name, _)| name == "waiting for the wire").unwrap().1;
    assert!(wire > 4 * TRIP && profile.to_string().contains("matmul"), "{profile}");
}

#[test]
fn a_profile_within_a_profile_or_past_the_quota_is_refused_and_a_panic_ends_one() {
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    let nested = || {
        assert_fails(device.profile(|| ()), "profiled already");
        assert_works(&device);
    };
    assert!(events(&device.profile(nested).unwrap().1).iter().any(|it| it["name"] == "sum"));
    let panicking = std::panic::AssertUnwindSafe(|| device.profile(|| panic!("on purpose")));
    assert!(std::panic::catch_unwind(panicking).is_err());
    assert!(device.profile(|| ()).is_ok());

    let small = Server::start(Transport::Ws, &["--memory-limit", "4MiB"]);
    let device = small.connect();
    assert_fails(device.profile(|| ()), "profile: ");
    assert_works(&device);
}

/// The client of the next test.
#[test]
#[ignore = "a helper process, and no test by itself"]
fn reading_client() {
    let Ok(how) = std::env::var("READS") else { return };
    let server = Server::start(Transport::Ws, &[]);
    let x = Tensor::ones([1], DType::U8, &server.connect_far(TRIP).unwrap()).unwrap();
    let mut reads = std::collections::VecDeque::new();
    for _ in 0..if how == "blocking" { 110 } else { 500 } {
        reads.push_back(x.to_vec_async::<u8>());
        if how == "blocking" || reads.len() == 8 {
            assert_eq!(reads.pop_front().unwrap().wait().unwrap(), [1]);
        }
    }
}

/// It is told once in a process, so each case runs in one of its own.
#[test]
fn a_program_that_stalls_on_blocking_reads_is_told_once_and_one_that_queues_them_is_not() {
    for (how, times) in [("blocking", 1), ("queued", 0)] {
        let mut this = clean_command(std::env::current_exe().unwrap());
        let output = this.args(["--ignored", "--nocapture", "reading_client"]).env("READS", how);
        let output = output.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}");
        assert_eq!(said.matches("Queue reads with to_vec_async").count(), times, "{said}");
    }
}
