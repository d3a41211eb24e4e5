//! Rotary embedding and cache writes. Each is little work, and a layer has three in a row, so they
//! are held back and share one launch. Any other command launches them first.

use cubecl::prelude::*;
use tensor_ir::{DType, Layout, RangeSubject, Result};

use super::slots::{Slots, SlotsArguments};
use super::{copy, index};
use crate::context::Context;
use crate::cube::operand::Operand;
use crate::cube::{dtype, float};
use crate::launch::{Binding, ELEMENT, Grid, MAX_PLACES, arguments, launch};
use crate::view::View;

/// The writes in one launch, and the buffers that so many may need.
const MOST_WRITES: usize = 3;
const BINDINGS: usize = 8 * MOST_WRITES;

arguments! {
    /// Writes rows, rotated if it has `cosines`, to a cache if `slots` has a position.
    WriteArguments as Write, WriteExpand {
        x: Binding => Operand,
        cosines: Option<Binding> => Operand,
        sines: Option<Binding> => Operand,
        interleaved: bool => u32,
        out: Binding => Operand,
        slots: SlotsArguments => Slots,
        /// Of a cache write's source.
        batch: usize => u32,
        heads: usize => u32,
        tokens: usize => u32,
        /// It has a thread for each element.
        count: usize => u32,
    }
}

/// The inputs of a rotary embedding, all with the same rows.
#[derive(Clone)]
struct Rotation {
    x: View,
    cosines: View,
    sines: View,
    interleaved: bool,
}

#[derive(Default)]
pub struct Held {
    writes: Vec<WriteArguments>,
    /// If the first write is a rotary embedding.
    rotation: Option<Rotation>,
    iterations: usize,
    dtype: Option<DType>,
}

#[cube]
impl Write {
    fn element<F: Float>(&self, row: u32, column: u32) -> F {
        let start = self.x.place(row);
        let own = self.x.real::<F>(start + column * self.x.stride(0usize));
        let is_rotated = self.cosines.is_given();
        if comptime!(is_rotated) {
            let half = self.x.size(0usize) / 2;
            let is_interleaved = self.interleaved == 1;
            let pair = select(is_interleaved, column / 2, column % half);
            let is_second = select(is_interleaved, column % 2, column / half) == 1;
            let apart = select(is_interleaved, 1u32, half);
            let partner = select(is_second, column - apart, column + apart);
            let other = self.x.real::<F>(start + partner * self.x.stride(0usize));
            let cosine = self
                .cosines
                .real::<F>(self.cosines.place(row) + pair * self.cosines.stride(0usize));
            let sine =
                self.sines.real::<F>(self.sines.place(row) + pair * self.sines.stride(0usize));
            let rotated = float::opaque::<F>(own * cosine)
                + float::opaque::<F>(select(is_second, other, -other) * sine);
            float::of_bits::<F>(dtype::rounded(
                float::bits_of::<F>(rotated),
                comptime!(self.x.key.dtype),
            ))
        } else {
            own
        }
    }

    /// Whether a later token, of this sequence or a later one, goes to the same row of the same
    /// block. Only a table that names a block twice can make it so.
    fn is_overwritten(&self, sequence: u32, token: u32, block: u32, row: u32) -> bool {
        let mut found = false;
        let is_paged = self.slots.table.is_given();
        if comptime!(is_paged) {
            let len = self.slots.block_len;
            for other in sequence..self.batch {
                let first = self.slots.position_of(other);
                let later = select(other == sequence, token + 1, first);
                let end = first + self.tokens;
                for entry in later / len..end.div_ceil(len) {
                    let rival = entry * len + row;
                    let is_same = self.slots.block_at(other * self.slots.width + entry) == block;
                    found |= (rival >= later) & (rival < end) & is_same;
                }
            }
        }
        found
    }

    fn run<F: Float>(&self, id: u32) {
        let row = id / self.x.size(0usize);
        let column = id % self.x.size(0usize);
        let value = self.element::<F>(row, column);
        let is_cached = self.slots.position.is_given();
        if comptime!(is_cached) {
            self.slots.check_table(id, self.count);
            let sequence = row / self.tokens / self.heads;
            let token = self.slots.position_of(sequence) + row % self.tokens;
            let (block, line) = self.slots.slot_of(sequence, token);
            if !self.is_overwritten(sequence, token, block, line) {
                let head = self.out.place(block)
                    + row / self.tokens % self.heads * self.out.stride(0usize);
                self.out.set_real::<F>(
                    head + line * self.out.stride(1usize) + column * self.out.stride(2usize),
                    value,
                );
            }
        } else {
            self.out.set_real::<F>(id, value);
        }
    }
}

#[cube]
fn write_tokens<F: Float>(id: u32, writes: Sequence<Write>, #[comptime] _config: ()) {
    let mut own = id;
    #[unroll]
    for index in 0..writes.len() {
        let write = &writes[index];
        // For the threads of an earlier write, this has wrapped to a huge number.
        if own < write.count {
            write.run::<F>(own);
        }
        own -= write.count;
    }
}

fn is_same(a: &Binding, b: &Binding) -> bool {
    let place = |it: &Binding| (it.buffer.memory.descriptor().id, it.buffer.offset_start);
    place(a) == place(b)
}

impl WriteArguments {
    /// A write of the rows of `x`, or of those that a `rotation` gives.
    fn new(
        x: &View,
        rotation: Option<&Rotation>,
        out: Binding,
        slots: SlotsArguments,
    ) -> Result<Self> {
        let dim = |index: usize| x.dims().get(index).copied().unwrap_or(1);
        Ok(Self {
            x: rotation.map_or(x, |it| &it.x).input(1)?,
            cosines: rotation.map(|it| it.cosines.input(1)).transpose()?,
            sines: rotation.map(|it| it.sines.input(1)).transpose()?,
            interleaved: rotation.is_some_and(|it| it.interleaved),
            out,
            slots,
            batch: dim(0),
            heads: dim(1),
            tokens: dim(2),
            count: x.numel(),
        })
    }

