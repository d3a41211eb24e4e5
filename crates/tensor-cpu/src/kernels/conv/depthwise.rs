//! Convolutions with one filter for each channel, and their weight's gradient. A vector holds
//! neighbouring channels of one pixel.

use std::ops::Range;

use tensor_ir::{DType, Meta, Result};

use super::image::{Axis, Image};
use super::{Element, Problem};
use crate::context::Context;
use crate::kernels::copy;
use crate::simd::{MAX_LANES, Scalar, Simd, with_simd};
use crate::tensor::CpuTensor;

/// The most taps, which are summed one after another.
const MAX_TAPS: usize = 1024;
/// The places that share each load of a weight.
const PLACES: usize = 4;

pub fn fits<C: Element>(image: &Image<C>, filters: usize) -> bool {
    let is_depthwise = image.groups == image.channels && filters == image.channels;
    C::DTYPE == DType::F32 && is_depthwise && image.depth() <= MAX_TAPS
}

/// A row of the image that a row of taps reads, and the weights of those taps.
type Line<'a> = (&'a [f32], &'a [f32]);

pub fn forward<C: Element>(cx: &Context, problem: &Problem<C>) -> Result<()> {
    let Problem { weight, out, .. } = problem;
    let image = problem.image.as_f32();
    let (channels, [down, across]) = (image.channels, image.axes);
    // Fewer channels than lanes are repeated, so that a vector can hold several pixels.
    let repeats = if channels < MAX_LANES { MAX_LANES } else { 1 };
    let layout =
        weight.layout.permute([1, 2, 3, 0]).expand(&[down.taps, across.taps, repeats, channels]);
    let weight = copy::widened::<f32>(cx, &weight.view(layout))?;
    let weights = weight.elements::<f32>().chunks(across.taps * repeats * channels);
    let zeros = cx.zeros(&Meta::new(&[across.len * channels], DType::F32)?)?;
    let all = &(0..channels);
    out.share(cx, channels * image.depth() / 2, &|places| {
        let mut lines = Vec::with_capacity(down.taps);
        out.rows(places, |_, first @ [number, y, x], count| {
            let line = |tap| down.pixel(y, tap).map_or(zeros.elements(), |y| image.line(number, y));
            lines.clear();
            lines.extend((0..down.taps).map(line).zip(weights.clone()));
            // SAFETY: each task has places of its own. `with_simd` gives a vector type that this CPU has.
            unsafe {
                let mut part = out.part(first, count, all);
                let (to, pitch) = part.cast::<f32>().raw();
                let row = Row {
                    lines: &lines,
                    across,
                    channels,
                    repeats,
                    zeros: zeros.elements(),
                    pitch,
                };
                with_simd!(cx.isa, S => row.run::<S>(x..x + count, to));
                out.finish(cx, first, all, &mut part)
            }
        })
    })
}

/// A row of the output.
struct Row<'a> {
    lines: &'a [Line<'a>],
    across: Axis,
    channels: usize,
    /// How often each tap has the weights of all channels.
    repeats: usize,
    /// A pixel of the padding.
    zeros: &'a [f32],
    pitch: usize,
}

