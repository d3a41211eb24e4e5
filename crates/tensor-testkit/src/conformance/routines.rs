//! Problems that are large enough for a GPU to choose among its routines, checked against the CPU.

use anyhow::{Context, ensure};
use teletensor::{AttentionOptions, ConvOptions, DType, Device, Quantization, Result, Tensor};

/// The most routines that compete for one problem.
pub const RIVALS: usize = 5;

/// A computation on tensors of the given dtype, which gives its results.
pub type Problem = fn(DType, &Device) -> Result<Vec<Tensor>>;

/// Each problem with its name. None has a side that is a multiple of a tile, unless it must.
pub const PROBLEMS: [(&str, Problem); 11] = [
    ("linear", |dtype, on| {
        let weight = values(&[264, 328], dtype, on)?;
        Ok(vec![
            values(&[2, 99, 328], dtype, on)?
                .matmul(&weight.t()?)?
                .add(&weight.narrow(1, 0, 1)?.t()?)?,
        ])
    }),
    ("matmul of views", |dtype, on| {
        let left = values(&[3, 261, 131], dtype, on)?.narrow(1, 1, 259)?.transpose(1, 2)?;
        Ok(vec![left.matmul(&values(&[3, 259, 170], dtype, on)?)?])
    }),
    ("quantized matmul", |_, on| {
        let blocks =
            values(&[520, 256], DType::F32, &Device::cpu())?.quantize(Quantization::Q4_0)?;
        // The CPU rounds the left side to bytes, which loses nothing of signs.
        let signs = values(&[130, 256], DType::F32, on)?.sign()?;
        Ok(vec![signs.matmul_quantized(&blocks.to_device(on)?, Quantization::Q4_0)?])
    }),
    ("causal attention", |dtype, on| {
        let [q, k, v] =
            [1, 2, 3].map(|extra| values(&[2, 2 + extra, 256, 64], dtype, on)?.narrow(1, extra, 2));
        Ok(vec![q?.mul(4)?.attention(&k?, &v?, AttentionOptions::default().causal())?])
    }),
    ("attention on a paged cache", |dtype, on| {
        let cache = values(&[2, 60, 2, 16, 32], dtype, on)?;
        let [k, v] = [0, 1].map(|which| cache.narrow(0, which, 1)?.squeeze(0));
        let table =
            Tensor::arange(0, 60, 1, DType::I32, on)?.mul(7)?.remainder(60)?.reshape([2, 30])?;
        let position = Tensor::from_vec(vec![205i32, 3], [2], on)?;
        let options = AttentionOptions::default().causal_from(&position).block_table(&table);
        let q = values(&[2, 6, 275, 32], dtype, on)?.mul(4)?;
        Ok(vec![q.attention(&k?, &v?, options.window(350).softcap(3.0).scale(0.3))?])
    }),
    ("masked attention", |dtype, on| {
        let mask = values(&[1, 1, 70, 45], DType::F32, on)?.gt(0)?;
        let mask =
            mask.logical_and(&Tensor::arange(0, 70, 1, DType::I32, on)?.reshape([70, 1])?.gt(2)?)?;
        let [q, k, v] =
            [[70, 32], [45, 32], [45, 48]].map(|[len, size]| values(&[2, 3, len, size], dtype, on));
        Ok(vec![q?.attention(&k?, &v?, AttentionOptions::default().mask(&mask))?])
    }),
    ("attention's gradients", |dtype, on| {
        let inputs = [[4, 32], [2, 32], [2, 48]]
            .map(|[heads, size]| values(&[1, heads, 200, size], dtype, on)?.mul(4)?.require_grad());
        let [q, k, v] = inputs;
        let (q, k, v) = (q?, k?, v?);
        let y = q.attention(&k, &v, AttentionOptions::default().causal())?;
        y.backward_with(&values(y.shape(), dtype, on)?)?;
        Ok([q, k, v].iter().filter_map(Tensor::grad).collect())
    }),
    ("decoding", |dtype, on| {
        let [k, v] = [64, 40].map(|size| values(&[2, 2, 1500, size], dtype, on));
        let position = Tensor::from_vec(vec![1498i32, 17], [2], on)?;
        let options = AttentionOptions::default().causal_from(&position);
        Ok(vec![values(&[2, 6, 2, 64], dtype, on)?.mul(4)?.attention(&k?, &v?, options)?])
    }),
    ("convolution", |dtype, on| {
        convolution(ConvOptions::default().padding([1, 2]).dilation([1, 2]), dtype, on)
    }),
    ("strided convolution", |dtype, on| {
        convolution(ConvOptions::default().stride([2, 1]).padding([1, 0]), dtype, on)
    }),
    ("sums", |dtype, on| {
        let x = values(&[1030, 1028], dtype, on)?.add(0.25)?;
        Ok(vec![x.sum_dim(0, false)?, x.mean_dim(1, false)?])
    }),
];

/// The output, and the gradients of the input and the weight.
fn convolution(options: ConvOptions<2>, dtype: DType, on: &Device) -> Result<Vec<Tensor>> {
    let x = values(&[2, 24, 13, 11], dtype, on)?.require_grad()?;
    let weight = values(&[40, 24, 3, 3], dtype, on)?.require_grad()?;
    let y = x.conv2d(&weight, Some(&values(&[40], dtype, on)?), options)?;
    y.mul(&values(y.shape(), dtype, on)?)?.sum()?.backward()?;
    Ok([Some(y), x.grad(), weight.grad()].into_iter().flatten().collect())
}

/// Odd sixty-fourths between -0.5 and 0.5, which every float dtype holds.
fn values(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(dims.iter().sum::<usize>() as u64);
    let next = |_| f32::from(2 * random.i8(-16..16) + 1) / 64.0;
    let all =
        Tensor::from_vec((0..dims.iter().product()).map(next).collect(), dims, &Device::cpu())?;
    all.to_dtype(dtype)?.to_device(device)
}

/// Compares a problem on `device` with the CPU's results in `f32`.
pub fn check(problem: Problem, dtype: DType, device: &Device) -> anyhow::Result<()> {
    let tolerance = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        _ => 2e-2,
    };
    let wanted = problem(DType::F32, &Device::cpu())?;
    for (number, (got, want)) in problem(dtype, device)?.iter().zip(wanted).enumerate() {
        let got = got.detach().to_dtype(DType::F32)?.to_vec::<f32>()?;
        let want = want.detach().to_vec::<f32>()?;
        let largest = want.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let is_close = |(got, want): (&f32, &f32)| (got - want).abs() <= tolerance * largest;
        let wrong = got.iter().zip(&want).position(|pair| !is_close(pair));
        ensure!(
            got.len() == want.len() && largest > 0.0,
            "result {number} has another size, or is empty"
        );
        if let Some(at) = wrong {
            anyhow::bail!("element {at} of result {number} is {}, not {}", got[at], want[at]);
        }
    }
    Ok(())
}

/// Checks every problem in `dtype`, and gives the names of those that cubek has refused.
pub fn check_all(dtype: DType, device: &Device) -> anyhow::Result<Vec<&'static str>> {
    let mut refused = Vec::new();
    for (name, problem) in PROBLEMS {
        match check(problem, dtype, device) {
            Err(cause) if cause.to_string().contains("cubek refused") => {
                println!("{name} in {dtype}: {cause}");
                refused.push(name);
            }
            outcome => outcome.with_context(|| format!("{name} in {dtype}"))?,
        }
    }
    Ok(refused)
}
