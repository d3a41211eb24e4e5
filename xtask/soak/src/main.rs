//! Runs many clients, good and bad, against one server process, and watches its memory.

mod clients;
mod greedy;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, status_field};

use crate::clients::{ADMIN, GREEDY, KINDS, Kind, Places, USER};

/// Memory is the median of the readings in this long a time.
const WINDOW: Duration = Duration::from_secs(10);
const FIRST_MINUTE: Duration = Duration::from_secs(60);
/// For this long before the first and the last reading, no greedy client starts a round.
const CALM: Duration = Duration::from_secs(25);

const MIB: u64 = 1 << 20;
const LIMIT: u64 = 1024 * MIB;
/// What the process may hold beside its limit, with this many clients.
const OVERHEAD: u64 = 128 * MIB;
/// What the heap may keep between two trims, and pools of a sixteenth of the limit.
const SLACK: u64 = 8 * MIB + LIMIT / 16;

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
    /// As that client, start an endless op in a session of this label
    #[arg(long, hide = true)]
    endless: Option<String>,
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
    let Arguments { clients, time, doomed, endless } = Arguments::parse();
    if let Some(spec) = doomed {
        return clients::work_until_killed(&spec, endless.as_deref());
    }
    ensure!(time > FIRST_MINUTE, "--time has to be more than a minute");
    let tokens = tempfile::NamedTempFile::new()?;
    std::fs::write(&tokens, format!("{ADMIN} {ADMIN} admin\n{USER} {USER}\n{GREEDY} {GREEDY}\n"))?;
    // The sessions of killed clients must begin to end within the first minute. The greedy token
    // leaves the others what they need, so that each of their answers can be checked.
    let flags = format!(
        "--memory-limit {LIMIT} --token-memory-limit 512MiB --session-memory-limit 16MiB \
         --grace 10s --max-grace 15s --store-limit 32MiB --token-file"
    );
    let flags = Vec::from_iter(flags.split(' ').chain(tokens.path().to_str()));
    let mut server = Server::start(Transport::Iroh, &flags);
    server.token = Some(ADMIN.into());
    let proxy = Middlebox::start(server.address(), LinkFault::ResetEvery(Duration::from_secs(3)));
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
                    let is_calm = |end: &Duration| (*end - CALM..*end).contains(&start.elapsed());
                    if kind.is_greedy() && [FIRST_MINUTE, time].iter().any(is_calm) {
                        continue;
                    }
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
        readings.map(|all| [all[0], all[all.len() - 1]])
    })?;

    for (kind, rounds) in KINDS.iter().zip(rounds) {
        println!("{kind:?}: {} rounds", rounds.into_inner());
    }
    let peak = status_field(server.pid(), "VmHWM").context("the server has ended")?;
    let [early_mib, late_mib, peak_mib, limit_mib] = [early, late, peak, LIMIT].map(|it| it / MIB);
    println!(
        "every answer was right; the server held {early_mib} MiB after a minute, {late_mib} MiB at the end, and at most {peak_mib} MiB under a limit of {limit_mib}"
    );
    ensure!(peak <= LIMIT + OVERHEAD, "the server has passed its limit and its overhead");
    ensure!(late <= early + early / 10 + SLACK, "the server's memory has grown");
    tensor_testkit::eventually("the server is empty", || {
        let status = server.status();
        (status.sessions, status.memory_used_bytes) == (0, 0)
    });
    Ok(())
}
