//! What `cargo xtask gpu-check` packs: the conformance suite and the GPU benchmarks, for a machine
//! with a GPU and no network.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use teletensor::models::unstable::Checkpoint;
use teletensor::{DType, Device, GpuOptions, RemoteServer};
use tensor_testkit::conformance::routines;
use tensor_testkit::{Server, Transport, clean_command, conformance};

use crate::gpu::llama::{HALF_PRECISION_TOLERANCE, SMOL_LM2_135M, check_logits};
use crate::peers::TorchOnGpu;
use crate::rows::{self, OURS, Row};
use crate::{Sides, gpu, ours};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Checks a GPU's results, in this process and through a server, and then times it.
#[derive(Parser)]
struct Arguments {
    /// The GPU, or the device string of a server that hosts it
    #[arg(default_value = "wgpu:0")]
    device: String,
    /// Skip the conformance suite, and time only these workloads, such as gpu-matmul,gpu-attention
    #[arg(long, value_name = "WORKLOADS", value_delimiter = ',')]
    only: Vec<String>,
    /// The Python whose PyTorch is timed beside the GPU's rows
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// What PyTorch calls the same GPU
    #[arg(long, value_name = "DEVICE", default_value = "cuda:0")]
    torch_device: String,
    /// Be the server
    #[arg(long, hide = true)]
    serve: bool,
}

pub fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let local: Device = arguments.device.parse()?;
    if arguments.serve {
        let server = RemoteServer::new([local]).with_websocket("127.0.0.1:0").start()?;
        println!("TELETENSOR_DEVICE={}", server.device_strings()[0]);
        server.wait();
        return Ok(());
    }
    println!("{local}: {}", local.name()?);
    if arguments.device.contains("://") {
        ensure!(arguments.only.is_empty(), "--only needs a GPU of this machine, and not a server");
        check_served(&local)?;
        for (workload, unit) in [("stream", "k ops/s"), ("matmul", "GFLOP/s")] {
            println!("{workload}: {:.2} {unit}", ours::measure(workload, &local)?[0].1);
        }
        return Ok(());
    }

    let mut rows = Vec::from_iter(rows::for_gpu(gpu::is_software(&local)?));
    // `decode` downloads its model.
    rows.retain(|row| row.workload.starts_with("gpu-"));
    if arguments.only.is_empty() {
        println!("conformance in process: {} cases pass", conformance::run(&local)?);
        let index = local.to_string().strip_prefix("wgpu:").and_then(|index| index.parse().ok());
        if let Some(index) = index {
            check_routines(index)?;
        }
        let server = start_server(&arguments.device)?;
        check_served(&server.connect())?;
    } else {
        for name in &arguments.only {
            let exists = rows.iter().any(|row| row.workload == name.as_str());
            ensure!(exists, "there is no workload {name} on {local}");
        }
        rows.retain(|row| arguments.only.iter().any(|name| name == row.workload));
    }
    time_rows(&rows, local.name()?, &arguments)
}

fn start_server(device: &str) -> Result<Server> {
    let mut command = clean_command(std::env::current_exe()?);
    Ok(Server::from_command(command.args(["--serve", device]), Transport::Ws))
}

fn check_served(served: &Device) -> Result<()> {
    println!("conformance through a server: {} cases pass", conformance::run(served)?);
    for dtype in FLOATS {
        ensure!(
            routines::check_all(dtype, served)?.is_empty(),
            "a large problem in {dtype} was refused"
        );
    }

    let folder = SMOL_LM2_135M.write_random()?;
    check_logits(folder.path(), |it| it.with_dtype(Some(DType::F32)), served, 1e-3)?;
    check_logits(folder.path(), |it| it, served, HALF_PRECISION_TOLERANCE)?;
    let rate = gpu::tokens_per_second(Checkpoint::open(folder.path())?, served)?;
    println!("decode: {rate:.2} tokens/s");
    Ok(())
}

/// Runs each routine that autotuning may pick.
fn check_routines(index: usize) -> Result<()> {
    for number in 0..routines::RIVALS {
        let device = Device::wgpu_with(index, &GpuOptions::default().only_routine(number))?;
        for dtype in FLOATS {
            let refused =
                routines::check_all(dtype, &device).with_context(|| format!("routine {number}"))?;
            println!(
                "routine {number} in {dtype}: {} problems pass",
                routines::PROBLEMS.len() - refused.len()
            );
        }
    }
    Ok(())
}

/// Prints each figure as it comes, so that a run that is cut short is not lost, and then a table.
fn time_rows(rows: &[&Row], device_name: &str, arguments: &Arguments) -> Result<()> {
    let torch = TorchOnGpu {
        python: arguments.python.clone(),
        script: std::env::current_exe()?.with_file_name("gpu_peer.py"),
        device: arguments.torch_device.clone(),
    };
    let mut results = Vec::new();
    for rows in rows.chunk_by(|a, b| a.workload == b.workload) {
        let workload = rows[0].workload;
        let server = start_server(&arguments.device)?;
        let figures = ours::measure(workload, &server.connect())?;
        // The peer needs the GPU's memory.
        drop(server);
        figures.iter().for_each(|(row, figure)| println!("{row}: {figure:.2}"));

        let mut sides: Sides = vec![(OURS, figures)];
        for peer in rows::peers_of(rows) {
            match torch.measure(peer, workload) {
                Ok(figures) => {
                    figures.iter().for_each(|(row, figure)| println!("{row}, {peer}: {figure:.2}"));
                    sides.push((peer, figures));
                }
                Err(error) => eprintln!("{workload} has no figure for {peer}: {error:#}"),
            }
        }
        let figure = |row: &str, side: &'static str| -> Option<f64> {
            let (_, figures) = sides.iter().find(|(name, _)| *name == side)?;
            figures.iter().find(|(name, _)| name == row).map(|(_, figure)| *figure)
        };
        results.extend(rows.iter().map(|row| row.result(device_name, figure)));
    }
    println!("\n{}", rows::table(&results));
    if !rows::missing_peers(&results).is_empty() {
        println!("The peers need a real GPU, PyTorch with CUDA, and transformers for gpu-decode.");
    }
    Ok(())
}
