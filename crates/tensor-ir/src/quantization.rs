//! Weights in blocks of 32 small integers and one scale, laid out as ggml's are.

use std::fmt;
use std::str::FromStr;

use half::f16;

use crate::{DType, Dims, Error, Meta, Result, wire_enum};

wire_enum! {
    /// A way to keep weights in few bits. Each 32 values of a row are a block: an `f16` scale, and
    /// then the integers that it multiplies.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub enum Quantization {
        /// A signed byte for each value: 34 bytes a block.
        Q8_0 = 0,
        /// Four bits for each value, which stand for -8 to 7: 18 bytes a block. The low halves of
        /// its bytes are the first sixteen values.
        Q4_0 = 1,
    }
}

impl Quantization {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Q8_0, Self::Q4_0];

    /// The format's name, such as `q4_0`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// The number that stands for the format on the wire.
    pub(crate) const fn tag(self) -> u16 {
        match self {
            Self::Q8_0 => 0,
            Self::Q4_0 => 1,
        }
    }

    /// The values in a block of each format so far.
    #[doc(hidden)]
    pub const BLOCK: usize = 32;

    /// The values in a block.
    pub const fn block_len(self) -> usize {
        Self::BLOCK
    }

    /// The bytes of a block.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
        }
    }

    /// The blocks of a tensor of `shape`.
    #[doc(hidden)]
    pub fn blocks_of(self, shape: &[usize]) -> Result<Meta> {
        resized(shape, [Self::BLOCK, self.block_bytes()], DType::U8)
    }

    /// The values of blocks of `shape`.
    #[doc(hidden)]
    pub fn values_of(self, shape: &[usize]) -> Result<Meta> {
        resized(shape, [self.block_bytes(), Self::BLOCK], DType::F32)
    }

    /// Fills `blocks` from `values`, to the bit as ggml's reference does for finite ones.
    #[doc(hidden)]
    #[inline(always)]
    pub fn quantize(self, values: &[f32], blocks: &mut [u8]) {
        for (values, block) in
            values.as_chunks::<32>().0.iter().zip(blocks.chunks_exact_mut(self.block_bytes()))
        {
            // The bits of sizes are in the order of the sizes, and compare faster.
            let size = |x: &f32| x.abs().to_bits();
            let largest = values.iter().map(size).max().unwrap_or(0);
            let scale = match self {
                Self::Q8_0 => f32::from_bits(largest) / 127.0,
                Self::Q4_0 => values.iter().find(|x| size(x) == largest).unwrap_or(&0.0) / -8.0,
            };
            let (inverse, (head, integers)) =
                (if scale == 0.0 { 0.0 } else { 1.0 / scale }, block.split_at_mut(2));
            head.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            let nibble = |x: f32| ((x * inverse + 8.5) as u8).min(15);
            // With the number just below a half, cutting off rounds halves away from zero.
            let byte = |x: f32| (x * inverse + 0.5f32.next_down().copysign(x)) as i8 as u8;
            match self {
                Self::Q8_0 => integers.iter_mut().zip(values).for_each(|(out, x)| *out = byte(*x)),
                Self::Q4_0 => (0..16)
                    .for_each(|i| integers[i] = nibble(values[i]) | nibble(values[i + 16]) << 4),
            }
        }
    }

    /// A block's scale and its integers.
    #[doc(hidden)]
    #[inline(always)]
    pub fn unpack(self, block: &[u8]) -> (f32, [i8; 32]) {
        let block = &block[..self.block_bytes()];
        let integers = std::array::from_fn(|i| match self {
            Self::Q8_0 => block[2 + i] as i8,
            Self::Q4_0 => (block[2 + i % 16] >> (i / 16 * 4) & 15) as i8 - 8,
        });
        (f16::from_le_bytes([block[0], block[1]]).to_f32(), integers)
    }
}

/// `shape` with each `from` of its last dimension made into `to`.
fn resized(shape: &[usize], [from, to]: [usize; 2], dtype: DType) -> Result<Meta> {
    let mut dims = Dims::from_slice(shape);
    match dims.last_mut() {
        Some(last) if last.is_multiple_of(from) => *last = (*last / from).saturating_mul(to),
        _ => {
            return Err(Error::invalid(format!(
                "the last dimension of {shape:?} is not whole blocks of {from}"
            )));
        }
    }
    Meta::new(&dims, dtype)
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Q8_0, Self::Q4_0]
            .into_iter()
            .find(|it| text.trim().eq_ignore_ascii_case(&it.to_string()));
        known.ok_or_else(|| {
            Error::invalid(format!("{text:?} is no quantization; give q8_0 or q4_0"))
        })
    }
}
