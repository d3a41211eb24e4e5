//! Times Teletensor, through a server process on loopback, beside its peers in the same run.

mod machine;
mod ours;
mod peers;
mod rows;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::peers::Peers;
use crate::rows::ROWS;

/// Figures, each under its row's name.
type Figures = Vec<(String, f64)>;

/// Times Teletensor beside its peers.
#[derive(Parser)]
struct Arguments {
    /// The workloads to run [default: all]
    workloads: Vec<String>,
    /// How often each side takes its turn; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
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

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let mut workloads: Vec<&str> = ROWS.iter().map(|row| row.workload).collect();
    workloads.dedup();
    for name in &arguments.workloads {
        ensure!(
            workloads.contains(&&**name),
            "there is no workload {name}; there are {}",
            workloads.join(", ")
        );
    }
    workloads.retain(|name| {
        arguments.workloads.is_empty() || arguments.workloads.iter().any(|it| it == name)
    });

    let peers = Peers::new(arguments.peers);
    let mut samples = BTreeMap::<(String, &str), Vec<f64>>::new();
    for workload in &workloads {
        // The sides take turns, so that a machine whose speed drifts treats them alike.
        for round in 1..=arguments.rounds {
            eprintln!("{workload}: round {round} of {}", arguments.rounds);
            let mut sides = vec![
                (rows::OURS, ours::measure(workload)?),
                (rows::LIMIT, machine::measure(workload)?),
            ];
            sides.extend(peers.measure(workload)?);
            for (side, figures) in sides {
                figures
                    .into_iter()
                    .for_each(|(row, figure)| samples.entry((row, side)).or_default().push(figure));
            }
        }
    }
    let figure =
        |row: &str, side: &'static str| samples.get(&(row.to_owned(), side)).cloned().map(median);
    let results: Vec<_> = ROWS
        .iter()
        .filter(|row| workloads.contains(&row.workload))
        .map(|row| row.result(figure))
        .collect();
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&results)?);
    } else {
        println!("{}\n\n{}", teletensor::Device::cpu().name()?, rows::table(&results));
    }
    Ok(())
}
