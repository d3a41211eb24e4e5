//! Activations that are rounded to bytes.
#![allow(unsafe_code, reason = "declares a struct to be plain data")]

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::formats::{Format, GROUP};
use crate::simd::Isa;

/// 1.5 times 2^23. Near it the floats are the integers, and their bits count up with them.
pub const BIAS: f32 = 12_582_912.0;

/// Rounded rows lie in bands of so many, but for the last. A band has the first group of each of
/// its rows, then the second of each, and so on.
pub const BAND: usize = 8;

/// A group of one row, with what its products with one format need.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rounded {
    /// Four signed bytes each, of -127 to 127.
    pub words: [i32; GROUP / 4],
    pub scale: f32,
    /// For each part, its [`sum`](Self::sum) if the format has minimums, or else its
    /// [`start`](Self::start).
    terms: [i32; 2],
}

// SAFETY: its fields are plain numbers, and their sizes leave no padding.
unsafe impl Zeroable for Rounded {}
// SAFETY: as above.
unsafe impl Pod for Rounded {}

impl Rounded {
    /// It still needs [`add_up`].
    #[inline(always)]
    pub fn new(values: &[f32; GROUP]) -> Self {
        // Compared as bits, a NaN is the largest, and reaches the result through the scale.
        let largest = values.iter().fold(0, |most, x| x.abs().to_bits().max(most));
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = if scale < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale };
        let mut bytes = [0; GROUP];
        for (byte, x) in bytes.iter_mut().zip(values) {
            *byte = (x * inverse + BIAS).to_bits() as i8;
        }
        Self { words: cast(bytes), scale, terms: [0; 2] }
    }

    /// The sum of a part's bytes, for a format with minimums.
    #[inline(always)]
    pub fn sum(&self, part: usize) -> f32 {
        cast(self.terms[part])
    }

    /// What the products of a part with unsigned integers are added to: the bits of [`BIAS`], less
    /// what the format's offset makes of them.
    #[inline(always)]
    pub fn start<F: Format>(&self, part: usize) -> i32 {
        if F::HAS_MINS { cast(BIAS) } else { self.terms[part] }
    }
}

/// Makes `groups` ready for `F`. Done while rounding, the sums would not use vectors.
pub fn add_up<F: Format>(isa: Isa, groups: &mut [Rounded]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for Rounded { words, terms, .. } in groups {
                let parts = cast_slice::<_, i8>(words).chunks_exact(GROUP / F::PARTS);
                for (term, part) in terms.iter_mut().zip(parts) {
                    let sum = part.iter().fold(0i16, |sum, x| sum.wrapping_add(i16::from(*x)));
                    let start = BIAS.to_bits() as i32 - F::OFFSET * i32::from(sum);
                    *term = if F::HAS_MINS { cast(f32::from(sum)) } else { start };
                }
            }
        },
    )
}
