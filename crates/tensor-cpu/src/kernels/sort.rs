//! Sorting and top-k.

use std::cmp::Ordering;

use tensor_ir::{DType, Result};

use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context, SLICE};
use crate::tensor::{CpuTensor, Reader};

/// The largest `k` that is found in one pass. No budget counts its candidates.
const MAX_FEW: usize = 1024;

/// The order of two values, with NaN largest.
#[inline(always)]
fn ordering<C: ComputeType>(a: C, b: C, descending: bool) -> Ordering {
    let rising = a.partial_cmp(&b).unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()));
    if descending { rising.reverse() } else { rising }
}

/// The indices of the first `k` elements along `dim`, in a stable sort with NaN largest.
pub fn order<C: ComputeType>(
    cx: &Context,
    x: &CpuTensor,
    dim: usize,
    descending: bool,
    k: usize,
) -> Result<CpuTensor> {
    let (last, len) = (x.dims().len() - 1, x.dims()[dim]);
    let moved = x.layout.move_dim(dim, last);
    let source = x.reader_of(&moved);
    let firsts = moved.slice(last, 0, k, 1);
    let sorted = if k <= MAX_FEW && 4 * k <= len {
        cx.rows::<i64>(firsts.dims(), k, 2 * len + 128 * k, &|first, rows| {
            let mut top_k = TopK::<C> { descending, candidates: Vec::new(), spare: Vec::new() };
            let mut rows = (first..).zip(rows.chunks_mut(k));
            rows.try_for_each(|(row, out)| top_k.find(cx, &source, row * len, len, out))
        })?
    } else {
        cx.rows::<i64>(firsts.dims(), k, 32 * len, &|first, rows| {
            let (mut values, mut places) = (cx.buffer(len, C::DTYPE)?, cx.buffer(len, DType::I64)?);
            let (values, places) = (values.as_mut::<C>(), places.as_mut::<i64>());
            for (row, out) in (first..).zip(rows.chunks_mut(k)) {
                cx.slices(values, |start, values| source.read(row * len + start, values))?;
                cx.slices(places, |start, places| {
                    (start as i64..).zip(places).for_each(|(i, place)| *place = i);
                })?;
                let compare = |i: &i64, j: &i64| {
                    ordering(values[*i as usize], values[*j as usize], descending).then(i.cmp(j))
                };
                sort_first(cx, places, k, compare)?;
                cx.slices(out, |start, out| out.copy_from_slice(&places[start..][..out.len()]))?;
            }
            Ok(())
        })?
    };
    Ok(sorted.view(sorted.layout.move_dim(last, dim)))
}

/// Finds the first few of a long row in one pass. Each time the candidates are thinned out, the
/// last that stays is the threshold for more, which most of a row fails without a branch.
struct TopK<C> {
    descending: bool,
    candidates: Vec<(C, i64)>,
    spare: Vec<C>,
}

impl<C: ComputeType> TopK<C> {
    /// Fills `out` with the first places of the row of `len` elements that begins at `origin`.
    fn find(
        &mut self,
        cx: &Context,
        source: &Reader,
        origin: usize,
        len: usize,
        out: &mut [i64],
    ) -> Result<()> {
        const GROUP: usize = 32;
        let Self { descending, ref mut candidates, ref mut spare } = *self;
        let compare =
            |a: &(C, i64), b: &(C, i64)| ordering(a.0, b.0, descending).then(a.1.cmp(&b.1));
        let k = out.len();
        let mut threshold = None;
        candidates.clear();
        for start in (0..len).step_by(BLOCK) {
            cx.stop.check()?;
            let block = source.slice::<C>(origin + start, BLOCK.min(len - start), spare);
            for (first, group) in (start as i64..).step_by(GROUP).zip(block.chunks(GROUP)) {
                let entries = group.iter().copied().zip(first..);
                if let Some(threshold) = threshold {
                    // An equal value comes later, and so loses. NaN is left to the comparison.
                    let loses =
                        |value: C| if descending { value <= threshold } else { value >= threshold };
                    if group.iter().fold(true, |all, value| all & loses(*value)) {
                        continue;
                    }
                    candidates.extend(entries.filter(|(value, _)| !loses(*value)));
                } else {
                    candidates.extend(entries);
                }
                if candidates.len() >= 2 * k {
                    threshold = Some(candidates.select_nth_unstable_by(k - 1, compare).1.0);
                    candidates.truncate(k);
                }
            }
        }
        candidates.sort_unstable_by(compare);
        out.iter_mut().zip(candidates).for_each(|(to, (_, place))| *to = *place);
        Ok(())
    }
}

/// Puts the `k` least of `places`, of which no two compare equal, first and in order. The library's
/// sort cannot be stopped, so quicksort's partitions cut a long row into slices for it.
fn sort_first(
    cx: &Context,
    mut places: &mut [i64],
    mut k: usize,
    compare: impl Fn(&i64, &i64) -> Ordering + Copy,
) -> Result<()> {
    while places.len() > SLICE {
        let middle = partition(cx, places, compare)?;
        let (low, high) = places.split_at_mut(middle);
        // Recursing into the shorter part bounds the stack.
        if k <= middle {
            places = low;
        } else if low.len() < high.len() {
            sort_first(cx, low, middle, compare)?;
            (places, k) = (high, k - middle);
        } else {
            sort_first(cx, high, k - middle, compare)?;
            (places, k) = (low, middle);
        }
    }
    cx.stop.check()?;
    if k < places.len() {
        places.select_nth_unstable_by(k, compare);
    }
    places[..k].sort_unstable_by(compare);
    Ok(())
}

/// Moves the places below the median of a sample to the front, and says how many they are.
fn partition(
    cx: &Context,
    places: &mut [i64],
    compare: impl Fn(&i64, &i64) -> Ordering + Copy,
) -> Result<usize> {
    const SAMPLE: usize = 63;
    let len = places.len();
    let mut sample: [i64; SAMPLE] = std::array::from_fn(|i| places[i * (len / SAMPLE)]);
    let pivot = *sample.select_nth_unstable_by(SAMPLE / 2, compare).1;
    let mut below = 0;
    for start in (0..len).step_by(SLICE) {
        cx.stop.check()?;
        for i in start..len.min(start + SLICE) {
            let is_below = compare(&places[i], &pivot).is_lt();
            places.swap(below, i);
            below += usize::from(is_below);
        }
    }
    Ok(below)
}
