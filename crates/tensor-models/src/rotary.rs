//! Rotary position embedding on a device.

use tensor_core::{DType, Result, Tensor};

use crate::rope::Rope;

#[derive(Debug)]
pub(crate) struct Rotary {
    /// `[1, pairs]`, or a row for short texts and one for long ones.
    frequencies: Tensor,
    attention_factor: f64,
    is_interleaved: bool,
}

/// The rotation of each token of a step.
pub(crate) struct Angles {
    cos: Tensor,
    sin: Tensor,
    is_interleaved: bool,
}

impl Rotary {
    pub fn new(rope: &Rope, frequencies: Tensor) -> Self {
        let &Rope { attention_factor, is_interleaved, .. } = rope;
        Self { frequencies, attention_factor, is_interleaved }
    }

    /// For `positions`, `[batch, tokens]`. `is_long` has a 0 or 1 for each of them, or one for all.
    /// Only the cosines and sines are rounded to `dtype`: an angle needs all of `f32`.
    pub fn angles(
        &self,
        positions: &Tensor,
        is_long: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Angles> {
        let frequencies = match is_long {
            Some(is_long) => self.frequencies.index_select(0, &is_long.unsqueeze(1)?)?,
            None => self.frequencies.clone(),
        };
        let shape = [positions.shape()[0], 1, positions.shape()[1], 1];
        let angles = positions.to_dtype(DType::F32)?.reshape(shape)?.mul(&frequencies)?;
        let finish = |x: Tensor| {
            let factor = self.attention_factor;
            if factor == 1.0 { x } else { x.mul(factor)? }.to_dtype(dtype)
        };
        let (cos, sin) = (finish(angles.cos()?)?, finish(angles.sin()?)?);
        Ok(Angles { cos, sin, is_interleaved: self.is_interleaved })
    }
}

impl Angles {
    /// Rotates `[batch, heads, tokens, size]`, or as much of each head's start as it has pairs for.
    pub fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let rotated = 2 * self.cos.size(-1)?;
        if rotated < x.size(-1)? {
            let start = self.rotate(&x.narrow(-1, 0, rotated)?)?;
            Tensor::cat(&[start, x.slice(-1, rotated..)?], -1)
        } else if self.is_interleaved {
            x.rope_interleaved(&self.cos, &self.sin)
        } else {
            x.rope(&self.cos, &self.sin)
        }
    }
}
