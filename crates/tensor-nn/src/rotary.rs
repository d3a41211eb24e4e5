//! The angles of rotary position embedding.

use tensor_core::{DType, Device, Result, Tensor};

/// Makes the `cos` and `sin` that [`Tensor::rope`] takes.
#[derive(Clone, Debug)]
pub struct RotaryEmbedding {
    frequencies: Tensor,
}

impl RotaryEmbedding {
    /// The usual frequencies for heads of `size`: `base^(-2i / size)` radians for each position.
    pub fn frequencies(size: usize, base: f64) -> Vec<f32> {
        (0..size / 2).map(|i| base.powf(-2.0 * i as f64 / size as f64) as f32).collect()
    }

    /// An embedding with one frequency for each pair of a head's elements.
    pub fn new(frequencies: &[f32], device: &Device) -> Result<Self> {
        Ok(Self { frequencies: Tensor::from_slice(frequencies, [frequencies.len()], device)? })
    }

    /// The `f32` cosines and sines, `[..., pairs]`, for `positions` of any shape.
    pub fn angles(&self, positions: &Tensor) -> Result<(Tensor, Tensor)> {
        let angles = positions.to_dtype(DType::F32)?.unsqueeze(-1)?.mul(&self.frequencies)?;
        Ok((angles.cos()?, angles.sin()?))
    }
}
