//! Quantized weights. They are `u8` tensors whose rows are blocks, so `index_select`, `narrow` and
//! `cat` work on their rows as on any others.

use tensor_ir::{Meta, Op};

use super::{Decomposed, blocks};
use crate::autodiff::{Backward, each_input, keeping};
use crate::{DType, Quantization, Result, Tensor};

impl Tensor {
    /// This tensor's rows as blocks. Their length must be a multiple of the format's
    /// [`block_len`](Quantization::block_len), and the format [writable](Quantization::is_writable).
    pub fn quantize(&self, format: Quantization) -> Result<Self> {
        let x = if self.dtype().is_float() {
            self.detach().to_dtype(DType::F32)?
        } else {
            self.clone()
        };
        x.apply(Op::Quantize { format }, &[])
    }

    /// Unlike PyTorch's, it reads ggml's blocks, and gives their `f32` values. After
    /// `index_select`, this is an embedding lookup.
    pub fn dequantize(&self, format: Quantization) -> Result<Self> {
        self.apply(Op::Dequantize { format }, &[])
    }

    /// Takes `f32` rows `[..., in]` to `[..., out]`, by the blocks of an `[out, in]` matrix.
    ///
    /// A CPU rounds the rows to blocks of eight bits too, and multiplies integers.
    pub fn matmul_quantized(&self, blocks: &Self, format: Quantization) -> Result<Self> {
        self.apply(Op::QuantizedMatmul { format }, &[blocks])
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let x = &inputs[0];
    let rows_of = |len: usize| x.reshape([x.numel() / len, len]);
    let made = match *op {
        Op::Quantize { format } => match format {
            Quantization::Q8_0 => pack_q8_0(&rows_of(format.block_len())?),
            Quantization::Q4_0 => pack_q4_0(&rows_of(format.block_len())?),
            _ => return Ok(None),
        },
        Op::Dequantize { format } => match blocks::unpack(&rows_of(format.block_bytes())?, format)?
        {
            Some(values) => Ok(values),
            None => return Ok(None),
        },
        Op::QuantizedMatmul { format } => x.matmul(&inputs[1].dequantize(format)?.t()?),
        _ => return Ok(None),
    };
    Ok(Some(vec![made?.reshape(&*out.shape)?]))
}

/// Each row of `values` times the inverse of its scale, or zeros if that is zero.
fn unscaled(values: &Tensor, scales: &Tensor) -> Result<Tensor> {
    values.mul(&scales.reciprocal()?.masked_fill(&scales.eq(0)?, 0)?)
}

/// `x` as `dtype`, truncated and held between `min` and `max`. NaN becomes 0.
fn saturated(x: &Tensor, [min, max]: [i32; 2], dtype: DType) -> Result<Tensor> {
    x.masked_fill(&x.isnan()?, 0)?.clamp(min, max)?.to_dtype(dtype)
}

/// Blocks that begin with their scale as `f16`.
fn with_scales(scales: &Tensor, bytes: Tensor) -> Result<Tensor> {
    Tensor::cat(&[scales.to_dtype(DType::F16)?.bitcast(DType::U8)?, bytes], 1)
}

fn pack_q8_0(values: &Tensor) -> Result<Tensor> {
    let scales = values.abs()?.max_dim(1, true)?.div(127)?;
    // With the number just below a half, truncation rounds ties away from zero.
    let nudge = values.sign()?.mul(0.5f32.next_down())?;
    let integers = saturated(&unscaled(values, &scales)?.add(&nudge)?, [-128, 127], DType::I8)?;
    with_scales(&scales, integers.bitcast(DType::U8)?)
}

fn pack_q4_0(values: &Tensor) -> Result<Tensor> {
    let scales = values.gather(1, &values.abs()?.argmax(1, true)?)?.div(-8)?;
    let nibbles = saturated(&unscaled(values, &scales)?.add(8.5)?, [0, 15], DType::U8)?;
    let high = nibbles.slice(1, 16..)?.bitwise_left_shift(4)?;
    with_scales(&scales, nibbles.slice(1, ..16)?.bitwise_or(&high)?)
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let (&Op::QuantizedMatmul { format }, &[_, blocks]) = (op, inputs) else { return Ok(None) };
    let precision = y.0.client().precision();
    let derivative =
        |_| Ok(keeping!(blocks => |g| g.matmul_with(&blocks.dequantize(format)?, precision)));
    each_input(inputs, derivative).map(Some)
}
