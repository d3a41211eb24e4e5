//! Caches of keys and values: where each sequence's tokens lie, and writing them there.

use smallvec::SmallVec;
use tensor_ir::{Meta, Op, RangeSubject, ScatterOp};

use super::Decomposed;
use crate::autodiff::{Backward, each_input, keeping};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// Writes each sequence of `source`, `[batch, heads, length, size]`, into this cache of keys or
    /// values from its `position`: in place, unless the cache is shared.
    ///
    /// The cache, `position` and `block_table` are as [`attention`](Self::attention) takes them,
    /// and poison the cache where they would poison that. `source` may be `f32` where the cache is
    /// `f16` or `bf16`. Where two sequences write one place, the later stays.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{AttentionOptions, DType, Device, Tensor};
    /// # let device = Device::cpu();
    /// // Eight blocks of 16 tokens. One sequence has 20 tokens so far, and the other has 3.
    /// let mut keys = Tensor::zeros([8, 2, 16, 64], DType::F16, &device)?;
    /// let mut values = keys.zeros_like()?;
    /// let table = Tensor::from_vec(vec![5, 2, 7, 0], [2, 2], &device)?;
    /// let position = Tensor::from_vec(vec![20, 3], [2], &device)?;
    /// let token = Tensor::ones([2, 2, 1, 64], DType::F32, &device)?;
    ///
    /// keys.cache_write_(&position, &token, Some(&table))?;
    /// values.cache_write_(&position, &token, Some(&table))?;
    /// let options = AttentionOptions::default().causal_from(&position).block_table(&table);
    /// assert_eq!(token.attention(&keys, &values, options)?.shape(), [2, 2, 1, 64]);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn cache_write_(
        &mut self,
        position: &Self,
        source: &Self,
        block_table: Option<&Self>,
    ) -> Result<()> {
        let rest: SmallVec<[_; 3]> = [source, position].into_iter().chain(block_table).collect();
        if Self::are_recorded(&[self, source]) || !self.is_decomposed(&Op::CacheWrite, &rest)? {
            return self.update(Op::CacheWrite, &rest);
        }
        // A decomposition only borrows its inputs, and so would copy the cache.
        write(self, source, position, block_table).map_err(|cause| cause.context("cache_write"))
    }

    /// Checks `op(self, rest...)`, and says whether the device lacks a kernel for it.
    pub(super) fn is_decomposed(&self, op: &Op, rest: &[&Self]) -> Result<bool> {
        let inputs: SmallVec<[_; 4]> = [&self].into_iter().chain(rest).map(|it| &it.0).collect();
        Ok(!self.0.client().check(op, &inputs)?.1)
    }

    /// The same values, poisoned if `indices` are: for a result that none of them reaches.
    pub(super) fn poisoned_by(&self, indices: &Self) -> Result<Self> {
        self.masked_fill(&indices.lt(0)?.any()?, 0)
    }
}

/// A batch's positions and block table, which are poisoned if they do not fit their cache.
pub struct Sequences {
    /// How many tokens each has room for.
    pub capacity: usize,
    /// `[batch or 1, 1]`.
    pub positions: Option<Tensor>,
    table: Option<Tensor>,
}

impl Sequences {
    /// The sequences of a cache of `shape`, for `len` tokens from each one's position.
    pub fn new(
        shape: &[usize],
        len: usize,
        positions: Option<&Tensor>,
        table: Option<&Tensor>,
    ) -> Result<Self> {
        let capacity = table.map_or(1, |table| table.shape()[1]) * shape[2];
        let starts = 0..capacity.saturating_sub(len) as i64 + 1;
        let positions = positions
            .map(|it| it.reshape([it.numel(), 1])?.in_range(RangeSubject::Position, starts));
        let table = table.map(|it| it.in_range(RangeSubject::Block, 0..shape[0] as i64));
        Ok(Self { capacity, positions: positions.transpose()?, table: table.transpose()? })
    }

    /// `result`, poisoned if these are.
    pub fn poisoning(&self, mut result: Tensor) -> Result<Tensor> {
        for checked in self.positions.iter().chain(&self.table) {
            result = result.poisoned_by(checked)?;
        }
        Ok(result)
    }

    /// Each sequence's part of `cache`, as `[batch, heads, capacity, size]`.
    pub fn gather(&self, cache: &Tensor) -> Result<Tensor> {
        let Some(table) = &self.table else { return Ok(cache.clone()) };
        let shape = [table.shape()[0], cache.shape()[1], self.capacity, cache.shape()[3]];
        cache.index_select(0, table)?.transpose(1, 2)?.reshape(shape)
    }
}

