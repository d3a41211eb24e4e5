//! Our side of the `gpu-` rows. Each checks its result.

pub mod llama;
mod problem;

use std::time::Instant;

use anyhow::{Result, anyhow};
use teletensor::models::unstable::Checkpoint;
use teletensor::{AttentionOptions, DType, Device, Quantization, Tensor};

use self::llama::{HALF_PRECISION_TOLERANCE, LLAMA_8B, Llama};
use self::problem::{Op, Problem, warm_up};
use crate::{Figures, ours};

/// The tokens of each timed run of decoding.
const TOKENS: usize = 64;

/// Whether the device, here or behind a server, is a driver that runs on the CPU.
pub fn is_software(device: &Device) -> Result<bool> {
    Ok(device.name()?.contains("software"))
}

/// The rows of `gpu-matmul` or of `gpu-attention`.
pub fn kernels(workload: &str, device: &Device) -> Result<Figures> {
    let problems = Problem::all(workload, is_software(device)?);
    problems.iter().map(|problem| Ok((problem.name.to_owned(), gflops(problem, device)?))).collect()
}

fn gflops(problem: &Problem, device: &Device) -> Result<f64> {
    let dtype = if problem.is_f16 { DType::F16 } else { DType::F32 };
    let (count, shape) = match problem.op {
        Op::Matmul { size } => (2, vec![size, size]),
        Op::Attention { heads, positions, head_size } => (3, vec![1, heads, positions, head_size]),
    };
    let mut operands = Vec::new();
    for index in 0..count {
        operands.push(Tensor::from_vec(problem.operand(index), &shape, device)?.to_dtype(dtype)?);
    }
    let output_row = |row: usize| -> teletensor::Result<Tensor> {
        let output = match problem.op {
            Op::Matmul { .. } => operands[0].matmul(&operands[1])?,
            Op::Attention { .. } => operands[0]
                .attention(&operands[1], &operands[2], AttentionOptions::default().causal())?
                .reshape(problem.matrix_shape())?,
        };
        output.narrow(0, row, 1)?.to_dtype(DType::F32)
    };
    let run = |row: usize| -> Result<Vec<f32>, problem::Error> {
        let mut total = output_row(row)?;
        for _ in 1..problem.calls {
            total = total.add(&output_row(row)?)?;
        }
        Ok(total.to_vec::<f32>()?)
    };
    problem.gflops(run).map_err(|error| anyhow!("{error}"))
}

/// The rows of `gpu-decode`: for each format, tokens a second and the GB/s of weights that they read.
pub fn decode(device: &Device) -> Result<Figures> {
    let formats = [("bf16", None), ("q4_0", Some(Quantization::Q4_0))];
    // Two layers take the same kernels as 32, and the CPU needs little time and memory for them.
    let folder = Llama { layers: 2, ..LLAMA_8B }.write_random()?;
    for (_, format) in formats {
        let choose = |checkpoint: Checkpoint| checkpoint.with_quantization(format);
        llama::check_logits(folder.path(), choose, device, HALF_PRECISION_TOLERANCE)?;
    }
    drop(folder);

    let folder = LLAMA_8B.write_random()?;
    let mut figures = Vec::new();
    for (name, format) in formats {
        let checkpoint = Checkpoint::open(folder.path())?.with_quantization(format);
        let rate = tokens_per_second(checkpoint, device)?;
        let gigabytes = LLAMA_8B.bytes_per_token(format) as f64 / 1e9;
        figures.push((format!("gpu-decode-{name}"), rate));
        figures.push((format!("gpu-decode-{name}-reads"), rate * gigabytes));
    }
    Ok(figures)
}

/// The speed of greedy decoding after a prompt of one token, once autotuning is over.
pub fn tokens_per_second(checkpoint: Checkpoint, device: &Device) -> Result<f64> {
    let model = checkpoint.load(device)?;
    warm_up(|| -> Result<f64> {
        let start = Instant::now();
        ours::greedy(&[100], TOKENS).run(&model, |_| Ok(()))?;
        Ok(start.elapsed().as_secs_f64())
    })?;
    Ok(TOKENS as f64 / ours::generate(&model, &[100], TOKENS)?)
}
