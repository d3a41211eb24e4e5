//! Attention in one launch, and writes to its cache. No matrix of scores is ever stored, and keys
//! outside a query's causal window are never read.

use tensor_ir::{AttentionParams, DType, Layout, RangeSubject, Result};

use super::copy;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::{Access, compute_type};
use crate::view::View;

/// Where in a cache the tokens of a batch lie.
struct Slots<'a> {
    cache: &'a View,
    position: Option<&'a View>,
    table: Option<&'a View>,
    batch: usize,
    /// The tokens of each sequence, from its position.
    tokens: usize,
}

impl Slots<'_> {
    /// How many tokens of each sequence the cache has room for.
    fn capacity(&self) -> usize {
        self.cache.dims()[2].saturating_mul(self.table.map_or(1, |table| table.dims()[1]))
    }

    /// The loop iterations in which each of `threads` checks its share of the table.
    fn checks(&self, threads: usize) -> usize {
        self.table.map_or(0, |table| table.numel().div_ceil(threads))
    }

    /// Declares what `slots.wgsl` needs. Errors name `op`.
    fn declare(&self, cx: &mut Context, mut kernel: Kernel, op: &'static str) -> Result<Kernel> {
        if let Some(position) = self.position {
            let end = self.capacity().saturating_sub(self.tokens) + 1;
            let flag =
                cx.flag(op, move |at| RangeSubject::Position.error_message(at, 0, end as i64))?;
            let stride = if position.numel() == 1 { 0 } else { position.layout.strides()[0] };
            let each = position.with(Layout::of(position.layout.offset, [(self.batch, stride)]));
            kernel = kernel
                .input("position", &each, 0)
                .word("$POSITION", compute_type(position.dtype))
                .number("end", end)
                .flag("position_flag", &flag);
        }
        if let Some(table) = self.table {
            let blocks = self.cache.dims()[0];
            let flag = cx.flag(op, move |block| {
                RangeSubject::Block.error_message(block, 0, blocks as i64)
            })?;
            kernel = kernel
                .input("table", table, 0)
                .word("$BLOCK", compute_type(table.dtype))
                .number("entries", table.numel())
                .number("width", table.dims()[1])
                .number("blocks", blocks)
                .number("block_len", self.cache.dims()[2])
                .flag("block_flag", &flag);
        }
        Ok(kernel)
    }
}

pub fn attention(
    cx: &mut Context,
    [q, k, v]: [&View; 3],
    rest: &[View],
    params: &AttentionParams,
) -> Result<View> {
    const BODY: &str = concat!(
        include_str!("wgsl/across.wgsl"),
        include_str!("wgsl/slots.wgsl"),
        include_str!("wgsl/attention.wgsl")
    );
    let [batch, heads, queries, size] = [0, 1, 2, 3].map(|dim| q.dims()[dim]);
    let value_size = v.dims()[3];
    let [mask, position, table] = params.optional(rest);
    let slots = Slots { cache: k, position, table, batch, tokens: queries };
    let keys = slots.capacity();
    let window = params.window.unwrap_or(usize::MAX).min(keys.max(queries));

    // A model joins the heads next, which this order makes a view.
    let out = cx.allocate(&[batch, queries, heads, value_size], q.dtype)?;
    let out = out.with(out.layout.permute([0, 2, 1, 3]));
    let group = if cx.gpu.is_hardware { 64 } else { 8 };
    let columns = value_size.div_ceil(group).min(16);
    let slabs = value_size.div_ceil(group * columns);

    let access = |x: &View| if x.has_vectors_along(3) { Access::ReadVectors } else { Access::Read };
    let mut kernel = Kernel::new(BODY, q.dtype)
        .operand("q", q, 2, access(q))
        .operand("k", k, 2, access(k))
        .input("v", v, 2)
        .output(&out, 2)
        .value("scale", params.scale.into(), q.dtype)
        .number("causal", params.causal.into())
        .number("keys", keys)
        .number("window", window)
        .number("heads", heads)
        .number("key_heads", k.dims()[1])
        .number("slabs", slabs)
        .constant("ROWS", columns);
    if let Some(cap) = params.softcap {
        kernel = kernel.value("softcap", cap.into(), q.dtype);
    }
    if let Some(mask) = mask {
        let name = if mask.dtype == DType::Bool { "allowed" } else { "added" };
        kernel = kernel.input(name, &mask.expand(&[batch, heads, queries, keys]), 1);
    }
    let threads = batch * heads * queries * slabs * group;
    let iterations = window.min(keys).div_ceil(group).saturating_mul(size / 4 + group + 8);
    slots
        .declare(cx, kernel, "attention")?
        .group(group, true)
        .loop_iterations(iterations.saturating_add(slots.checks(threads)))
        .launch(cx, threads)?;
    Ok(out)
}

/// Through a table, each thread looks for a later token that has its slot. That is quadratic,
/// and one dispatch cannot be stopped.
const MAX_RIVAL_CHECKS: u64 = 1 << 38;

/// `cache` with `source` written in, in place unless anything else holds it.
pub fn cache_write(
    cx: &mut Context,
    cache: &View,
    source: &View,
    position: &View,
    table: Option<&View>,
) -> Result<View> {
    const BODY: &str =
        concat!(include_str!("wgsl/slots.wgsl"), include_str!("wgsl/cache_write.wgsl"));
    let [batch, heads, tokens, size] = [0, 1, 2, 3].map(|dim| source.dims()[dim]);
    let out = copy::exclusive(cx, cache)?;
    if batch == 0 {
        return Ok(out);
    }
    let slots = Slots { cache, position: Some(position), table, batch, tokens };
    // With no tokens, the positions and the table are still checked.
    let threads = batch.saturating_mul((tokens * size).max(1));
    let rivals = table.map_or(0, |_| batch.saturating_mul(tokens / cache.dims()[2] + 3));
    if threads.saturating_mul(rivals) as u64 > MAX_RIVAL_CHECKS {
        let message =
            format!("{batch} sequences of {tokens} tokens are too many; write fewer at once");
        return Err(tensor_ir::Error::new(tensor_ir::ErrorKind::Unsupported, message));
    }
    let kernel = Kernel::new(BODY, source.dtype).input("x", source, 3).output(&out, 3);
    slots
        .declare(cx, kernel, "cache_write")?
        .number("batch", batch)
        .loop_iterations(rivals.saturating_add(heads + slots.checks(threads)))
        .launch(cx, threads)?;
    Ok(out)
}
