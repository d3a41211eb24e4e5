//! Times Teletensor, through a server process on loopback, beside its peers in the same run.

mod chart;
mod far;
mod gpu;
mod gpu_check;
mod hub;
mod llm;
mod machine;
mod models;
mod ours;
mod peers;
mod rows;
mod scale;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use teletensor::Device;
use tensor_testkit::{Server, Transport};

use crate::peers::Peers;
use crate::rows::{CPU_ROWS, Row};

/// A figure, under its row's name.
type Figure = (String, f64);
type Figures = Vec<Figure>;
/// The figures of each side of a comparison.
type Sides = Vec<(&'static str, Figures)>;

/// Times Teletensor beside its peers.
#[derive(Parser)]
struct Arguments {
    /// The workloads to run [default: all]
    workloads: Vec<String>,
    /// The device that the servers host: cpu, or a GPU such as wgpu:0
    #[arg(long, value_name = "SPEC", default_value = "cpu")]
    device: String,
    /// How often each side takes its turn; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Also draw the ratios, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Where `cargo xtask install-peers` has put the peers
    #[arg(long, hide = true)]
    peers: PathBuf,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median seconds of `runs` calls, after one to warm up.
fn median_seconds(runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let time = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    (0..runs).map(time).collect::<Result<_>>().map(median)
}

/// The figures of each side, in each round of the workload that has these `rows`.
fn run_rounds(rows: &[&Row], rounds: u8, spec: &str, peers: &Peers) -> Result<Sides> {
    let workload = rows[0].workload;
    if workload.starts_with("torch-") || workload.starts_with("served-") {
        eprintln!("{workload}: all rounds");
        return peers::pytorch_program(workload, rows[0].peers[0], rounds);
    }
    let mut sides = Vec::new();
    // The sides take turns, so that a machine whose speed drifts treats them alike.
    for round in 1..=rounds {
        eprintln!("{workload}: round {round} of {rounds}");
        sides.extend(run_round(rows, spec, peers)?);
    }
    Ok(sides)
}

fn run_round(rows: &[&Row], spec: &str, peers: &Peers) -> Result<Sides> {
    let workload = rows[0].workload;
    let (work, transport) = workload
        .strip_suffix("-iroh")
        .map_or((workload, Transport::Ws), |work| (work, Transport::Iroh));
    if work.starts_with("far-") {
        return far::measure(work, transport);
    }
    if work.starts_with("llm-") {
        return llm::measure(work, peers);
    }
    if work.starts_with("scale-") {
        return scale::measure(work);
    }
    let mut flags = vec!["--device", spec];
    if work == "gpu-decode" {
        // A store would write the 16 GB of weights to the disk a second time.
        flags.push("--no-store");
    }
    let server = Server::start(transport, &flags);
    let ours = if models::WORKLOADS.contains(&work) {
        models::measure(work, &server)?
    } else {
        ours::measure(work, &server.connect())?
    };
    drop(server);
    let limit = if spec == "cpu" { machine::measure(work, transport)? } else { Vec::new() };
    let theirs = peers.measure(&rows::peers_of(rows), work, transport)?;
    Ok([vec![(rows::OURS, ours), (rows::LIMIT, limit)], theirs].concat())
}

fn main() -> Result<()> {
    // The folder for a machine with a GPU holds this program, under that name.
    if std::env::current_exe()?.file_stem().is_some_and(|name| name == "gpu-check") {
        return gpu_check::main();
    }
    let arguments = Arguments::parse();
    let device: Device = arguments.device.parse()?;
    let (spec, name) = (device.to_string(), device.name()?.to_owned());
    let rows = if spec == "cpu" { CPU_ROWS } else { rows::for_gpu(gpu::is_software(&device)?) };
    let mut workloads: Vec<&str> = rows.iter().map(|row| row.workload).collect();
    workloads.dedup();
    for name in &arguments.workloads {
        ensure!(
            workloads.contains(&&**name),
            "there is no workload {name} on {spec}; there are {}",
            workloads.join(", ")
        );
    }
    workloads.retain(|name| {
        arguments.workloads.is_empty() || arguments.workloads.iter().any(|it| it == name)
    });

    let (peers, mut results) = (Peers::new(arguments.peers, &spec), Vec::new());
    for workload in workloads {
        let rows = Vec::from_iter(rows.iter().filter(|row| row.workload == workload));
        let mut samples = BTreeMap::<_, Vec<f64>>::new();
        for (side, figures) in run_rounds(&rows, arguments.rounds, &spec, &peers)? {
            for (row, figure) in figures {
                samples.entry((row, side)).or_default().push(figure);
            }
        }
        let figure = |row: &str, side: &'static str| {
            samples.get(&(row.to_owned(), side)).cloned().map(median)
        };
        let finished = Vec::from_iter(rows.iter().map(|row| row.result(&name, figure)));
        // A later workload may fail, and then no table is printed.
        eprint!("{}", rows::table_rows(&finished));
        results.extend(finished);
    }
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&results)?);
    } else {
        println!("{name}\n\n{}", rows::table(&results));
        let missing = rows::missing_peers(&results).join(", ");
        if !missing.is_empty() {
            println!("Missing: {missing}. `cargo xtask install-peers` installs them.");
        }
    }
    if let Some(path) = arguments.chart {
        std::fs::write(&path, chart::chart(&results))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
