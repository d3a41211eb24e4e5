//! Attention in one launch. No matrix of scores is ever stored, and unseen keys are never read.

use tensor_ir::{DType, Result};

use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::{Access, lane};
use crate::view::View;

/// Which keys a query sees.
pub struct Visible<'a> {
    pub causal: bool,
    pub position: Option<&'a View>,
    pub mask: Option<&'a View>,
}

pub fn attention(
    cx: &mut Context,
    [q, k, v]: [&View; 3],
    Visible { causal, position, mask }: Visible,
    scale: f64,
) -> Result<View> {
    let (batch, heads, queries, size) = (q.dims()[0], q.dims()[1], q.dims()[2], q.dims()[3]);
    let (keys, value_size) = (k.dims()[2], v.dims()[3]);
    // A model joins the heads next, which this order makes a view.
    let out = cx.allocate(&[batch, queries, heads, value_size], q.dtype)?;
    let out = out.with(out.layout.permute([0, 2, 1, 3]));
    let threads = if cx.gpu.is_hardware { 64 } else { 8 };
    let columns = value_size.div_ceil(threads).min(16);
    let slabs = value_size.div_ceil(threads * columns);

    let access = |x: &View| if x.has_vectors_along(3) { Access::ReadVectors } else { Access::Read };
    let mut kernel = Kernel::new(
        concat!(include_str!("wgsl/across.wgsl"), include_str!("wgsl/attention.wgsl")),
        q.dtype,
    )
    .operand("q", q, 2, access(q))
    .operand("k", k, 2, access(k))
    .input("v", v, 2)
    .output(&out, 2)
    .value("scale", scale.into(), q.dtype)
    .number("causal", causal.into())
    .number("sharing", heads / k.dims()[1])
    .number("slabs", slabs)
    .constant("ROWS", columns);
    if let Some(mask) = mask {
        kernel = kernel.input(
            if mask.dtype == DType::Bool { "allowed" } else { "added" },
            &mask.expand(&[batch, heads, queries, keys]),
            1,
        );
    }
    if let Some(position) = position {
        let flag = cx.flag("attention", move |at| {
            format!("{queries} queries at position {at} do not lie within {keys} keys")
        })?;
        kernel = kernel
            .input("position", position, 0)
            .word("$I", lane(position.dtype))
            .number("end", keys.saturating_sub(queries) + 1)
            .flag(&flag);
    }
    let iterations = keys.div_ceil(threads).saturating_mul(size / 4 + threads + 8);
    kernel
        .group(threads, true)
        .loop_iterations(iterations)
        .launch(cx, batch * heads * queries * slabs * threads)
        .map(|()| out)
}
