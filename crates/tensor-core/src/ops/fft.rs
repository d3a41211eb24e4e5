//! Fourier transforms. Complex numbers are a last dimension of 2: real part, imaginary part.

use std::f64::consts::TAU;

use tensor_ir::{Meta, Op, Precision};

use super::Decomposed;
use crate::autodiff::{Backward, each_input, keeping};
use crate::{DType, Dim, DimList, Result, Tensor};

/// Which of a transform and its inverse is divided by the length, as PyTorch's `norm`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FftNorm {
    /// The inverse.
    #[default]
    Backward,
    /// The forward transform.
    Forward,
    /// Both, by its square root.
    Ortho,
}

/// A dimension to transform, and the length of its signal.
type Axis = (usize, usize);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Forward,
    Inverse,
    FromReal,
    ToReal,
}

macro_rules! transforms {
    ($($(#[$doc:meta])* $one:ident, $(#[$several_doc:meta])* $several:ident => $kind:ident;)*) => {$(
        $(#[$doc])*
        pub fn $one(&self, len: Option<usize>, dim: impl Dim, norm: FftNorm) -> Result<Self> {
            let lens = len.as_ref().map(std::slice::from_ref);
            self.transform(stringify!($one), Kind::$kind, lens, &[dim.signed()], norm)
        }

        #[doc = concat!("[`", stringify!($one), "`](Self::", stringify!($one), ") over several `dims`, with a length for each or none.")]
        $(#[$several_doc])*
        pub fn $several(
            &self,
            lens: Option<&[usize]>,
            dims: impl DimList,
            norm: FftNorm,
        ) -> Result<Self> {
            self.transform(stringify!($several), Kind::$kind, lens, &dims.signed_list(), norm)
        }
    )*};
}

impl Tensor {
    transforms! {
        /// Unlike in PyTorch, complex numbers are a last dimension of 2, as from `view_as_real`;
        /// `dim` does not count it, so -1 is the one before. It is the discrete Fourier transform
        /// along `dim`. With `len`, the signal is first cut or padded with zeros to that length.
        fft, fftn => Forward;
        /// The inverse of [`fft`](Self::fft).
        ifft, ifftn => Inverse;
        /// The first `len / 2 + 1` terms of the [`fft`](Self::fft) of a real signal, from which the
        /// others follow. The result gains a last dimension of 2, for real and imaginary parts.
        ///
        /// ```
        /// # #[cfg(feature = "cpu")] {
        /// # use tensor_core::{Device, FftNorm, Tensor};
        /// let signal = Tensor::from_vec(vec![1f32, 0., -1., 0.], [4], &Device::cpu())?;
        /// let power = signal.rfft(None, -1, FftNorm::Backward)?.square()?.sum_dim(-1, false)?;
        /// assert_eq!(power.to_vec::<f32>()?, [0., 4., 0.]);
        /// # }
        /// # Ok::<(), tensor_core::Error>(())
        /// ```
        rfft,
        /// The last of `dims` is the one that is halved.
        rfftn => FromReal;
        /// The inverse of [`rfft`](Self::rfft): a real signal of `len` elements, by default the even
        /// number that has so many terms.
        irfft,
        /// The last of `dims` is the one that was halved.
        irfftn => ToReal;
    }

    fn transform(
        &self,
        doing: &str,
        kind: Kind,
        lens: Option<&[usize]>,
        dims: &[isize],
        norm: FftNorm,
    ) -> Result<Self> {
        let axes = self.fft_axes(doing, kind, lens, dims)?;
        let inverse = matches!(kind, Kind::Inverse | Kind::ToReal);
        let (&(dim, len), others) =
            axes.split_last().ok_or_else(|| self.misuse(doing, "no dimension is given"))?;

        let mut x = self.clone().upcast()?;
        if kind == Kind::FromReal {
            let complex = x.unsqueeze(-1)?.pad(&[(0, 1)], 0)?;
            x = along(&complex, (dim, len), false)?.narrow(dim, 0, len / 2 + 1)?;
        }
        for axis in others {
            x = along(&x, *axis, inverse)?;
        }
        x = match kind {
            Kind::Forward | Kind::Inverse => along(&x, (dim, len), inverse)?,
            Kind::FromReal => x,
            Kind::ToReal => {
                along(&with_conjugates(&x, dim, len)?, (dim, len), true)?.select(-1, 0)?
            }
        };

        let count: f64 = axes.iter().map(|(_, len)| *len as f64).product();
        match (norm, inverse) {
            (FftNorm::Ortho, _) => x.div(count.sqrt())?,
            (FftNorm::Backward, true) | (FftNorm::Forward, false) => x.div(count)?,
            (FftNorm::Backward, false) | (FftNorm::Forward, true) => x,
        }
        .to_dtype(self.dtype())
    }

    fn fft_axes(
        &self,
        doing: &str,
        kind: Kind,
        lens: Option<&[usize]>,
        dims: &[isize],
    ) -> Result<Vec<Axis>> {
        let is_complex = kind != Kind::FromReal;
        if !self.dtype().is_float() {
            return Err(self.misuse(doing, "it takes floats; convert it with to_dtype"));
        } else if is_complex && self.shape().last() != Some(&2) {
            return Err(self.misuse(doing, "complex numbers are a last dimension of 2"));
        } else if lens.is_some_and(|lens| lens.len() != dims.len()) {
            return Err(self.misuse(doing, "there must be one length for each dimension"));
        }
        let mut axes = Vec::<Axis>::new();
        for (place, dim) in dims.iter().enumerate() {
            let dim = self.dim_among(doing, *dim, self.rank() - usize::from(is_complex))?;
            let size = self.shape()[dim];
            let len = match lens {
                Some(lens) => lens[place],
                None if kind == Kind::ToReal && place + 1 == dims.len() => {
                    2 * size.saturating_sub(1)
                }
                None => size,
            };
            if len == 0 {
                return Err(self.misuse(doing, format_args!("the length of dimension {dim} is 0")));
            } else if axes.iter().any(|(other, _)| *other == dim) {
                return Err(self.misuse(doing, format_args!("dimension {dim} is given twice")));
            }
            axes.push((dim, len));
        }
        Ok(axes)
    }
}

/// The unscaled transform of `x`, cut or padded to the axis' length.
fn along(x: &Tensor, (dim, len): Axis, inverse: bool) -> Result<Tensor> {
    let mut rows = x.transpose(dim, -2)?;
    let size = x.shape()[dim];
    if len < size {
        rows = rows.narrow(-2, 0, len)?;
    } else if len > size {
        rows = rows.pad(&[(0, len - size), (0, 0)], 0)?;
    }
    rows.apply(Op::Fft { inverse }, &[])?.transpose(dim, -2)
}

/// The terms of a real signal of `len` elements, doubled where one also stands for its conjugate,
/// which adds the same real part.
fn with_conjugates(x: &Tensor, dim: usize, len: usize) -> Result<Tensor> {
    let count = x.shape()[dim].min(len / 2 + 1);
    let mut line = vec![1; x.rank() - dim];
    line[0] = count;
    let twice = x.iota(count)?.mul(2)?.reshape(line)?;
    let is_paired = twice.gt(0)?.logical_and(&twice.lt(len)?)?;
    x.narrow(dim, 0, count)?.mul(&is_paired.to_dtype(x.dtype())?.add(1)?)
}

/// The longest transform that is one matmul.
const MAX_RADIX: usize = 64;

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let Op::Fft { inverse } = *op else { return Ok(None) };
    let x = inputs[0].clone().upcast()?;
    let width = 2 * x.size(-2)?;
    let rows = x.reshape([x.numel() / width, width])?;
    Ok(Some(vec![of_rows(&rows, inverse)?.reshape(&*out.shape)?]))
}

/// The transform of each row of `[rows, 2 * len]`, by Cooley and Tukey's splitting.
fn of_rows(x: &Tensor, inverse: bool) -> Result<Tensor> {
    let (rows, len) = (x.shape()[0], x.shape()[1] / 2);
    if len == 1 {
        return Ok(x.clone());
    }
    let Some(radix) = (2..=MAX_RADIX).rfind(|radix| len.is_multiple_of(*radix)) else {
        return bluestein(x, inverse);
    };
    let twiddles = |height: usize, width: usize| {
        let powers = x.iota(height)?.unsqueeze(1)?.mul(&x.iota(width)?)?;
        roots(&powers, len, inverse, x.dtype())
    };
    let rest = len / radix;
    if rest == 1 {
        let [cos, sin] = twiddles(len, len)?;
        let of_real = Tensor::stack(&[&cos, &sin], 2)?;
        let of_imaginary = Tensor::stack(&[&sin.neg()?, &cos], 2)?;
        let matrix = Tensor::stack(&[of_real, of_imaginary], 1)?.reshape([2 * len, 2 * len])?;
        return x.apply(Op::Matmul { precision: Precision::Highest }, &[&matrix]);
    }
    // Each row, as a matrix of `height` rows, gives its columns as rows.
    let columns = |x: &Tensor, height: usize| {
        let width = len / height;
        x.reshape([rows, height, width, 2])?.transpose(1, 2)?.reshape([rows * width, 2 * height])
    };
    let [cos, sin] = twiddles(rest, radix)?;
    let first = of_rows(&columns(x, radix)?, inverse)?.reshape([rows, rest, 2 * radix])?;
    let second = of_rows(&columns(&times(&first, [&cos, &sin])?, rest)?, inverse)?;
    columns(&second, radix)?.reshape(x.shape())
}

/// A transform of any length, as a convolution with a chirp whose length is a power of two.
fn bluestein(x: &Tensor, inverse: bool) -> Result<Tensor> {
    let len = x.shape()[1] / 2;
    let padded = (2 * len - 1).next_power_of_two();
    let [cos, sin] = roots(&x.iota(len)?.square()?, 2 * len, inverse, x.dtype())?;
    let conjugate = Tensor::stack(&[&cos, &sin.neg()?], 1)?;
    let mirrored =
        conjugate.slice(0, 1..)?.flip(0)?.pad(&[(padded + 1 - 2 * len, 0), (0, 0)], 0)?;
    let filter = Tensor::cat(&[conjugate, mirrored], 0)?.reshape([1, 2 * padded])?;
    let filter = of_rows(&filter, false)?.div(padded)?.reshape([padded, 2])?;

    let signal = times(x, [&cos, &sin])?.pad(&[(0, 2 * (padded - len))], 0)?;
    let product = times(&of_rows(&signal, false)?, [&filter.select(1, 0)?, &filter.select(1, 1)?])?;
    times(&of_rows(&product, true)?.narrow(1, 0, 2 * len)?, [&cos, &sin])
}

/// The pairs of `x` times these complex numbers, which is what a rotary embedding computes.
fn times(x: &Tensor, [real, imaginary]: [&Tensor; 2]) -> Result<Tensor> {
    x.rope_interleaved(real, imaginary)
}

/// The real and imaginary parts of these `powers` of the root of unity of `order`. Whole turns are
/// taken off as integers, so an angle is at most π and keeps its digits.
fn roots(powers: &Tensor, order: usize, inverse: bool, dtype: DType) -> Result<[Tensor; 2]> {
    let steps = powers.add(order / 2)?.remainder(order)?.sub(order / 2)?;
    let turn = if inverse { TAU } else { -TAU };
    let angles = steps.to_dtype(dtype)?.mul(turn / order as f64)?;
    Ok([angles.cos()?, angles.sin()?])
}

pub fn gradient(op: &Op, inputs: &[&Tensor], _: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let Op::Fft { inverse } = *op else { return Ok(None) };
    each_input(inputs, |_| Ok(keeping!(=> |g| g.apply(Op::Fft { inverse: !inverse }, &[]))))
        .map(Some)
}
