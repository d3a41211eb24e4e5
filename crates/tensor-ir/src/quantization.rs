//! The table of quantized formats: weights in blocks of few bits, laid out as ggml's are.

mod iq4;
mod k_quants;
mod offset;
mod q4_0;
mod q8_0;

use std::fmt;
use std::str::FromStr;

use half::f16;

use crate::{DType, Dims, Error, ErrorKind, Meta, Result, wire_enum};

/// Declares [`Quantization`]. A row ends with what unpacks one block and, unless the format is only
/// read, what packs one. They take arrays of the row's sizes.
macro_rules! formats {
    ($(
        $(#[$doc:meta])*
        $format:ident = $tag:literal, $name:literal, $len:literal values in $bytes:literal bytes,
        $unpack:path $(, $pack:path)?;
    )*) => {
        wire_enum! {
            /// A way to keep weights in few bits. Each row is cut into blocks of small integers and
            /// the scales that multiply them.
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            #[non_exhaustive]
            #[allow(non_camel_case_types, reason = "these are ggml's names")]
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

            /// Whether values can be quantized to it. The other formats are read from GGUF files.
            pub const fn is_writable(self) -> bool {
                match self {
                    $($(Self::$format => {
                        let _ = $pack;
                        true
                    })?)*
                    _ => false,
                }
            }

            /// Fills `blocks` from `values`, to the bit as ggml's reference does for finite ones.
            /// It stops where either ends. The format is [writable](Self::is_writable).
            #[doc(hidden)]
            #[inline(always)]
            pub fn quantize(self, values: &[f32], blocks: &mut [u8]) {
                match self {
                    $($(Self::$format => {
                        let blocks = blocks.as_chunks_mut::<$bytes>().0;
                        for (values, block) in values.as_chunks::<$len>().0.iter().zip(blocks) {
                            $pack(values, block);
                        }
                    })?)*
                    _ => unreachable!("`blocks_of` refuses {self}"),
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
                            $unpack(block, values);
                        }
                    })*
                }
            }
        }
    };
}

formats! {
    /// An `f16` scale, and a signed byte for each of 32 values.
    Q8_0 = 0, "q8_0", 32 values in 34 bytes, q8_0::unpack, q8_0::pack;
    /// An `f16` scale, and four bits for each of 32 values, which stand for -8 to 7. The low halves
    /// of the bytes are the first sixteen.
    Q4_0 = 1, "q4_0", 32 values in 18 bytes, q4_0::unpack, q4_0::pack;
    /// An `f16` scale and minimum, and four bits for each of 32 values.
    Q4_1 = 2, "q4_1", 32 values in 20 bytes, offset::unpack_q4_1;
    /// An `f16` scale, and five bits for each of 32 values, which stand for -16 to 15.
    Q5_0 = 3, "q5_0", 32 values in 22 bytes, offset::unpack_q5_0;
    /// An `f16` scale and minimum, and five bits for each of 32 values.
    Q5_1 = 4, "q5_1", 32 values in 24 bytes, offset::unpack_q5_1;
    /// Two bits for each of 256 values, and a 4-bit scale and minimum for each 16.
    Q2_K = 5, "q2_k", 256 values in 84 bytes, k_quants::unpack_q2_k;
    /// Three bits for each of 256 values, and a 6-bit scale for each 16.
    Q3_K = 6, "q3_k", 256 values in 110 bytes, k_quants::unpack_q3_k;
    /// Four bits for each of 256 values, and a 6-bit scale and minimum for each 32.
    Q4_K = 7, "q4_k", 256 values in 144 bytes, k_quants::unpack_q4_k;
    /// Five bits for each of 256 values, and a 6-bit scale and minimum for each 32.
    Q5_K = 8, "q5_k", 256 values in 176 bytes, k_quants::unpack_q5_k;
    /// Six bits for each of 256 values, and an 8-bit scale for each 16.
    Q6_K = 9, "q6_k", 256 values in 210 bytes, k_quants::unpack_q6_k;
    /// An `f16` scale, and for each of 32 values four bits that name one of 16 uneven levels.
    IQ4_NL = 10, "iq4_nl", 32 values in 18 bytes, iq4::unpack_nl;
    /// The levels of `IQ4_NL` for 256 values, and a 6-bit scale for each 32.
    IQ4_XS = 11, "iq4_xs", 256 values in 136 bytes, iq4::unpack_xs;
}

impl Quantization {
    /// What the nibbles of the `IQ4` formats stand for.
    #[doc(hidden)]
    pub const IQ4_LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// The blocks that a tensor of `shape` is quantized to.
    #[doc(hidden)]
    pub fn blocks_of(self, shape: &[usize]) -> Result<Meta> {
        if !self.is_writable() {
            let message = format!("{self} is only read, from GGUF files; quantize to q8_0 or q4_0");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        resized(shape, [self.block_len(), self.block_bytes()], DType::U8)
    }

    /// The values of blocks of `shape`.
    #[doc(hidden)]
    pub fn values_of(self, shape: &[usize]) -> Result<Meta> {
        resized(shape, [self.block_bytes(), self.block_len()], DType::F32)
    }
}

/// The `f16` that starts at byte `at`.
#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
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
            Error::invalid(format!("{text:?} is no quantization; give one of {}", names.join(", ")))
        })
    }
}
