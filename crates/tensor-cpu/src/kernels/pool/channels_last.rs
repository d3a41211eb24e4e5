//! Pools of channels-last images. Each pixel gathers from a window, a block of channels at a time.

use std::hint::select_unpredictable;

use parking_lot::Mutex;
use tensor_ir::{DType, Layout, Meta, ReduceOp, Result, Taps, Window};

use super::table::{Table, taps_of};
use super::{area, last_two, pixels_of};
use crate::context::{Context, SLICE};
use crate::kernels::reduce::lanes::{
    block_starts, each_lane, from_lanes, lanes, lanes_mut, with_lanes,
};
use crate::kernels::{copy, reduce};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// Which pixels of a source each pixel of the output takes.
struct Gather<'a> {
    cx: &'a Context,
    /// `[batch, ..., channels]`, in the compute type.
    source: CpuTensor,
    from: [usize; 2],
    channels: usize,
    /// The rows and the columns.
    tables: [Table; 2],
    /// Has the sizes `[batch, ..., channels]` of the output.
    out: Layout,
}

/// One block of channels of one window.
struct Block<'a, C> {
    /// The source from the block's first channel in the image's first pixel.
    image: &'a [C],
    rows: Taps,
    columns: Taps,
}

impl<'a> Gather<'a> {
    fn new<C: Real>(
        cx: &'a Context,
        x: &CpuTensor,
        tables: [Table; 2],
        out: &Meta,
    ) -> Result<Self> {
        let source = copy::channels_last(cx, x, C::DTYPE)?;
        let from = last_two(x.dims());
        Ok(Self { cx, source, from, channels: x.dims()[1], tables, out: pixels_of(out) })
    }

    fn windows<C: Real>(
        cx: &'a Context,
        x: &CpuTensor,
        window: &Window,
        out: &Meta,
    ) -> Result<Self> {
        let table = |axis| Table::of(cx, window, axis, [x.dims(), &out.shape]);
        Self::new::<C>(cx, x, [table(0)?, table(1)?], out)
    }

    /// The work of one pixel.
    fn work(&self) -> usize {
        let widest = |table: &Table| table.entries().iter().map(|it| taps_of(*it).count).max();
        self.tables.iter().filter_map(widest).product::<usize>().max(1) * self.channels
    }

    /// The output, whose pixels are filled as by `Context::share`.
    fn fill<C: Real>(
        &self,
        task: impl Fn(usize, &mut [C]) -> Result<()> + Sync,
    ) -> Result<CpuTensor> {
        Ok(self.cx.rows(self.out.dims(), self.channels, self.work(), &task)?.channels_to_second())
    }

    /// Calls `visit(place, block)` for the blocks of `len` elements of the output, which begin with
    /// pixel `first`. Places count from there.
    #[inline(always)]
    fn blocks<C: Real, const N: usize>(
        &self,
        first: usize,
        len: usize,
        mut visit: impl FnMut(usize, &Block<C>) -> Result<()>,
    ) -> Result<()> {
        let [rows, columns] = [self.tables[0].entries(), self.tables[1].entries()];
        let image_len = area(&self.from) * self.channels;
        let line = first / columns.len();
        let mut images = &self.source.elements::<C>()[line / rows.len() * image_len..];
        let mut row = line % rows.len();
        let mut column = first % columns.len();
        for place in (0..len).step_by(self.channels) {
            let [down, across] = [taps_of(rows[row]), taps_of(columns[column])];
            for channel in block_starts::<N>(self.channels) {
                let block = Block { image: &images[channel..], rows: down, columns: across };
                visit(place + channel, &block)?;
            }
            column += 1;
            if column == columns.len() {
                column = 0;
                row += 1;
            }
            if row == rows.len() {
                row = 0;
                images = &images[image_len..];
            }
        }
        Ok(())
    }

    /// Calls `visit(row, column, values)` for each tap of `block`, in row-major order.
    #[inline(always)]
    fn taps<C: Real, const N: usize>(
        &self,
        Block { image, rows, columns }: &Block<C>,
        mut visit: impl FnMut(usize, usize, &[C; N]),
    ) -> Result<()> {
        for down in 0..rows.count {
            self.cx.stop.check()?;
            let row = rows.start + down * rows.step;
            for across in 0..columns.count {
                let column = columns.start + across * columns.step;
                visit(row, column, lanes(image, (row * self.from[1] + column) * self.channels));
            }
        }
        Ok(())
    }