/// For each row of a source of shape `source`, in order, the row of the cache that it is written to.
fn target_rows(
    cache: &[usize],
    source: &[usize],
    position: &Tensor,
    table: Option<&Tensor>,
) -> Result<Tensor> {
    let (batch, heads, len) = (source[0], source[1], source[2]);
    let block_len = cache[2];
    let sequences = Sequences::new(cache, len, Some(position), table)?;
    let mut tokens = position.iota(len)?.expand([batch, len])?;
    if let Some(positions) = &sequences.positions {
        tokens = tokens.add(positions)?;
    }
    let (blocks, places) = match &sequences.table {
        Some(table) => {
            (table.gather(1, &tokens.floor_divide(block_len)?)?, tokens.remainder(block_len)?)
        }
        None => (position.iota(batch)?.unsqueeze(1)?, tokens),
    };
    let in_first_head = blocks.mul(heads * block_len)?.add(&places)?;
    let head_starts = position.iota(heads)?.mul(block_len)?.unsqueeze(1)?;
    in_first_head.unsqueeze(1)?.add(&head_starts)?.reshape(-1)
}

fn write(
    cache: &mut Tensor,
    source: &Tensor,
    position: &Tensor,
    table: Option<&Tensor>,
) -> Result<()> {
    let shape = cache.0.meta().shape;
    if cache.numel() == 0 {
        return Ok(());
    } else if source.numel() == 0 {
        let sequences = Sequences::new(&shape, source.shape()[2], Some(position), table)?;
        cache.0 = sequences.poisoning(cache.detach())?.0;
        return Ok(());
    }
    let size = shape[3];
    let rows = source.to_dtype(cache.dtype())?.reshape([source.numel() / size, size])?;
    let index = target_rows(&shape, source.shape(), position, table)?;
    let index = index.unsqueeze(1)?.expand(rows.shape())?;
    cache.update(Op::Reshape { dims: [shape.numel() / size, size][..].into() }, &[])?;
    let written = cache.update(Op::Scatter { op: ScatterOp::Set, dim: 0 }, &[&index, &rows]);
    cache.update(Op::Reshape { dims: shape[..].into() }, &[]).and(written)
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let Op::CacheWrite = op else { return Ok(None) };
    let mut cache = inputs[0].clone();
    write(&mut cache, &inputs[1], &inputs[2], inputs.get(3))?;
    Ok(Some(vec![cache]))
}

pub fn gradient(op: &Op, inputs: &[&Tensor], _: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let Op::CacheWrite = op else { return Ok(None) };
    let (source, position) = (inputs[1].0.meta().shape, inputs[2]);
    let derivative = |place| {
        let table = inputs.get(3).map(|table| table.detach());
        Ok(keeping!(position => |g| {
            if place == 1 {
                return source_gradient(&g, &source, &position, table.as_ref());
            }
            let mut g = g;
            let zeros = Tensor::zeros(&*source, g.dtype(), &g.device())?;
            g.cache_write_(&position, &zeros, table.as_ref()).map(|()| g)
        }))
    };
    each_input(inputs, derivative).map(Some)
}

/// From `g`, the gradient of the written cache, that of a source of `shape`.
fn source_gradient(
    g: &Tensor,
    shape: &[usize],
    position: &Tensor,
    table: Option<&Tensor>,
) -> Result<Tensor> {
    if shape.contains(&0) || g.numel() == 0 {
        return Tensor::zeros(shape, g.dtype(), &g.device());
    }
    let targets = target_rows(g.shape(), shape, position, table)?;
    let rows = g.flatten(0, 2)?;
    let mut gradient = rows.index_select(0, &targets)?;
    if table.is_some() {
        // A row that a later one has overwritten has no effect.
        let numbers = g.iota(targets.numel())?;
        let writers = Tensor::zeros([rows.shape()[0]], DType::I64, &g.device())?
            .apply(Op::Scatter { op: ScatterOp::Set, dim: 0 }, &[&targets, &numbers])?;
        let overwritten = writers.gather(0, &targets)?.ne(&numbers)?;
        gradient = gradient.masked_fill(&overwritten.unsqueeze(1)?, 0)?;
    }
    gradient.reshape(shape)
}
