//! Integer dot products of rounded activations with rows of blocks.
#![allow(unsafe_code, reason = "vector kernels need instructions that are detected at run time")]

use bytemuck::{Pod, Zeroable};
use half::f16;
use tensor_ir::Quantization;

#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};
use crate::simd::Isa;

/// The values in a block of each [`Tuned`] format.
pub const BLOCK: usize = 32;
/// The blocks that a vector kernel takes at once.
pub const GROUP: usize = 4;
const HALF: usize = BLOCK / 2;

/// A format that these kernels read: an `f16` scale, and the [`BLOCK`] integers that it multiplies.
pub trait Tuned {
    const FORMAT: Quantization;
    const BYTES: usize = Self::FORMAT.block_bytes();
    /// Whether its integers are nibbles with an offset of 8, and not signed bytes.
    const HAS_NIBBLES: bool;
}

pub struct Q8_0;

impl Tuned for Q8_0 {
    const FORMAT: Quantization = Quantization::Q8_0;
    const HAS_NIBBLES: bool = false;
}

pub struct Q4_0;

impl Tuned for Q4_0 {
    const FORMAT: Quantization = Quantization::Q4_0;
    const HAS_NIBBLES: bool = true;
}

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
pub fn dots<F: Tuned>(isa: Isa, x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    let pitch = blocks.len() / out.len();
    assert!((pitch / F::BYTES).div_ceil(GROUP) == x.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an `Isa` names only what this CPU has, and each level includes AVX2.
    unsafe {
        if isa.has_avx512() && is_x86_feature_detected!("avx512vnni") {
            return avx512::dots::<F>(x, blocks, out);
        } else if isa != Isa::PORTABLE {
            return avx2::dots::<F>(x, blocks, out);
        }
    }
    #[cfg(target_arch = "aarch64")]
    if isa != Isa::PORTABLE {
        return neon::dots::<F>(x, blocks, out);
    }
    let dot = |(at, block): (usize, &[u8])| {
        let (x, at) = (&x[at / GROUP], at % GROUP);
        let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
        let integers: [i8; BLOCK] = std::array::from_fn(|i| {
            if F::HAS_NIBBLES {
                (block[2 + i % HALF] >> (i / HALF * 4) & 15) as i8 - 8
            } else {
                block[2 + i] as i8
            }
        });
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
                *out = row.chunks_exact(F::BYTES).enumerate().map(dot).sum();
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<F: Tuned>() {
        for (len, rows) in (1..=9).flat_map(|len| [(len, 1), (len, 6)]) {
            // Integers with scales of 1, 2 and 4 make every sum exact.
            let value =
                |i: usize| if i.is_multiple_of(BLOCK) { 127 } else { (i * 37 % 101) as i32 - 50 };
            let x = Vec::from_iter((0..len * BLOCK).map(|i| (value(i) << (i / BLOCK % 2)) as f32));
            let mut blocks =
                Vec::from_iter((0..rows * len * F::BYTES).map(|i| (i * 7919 % 256) as u8));
            for (at, block) in blocks.chunks_mut(F::BYTES).enumerate() {
                block[..2].copy_from_slice(&f16::from(1u8 << (at % 3)).to_le_bytes());
            }
            let mut weights = vec![0.0; rows * x.len()];
            F::FORMAT.dequantize(&blocks, &mut weights);
            let dot = |row: &[f32]| row.iter().zip(&x).map(|(w, x)| w * x).sum::<f32>();
            let want = Vec::from_iter(weights.chunks(x.len()).map(dot));
            let rounded = Vec::from_iter(x.as_chunks().0.chunks(GROUP).map(Rounded::new));
            for isa in Isa::available() {
                let mut got = vec![f32::NAN; rows];
                dots::<F>(isa, &rounded, &blocks, &mut got);
                assert_eq!(got, want, "{}, {len} blocks, {}", F::FORMAT, isa.name());
            }
            // On a CPU with `sdot`, `dots` never takes this form.
            #[cfg(target_arch = "aarch64")]
            {
                let mut got = vec![f32::NAN; rows];
                neon::widening_dots::<F>(&rounded, &blocks, &mut got);
                assert_eq!(got, want, "{}, {len} blocks, NEON without sdot", F::FORMAT);
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_exact_dot_product_for_any_length_of_row() {
        check::<Q8_0>();
        check::<Q4_0>();
    }

    #[test]
    fn the_largest_products_do_not_overflow() {
        let mut block = [i8::MIN as u8; Q8_0::BYTES];
        block[..2].copy_from_slice(&f16::ONE.to_le_bytes());
        for x in [127.0, -127.0] {
            for isa in Isa::available() {
                let mut got = [f32::NAN];
                dots::<Q8_0>(isa, &[Rounded::new(&[[x; BLOCK]])], &block, &mut got);
                assert_eq!(got, [-128.0 * x * BLOCK as f32], "{}", isa.name());
            }
        }
    }
}