    /// Fills `out` with the maxima from pixel `first`, and `indices` too if `INDICES`. Their
    /// lanes are `u32`, which a plane's places must fit.
    #[inline(always)]
    fn maxima<C: Real, const N: usize, const INDICES: bool>(
        &self,
        first: usize,
        out: &mut [C],
        indices: &mut [i64],
    ) -> Result<()> {
        let width = self.from[1];
        self.blocks::<C, N>(
            first,
            out.len(),
            #[inline(always)]
            |place, block| {
                let mut largest = [C::LEAST; N];
                let mut found = [(block.rows.start * width + block.columns.start) as u32; N];
                self.taps::<C, N>(
                    block,
                    #[inline(always)]
                    |row, column, values| {
                        let at = (row * width + column) as u32;
                        each_lane::<N>(|i| {
                            let wins = (values[i] > largest[i]) | values[i].is_unordered();
                            found[i] = select_unpredictable(wins, at, found[i]);
                            largest[i] = select_unpredictable(wins, values[i], largest[i]);
                        });
                    },
                )?;
                *lanes_mut(out, place) = largest;
                if INDICES {
                    *lanes_mut::<_, N>(indices, place) = from_lanes(|i| found[i].into());
                }
                Ok(())
            },
        )
    }

    /// Fills `out` from pixel `first` with the sums of the taps times `weight(row, column)`, each
    /// divided by its window's divisor. They are kept in `f64`, since a window may have any size.
    #[inline(always)]
    fn averages<C: Real, const N: usize>(
        &self,
        first: usize,
        out: &mut [C],
        weight: impl Fn(usize, usize) -> f64,
    ) -> Result<()> {
        self.blocks::<C, N>(
            first,
            out.len(),
            #[inline(always)]
            |place, block| {
                let mut sums = [0.0; N];
                self.taps::<C, N>(
                    block,
                    #[inline(always)]
                    |row, column, values| {
                        let weight = weight(row, column);
                        each_lane::<N>(|i| sums[i] += values[i].into_f64() * weight);
                    },
                )?;
                let scale = 1.0 / (block.rows.divisor as f64 * block.columns.divisor as f64);
                *lanes_mut::<_, N>(out, place) = from_lanes(|i| C::from_f64(sums[i] * scale));
                Ok(())
            },
        )
    }
}

pub fn max<C: Real>(cx: &Context, x: &CpuTensor, window: &Window, out: &Meta) -> Result<CpuTensor> {
    let gather = Gather::windows::<C>(cx, x, window, out)?;
    gather.fill(|first, share| {
        with_lanes!(cx.isa, gather.channels, N =>
            gather.maxima::<C, N, false>(first, share, &mut []))
    })
}

pub fn max_with_indices<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<[CpuTensor; 2]> {
    let gather = Gather::windows::<C>(cx, x, window, out)?;
    let mut values = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let mut indices = cx.buffer(out.shape.numel(), DType::I64)?;
    let work = 2 * gather.work();
    let pixels = SLICE.div_ceil(work);
    let share = pixels * gather.channels;
    let shares = values.as_mut::<C>().chunks_mut(share);
    let shares = shares.zip(indices.as_mut::<i64>().chunks_mut(share)).enumerate();
    let count = shares.len();
    let shares = Mutex::new(shares);
    cx.tasks(count, work.saturating_mul(out.shape.numel() / gather.channels), &|_| {
        let Some((index, (values, indices))) = shares.lock().next() else { return Ok(()) };
        let first = index * pixels;
        with_lanes!(cx.isa, gather.channels, N =>
            gather.maxima::<C, N, true>(first, values, indices))
    })?;
    let made =
        |buffer, dtype| CpuTensor::new(buffer, gather.out.dims(), dtype).channels_to_second();
    Ok([made(values, C::DTYPE), made(indices, DType::I64)])
}

pub fn avg<C: Real>(cx: &Context, x: &CpuTensor, window: &Window, out: &Meta) -> Result<CpuTensor> {
    let is_whole = |axis: usize| {
        let len = last_two(x.dims())[axis];
        let taps = window.taps(axis, len, 0);
        taps.count == len && taps.divisor == len
    };
    // A global pool may have too few pixels to share out, where a reduction shares out its rows.
    if area(&out.shape) == 1 && is_whole(0) && is_whole(1) {
        return reduce::reduce::<f64>(cx, ReduceOp::Mean, x, 0b11 << (x.dims().len() - 2), out);
    }
    let gather = Gather::windows::<C>(cx, x, window, out)?;
    gather.fill(|first, share| {
        with_lanes!(cx.isa, gather.channels, N => gather.averages::<C, N>(first, share, |_, _| 1.0))
    })
}

pub fn avg_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    let table = |axis| Table::of(cx, window, axis, [&out.shape, gradient.dims()]);
    let [rows, columns] = [table(0)?, table(1)?];
    let [height, width] = last_two(&out.shape);
    let inverses = [rows.inverse(cx, height)?, columns.inverse(cx, width)?];
    let gather = Gather::new::<C>(cx, gradient, inverses, out)?;
    let [rows, columns] = [rows.entries(), columns.entries()];
    let weight = |row: usize, column: usize| {
        1.0 / (taps_of(rows[row]).divisor as f64 * taps_of(columns[column]).divisor as f64)
    };
    gather.fill(|first, share| {
        with_lanes!(cx.isa, gather.channels, N => gather.averages::<C, N>(first, share, weight))
    })
}
