//! The discrete Fourier transform, computed in `f64`: by radix 2, or for other lengths as
//! Bluestein's convolution.

use std::f64::consts::PI;

use bytemuck::cast_slice;
use tensor_ir::{DType, Result};

use crate::buffer::Buffer;
use crate::context::{Context, SLICE};
use crate::math::Real;
use crate::tensor::CpuTensor;

type Complex = [f64; 2];

#[inline(always)]
fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

#[inline(always)]
fn conjugate([a, b]: Complex) -> Complex {
    [a, -b]
}

#[inline(always)]
fn sum_and_difference([a, b]: Complex, [c, d]: Complex) -> [Complex; 2] {
    [[a + c, b + d], [a - c, b - d]]
}

/// `e^(-iπ · part / whole)`. Whole quarter turns are exact.
fn root(part: usize, whole: usize) -> Complex {
    let quarters = 2 * part / whole;
    let (sin, cos) = (PI / 2.0 * (2 * part % whole) as f64 / whole as f64).sin_cos();
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters % 4]
}

/// Calls `visit(place, value)` for each of `values`, while the session lasts.
#[inline(always)]
fn each<T>(cx: &Context, values: &mut [T], mut visit: impl FnMut(usize, &mut T)) -> Result<()> {
    cx.slices(values, |start, part| (start..).zip(part).for_each(|(i, value)| visit(i, value)))
}

fn table(cx: &Context, len: usize, entry: impl Fn(usize) -> Complex) -> Result<Buffer> {
    let mut buffer = cx.buffer(2 * len, DType::F64)?;
    each(cx, buffer.as_mut(), |i, value| *value = entry(i))?;
    Ok(buffer)
}

/// Transforms whose length is a power of two. Its entries `half..2 * half` are the twiddles of the
/// stage whose butterflies span `half`.
struct Radix2(Buffer);

impl Radix2 {
    fn new(cx: &Context, len: usize) -> Result<Self> {
        let twiddle = |i: usize| {
            let half = 1 << i.max(1).ilog2();
            root(i % half, half)
        };
        table(cx, len, twiddle).map(Self)
    }

    /// The transform, with the bits of each place reversed.
    fn forward(&self, cx: &Context, data: &mut [Complex]) -> Result<()> {
        (0..data.len().ilog2()).rev().try_for_each(|level| {
            self.stage(cx, data, 1 << level, |a, b, twiddle| {
                let [sum, difference] = sum_and_difference(a, b);
                [sum, times(difference, twiddle)]
            })
        })
    }

    /// Undoes [`Self::forward`], but for a factor of the length.
    fn backward(&self, cx: &Context, data: &mut [Complex]) -> Result<()> {
        (0..data.len().ilog2()).try_for_each(|level| {
            self.stage(cx, data, 1 << level, |a, b, twiddle| {
                sum_and_difference(a, times(b, conjugate(twiddle)))
            })
        })
    }

    fn stage(
        &self,
        cx: &Context,
        data: &mut [Complex],
        half: usize,
        butterfly: impl Fn(Complex, Complex, Complex) -> [Complex; 2],
    ) -> Result<()> {
        let twiddles = &cast_slice::<u8, Complex>(self.0.bytes())[half..2 * half];
        for part in data.chunks_mut(SLICE.max(2 * half)) {
            for (start, twiddles) in (0..).step_by(SLICE).zip(twiddles.chunks(SLICE)) {
                cx.stop.check()?;
                for group in part.chunks_exact_mut(2 * half) {
                    let (low, high) = group.split_at_mut(half);
                    let pairs = low[start..].iter_mut().zip(&mut high[start..]);
                    for ((a, b), twiddle) in pairs.zip(twiddles) {
                        [*a, *b] = butterfly(*a, *b, *twiddle);
                    }
                }
            }
        }
        Ok(())
    }
}

/// What makes a transform of any length from those of a longer power of two.
struct Bluestein {
    chirp: Buffer,
    /// The transform of the chirp's conjugate, over its length.
    filter: Buffer,
}

impl Bluestein {
    fn new(cx: &Context, len: usize, padded: usize, radix2: &Radix2) -> Result<Self> {
        let chirp =
            table(cx, len, |i| root(((i as u128).pow(2) % (2 * len as u128)) as usize, len))?;
        let entries = cast_slice::<u8, Complex>(chirp.bytes());
        let mut filter = table(cx, padded, |i| match entries.get(i.min(padded - i)) {
            Some(entry) => conjugate(*entry).map(|part| part / padded as f64),
            None => [0.0; 2],
        })?;
        radix2.forward(cx, filter.as_mut())?;
        Ok(Self { chirp, filter })
    }

    /// Transforms the signal at the start of `data`, and uses the rest as it likes.
    fn forward(&self, cx: &Context, radix2: &Radix2, data: &mut [Complex]) -> Result<()> {
        let chirp = cast_slice::<u8, Complex>(self.chirp.bytes());
        let filter = cast_slice::<u8, Complex>(self.filter.bytes());
        each(cx, data, |i, value| *value = chirp.get(i).map_or([0.0; 2], |it| times(*value, *it)))?;
        radix2.forward(cx, data)?;
        each(cx, data, |i, value| *value = times(*value, filter[i]))?;
        radix2.backward(cx, data)?;
        each(cx, &mut data[..chirp.len()], |i, value| *value = times(*value, chirp[i]))
    }
}

pub fn fft<C: Real>(cx: &Context, x: &CpuTensor, inverse: bool) -> Result<CpuTensor> {
    let len = x.dims()[x.dims().len() - 2];
    let padded = if len.is_power_of_two() { len } else { (2 * len - 1).next_power_of_two() };
    let radix2 = Radix2::new(cx, padded)?;
    let bluestein =
        (padded != len).then(|| Bluestein::new(cx, len, padded, &radix2)).transpose()?;
    let (source, bits) = (x.reader(), padded.ilog2());
    cx.rows::<C>(x.dims(), 2 * len, 8 * padded * (bits as usize + 1), &|first, rows| {
        let mut scratch = cx.buffer(2 * padded, DType::F64)?;
        for (number, row) in (first..).zip(rows.chunks_mut(2 * len)) {
            let signal = &mut scratch.as_mut::<f64>()[..2 * len];
            cx.slices(signal, |start, part| source.read(number * 2 * len + start, part))?;
            let data = scratch.as_mut::<Complex>();
            match &bluestein {
                Some(bluestein) => bluestein.forward(cx, &radix2, data)?,
                None => radix2.forward(cx, data)?,
            }
            each(cx, row.as_chunks_mut::<2>().0, |i, value| {
                // The inverse has the same terms, counted backwards from the first.
                let term = if inverse && i > 0 { len - i } else { i };
                let reversed = term.reverse_bits().unbounded_shr(usize::BITS - bits);
                *value = data[if padded == len { reversed } else { term }].map(C::from_f64);
            })?;
        }
        Ok(())
    })
}
