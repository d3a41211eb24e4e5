//! Matmuls. Weights are read as they are stored, and sums of floats are never below `f32`.

use tensor_ir::{DType, Dims, Meta, Result};

use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::{Access, compute_type};
use crate::view::View;

/// Up to this many rows, a matmul is bound by reading its right side once.
const THIN: usize = 4;

pub fn is_thin(out: &Meta) -> bool {
    out.dtype == DType::F32 && out.shape[out.shape.len() - 2] <= THIN
}

/// `a * b`, plus at most two `addends`, which are broadcast.
pub fn matmul(cx: &mut Context, a: &View, b: &View, addends: &[View], out: &Meta) -> Result<View> {
    let (rows, columns) = (out.shape.len() - 2, out.shape.len() - 1);
    let batched = |x: &View| {
        x.expand(&Dims::from_iter(
            out.shape[..rows].iter().chain(&x.dims()[x.dims().len() - 2..]).copied(),
        ))
    };
    let (a, b) = (batched(a), batched(b));
    if addends.is_empty()
        && let Some(result) = cx.cooperative_matmul(&a, &b, out)?
    {
        return Ok(result);
    }
    let mut addends: Vec<_> = addends.iter().map(|addend| addend.expand(&out.shape)).collect();
    let mut result = cx.allocate(&out.shape, out.dtype)?;
    // A weight that is past the buffer limit is cut one way or the other.
    if let Ok(pieces) = b.pieces(columns) {
        for (start, piece) in pieces {
            let under = |x: &View| x.narrow(columns, start, piece.dims()[columns]);
            launch(cx, &a, &piece, &Vec::from_iter(addends.iter().map(under)), &under(&result))?;
        }
        return Ok(result);
    }
    for (start, piece) in b.pieces(rows)? {
        if start > 0 {
            addends = vec![std::mem::replace(&mut result, cx.allocate(&out.shape, out.dtype)?)];
        }
        launch(cx, &a.narrow(columns, start, piece.dims()[rows]), &piece, &addends, &result)?;
    }
    Ok(result)
}

fn launch(cx: &mut Context, a: &View, b: &View, addends: &[View], out: &View) -> Result<()> {
    let (rows, columns) = (out.dims().len() - 2, out.dims().len() - 1);
    let (m, n, k) = (out.dims()[rows], out.dims()[columns], a.dims()[columns]);
    let with_ends = |body| {
        Kernel::new(body, out.dtype)
            .input("first", addends.first(), 2)
            .input("second", addends.get(1), 2)
            .output(out, 2)
    };
    if compute_type(out.dtype) != "f32" {
        let kernel = with_ends(concat!(
            include_str!("wgsl/matmul_end.wgsl"),
            include_str!("wgsl/plain_matmul.wgsl")
        ));
        return kernel.input("a", a, 2).input("b", b, 2).loop_iterations(k).launch(cx, out.numel());
    }

    let along_n = n % 4 == 0 && b.has_vectors_along(columns);
    let access = |vectors| if vectors { Access::ReadVectors } else { Access::Read };
    let tile_rows = match m {
        1 => 1,
        2..=THIN => THIN,
        _ if m <= 12 => 8,
        _ => 16,
    };
    // A thin matmul has too few tiles to fill a GPU, so threads share the inner dimension too.
    // On a CPU, a load costs far more than a spilled register, so tiles are wide.
    let (threads, tiles, spans) = match (m <= THIN && cx.gpu.is_hardware) || k > 4 * 50_000 {
        true => (32, if along_n { 8 } else { 2 }, 1),
        false if !cx.gpu.is_hardware && m >= 64 && n >= 128 => (1, 8, 4),
        false => (1, if n <= 64 { 16 } else { 64 }, 1),
    };
    let groups = out.numel() / (m * n) * m.div_ceil(tile_rows) * n.div_ceil(4 * tiles * spans);
    with_ends(concat!(include_str!("wgsl/matmul_end.wgsl"), include_str!("wgsl/matmul.wgsl")))
        .operand("a", a, 2, access(a.has_vectors_along(columns)))
        .operand("b", b, 2, access(along_n || b.has_vectors_along(rows)))
        .constant("ALONG_N", along_n)
        .constant("ROWS", tile_rows)
        .constant("SPANS", spans)
        .constant("THREADS", threads)
        .group(threads * tiles, true)
        .loop_iterations(k / 4 / threads)
        .launch(cx, groups * threads * tiles)
}
