//! Strided access, and the views and copies that follow from it.

use tensor_ir::{Dims, Layout, Meta, Op, RangeSubject, ScatterOp};

use super::Decomposed;
use crate::{Result, Tensor};

impl Tensor {
    /// Unlike PyTorch's, it never reaches into a larger tensor that this one views. It is a view of
    /// `shape` whose element `i` is element `offset + i · strides` of this tensor in row-major
    /// order.
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Result<Self> {
        let op =
            Op::AsStrided { dims: shape.as_ref().into(), strides: strides.as_ref().into(), offset };
        self.reshape([self.numel()])?.apply(op, &[])
    }

    /// This tensor with `source` written where [`as_strided`](Self::as_strided) would read it. Each
    /// stride must step over all that the smaller ones reach, so that nothing is written twice.
    pub fn as_strided_assign(
        &self,
        strides: impl AsRef<[usize]>,
        offset: usize,
        source: &Self,
    ) -> Result<Self> {
        let op = Op::StridedAssign { strides: strides.as_ref().into(), offset };
        self.reshape([self.numel()])?.apply(op, &[source])?.reshape(self.shape())
    }

    /// [`as_strided_assign`](Self::as_strided_assign) in place, on a tensor of one dimension:
    /// without a copy, unless it or a view of it is still held.
    pub fn as_strided_assign_(
        &mut self,
        strides: impl AsRef<[usize]>,
        offset: usize,
        source: &Self,
    ) -> Result<()> {
        self.update(Op::StridedAssign { strides: strides.as_ref().into(), offset }, &[source])
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let x = &inputs[0];
    let packed = Layout::packed(x.shape());
    let view = |layout: Layout| x.as_strided(layout.dims(), layout.strides(), layout.offset);
    let filled = |value| Tensor::full([out.shape.numel()], value, out.dtype, &x.device());
    let origin = Dims::from_elem(0, out.shape.len());
    Ok(Some(vec![match op {
        Op::Permute { order } => view(packed.permute(order.iter().copied()))?,
        Op::Expand { dims } => view(packed.expand(dims))?,
        Op::Slice { dim, start, len, step } => view(packed.slice(*dim, *start, *len, *step))?,
        Op::Contiguous => assembled(filled(0.into())?, out, [(origin, x)])?,
        Op::Pad { before, value, .. } => assembled(filled(*value)?, out, [(before.clone(), x)])?,
        Op::SliceAssign { starts } => {
            assembled(x.reshape([x.numel()])?, out, [(starts.clone(), &inputs[1])])?
        }
        Op::Concat { dim } => {
            let parts = inputs.iter().scan(origin, |next, part| {
                let starts = next.clone();
                next[*dim] += part.shape()[*dim];
                Some((starts, part))
            });
            assembled(filled(0.into())?, out, parts)?
        }
        Op::SliceAssignAt { dim } => {
            let source = &inputs[1];
            let len = source.shape()[*dim];
            let starts = 0..(x.shape()[*dim] - len + 1) as i64;
            let start = inputs[2].reshape([1])?.in_range(RangeSubject::Position, starts)?;
            let index = along(&x.iota(len)?.add(&start)?, *dim, source.shape())?;
            x.apply(Op::Scatter { op: ScatterOp::Set, dim: *dim }, &[&index, source])?
        }
        Op::IndexSelect { dim } => {
            let mut shape = Dims::from_slice(x.shape());
            shape[*dim] = inputs[1].numel();
            x.gather(*dim, &along(&inputs[1], *dim, &shape)?)?.reshape(&*out.shape)?
        }
        _ => return Ok(None),
    }]))
}

/// The elements of `index` along `dim` of `shape`, the same across its other dimensions.
pub fn along(index: &Tensor, dim: usize, shape: &[usize]) -> Result<Tensor> {
    let strides: Dims = (0..shape.len()).map(|at| usize::from(at == dim)).collect();
    index.as_strided(shape, strides, 0)
}

/// `flat` as `out`, with each of `parts` written at its starts.
fn assembled<'a>(
    mut flat: Tensor,
    out: &Meta,
    parts: impl IntoIterator<Item = (Dims, &'a Tensor)>,
) -> Result<Tensor> {
    let whole = Layout::packed(&out.shape);
    for (starts, part) in parts {
        let offset = starts.iter().zip(whole.strides()).map(|(start, stride)| start * stride).sum();
        flat.as_strided_assign_(whole.strides(), offset, part)?;
    }
    flat.reshape(&*out.shape)
}
