//! Sorting and top-k.

use std::cmp::Ordering;

use tensor_ir::{DType, Result};

use crate::context::Context;
use crate::lane::Lane;
use crate::tensor::CpuTensor;

/// The indices of the first `k` elements along `dim`, in a stable sort with NaN largest.
pub fn order<C: Lane>(
    cx: &Context,
    x: &CpuTensor,
    dim: usize,
    descending: bool,
    k: usize,
) -> Result<CpuTensor> {
    let (last, len) = (x.dims().len() - 1, x.dims()[dim]);
    let moved = x.layout.move_dim(dim, last);
    let source = x.reader_of(&moved);
    let sorted =
        cx.rows::<i64>(moved.slice(last, 0, k, 1).dims(), k, 32 * len, &|first, rows| {
            let (mut values, mut places) = (cx.buffer(len, C::DTYPE)?, cx.buffer(len, DType::I64)?);
            let (values, places) = (values.as_mut::<C>(), places.as_mut::<i64>());
            for (row, out) in (first..).zip(rows.chunks_mut(k)) {
                source.read(row * len, values);
                (0..).zip(&mut *places).for_each(|(i, place)| *place = i);
                let compare = |i: &i64, j: &i64| -> Ordering {
                    let (a, b) = (values[*i as usize], values[*j as usize]);
                    let rising = a
                        .partial_cmp(&b)
                        .unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()));
                    if descending { rising.reverse() } else { rising }.then(i.cmp(j))
                };
                if k < len {
                    places.select_nth_unstable_by(k, compare);
                }
                places[..k].sort_unstable_by(compare);
                out.copy_from_slice(&places[..k]);
            }
            Ok(())
        })?;
    Ok(sorted.view(sorted.layout.move_dim(last, dim)))
}
