//! Quantized weights: making blocks, reading them back, and matmuls that read them as they lie.

use tensor_ir::{DType, Meta, Quantization, Result};

use super::copy;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::view::View;

/// A format whose blocks the WGSL reads and writes, in functions that end in its name.
#[derive(Clone, Copy)]
pub struct Format {
    quantization: Quantization,
    /// The integer that stands for a block's extreme value.
    extreme: f64,
}

pub const Q8_0: Format = Format { quantization: Quantization::Q8_0, extreme: 127.0 };
pub const Q4_0: Format = Format { quantization: Quantization::Q4_0, extreme: -8.0 };

fn kernel(body: &'static str, format: Format) -> Kernel {
    Kernel::new(body, DType::F32)
        .word("$FORMAT", format.quantization.name())
        .constant("BYTES", format.quantization.block_bytes())
}

/// `blocks`, with the bytes of each row side by side.
fn with_rows(cx: &mut Context, blocks: &View) -> Result<View> {
    if blocks.layout.strides().last() == Some(&1) {
        Ok(blocks.clone())
    } else {
        copy::pack(cx, blocks)
    }
}

pub fn quantize(cx: &mut Context, x: &View, format: Format, out: &Meta) -> Result<View> {
    let out = cx.allocate(&out.shape, DType::U8)?;
    kernel(include_str!("wgsl/quantize.wgsl"), format)
        .input("x", x, 0)
        .output(&out, 0)
        .value("divisor", format.extreme.into(), DType::F32)
        .launch(cx, x.numel() / format.quantization.block_len())?;
    Ok(out)
}

pub fn dequantize(cx: &mut Context, blocks: &View, format: Format, out: &Meta) -> Result<View> {
    let (blocks, out) = (with_rows(cx, blocks)?, cx.allocate(&out.shape, DType::F32)?);
    let body = concat!(include_str!("wgsl/block.wgsl"), include_str!("wgsl/dequantize.wgsl"));
    kernel(body, format)
        .input("w", &blocks, 0)
        .output(&out, 0)
        .launch(cx, out.numel() / 8)
        .map(|()| out)
}

pub fn matmul(
    cx: &mut Context,
    a: &View,
    blocks: &View,
    format: Format,
    out: &Meta,
) -> Result<View> {
    if a.numel() == 0 {
        return cx.zeros(&out.shape, DType::F32);
    }
    let (blocks, out, last) =
        (with_rows(cx, blocks)?, cx.allocate(&out.shape, DType::F32)?, a.dims().len() - 1);
    let (m, k) = (a.numel() / a.dims()[last], a.dims()[last]);
    // A thin matmul has too few columns to fill a GPU, so threads share the inner dimension too.
    let (rows, threads) = (
        if m == 1 { 1 } else { 8 },
        if (m <= 8 && cx.gpu.is_hardware) || k > 400_000 { 16 } else { 1 },
    );
    let body = concat!(include_str!("wgsl/block.wgsl"), include_str!("wgsl/quantized_matmul.wgsl"));
    for (start, piece) in blocks.pieces(0)? {
        let n = piece.dims()[0];
        kernel(body, format)
            .input("a", a, 1)
            .input("w", &piece, 1)
            .output(&out.narrow(last, start, n), 1)
            .number("m", m)
            .constant("ROWS", rows)
            .constant("THREADS", threads)
            .group(64, true)
            .loop_iterations(k / 8 / threads)
            .launch(cx, m.div_ceil(rows) * n.div_ceil(64 / threads) * 64)?;
    }
    Ok(out)
}
