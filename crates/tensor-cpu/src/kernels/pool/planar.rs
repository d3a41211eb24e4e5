//! Pools and their gradients, a plane at a time.

use parking_lot::Mutex;
use tensor_ir::{DType, Meta, PoolOp, Result, Run, Taps, Window};

use super::{area, check_index, last_two};
use crate::context::{BLOCK, Context, SLICE};
use crate::kernels::elementwise;
use crate::math::Real;
use crate::tensor::{CpuTensor, Reader};

/// The windows of a pool, from planes of one size to planes of another.
struct Windows<'a> {
    cx: &'a Context,
    window: &'a Window,
    from: [usize; 2],
    to: [usize; 2],
}

#[inline]
fn places(run: Run) -> impl Iterator<Item = usize> {
    (0..run.len).map(move |tap| run.offset + tap * run.stride)
}

impl<'a> Windows<'a> {
    fn new(cx: &'a Context, window: &'a Window, input: &[usize], output: &[usize]) -> Self {
        Self { cx, window, from: last_two(input), to: last_two(output) }
    }

    /// The work of one plane. Windows may overlap, so it can be read many times over.
    fn work(&self) -> usize {
        let read = |axis: usize| {
            let span = match self.window {
                Window::Sliding { kernel, .. } => kernel[axis],
                Window::Adaptive { .. } => self.from[axis].div_ceil(self.to[axis]),
            };
            self.to[axis].saturating_mul(span.min(self.from[axis]))
        };
        read(0).saturating_mul(read(1)).max(area(&self.from)).saturating_mul(4)
    }

    /// Calls `visit(place, [rows, columns])` for each window. `columns` is room for the taps across,
    /// which all rows share, and all planes if they fit in one block.
    #[inline]
    fn each(
        &self,
        columns: &mut Vec<Taps>,
        mut visit: impl FnMut(usize, [&Taps; 2]) -> Result<()>,
    ) -> Result<()> {
        let [height, width] = self.to;
        for first in (0..width).step_by(BLOCK) {
            if columns.len() != width {
                let block = first..width.min(first + BLOCK);
                columns.clear();
                columns.extend(block.map(|column| self.window.taps(1, self.from[1], column)));
            }
            for row in 0..height {
                let rows = self.window.taps(0, self.from[0], row);
                for (place, columns) in (row * width + first..).zip(&*columns) {
                    visit(place, [&rows, columns])?;
                }
            }
        }
        Ok(())
    }

    /// Calls `visit` with the places in the plane that one window covers, in row-major order.
    #[inline]
    fn runs(&self, [rows, columns]: [&Taps; 2], mut visit: impl FnMut(Run)) -> Result<()> {
        for row in 0..rows.count {
            let mut offset = (rows.start + row * rows.step) * self.from[1] + columns.start;
            let mut left = columns.count;
            while left > 0 {
                self.cx.stop.check()?;
                let len = left.min(SLICE);
                visit(Run { offset, stride: columns.step, len });
                offset += len * columns.step;
                left -= len;
            }
        }
        Ok(())
    }
}

/// Fills `plane` with plane `number` of `source`.
fn read_plane<C: Real>(
    cx: &Context,
    source: &Reader,
    number: usize,
    plane: &mut [C],
) -> Result<()> {
    let origin = number * plane.len();
    cx.slices(plane, |start, part| source.read(origin + start, part))
}

