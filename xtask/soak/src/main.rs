//! Runs many clients, good and bad, against one server process, and watches its memory.

mod clients;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tensor_testkit::{Middlebox, Mischief, Server, Transport, status_field};

use crate::clients::{KINDS, Kind, Places};

/// Memory is the median of the readings in this long a time.
const WINDOW: Duration = Duration::from_secs(10);
const FIRST_MINUTE: Duration = Duration::from_secs(60);

/// Runs many clients, good and bad, against one server, and watches its memory.
#[derive(Parser)]
struct Arguments {
    /// How many clients run at once
    #[arg(long, default_value_t = 200)]
    clients: usize,
    /// How long they run; more than a minute
    #[arg(long, default_value = "10min", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Be a client of this server that works until it is killed
    #[arg(long, hide = true)]
    doomed: Option<String>,
}

fn memory_at(server: &Server, end: Instant) -> Result<u64> {
    thread::sleep((end - WINDOW).saturating_duration_since(Instant::now()));
    let read = |_| {
        thread::sleep(WINDOW / 50);
        status_field(server.pid(), "VmRSS").context("the server has ended, or this is not Linux")
    };
    let mut readings = (0..50).map(read).collect::<Result<Vec<_>>>()?;
    readings.sort();
    Ok(readings[25])
}

fn main() -> Result<()> {
    let Arguments { clients, time, doomed } = Arguments::parse();
    if let Some(spec) = doomed {
        return clients::work_until_killed(&spec);
    }
    ensure!(time > FIRST_MINUTE, "--time has to be more than a minute");
    // The sessions of killed clients must begin to end within the first minute.
    let server = Server::start(
        Transport::Iroh,
        &["--session-memory-limit", "16MiB", "--grace", "10s", "--store-limit", "32MiB"],
    );
    let proxy = Middlebox::start(server.address(), Mischief::ResetEvery(Duration::from_secs(3)));
    let places = Places {
        address: server.address().into(),
        websocket: server.printed[0].clone(),
        cut: proxy.before(&server.printed[0]),
        iroh: server.spec.clone(),
    };

    let (start, stop, rounds) =
        (Instant::now(), AtomicBool::new(false), KINDS.map(|_| AtomicU64::new(0)));
    let [early, late] = thread::scope(|scope| {
        let client = |number: usize| {
            let (kind, places, stop, rounds) = (Kind::of(number), &places, &stop, &rounds);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(number as u64);
                while !stop.load(Relaxed) {
                    thread::sleep(Duration::from_millis(random.u64(..2000)));
                    kind.round(places, &mut random)
                        .with_context(|| format!("client {number}, {kind:?}"))?;
                    rounds[kind as usize].fetch_add(1, Relaxed);
                }
                anyhow::Ok(())
            })
        };
        let running: Vec<_> = (0..clients).map(client).collect();
        let minutes =
            (1..).map(|minute| FIRST_MINUTE * minute).take_while(|at| *at < time).chain([time]);
        let read = |at| {
            memory_at(&server, start + at).inspect(|bytes| eprintln!("{at:?}: {} MiB", bytes >> 20))
        };
        let readings = minutes.map(read).collect::<Result<Vec<_>>>();
        stop.store(true, Relaxed);
        for client in running {
            client.join().ok().context("a client panicked")??;
        }
        readings
            .map(|all| [all[0], all[all.len() - 1]].map(|bytes| bytes as f64 / f64::from(1 << 20)))
    })?;

    for (kind, rounds) in KINDS.iter().zip(rounds) {
        println!("{kind:?}: {} rounds", rounds.into_inner());
    }
    let change = 100.0 * (late / early - 1.0);
    println!(
        "every answer was right; the server held {early:.1} MiB after a minute and {late:.1} MiB at the end ({change:+.1}%)"
    );
    ensure!(change.abs() <= 10.0, "the server's memory has changed by more than a tenth");
    tensor_testkit::eventually("the server is empty", || {
        let status = server.status();
        (status.sessions, status.memory_used_bytes) == (0, 0)
    });
    Ok(())
}
