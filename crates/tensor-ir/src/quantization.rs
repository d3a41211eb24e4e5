//! The table of quantized formats: weights in blocks of few bits, laid out as ggml's are.

mod q4_0;
mod q8_0;

use std::fmt;
use std::str::FromStr;

use crate::{DType, Dims, Error, Meta, Result, wire_enum};

/// Declares [`Quantization`]. A row's module has `pack` and `unpack` for one block, as arrays of
/// the row's sizes.
macro_rules! formats {
    ($(
        $(#[$doc:meta])*
        $format:ident = $tag:literal, $name:literal, $len:literal values in $bytes:literal bytes,
        $module:ident;
    )*) => {
        wire_enum! {
            /// A way to keep weights in few bits. Each row is cut into blocks of small integers and
            /// the scales that multiply them.
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            #[non_exhaustive]
            pub enum Quantization { $($(#[$doc])* $format = $tag),* }
        }

        impl Quantization {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$format),*];

            /// The format's name, such as `q4_0`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$format => $name),* }
            }

            /// The number that stands for the format on the wire.
            pub(crate) const fn tag(self) -> u16 {
                match self { $(Self::$format => $tag),* }
            }

            /// The values in a block.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$format => $len),* }
            }

            /// The bytes of a block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$format => $bytes),* }
            }

            /// Fills `blocks` from `values`, to the bit as ggml's reference does for finite ones.
            /// It stops where either ends.
            #[doc(hidden)]
            #[inline(always)]
            pub fn quantize(self, values: &[f32], blocks: &mut [u8]) {
                match self {
                    $(Self::$format => {
                        let blocks = blocks.as_chunks_mut::<$bytes>().0;
                        for (values, block) in values.as_chunks::<$len>().0.iter().zip(blocks) {
                            $module::pack(values, block);
                        }
                    })*
                }
            }

            /// Fills `values` from `blocks`. It stops where either ends.
            #[doc(hidden)]
            #[inline(always)]
            pub fn dequantize(self, blocks: &[u8], values: &mut [f32]) {
                match self {
                    $(Self::$format => {
                        let values = values.as_chunks_mut::<$len>().0;
                        for (block, values) in blocks.as_chunks::<$bytes>().0.iter().zip(values) {
                            $module::unpack(block, values);
                        }
                    })*
                }
            }
        }
    };
}

formats! {
    /// An `f16` scale, and a signed byte for each of 32 values.
    Q8_0 = 0, "q8_0", 32 values in 34 bytes, q8_0;
    /// An `f16` scale, and four bits for each of 32 values, which stand for -8 to 7. The low halves
    /// of the bytes are the first sixteen.
    Q4_0 = 1, "q4_0", 32 values in 18 bytes, q4_0;
}

impl Quantization {
    /// The blocks of a tensor of `shape`.
    #[doc(hidden)]
    pub fn blocks_of(self, shape: &[usize]) -> Result<Meta> {
        resized(shape, [self.block_len(), self.block_bytes()], DType::U8)
    }

    /// The values of blocks of `shape`.
    #[doc(hidden)]
    pub fn values_of(self, shape: &[usize]) -> Result<Meta> {
        resized(shape, [self.block_bytes(), self.block_len()], DType::F32)
    }
}

/// The largest magnitude among `values`, or NaN if there is one.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    // The bits of magnitudes are in the order of the magnitudes, and compare faster.
    f32::from_bits(values.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0))
}

/// What takes values to the integers that `scale` multiplies.
#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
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
        let known = Self::ALL.iter().find(|it| text.trim().eq_ignore_ascii_case(it.name()));
        known.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|it| it.name()).collect();
            Error::invalid(format!("{text:?} is no quantization; give {}", names.join(" or ")))
        })
    }
}
