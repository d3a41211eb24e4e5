//! Integer dot products with blocks on NEON, with each of four rows' sums in a lane.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::dots::{GROUP, Rounded, Tuned};
use crate::simd::neon::widen_f16;
use crate::simd::{prefetch_stream, strided_rows};

/// The rows that share each load of the activations.
const ROWS: usize = 4;

/// The first and the last sixteen integers of a block.
type Block = [int8x16_t; 2];

/// As [`super::dots::dots`].
pub fn dots<F: Tuned>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    if is_aarch64_feature_detected!("dotprod") {
        // SAFETY: the CPU has the extension.
        unsafe { sdot_dots::<F>(x, blocks, out) }
    } else {
        widening_dots::<F>(x, blocks, out)
    }
}

#[target_feature(enable = "neon,dotprod")]
fn sdot_dots<F: Tuned>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    dots_with::<F>(x, blocks, out, |sums, weights, x| {
        sdot(sdot(sums, weights[0], x[0]), weights[1], x[1])
    })
}

/// `vdotq_s32`, which is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// As [`dots`], for CPUs with no `sdot`, such as the Raspberry Pi 4's.
pub fn widening_dots<F: Tuned>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    // SAFETY: every AArch64 CPU has NEON.
    dots_with::<F>(x, blocks, out, |sums, weights, x| unsafe {
        // An activation is never -128, so two products fit in 16 bits.
        let pairs = |a, b| vmlal_high_s8(vmull_s8(vget_low_s8(a), vget_low_s8(b)), a, b);
        vpadalq_s16(vpadalq_s16(sums, pairs(weights[0], x[0])), pairs(weights[1], x[1]))
    })
}

/// `add_products` adds the products of weights and activations to a vector, in any of its lanes.
#[inline(always)]
fn dots_with<F: Tuned>(
    x: &[Rounded],
    blocks: &[u8],
    out: &mut [f32],
    add_products: impl Fn(int32x4_t, Block, Block) -> int32x4_t,
) {
    let pitch = blocks.len() / out.len();
    for step in 0..out.len().div_ceil(ROWS) {
        let places = strided_rows::<ROWS>(step, out.len());
        let rows = places.map(|place| blocks[place * pitch..].as_ptr());
        let mut totals = [0.0; ROWS];
        // SAFETY: every AArch64 CPU has NEON. Each row has `pitch` bytes, and every load lies
        // within one of its blocks, or within an entry of `x`.
        unsafe {
            let mut sums = vdupq_n_f32(0.0);
            for at in 0..pitch / F::BYTES {
                let (x, place) = (&x[at / GROUP], at % GROUP);
                let activations =
                    [vld1q_s8(x.low[place].as_ptr()), vld1q_s8(x.high[place].as_ptr())];
                // Nibbles are multiplied as they are stored, and this takes away their offset of 8.
                let offset = if F::HAS_NIBBLES {
                    vshlq_n_s32::<3>(vld1q_s32(x.minus_sums[place].as_ptr()))
                } else {
                    vdupq_n_s32(0)
                };
                let mut products = [offset; ROWS];
                let mut scales = [0; ROWS];
                for r in 0..ROWS {
                    let block = rows[r].add(at * F::BYTES);
                    if at.is_multiple_of(2) {
                        prefetch_stream(block);
                    }
                    scales[r] = block.cast::<u16>().read_unaligned();
                    products[r] = add_products(offset, load_weights::<F>(block), activations);
                }
                let [a, b, c, d] = products;
                let products = vcvtq_f32_s32(vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)));
                let scales = vmulq_n_f32(widen_f16(vld1_u16(scales.as_ptr())), x.scales[place][0]);
                sums = vfmaq_f32(sums, scales, products);
            }
            vst1q_f32(totals.as_mut_ptr(), sums);
        }
        for r in 0..ROWS {
            out[places[r]] = totals[r];
        }
    }
}

/// # Safety
/// `block` points to a whole block of `F`.
#[inline(always)]
unsafe fn load_weights<F: Tuned>(block: *const u8) -> Block {
    // SAFETY: the integers follow the scale, in 16 bytes as nibbles and in 32 otherwise.
    unsafe {
        let first = vld1q_u8(block.add(2));
        let (low, high) = if F::HAS_NIBBLES {
            (vandq_u8(first, vdupq_n_u8(15)), vshrq_n_u8::<4>(first))
        } else {
            (first, vld1q_u8(block.add(18)))
        };
        [vreinterpretq_s8_u8(low), vreinterpretq_s8_u8(high)]
    }
}
