//! The matmul of a mixture of experts.

use tensor_ir::{Meta, Op, Precision, RangeSubject, ScatterOp};

use super::Decomposed;
use crate::autodiff::{Backward, each_input, keeping, upcasting};
use crate::{DType, Quantization, Result, Tensor};

impl Tensor {
    /// Multiplies each row by the matrix of the expert that `index` names for it.
    ///
    /// `weights` is `[experts, in, out]`, and the integers `index` are `[tokens, slots]`. This
    /// tensor is `[tokens, slots, in]`, or `[tokens, 1, in]` if a token's experts all get one row.
    /// The result is `[tokens, slots, out]`, and is poisoned by an index that names no expert.
    /// `weights` may be `f16` or `bf16` where this is `f32`; give stacked linear layers as `.t()`.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{Device, Tensor};
    /// # let device = Device::cpu();
    /// let x = Tensor::from_vec(vec![1f32, 2.], [2, 1, 1], &device)?;
    /// let weights = Tensor::from_vec(vec![10f32, 20., 30.], [3, 1, 1], &device)?;
    /// let index = Tensor::from_vec(vec![0, 2, 1, 0], [2, 2], &device)?;
    /// assert_eq!(x.expert_matmul(&weights, &index)?.to_vec::<f32>()?, [10., 30., 40., 20.]);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn expert_matmul(&self, weights: &Self, index: &Self) -> Result<Self> {
        self.apply(Op::ExpertMatmul { precision: self.0.client().precision() }, &[weights, index])
    }

    /// As [`expert_matmul`](Self::expert_matmul), for `f32` rows and the blocks of
    /// `[experts, out, in]`. The rows may be rounded as in [`matmul_quantized`](Self::matmul_quantized).
    pub fn expert_matmul_quantized(
        &self,
        blocks: &Self,
        index: &Self,
        format: Quantization,
    ) -> Result<Self> {
        self.apply(Op::QuantizedExpertMatmul { format }, &[blocks, index])
    }
}

/// Rows grouped into tiles of one size, each for one expert, so that one batched matmul serves all.
/// A tile holds an expert's average share. So however the rows are spread, there are fewer than two
/// tiles for each expert, and no more than rows.
struct Tiles {
    /// The rows of a tile.
    len: usize,
    slots: usize,
    /// Each tile's expert.
    experts: Tensor,
    /// Each row's place among those of all tiles.
    places: Tensor,
}

/// `len` integers that are `filler`, but for `values` at `index`.
fn scattered(len: usize, filler: usize, index: &Tensor, values: &Tensor) -> Result<Tensor> {
    let mut all = Tensor::full([len], filler, DType::I64, &index.device())?;
    all.update(Op::Scatter { op: ScatterOp::Set, dim: 0 }, &[index, values]).map(|()| all)
}

impl Tiles {
    /// The tiles for an `index` that is not empty, among at least one expert.
    fn new(index: &Tensor, experts: usize) -> Result<Self> {
        let (rows, slots) = (index.numel(), index.shape()[1]);
        let index = index.in_range(RangeSubject::Index, 0..experts as i64)?.reshape([rows])?;
        let len = rows.div_ceil(experts);
        if len == 1 {
            return Ok(Self { len, slots, places: index.iota(rows)?, experts: index });
        }
        let mut counts = Tensor::zeros([experts], DType::I64, &index.device())?;
        counts.scatter_add_(0, &index, &index.ones_like()?)?;
        // In sorted order, a row moves on by the room that earlier experts leave in their last tiles.
        let room = counts.neg()?.remainder(len)?;
        let shifts = room.cumsum(0)?.sub(&room)?;
        let (sorted, order) = index.sort(0, false)?;
        let sorted_places = index.iota(rows)?.add(&shifts.gather(0, &sorted)?)?;
        let tiles = (rows + experts * (len - 1)) / len;
        Ok(Self {
            len,
            slots,
            experts: scattered(tiles, 0, &sorted_places.floor_divide(len)?, &sorted)?,
            places: scattered(rows, 0, &order, &sorted_places)?,
        })
    }

    /// `x`, `[tokens, slots or 1, size]`, as `[tiles, len, size]` with zeros where no row is.
    fn fill(&self, x: &Tensor) -> Result<Tensor> {
        let (tiles, count) = (self.experts.numel(), self.places.numel());
        let size = x.shape()[2];
        let mut rows = x.expand([x.shape()[0], self.slots, size])?.reshape([count, size])?;
        if self.len > 1 {
            let sources = scattered(tiles * self.len, count, &self.places, &x.iota(count)?)?;
            rows = rows.pad(&[(0, 1), (0, 0)], 0)?.index_select(0, &sources)?;
        }
        rows.reshape([tiles, self.len, size])
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let [x, weights, index] = inputs else { return Ok(None) };
    let (precision, format) = match *op {
        Op::ExpertMatmul { precision } => (precision, None),
        Op::QuantizedExpertMatmul { format } => (x.0.client().precision(), Some(format)),
        _ => return Ok(None),
    };
    let experts = weights.shape()[0];
    if weights.numel() == 0 {
        let index = index.in_range(RangeSubject::Index, 0..experts as i64)?;
        let zeros = Tensor::zeros(&*out.shape, out.dtype, &x.device())?;
        return Ok(Some(vec![zeros.poisoned_by(&index)?]));
    }
    let tiles = Tiles::new(index, experts)?;
    let matrices = match format {
        Some(format) => weights.index_select(0, &tiles.experts)?.dequantize(format)?.t()?,
        // Weights usually lie as `[experts, out, in]`, and are copied in that order.
        None => weights.t()?.index_select(0, &tiles.experts)?.t()?,
    };
    let rows = tiles.fill(x)?.matmul_with(&matrices, precision)?.flatten(0, 1)?;
    Ok(Some(vec![rows.index_select(0, &tiles.places)?.reshape(&*out.shape)?]))
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    if let (&Op::QuantizedExpertMatmul { format }, &[_, blocks, index]) = (op, inputs) {
        let precision = y.0.client().precision();
        let derivative = |_| {
            Ok(keeping!(blocks, index => |g| {
                g.apply(Op::ExpertMatmul { precision }, &[&blocks.dequantize(format)?, &index])
            }))
        };
        return each_input(inputs, derivative).map(Some);
    }
    let (&Op::ExpertMatmul { precision }, &[x, weights, index]) = (op, inputs) else {
        return Ok(None);
    };
    let experts = weights.shape()[0];
    let derivative = |place| {
        Ok(match place {
            0 => keeping!(weights, index => |g| {
                g.upcast()?.apply(Op::ExpertMatmul { precision }, &[&weights.t()?, &index])
            }),
            _ => upcasting!(x, index => |g| weight_gradient(&x, &g, &index, experts, precision)),
        })
    };
    each_input(inputs, derivative).map(Some)
}

/// It lies as `[experts, out, in]`, as weights usually do.
fn weight_gradient(
    x: &Tensor,
    g: &Tensor,
    index: &Tensor,
    experts: usize,
    precision: Precision,
) -> Result<Tensor> {
    let mut sums = Tensor::zeros([experts, g.shape()[2], x.shape()[2]], g.dtype(), &g.device())?;
    if sums.numel() > 0 && index.numel() > 0 {
        let tiles = Tiles::new(index, experts)?;
        let each = tiles.fill(g)?.t()?.matmul_with(&tiles.fill(x)?, precision)?;
        sums.index_add_(0, &tiles.experts, &each)?;
    }
    sums.t()
}