#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl Row<'_> {
    /// # Safety
    /// The CPU has `S`'s instructions, and `to` has the channels of `places`, `pitch` apart.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, places: Range<usize>, to: *mut f32) {
        let mut x = places.start;
        // SAFETY: the loops keep within the places and the channels.
        unsafe {
            while x < places.end {
                if self.is_flat::<S>(x, places.end) {
                    self.flat::<S>(x, to.add((x - places.start) * self.pitch));
                    x += S::LANES;
                    continue;
                }
                // The last few places overlap those before them.
                let is_wide = places.len() >= PLACES;
                x = if is_wide { x.min(places.end - PLACES) } else { x };
                let to = to.add((x - places.start) * self.pitch);
                if is_wide {
                    self.channels::<S, PLACES>(x, to);
                } else {
                    self.channels::<S, 1>(x, to);
                }
                x += if is_wide { PLACES } else { 1 };
            }
        }
    }

    /// Whether the channels are few, and a vector's worth of places from `x` and all their taps lie side
    /// by side, clear of the padding.
    #[inline(always)]
    fn is_flat<S: Simd>(&self, x: usize, end: usize) -> bool {
        let is_inside =
            |x| [0, self.across.taps - 1].iter().all(|tap| self.across.pixel(x, *tap).is_some());
        let is_dense = self.across.stride == 1 && self.pitch == self.channels;
        self.channels < S::LANES
            && is_dense
            && x + S::LANES <= end
            && is_inside(x)
            && is_inside(x + S::LANES - 1)
    }

    #[inline(always)]
    unsafe fn flat<S: Simd>(&self, x: usize, to: *mut f32) {
        for at in (0..self.channels * S::LANES).step_by(S::LANES) {
            // SAFETY: `is_flat` has found these pixels, and the weights are repeated for them.
            unsafe {
                let mut sum = S::splat(0.0);
                for (line, weights) in self.lines {
                    for tap in 0..self.across.taps {
                        let first = self.across.position(x, tap) as usize * self.channels;
                        let factors = weights.as_ptr().add(tap * self.repeats * self.channels + at);
                        sum = sum
                            .add_product(S::load(line.as_ptr().add(first + at)), S::load(factors));
                    }
                }
                sum.store(to.add(at));
            }
        }
    }

    #[inline(always)]
    unsafe fn channels<S: Simd, const N: usize>(&self, x: usize, to: *mut f32) {
        let mut channel = 0;
        // SAFETY: each call has that many channels left.
        unsafe {
            while channel + 4 * S::LANES <= self.channels && S::TILE >= 4 {
                self.sums::<S, N, 4, false>(x, channel, to);
                channel += 4 * S::LANES;
            }
            while channel + 2 * S::LANES <= self.channels {
                self.sums::<S, N, 2, false>(x, channel, to);
                channel += 2 * S::LANES;
            }
            while channel < self.channels && self.channels >= S::LANES {
                self.sums::<S, N, 1, false>(x, channel.min(self.channels - S::LANES), to);
                channel += S::LANES;
            }
            if self.channels < S::LANES {
                self.sums::<S, N, 1, true>(x, 0, to);
            }
        }
    }

    /// `V` vectors of channels at `N` places from `x`. With `FEW`, the channels do not fill one.
    #[inline(always)]
    unsafe fn sums<S: Simd, const N: usize, const V: usize, const FEW: bool>(
        &self,
        x: usize,
        channel: usize,
        to: *mut f32,
    ) {
        // SAFETY: `pixel` gives only pixels of the line, and the caller vouches for the channels.
        unsafe {
            let mut sums = [[S::splat(0.0); V]; N];
            for (line, weights) in self.lines {
                for tap in 0..self.across.taps {
                    let mut factors = [S::splat(0.0); V];
                    for v in 0..V {
                        let at = tap * self.repeats * self.channels + channel + v * S::LANES;
                        factors[v] = S::load(weights.as_ptr().add(at));
                    }
                    for i in 0..N {
                        let pixel = match self.across.pixel(x + i, tap) {
                            Some(x) => line.as_ptr().add(x * self.channels),
                            None => self.zeros.as_ptr(),
                        };
                        for v in 0..V {
                            let at = pixel.add(channel + v * S::LANES);
                            let value =
                                if FEW { S::load_first(at, self.channels) } else { S::load(at) };
                            sums[i][v] = sums[i][v].add_product(value, factors[v]);
                        }
                    }
                }
            }
            for i in 0..N {
                for v in 0..V {
                    let at = to.add(i * self.pitch + channel + v * S::LANES);
                    if FEW {
                        sums[i][v].store_first(at, self.channels)
                    } else {
                        sums[i][v].store(at)
                    }
                }
            }
        }
    }
}

