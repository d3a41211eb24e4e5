//! Quantized weights. They are `u8` tensors whose rows are blocks, so `index_select`, `narrow` and
//! `cat` work on their rows as on any others.

use tensor_ir::Op;

use crate::autodiff::{Backward, each_input, keeping};
use crate::{DType, Quantization, Result, Tensor};

impl Tensor {
    /// This tensor's rows as blocks. Their length must be a multiple of 32.
    pub fn quantize(&self, format: Quantization) -> Result<Self> {
        let x = if self.dtype().is_float() {
            self.detach().to_dtype(DType::F32)?
        } else {
            self.clone()
        };
        x.apply(Op::Quantize { format }, &[])
    }

    /// The `f32` values of these blocks. After `index_select`, this is an embedding lookup.
    pub fn dequantize(&self, format: Quantization) -> Result<Self> {
        self.apply(Op::Dequantize { format }, &[])
    }

    /// Takes `f32` rows `[..., in]` to `[..., out]`, by the blocks of an `[out, in]` matrix.
    ///
    /// For a few rows, a CPU rounds them to blocks of eight bits too, and multiplies integers.
    pub fn matmul_quantized(&self, blocks: &Self, format: Quantization) -> Result<Self> {
        self.apply(Op::QuantizedMatmul { format }, &[blocks])
    }
}

pub fn gradient(op: &Op, inputs: &[&Tensor], _: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let (&Op::QuantizedMatmul { format }, &[_, blocks]) = (op, inputs) else { return Ok(None) };
    let derivative = |_| {
        Ok(keeping!(blocks => |g| g.unsqueeze(0)?.matmul(&blocks.dequantize(format)?)?.squeeze(0)))
    };
    each_input(inputs, derivative).map(Some)
}