    /// Whether it reads or writes the buffer of `other`.
    fn touches(&self, other: &Binding) -> bool {
        let optional = [&self.cosines, &self.sines, &self.slots.position, &self.slots.table];
        [&self.x, &self.out]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .any(|it| is_same(it, other))
    }
}

impl Held {
    /// If `source` is a box of whole rows of the held rotation's result: the rotation of only those.
    fn rotation_of(&self, source: &View) -> Option<Rotation> {
        let whole = self.rotation.as_ref()?;
        let result = Layout::packed(whole.x.dims());
        let is_result =
            is_same(&source.input(0).ok()?, &self.writes[0].out) && source.dtype == whole.x.dtype;
        if !is_result
            || result.dims().len() != source.dims().len()
            || result.dims().last() != source.dims().last()
        {
            return None;
        }
        let mut part = whole.clone();
        for (dim, ((len, stride), (size, own_stride))) in
            source.layout.axes().zip(result.axes()).enumerate()
        {
            let start = source.layout.offset / own_stride % size;
            if start + len > size || (len > 1 && stride != own_stride) {
                return None;
            } else if len < size {
                for view in [&mut part.x, &mut part.cosines, &mut part.sines] {
                    *view = view.narrow(dim, start, len);
                }
            }
        }
        Some(part)
    }
}

impl Context {
    /// Holds `write` back, after launching those that it cannot join.
    fn hold(&mut self, write: WriteArguments, dtype: DType, iterations: usize) -> Result<()> {
        let held = &self.held;
        let clashes =
            |other: &WriteArguments| other.touches(&write.out) || write.touches(&other.out);
        let count = write.count + held.writes.iter().map(|it| it.count).sum::<usize>();
        if held.writes.len() == MOST_WRITES
            || held.writes.iter().any(clashes)
            || held.dtype.is_some_and(|it| it != dtype)
            || count > MAX_PLACES / 2
            || self.gpu.features.max_bindings < BINDINGS
            || !self.gpu.has_room_for_kernels()
        {
            self.launch_held()?;
        }
        // One that may be refused is not held, since its error belongs to its own op.
        if iterations > 1000 || write.count > MAX_PLACES / 2 {
            self.launch_held()?;
            return self.launch_writes(vec![write], dtype, iterations);
        }
        self.held.writes.push(write);
        self.held.iterations = self.held.iterations.max(iterations);
        self.held.dtype = Some(dtype);
        Ok(())
    }

    fn launch_writes(
        &mut self,
        writes: Vec<WriteArguments>,
        dtype: DType,
        iterations: usize,
    ) -> Result<()> {
        let grid =
            Grid::threads(writes.iter().map(|it| it.count).sum()).looping(iterations, 4 * ELEMENT);
        launch!(self, grid, write_tokens[dtype](writes; ())).map(drop)
    }

    #[inline]
    pub fn launch_held(&mut self) -> Result<()> {
        let Some(dtype) = self.held.dtype else { return Ok(()) };
        let Held { writes, iterations, .. } = std::mem::take(&mut self.held);
        self.launch_writes(writes, dtype, iterations)
            .inspect_err(|cause| self.broken = Some(cause.clone()))
    }
}

pub fn rope(cx: &mut Context, x: &View, cos: &View, sin: &View, interleaved: bool) -> Result<View> {
    let last = x.dims().len() - 1;
    let pairs = x.narrow(last, 0, x.dims()[last] / 2);
    let rotation = Rotation {
        x: x.clone(),
        cosines: cos.expand(pairs.dims()),
        sines: sin.expand(pairs.dims()),
        interleaved,
    };
    let out = cx.allocate(x.dims(), x.dtype)?;
    let write = WriteArguments::new(x, Some(&rotation), out.output(0)?, SlotsArguments::none())?;
    cx.launch_held()?;
    cx.hold(write, dtype::widened(x.dtype), 1)?;
    cx.held.rotation = cx.held.dtype.map(|_| rotation);
    Ok(out)
}

/// `cache` with `source` written in, in place unless anything else holds it.
pub fn cache_write(
    cx: &mut Context,
    cache: &View,
    source: &View,
    position: &View,
    table: Option<&View>,
) -> Result<View> {
    let [batch, tokens] = [0, 2].map(|dim| source.dims()[dim]);
    let out = copy::exclusive(cx, cache)?;
    if batch == 0 {
        return Ok(out);
    } else if source.numel() == 0 {
        // With no tokens, the positions and the table are still checked.
        let end = super::slots::capacity(cache, table) as i64 + 1;
        index::in_range(cx, "cache_write", position, RangeSubject::Position, 0, end)?;
        if let Some(table) = table {
            index::in_range(
                cx,
                "cache_write",
                table,
                RangeSubject::Block,
                0,
                cache.dims()[0] as i64,
            )?;
        }
        return Ok(out);
    }
    let slots =
        SlotsArguments::new(cx, "cache_write", cache, [Some(position), table], [batch, tokens])?;
    let rivals = table.map_or(0, |_| batch.saturating_mul(tokens / cache.dims()[2] + 3));
    let iterations = rivals.saturating_add(slots.entries.div_ceil(source.numel()));
    let write =
        WriteArguments::new(source, cx.held.rotation_of(source).as_ref(), out.output(3)?, slots)?;
    cx.hold(write, dtype::widened(source.dtype), iterations)?;
    Ok(out)
}
