//! Computes pi on all the workers of a list: `cluster file://FOLDER`, or `cluster env://`.

use std::process::ExitCode;

use teletensor::{DType, Result, RpcOptions, Tensor, Workers};

/// The strips under `4 / (1 + x²)`, from 0 to 1, that each worker adds up.
const STRIPS: usize = 10_000;

fn run() -> Result<()> {
    let mut options = RpcOptions::default();
    options.set_init_method(&std::env::args().nth(1).unwrap_or("env://".into()))?;
    let workers = Workers::init(&options)?;
    let width = 1.0 / (STRIPS * workers.names().count()) as f64;

    // Every part is queued before any is awaited, so the workers run at once.
    let start = |(place, name): (usize, &str)| {
        let device = workers.device(name, "0")?;
        let strips = Tensor::arange(place * STRIPS, (place + 1) * STRIPS, 1, DType::F32, &device)?;
        let heights = strips.add(0.5)?.mul(width)?.square()?.add(1)?.reciprocal()?;
        Ok(heights.sum()?.mul(4.0 * width)?.to_vec_async::<f32>())
    };
    let parts = workers.names().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let mut pi = 0.0;
    for (name, part) in workers.names().zip(parts) {
        let part = part.wait()?[0];
        println!("{name}: {part:.4}");
        pi += part;
    }
    println!("pi is {pi:.4}");
    Ok(())
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
