//! Padding with a tensor's own elements.

use tensor_ir::{Dims, Op, infer};

use crate::{DType, Result, Tensor};

/// What [`Tensor::pad_with`] continues `a b c` with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// Its mirror image about the end: `c b | a b c | b a`.
    Reflect,
    /// The element at the end: `a a | a b c | c c`.
    Replicate,
    /// The other end: `b c | a b c | a b`.
    Circular,
}

impl Tensor {
    /// Unlike PyTorch's `pad`, which begins with the last dimension, this takes `(before, after)`
    /// for the last `padding.len()` dimensions in their order, as [`pad`](Self::pad) does. It fills
    /// by `mode`, again and again if the padding is longer than the dimension.
    pub fn pad_with(&self, padding: &[(usize, usize)], mode: PadMode) -> Result<Self> {
        let Some(untouched) = self.rank().checked_sub(padding.len()) else {
            return Err(self.misuse("pad_with", format_args!("{padding:?} has too many pairs")));
        };
        let (before, after): (Dims, Dims) =
            std::iter::repeat_n((0, 0), untouched).chain(padding.iter().copied()).unzip();
        infer(&Op::Pad { before, after, value: 0.into() }, &[self.0.meta()])?;

        let mut padded = self.clone();
        for (dim, &(before, after)) in (untouched..).zip(padding) {
            if (before, after) == (0, 0) {
                continue;
            }
            let size = self.shape()[dim] as i64;
            if size == 0 {
                return Err(self.misuse("pad_with", format_args!("dimension {dim} is empty")));
            }
            let margin = |start: i64, len: usize| {
                let places =
                    Self::arange(start, start + len as i64, 1, DType::I64, &self.device())?;
                padded.index_select(dim, &folded(&places, size, mode)?)
            };
            let parts = [margin(-(before as i64), before)?, padded.clone(), margin(size, after)?];
            padded = Self::cat(&parts, dim)?;
        }
        Ok(padded)
    }
}

/// The places in `0..size` whose elements lie at `places`.
fn folded(places: &Tensor, size: i64, mode: PadMode) -> Result<Tensor> {
    match mode {
        PadMode::Reflect => {
            let period = (2 * (size - 1)).max(1);
            let phase = places.remainder(period)?;
            phase.minimum(&(period - &phase)?)
        }
        PadMode::Replicate => places.clamp(0, size - 1),
        PadMode::Circular => places.remainder(size),
    }
}
