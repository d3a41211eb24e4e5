//! Each pool as one along the rows and then one along the columns, which gather their taps.

use tensor_ir::{Meta, Op, PoolOp, RangeSubject, Window};

use crate::ops::Decomposed;
use crate::ops::patches::last_two;
use crate::{DType, Result, Tensor};

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let x = &inputs[0];
    let given = last_two(x.shape(), 1);
    let made = last_two(&out.shape, 1);
    let planes = |x: &Tensor| x.reshape([x.numel() / (given[0] * given[1]), given[0], given[1]]);
    let outputs = match op {
        Op::Pool2d { op, window } => {
            let [down, across] = Taps::both(window, given, made, x)?;
            vec![match op {
                PoolOp::Max => down.max(&across.max(&planes(x)?)?)?,
                PoolOp::Avg => down.mean(&across.mean(&planes(x)?.upcast()?)?)?,
            }]
        }
        Op::MaxPool2dIndices { window } => {
            let [down, across] = Taps::both(window, given, made, x)?;
            let (in_rows, columns) = across.max_with_index(&planes(x)?)?;
            let (values, rows) = down.max_with_index(&in_rows)?;
            vec![values, columns.t()?.gather(1, &rows)?.add(&rows.mul(given[1])?)?]
        }
        Op::MaxPool2dGrad { .. } => {
            let area = made[0] * made[1];
            let gradient = planes(x)?.flatten(1, 2)?.upcast()?;
            let index = inputs[1].in_range(RangeSubject::Index, 0..area as i64)?;
            let shape = [gradient.shape()[0], area];
            let mut sums = Tensor::zeros(shape, gradient.dtype(), &x.device())?;
            sums.scatter_add_(1, &index.reshape(gradient.shape())?, &gradient)?;
            vec![sums]
        }
        Op::AvgPool2dGrad { window, .. } => {
            let [down, across] = Taps::both(window, made, given, x)?;
            vec![across.mean_gradient(&down.mean_gradient(&planes(x)?.upcast()?)?)?]
        }
        _ => return Ok(None),
    };
    outputs.iter().map(|output| output.reshape(&*out.shape)).collect::<Result<_>>().map(Some)
}

/// [`Window::taps`] of all outputs along one dimension, computed on the device. Its pools take
/// `[planes, rows, len]` to `[planes, outputs, rows]`, so a second one pools the other dimension.
struct Taps {
    /// `[taps, outputs]`. A window that has fewer taps than others repeats its first.
    places: Tensor,
    is_repeat: Tensor,
    /// `[outputs]`, this dimension's factor of an average's divisor.
    divisors: Tensor,
    len: usize,
}

impl Taps {
    /// Along the height and along the width.
    fn both(window: &Window, from: [usize; 2], to: [usize; 2], x: &Tensor) -> Result<[Self; 2]> {
        let along = |axis: usize| Self::new(window, axis, from[axis], &x.iota(to[axis])?);
        Ok([along(0)?, along(1)?])
    }

    fn new(window: &Window, axis: usize, len: usize, outputs: &Tensor) -> Result<Self> {
        let (first, end, step, count, divisors);
        match *window {
            Window::Adaptive { size } => {
                let size = size[axis];
                let edges = outputs.mul(len)?;
                first = edges.floor_divide(size)?;
                end = edges.add(len + size - 1)?.floor_divide(size)?;
                step = 1;
                count = len.div_ceil(size) + usize::from(!len.is_multiple_of(size));
                divisors = end.sub(&first)?;
            }
            Window::Sliding { kernel, stride, padding, dilation, count_padding, .. } => {
                step = dilation[axis];
                count = kernel[axis];
                let origins = outputs.mul(stride[axis])?.sub(padding[axis])?;
                let reach = origins.add((count as i64 - 1) * step as i64 + 1)?;
                // From an origin in the padding, the remainder is the first tap in the input.
                first = origins.maximum(&origins.remainder(step)?)?;
                end = reach.minimum(len)?;
                divisors = if count_padding {
                    reach.minimum(len + padding[axis])?.sub(&origins)?
                } else {
                    end.sub(&first)?
                };
            }
        }
        let taps = outputs.iota(count.min(len.div_ceil(step)))?;
        let places = taps.mul(step)?.unsqueeze(1)?.add(&first)?;
        let is_repeat = places.ge(&end)?;
        Ok(Self { places: is_repeat.where_cond(&first, &places)?, is_repeat, divisors, len })
    }

    fn max(&self, x: &Tensor) -> Result<Tensor> {
        x.index_select(2, &self.places)?.max_dim(2, false)?.t()
    }

    fn max_with_index(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let windows = x.index_select(2, &self.places)?;
        let largest = windows.max_dim(2, true)?;
        // The least key is that of the last NaN, or else of the first maximum.
        let dtype = if i32::try_from(self.len).is_ok() { DType::I32 } else { DType::I64 };
        let places = self.places.to_dtype(dtype)?;
        let of_numbers = places.masked_fill(&windows.ne(&largest)?, self.len)?;
        let keys = windows.isnan()?.where_cond(&places.neg()?, &of_numbers)?;
        let index = keys.min_dim(2, false)?.abs()?.to_dtype(DType::I64)?;
        Ok((largest.squeeze(2)?.t()?, index.t()?))
    }

    fn mean(&self, x: &Tensor) -> Result<Tensor> {
        let windows = x.index_select(2, &self.places)?.masked_fill(&self.is_repeat, 0)?;
        windows.sum_dim(2, false)?.div(&self.divisors.to_dtype(x.dtype())?)?.t()
    }

    /// From the `gradient` of [`mean`](Self::mean)'s output, that of its input.
    fn mean_gradient(&self, gradient: &Tensor) -> Result<Tensor> {
        let shares = gradient.t()?.div(&self.divisors.to_dtype(gradient.dtype())?)?;
        let shares = shares.unsqueeze(2)?.masked_fill(&self.is_repeat, 0)?;
        let shape = [shares.shape()[0], shares.shape()[1], self.len];
        let mut sums = Tensor::zeros(shape, shares.dtype(), &shares.device())?;
        sums.index_add_(2, &self.places, &shares)?;
        Ok(sums)
    }
}
