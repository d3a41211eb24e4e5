//! Random calls of each row of the op table, on views of every kind: its kernels and its
//! decomposition must agree.

use fastrand::Rng;
use teletensor::backend::Op;
use teletensor::{DType, Device, ErrorKind, GpuOptions, Result, Tensor};
use teletensor_fuzz::{Call, Input, random_call, random_input, rows};

use crate::{core_only, cpu, gpu};

fn outputs(call: &Call, inputs: &[Input], device: &Device) -> Result<Vec<Vec<f64>>> {
    let upload = |input: &Input| {
        let flat =
            Tensor::from_reader(&input.bytes[..], &*input.flat.shape, input.flat.dtype, device)?;
        Ok(flat.apply_many(input.view.clone(), &[])?.remove(0))
    };
    let inputs = inputs.iter().map(upload).collect::<Result<Vec<_>>>()?;
    let made = inputs[0].apply_many(call.op.clone(), &Vec::from_iter(&inputs[1..]))?;
    made.iter()
        .map(|output| output.to_device(&Device::cpu())?.to_dtype(DType::F64)?.to_vec())
        .collect()
}

/// Whether `call` has no one right result: a negative float has none as an unsigned integer.
fn is_undefined(call: &Call) -> bool {
    let unsigned = matches!(call.outputs[0].dtype, DType::U8 | DType::U32);
    call.op.spec().to_string() == "cast" && call.inputs[0].dtype.is_float() && unsigned
}

/// Compares `device` with the CPU's kernels, on `calls` calls of each row.
fn agrees(device: &Device, calls: usize) {
    let reference = cpu();
    let mut failures = Vec::new();
    for row in rows() {
        let mut random = Rng::with_seed(row.code().into());
        for _ in 0..calls {
            let call = random_call(row, &mut random, 1_000_000);
            let call = call.unwrap_or_else(|| panic!("no call of {row} was found"));
            let mut all = call.inputs.iter().chain(&call.outputs);
            let is_stored = all.all(|meta| device.supports(meta.dtype).unwrap());
            // An op without inputs is of the core, and has one form.
            if call.inputs.is_empty() || !is_stored || is_undefined(&call) {
                continue;
            }
            let inputs: Vec<_> =
                call.inputs.iter().map(|meta| random_input(meta, &mut random, false)).collect();
            let is_half =
                call.outputs.iter().any(|meta| meta.dtype.size() == 2 && meta.dtype.is_float());
            // The CPU rounds the rows of a quantized matmul to eight bits.
            let is_rounded = is_half
                || matches!(call.op, Op::QuantizedMatmul { .. } | Op::QuantizedExpertMatmul { .. });
            let bound = if is_rounded { 2e-2 } else { 1e-4 };
            // Whether a sum of infinities is NaN depends on its order.
            let near = |a: &[f64], b: &[f64]| {
                let scale =
                    b.iter().filter(|it| it.is_finite()).fold(1f64, |most, it| most.max(it.abs()));
                let near = |(a, b): (&f64, &f64)| {
                    !(a.is_finite() || b.is_finite()) || (a - b).abs() <= bound * scale
                };
                a.iter().zip(b).all(near)
            };
            match (outputs(&call, &inputs, device), outputs(&call, &inputs, &reference)) {
                (Ok(got), Ok(want)) if got.iter().zip(&want).all(|(a, b)| near(a, b)) => {}
                (Err(got), Err(want))
                    if [got.kind(), want.kind()] == [ErrorKind::InvalidUse; 2] => {}
                (got, want) => {
                    let inputs = Vec::from_iter(call.inputs.iter().map(ToString::to_string));
                    let [got, want] = [got, want].map(|it| format!("{:.200}", format!("{it:?}")));
                    failures.push(format!("{:?} of {inputs:?}\n  {got}\n  {want}", call.op));
                    break;
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn each_decomposition_agrees_with_the_kernel() {
    agrees(&core_only(), 10);
}

#[test]
fn the_gpu_agrees_with_the_cpu() {
    gpu(GpuOptions::default()).inspect(|device| agrees(device, 1));
}
