//! Weights and inputs from an integer hash, the same as those of `xtask/python/workloads.py`.

use teletensor::nn::Module;
use teletensor::{Device, Result, Tensor};

/// 24 bits for each element, from MurmurHash3's finalizer of its index.
fn hashes(seed: u32, shape: &[usize]) -> impl Iterator<Item = u32> {
    let count: usize = shape.iter().product();
    (0..count as u32).map(move |index| {
        let mut x = index.wrapping_add(seed.wrapping_mul(0x9E37_79B9));
        x = (x ^ (x >> 16)).wrapping_mul(0x85EB_CA6B);
        x = (x ^ (x >> 13)).wrapping_mul(0xC2B2_AE35);
        (x ^ (x >> 16)) >> 8
    })
}

/// Integers from 0 up to but without `end`.
pub fn integers(seed: u32, shape: &[usize], end: u32, device: &Device) -> Result<Tensor> {
    let values: Vec<i64> = hashes(seed, shape).map(|hash| i64::from(hash % end)).collect();
    Tensor::from_vec(values, shape, device)
}

/// Floats of mean 0 and variance 1.
pub fn input(seed: u32, shape: &[usize], device: &Device) -> Result<Tensor> {
    uniform(seed, shape, 0.0, 1.0, device)
}

fn uniform(seed: u32, shape: &[usize], mean: f32, std: f64, device: &Device) -> Result<Tensor> {
    let radius = (3f64.sqrt() * std) as f32;
    let value = |hash: u32| (hash as f32 / 8_388_608.0 - 1.0) * radius + mean;
    Tensor::from_vec(hashes(seed, shape).map(value).collect::<Vec<f32>>(), shape, device)
}

/// Sets weights that keep activations of order 1, and batch norms that are no identity. The
/// parameters must come in the order of PyTorch's `state_dict`.
pub fn initialize(model: &impl Module) -> Result<()> {
    // The lower seeds are the inputs'.
    for (seed, (name, parameter)) in (2..).zip(model.named_parameters()) {
        let old = parameter.value();
        let (mean, std) = if old.rank() > 1 {
            let fan_in = old.numel() / old.shape()[0];
            (0.0, (2.0 / fan_in as f64).sqrt())
        } else if name.ends_with("weight") {
            // Below 1, to make up for what residual connections add.
            (0.8, 0.1)
        } else if name.ends_with("running_var") {
            (1.0, 0.1)
        } else {
            (0.0, 0.1)
        };
        parameter.set(&uniform(seed, old.shape(), mean, std, &old.device())?)?;
    }
    Ok(())
}
