//! Integer dot products of rounded activations with rows of blocks.
#![allow(unsafe_code, reason = "vector kernels need instructions that are detected at run time")]

use bytemuck::{Pod, Zeroable};
use tensor_ir::Quantization;

use super::BLOCK;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};
use crate::simd::Isa;
#[cfg(target_arch = "x86_64")]
use crate::simd::Level;

/// The blocks that a vector kernel takes at once.
pub const GROUP: usize = 4;
const HALF: usize = BLOCK / 2;

/// The activations for a group of blocks, rounded to bytes, and zero past a row's end. They lie as
/// the nibbles of `q4_0` do, so each four of `low` and four of `high` add up to one 32-bit lane.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rounded {
    pub low: [[i8; HALF]; GROUP],
    pub high: [[i8; HALF]; GROUP],
    /// Each lane's sum, negated. The instructions take weights unsigned, and this undoes the offset.
    pub minus_sums: [[i32; 4]; GROUP],
    pub scales: [[f32; 4]; GROUP],
}

// SAFETY: its fields are plain numbers, and their sizes leave no padding.
unsafe impl Zeroable for Rounded {}
// SAFETY: as above.
unsafe impl Pod for Rounded {}

impl Rounded {
    #[inline(always)]
    pub fn new(blocks: &[[f32; BLOCK]]) -> Self {
        let mut group = Self::zeroed();
        for (at, values) in blocks.iter().enumerate().take(GROUP) {
            // Compared as bits, a NaN is the largest, and reaches the result through the scale.
            let largest = values.iter().fold(0, |most, x| x.abs().to_bits().max(most));
            let scale = f32::from_bits(largest) / 127.0;
            let inverse = if scale < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale };
            // Adding 1.5 times 2^23 leaves the nearest integer in the low bits.
            let round = |x: f32| (x * inverse + 12_582_912.0).to_bits() as i8;
            for i in 0..HALF {
                (group.low[at][i], group.high[at][i]) = (round(values[i]), round(values[HALF + i]));
            }
            for i in 0..HALF {
                group.minus_sums[at][i / 4] -=
                    i32::from(group.low[at][i]) + i32::from(group.high[at][i]);
            }
            group.scales[at] = [scale; 4];
        }
        group
    }
}

/// Sets each of `out` to the dot product of `x` with the next row of `blocks`.
pub fn dots(isa: Isa, format: Quantization, x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    let pitch = blocks.len() / out.len();
    assert!((pitch / format.block_bytes()).div_ceil(GROUP) == x.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an `Isa` names only what this processor has, and each level includes AVX2.
    unsafe {
        let is_wide = isa.level() == Level::Avx512 && is_x86_feature_detected!("avx512vnni");
        match format {
            Quantization::Q8_0 if is_wide => return avx512::dots::<34>(x, blocks, out),
            Quantization::Q4_0 if is_wide => return avx512::dots::<18>(x, blocks, out),
            _ if isa == Isa::PORTABLE => {}
            Quantization::Q8_0 => return avx2::dots::<34>(x, blocks, out),
            Quantization::Q4_0 => return avx2::dots::<18>(x, blocks, out),
            _ => {}
        }
    }
    let dot = |(at, block): (usize, &[u8])| {
        let ((scale, integers), x, at) = (format.unpack(block), &x[at / GROUP], at % GROUP);
        let half = |weights: &[i8], x: &[i8; HALF]| -> i32 {
            weights.iter().zip(x).map(|(w, x)| i32::from(*w) * i32::from(*x)).sum()
        };
        scale
            * x.scales[at][0]
            * (half(&integers, &x.low[at]) + half(&integers[HALF..], &x.high[at])) as f32
    };
    isa.vectorize(
        #[inline(always)]
        || {
            for (out, row) in out.iter_mut().zip(blocks.chunks(pitch)) {
                *out = row.chunks(format.block_bytes()).enumerate().map(dot).sum();
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_gives_the_exact_product_for_any_length_of_row() {
        for format in [Quantization::Q8_0, Quantization::Q4_0] {
            for (len, rows) in (1..=9).flat_map(|len| [(len, 1), (len, 6)]) {
                // Whole numbers with scales of 1, 2 and 4 make every sum exact.
                let value = |i: usize| {
                    if i.is_multiple_of(BLOCK) { 127 } else { (i * 37 % 101) as i32 - 50 }
                };
                let x =
                    Vec::from_iter((0..len * BLOCK).map(|i| (value(i) << (i / BLOCK % 2)) as f32));
                let mut blocks = Vec::from_iter(
                    (0..rows * len * format.block_bytes()).map(|i| (i * 7919 % 256) as u8),
                );
                for (at, block) in blocks.chunks_mut(format.block_bytes()).enumerate() {
                    block[..2].copy_from_slice(&half::f16::from(1u8 << (at % 3)).to_le_bytes());
                }
                let weights = blocks.chunks(format.block_bytes()).flat_map(|block| {
                    let (scale, integers) = format.unpack(block);
                    integers.map(|it| scale * f32::from(it))
                });
                let dot = |row: &[f32]| row.iter().zip(&x).map(|(w, x)| w * x).sum::<f32>();
                let want = Vec::from_iter(Vec::from_iter(weights).chunks(x.len()).map(dot));
                let rounded = Vec::from_iter(x.as_chunks().0.chunks(GROUP).map(Rounded::new));
                for isa in Isa::available() {
                    let mut got = vec![f32::NAN; rows];
                    dots(isa, format, &rounded, &blocks, &mut got);
                    assert_eq!(got, want, "{format}, {len} blocks, {}", isa.name());
                }
            }
        }
    }
}
