//! A max pool's gradient for channels-last images. It is scattered into a band of pixels at a time,
//! whose sums stay in cache. They are kept in `f64`, since any number of windows may overlap.

use std::ops::Range;

use tensor_ir::{DType, Meta, Result};

use super::{area, check_index, last_two, pixels_of};
use crate::context::{BLOCK, Context, SLICE};
use crate::kernels::copy;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The fewest elements and rows in a band. Windows across its edges are read twice.
const BAND_ELEMENTS: usize = 32 << 10;
const BAND_ROWS: usize = 8;
/// The most bands in an image, and chunks in its gradient. Each band looks at each chunk's span.
const MAX_BANDS: usize = 128;
const MAX_CHUNKS: usize = 1024;

pub fn channels_last<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    indices: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let channels = out.shape[1];
    let plane = area(&out.shape);
    let images = out.shape.numel() / (plane * channels);
    let windows = area(gradient.dims());
    let len = windows * channels;
    let chunk = BLOCK.div_ceil(channels).max(windows.div_ceil(MAX_CHUNKS)) * channels;
    let band = (BAND_ROWS * last_two(&out.shape)[1]).max(BAND_ELEMENTS / channels);
    let band = band.max(plane.div_ceil(MAX_BANDS));
    let gradient = copy::channels_last(cx, gradient, C::DTYPE)?;
    let indices = copy::channels_last(cx, indices, DType::I64)?;

    // Each share that has part of an image scans all its indices, so images are cut only if they
    // are too few. Wherever they are cut, a sum has the same terms in the same order.
    let pixels = plane.min((images * plane).div_ceil(cx.threads.threads()));
    let work = (4 * len).div_ceil(plane.div_ceil(pixels)) + pixels * channels;
    let made =
        cx.rows::<C>(pixels_of(out).dims(), pixels * channels, work, &|first, mut rest| {
            let mut sums = cx.buffer((band.min(pixels) + 1) * channels, DType::F64)?;
            let mut spans = Vec::new();
            let mut image = first * pixels / plane;
            let mut start = first * pixels % plane;
            while !rest.is_empty() {
                let terms = gradient.elements::<C>()[image * len..][..len].chunks(chunk);
                let indices = indices.elements::<i64>()[image * len..][..len].chunks(chunk);
                if spans.is_empty() {
                    spans = indices.clone().map(|it| span(cx, it, plane)).collect::<Result<_>>()?;
                }
                let end = plane.min(start + band.min(pixels).min(rest.len() / channels));
                let sums = &mut sums.as_mut::<f64>()[..(end - start + 1) * channels];
                cx.slices(sums, |_, slice| slice.fill(0.0))?;
                for ((terms, indices), span) in terms.zip(indices).zip(&spans) {
                    if span.start < end && start < span.end {
                        scatter(cx, terms, indices, channels, start..end, sums)?;
                    }
                }
                let results;
                (results, rest) = rest.split_at_mut((end - start) * channels);
                cx.slices(results, |done, slice| narrow(cx, &sums[done..], slice))?;
                start = end % plane;
                if start == 0 {
                    image += 1;
                    spans.clear();
                }
            }
            Ok(())
        })?;
    Ok(made.channels_to_second())
}

/// The places that `indices` lie among, which must be in a plane of `area`.
fn span(cx: &Context, indices: &[i64], area: usize) -> Result<Range<usize>> {
    let mut least = i64::MAX;
    let mut greatest = i64::MIN;
    for slice in indices.chunks(SLICE) {
        cx.stop.check()?;
        [least, greatest] = cx.isa.vectorize(
            #[inline(always)]
            || {
                let mut ends = [least, greatest];
                for &index in slice {
                    ends = [ends[0].min(index), ends[1].max(index)];
                }
                ends
            },
        );
    }
    check_index(least, area)?;
    check_index(greatest, area)?;
    Ok(least as usize..greatest as usize + 1)
}

/// Adds `terms` to the `sums` of the pixels in `band`. Those of other pixels go to a spare pixel
/// after it, since a branch on that would often be mispredicted.
fn scatter<C: Real>(
    cx: &Context,
    terms: &[C],
    indices: &[i64],
    channels: usize,
    band: Range<usize>,
    sums: &mut [f64],
) -> Result<()> {
    for (terms, indices) in terms.chunks(channels).zip(indices.chunks(channels)) {
        cx.stop.check()?;
        for (channel, (term, &index)) in terms.iter().zip(indices).enumerate() {
            let pixel = (index as usize).wrapping_sub(band.start).min(band.len());
            sums[pixel * channels + channel] += term.into_f64();
        }
    }
    Ok(())
}

fn narrow<C: Real>(cx: &Context, sums: &[f64], out: &mut [C]) {
    cx.isa.vectorize(
        #[inline(always)]
        || {
            for (to, sum) in out.iter_mut().zip(sums) {
                *to = C::from_f64(*sum);
            }
        },
    );
}