/// `[parts, taps, channels]` of `f64`, whose sum over the parts is the weight's gradient. `gradient` is
/// the output's.
pub fn weight_grad(cx: &Context, image: &Image<f32>, gradient: &[f32]) -> Result<CpuTensor> {
    /// The number of parts does not follow that of the threads, so neither does the rounding.
    const PARTS: usize = 32;
    /// The most places that are summed as `f32`.
    const RUN: usize = 128;
    let (channels, [down, across]) = (image.channels, image.axes);
    let per_line = across.places.div_ceil(RUN);
    let runs = image.batch * down.places * per_line;
    let share = runs.div_ceil(PARTS);
    let len = image.depth() * channels;
    let work = (share * across.places.min(RUN)).saturating_mul(len);
    cx.rows::<f64>(&[runs.div_ceil(share), image.depth(), channels], len, work, &|first, parts| {
        let mut sums = cx.buffer(channels, DType::F32)?;
        let sums = sums.as_mut::<f32>();
        for (part, totals) in (first..).zip(parts.chunks_mut(len)) {
            totals.fill(0.0);
            for run in part * share..runs.min((part + 1) * share) {
                let (number, start) = (run / per_line, run % per_line * RUN);
                let given = &gradient[number * across.places * channels..];
                for (tap, totals) in totals.chunks_mut(channels).enumerate() {
                    cx.stop.check()?;
                    let Some(y) = down.pixel(number % down.places, tap / across.taps) else {
                        continue;
                    };
                    let line = image.line(number / down.places, y);
                    let places = start..across.places.min(start + RUN);
                    let tap = Tap { line, given, across, tap: tap % across.taps, places };
                    // SAFETY: `with_simd` gives a vector type that this CPU has.
                    unsafe { with_simd!(cx.isa, S => tap.add_to::<S>(sums, totals)) };
                }
            }
        }
        Ok(())
    })
}

/// One tap's terms at some places of a row.
struct Tap<'a> {
    line: &'a [f32],
    given: &'a [f32],
    across: Axis,
    tap: usize,
    places: Range<usize>,
}

impl Tap<'_> {
    /// # Safety
    /// The CPU has `S`'s instructions. The line and the gradient have as many channels as `sums`.
    #[inline(always)]
    unsafe fn add_to<S: Simd>(&self, sums: &mut [f32], totals: &mut [f64]) {
        let mut channel = 0;
        // SAFETY: each call has that many channels left.
        unsafe {
            while channel + 4 * S::LANES <= sums.len() {
                self.sums::<S, 4>(channel, sums);
                channel += 4 * S::LANES;
            }
            while channel < sums.len() && sums.len() >= S::LANES {
                self.sums::<S, 1>(channel.min(sums.len() - S::LANES), sums);
                channel += S::LANES;
            }
            for channel in channel..sums.len() {
                self.sums::<Scalar, 1>(channel, sums);
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(*sum);
        }
    }

    #[inline(always)]
    unsafe fn sums<S: Simd, const V: usize>(&self, channel: usize, out: &mut [f32]) {
        // SAFETY: `pixel` gives only pixels of the line, and the caller vouches for the channels.
        unsafe {
            let mut sums = [S::splat(0.0); V];
            for place in self.places.clone() {
                let Some(x) = self.across.pixel(place, self.tap) else { continue };
                for (v, sum) in sums.iter_mut().enumerate() {
                    let at = channel + v * S::LANES;
                    let value = S::load(self.line.as_ptr().add(x * out.len() + at));
                    *sum = sum.add_product(
                        value,
                        S::load(self.given.as_ptr().add(place * out.len() + at)),
                    );
                }
            }
            for (v, sum) in sums.into_iter().enumerate() {
                sum.store(out.as_mut_ptr().add(channel + v * S::LANES));
            }
        }
    }
}