pub fn pool2d<C: Real>(
    cx: &Context,
    op: PoolOp,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    let windows = Windows::new(cx, window, x.dims(), &out.shape);
    let source = x.reader();
    cx.rows::<C>(&out.shape, area(&out.shape), windows.work(), &|first, planes| {
        let mut plane = cx.buffer(area(x.dims()), C::DTYPE)?;
        let plane = plane.as_mut::<C>();
        let mut columns = Vec::new();
        for (number, results) in (first..).zip(planes.chunks_mut(area(&out.shape))) {
            read_plane(cx, &source, number, plane)?;
            let values = |run| places(run).map(|place| plane[place]);
            windows.each(&mut columns, |place, taps| {
                results[place] = match op {
                    PoolOp::Max => {
                        let mut largest = C::LEAST;
                        windows.runs(taps, |run| largest = values(run).fold(largest, C::larger))?;
                        largest
                    }
                    PoolOp::Avg => {
                        let mut sum = 0.0;
                        windows
                            .runs(taps, |run| sum += values(run).map(C::into_f64).sum::<f64>())?;
                        C::from_f64(sum / divisor(taps))
                    }
                };
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[inline]
fn divisor([rows, columns]: [&Taps; 2]) -> f64 {
    (rows.divisor * columns.divisor) as f64
}

pub fn max_with_indices<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<[CpuTensor; 2]> {
    let windows = Windows::new(cx, window, x.dims(), &out.shape);
    let source = x.reader();
    let len = area(&out.shape);
    let mut values = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let mut indices = cx.buffer(out.shape.numel(), DType::I64)?;
    let planes_in_share = SLICE.div_ceil(windows.work());
    let share = planes_in_share * len;
    let shares = values.as_mut::<C>().chunks_mut(share);
    let shares = shares.zip(indices.as_mut::<i64>().chunks_mut(share)).enumerate();
    let count = shares.len();
    let shares = Mutex::new(shares);
    cx.tasks(count, windows.work().saturating_mul(out.shape.numel() / len), &|_| {
        let Some((index, (values, indices))) = shares.lock().next() else { return Ok(()) };
        let mut plane = cx.buffer(area(x.dims()), C::DTYPE)?;
        let plane = plane.as_mut::<C>();
        let mut columns = Vec::new();
        let planes = values.chunks_mut(len).zip(indices.chunks_mut(len));
        for (number, (values, indices)) in (index * planes_in_share..).zip(planes) {
            read_plane(cx, &source, number, plane)?;
            windows.each(&mut columns, |place, taps| {
                let mut largest = C::LEAST;
                let mut found = taps[0].start * windows.from[1] + taps[1].start;
                windows.runs(taps, |run| {
                    for at in places(run) {
                        let wins = (plane[at] > largest) | plane[at].is_nan();
                        // In an image, a branch on this would be mispredicted half of the time.
                        found = std::hint::select_unpredictable(wins, at, found);
                        largest = largest.larger(plane[at]);
                    }
                })?;
                values[place] = largest;
                indices[place] = found as i64;
                Ok(())
            })?;
        }
        Ok(())
    })?;
    Ok([
        CpuTensor::new(values, &out.shape, C::DTYPE),
        CpuTensor::new(indices, &out.shape, DType::I64),
    ])
}

/// Takes a plane's number, and its sums to add to.
type AddFn<'a> = &'a (dyn Fn(usize, &mut [f64]) -> Result<()> + Sync);

/// Planes of sums that start at zero and cost `work` each. They are kept in `f64`, since any number
/// of windows may overlap.
fn summed_planes<C: Real>(cx: &Context, out: &Meta, work: usize, add: AddFn) -> Result<CpuTensor> {
    let len = area(&out.shape);
    cx.rows::<C>(&out.shape, len, work, &|first, planes| {
        let mut sums = cx.buffer(len, DType::F64)?;
        let sums = sums.as_mut::<f64>();
        for (number, plane) in (first..).zip(planes.chunks_mut(len)) {
            cx.slices(sums, |_, part| part.fill(0.0))?;
            add(number, sums)?;
            cx.slices(plane, |start, part| {
                part.iter_mut().zip(&sums[start..]).for_each(|(to, sum)| *to = C::from_f64(*sum));
            })?;
        }
        Ok(())
    })
}

pub fn max_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    indices: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let len = area(gradient.dims());
    let gradient = gradient.reader();
    let indices = indices.reader();
    summed_planes::<C>(cx, out, 4 * len + area(&out.shape), &|number, sums| {
        let mut spare_terms = Vec::<C>::new();
        let mut spare_indices = Vec::<i64>::new();
        for start in (0..len).step_by(BLOCK) {
            cx.stop.check()?;
            let place = number * len + start;
            let count = BLOCK.min(len - start);
            let terms = gradient.slice(place, count, &mut spare_terms);
            for (&index, term) in indices.slice(place, count, &mut spare_indices).iter().zip(terms)
            {
                check_index(index, sums.len())?;
                sums[index as usize] += term.into_f64();
            }
        }
        Ok(())
    })
}

pub fn avg_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    let windows = Windows::new(cx, window, &out.shape, gradient.dims());
    let len = area(gradient.dims());
    let terms = elementwise::cast(cx, gradient, C::DTYPE)?;
    let layout = terms.layout.merged();
    summed_planes::<C>(cx, out, windows.work(), &|number, sums| {
        windows.each(&mut Vec::new(), |place, taps| {
            let term = terms.storage::<C>()[layout.offset_of(number * len + place)];
            let share = term.into_f64() / divisor(taps);
            windows.runs(taps, |run| places(run).for_each(|at| sums[at] += share))
        })
    })
}
