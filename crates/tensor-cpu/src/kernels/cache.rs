//! Where each sequence's tokens lie in a cache of keys or values, and writing them there.

use std::ops::Range;

use tensor_ir::{DType, Layout, Meta, RangeSubject, Result};

use super::{copy, elementwise};
use crate::context::Context;
use crate::tensor::CpuTensor;

/// The numbers of `x` as packed `i64`, or an error unless all are in `0..end`.
pub fn checked(
    cx: &Context,
    x: &CpuTensor,
    subject: RangeSubject,
    end: usize,
) -> Result<CpuTensor> {
    let out = Meta::new(x.dims(), DType::I64)?;
    elementwise::in_range(cx, &mut x.clone(), subject, 0..end as i64, &out)
}

/// A batch's positions and block table, both checked. Without a table, each sequence is one block.
pub struct Sequences {
    /// How many tokens each has room for.
    pub capacity: usize,
    block_len: usize,
    positions: Option<CpuTensor>,
    table: Option<CpuTensor>,
}

/// Tokens of a sequence that lie in one block.
pub struct Span {
    pub block: usize,
    /// The first one's place in the block.
    pub start: usize,
    pub len: usize,
    /// How many of the tokens that were asked for come before them.
    pub done: usize,
}

impl Sequences {
    /// The sequences of `cache`, for `len` tokens from each one's position.
    pub fn new(
        cx: &Context,
        cache: &CpuTensor,
        len: usize,
        positions: Option<&CpuTensor>,
        table: Option<&CpuTensor>,
    ) -> Result<Self> {
        let (blocks, block_len) = (cache.dims()[0], cache.dims()[2]);
        let capacity = table.map_or(1, |table| table.dims()[1]) * block_len;
        let end = capacity.saturating_sub(len) + 1;
        let positions = positions.map(|it| checked(cx, it, RangeSubject::Position, end));
        let table = table.map(|it| checked(cx, it, RangeSubject::Block, blocks));
        Ok(Self {
            capacity,
            block_len,
            positions: positions.transpose()?,
            table: table.transpose()?,
        })
    }

    fn positions(&self) -> &[i64] {
        self.positions.as_ref().map_or(&[0], CpuTensor::storage)
    }

    pub fn position(&self, sequence: usize) -> usize {
        match self.positions() {
            [shared] => *shared as usize,
            each => each[sequence] as usize,
        }
    }

    pub fn largest_position(&self) -> usize {
        self.positions().iter().max().map_or(0, |it| *it as usize)
    }

    /// Where `tokens` of a sequence lie, in their order.
    pub fn spans(
        &self,
        sequence: usize,
        tokens: Range<usize>,
    ) -> impl ExactSizeIterator<Item = Span> {
        let len = self.block_len;
        let entries =
            if tokens.is_empty() { 0..0 } else { tokens.start / len..tokens.end.div_ceil(len) };
        entries.map(move |entry| {
            let block = match &self.table {
                Some(table) => table.storage::<i64>()[sequence * table.dims()[1] + entry] as usize,
                None => sequence,
            };
            let first = tokens.start.max(entry * len);
            let end = tokens.end.min((entry + 1) * len);
            Span { block, start: first - entry * len, len: end - first, done: first - tokens.start }
        })
    }
}

pub fn write(
    cx: &Context,
    cache: &mut CpuTensor,
    source: &CpuTensor,
    positions: &CpuTensor,
    table: Option<&CpuTensor>,
) -> Result<CpuTensor> {
    let (batch, len) = (source.dims()[0], source.dims()[2]);
    let sequences = Sequences::new(cx, cache, len, Some(positions), table)?;
    if source.layout.numel() == 0 {
        return Ok(cache.clone());
    }
    let source = elementwise::cast(cx, source, cache.dtype)?;
    let whole = Layout::packed(cache.dims());
    let bytes = copy::make_exclusive(cx, cache)?;
    for sequence in 0..batch {
        let position = sequences.position(sequence);
        for span in sequences.spans(sequence, position..position + len) {
            let target = whole.slice(0, span.block, 1, 1).slice(2, span.start, span.len, 1);
            let tokens = source.layout.slice(0, sequence, 1, 1).slice(2, span.done, span.len, 1);
            copy::write_view(cx, bytes, &target, &source.view(tokens))?;
        }
    }
    Ok(cache.clone())
}
