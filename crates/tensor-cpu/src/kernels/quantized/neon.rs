//! Four rows of a weight at once, on NEON.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::formats::Format;
use super::lanes::{LEVELS, Lanes, Rows, intrinsics, unrolled};
use super::rounded::{BIAS, Rounded};
use crate::simd::neon::{Neon, widen_f16};

/// Without `SDOT` it is for CPUs that lack that instruction, such as the Raspberry Pi 4's.
#[derive(Clone, Copy)]
pub struct Words<const SDOT: bool>(int32x4_t);

#[target_feature(enable = "neon,dotprod")]
fn with_sdot(work: impl FnOnce()) {
    work()
}

/// `vdotq_laneq_s32`, which is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: u8>(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.4b[{lane}]",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds the products of the signed bytes of each of `weights` with those of its word of `x`.
#[inline]
#[target_feature(enable = "neon")]
fn add_widened(sums: int32x4_t, weights: [int32x4_t; 4], x: [i32; 4]) -> int32x4_t {
    let (mut low, mut high) = (vdupq_n_s32(0), vdupq_n_s32(0));
    for i in [0, 2] {
        let [a, b] = [i, i + 1].map(|i| vreinterpretq_s8_s32(weights[i]));
        let [p, q] = [i, i + 1].map(|i| vreinterpretq_s8_s32(vdupq_n_s32(x[i])));
        // An activation is never -128, so two products fit in 16 bits.
        let first = vmull_s8(vget_low_s8(a), vget_low_s8(p));
        low = vpadalq_s16(low, vmlal_s8(first, vget_low_s8(b), vget_low_s8(q)));
        high = vpadalq_s16(high, vmlal_high_s8(vmull_high_s8(a, p), b, q));
    }
    vaddq_s32(sums, vpaddq_s32(low, high))
}

impl<const SDOT: bool> Lanes for Words<SDOT> {
    type Floats = Neon;
    const IS_ROOMY: bool = SDOT;

    unsafe fn vectorize(work: impl FnOnce()) {
        // SAFETY: the contract is the same.
        if SDOT { unsafe { with_sdot(work) } } else { work() }
    }

    #[inline(always)]
    unsafe fn load4(rows: &Rows, at: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            let of = |row| vreinterpretq_s32_u8(vld1q_u8(rows.at(row, at)));
            let (a, b, c, d) = (of(0), of(1), of(2), of(3));
            let (ac_low, bd_low) = (vzip1q_s32(a, c), vzip1q_s32(b, d));
            let (ac_high, bd_high) = (vzip2q_s32(a, c), vzip2q_s32(b, d));
            [
                Self(vzip1q_s32(ac_low, bd_low)),
                Self(vzip2q_s32(ac_low, bd_low)),
                Self(vzip1q_s32(ac_high, bd_high)),
                Self(vzip2q_s32(ac_high, bd_high)),
            ]
        }
    }

    intrinsics! {
        fn and(self, mask: u32) -> Self { Self(vandq_s32(self.0, vdupq_n_s32(mask as i32))) }
        fn xor(self, mask: u32) -> Self { Self(veorq_s32(self.0, vdupq_n_s32(mask as i32))) }
        fn or(self, other: Self) -> Self { Self(vorrq_s32(self.0, other.0)) }
        fn times(self, factor: u32) -> Self { Self(vmulq_n_s32(self.0, factor as i32)) }
        fn left(self, bits: usize) -> Self { Self(vshlq_s32(self.0, vdupq_n_s32(bits as i32))) }
        fn right(self, bits: usize) -> Self {
            Self(vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(self.0), vdupq_n_s32(-(bits as i32)))))
        }
        fn right_signed(self, bits: usize) -> Self { Self(vshlq_s32(self.0, vdupq_n_s32(-(bits as i32)))) }
        fn levels(self) -> Self {
            Self(vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(LEVELS.as_ptr()), vreinterpretq_u8_s32(self.0))))
        }
        fn half(self) -> Neon { Neon(widen_f16(vmovn_u32(vreinterpretq_u32_s32(self.0)))) }
        fn scaled(self, unit: Neon) -> Neon { Neon(vmulq_f32(vcvtq_f32_s32(self.0), unit.0)) }
        fn unbiased(self, unit: Neon) -> Neon {
            Neon(vfmaq_f32(vmulq_n_f32(unit.0, -BIAS), vreinterpretq_f32_s32(self.0), unit.0))
        }
    }

    #[inline(always)]
    fn dots<F: Format, const N: usize, const PART: usize>(
        integers: &[Self; 8],
        x: &[Rounded; N],
    ) -> [Self; N] {
        // The instructions take signed bytes, which smaller integers are as they stand.
        let flip = if F::BITS == 8 { 0x8080_8080 } else { 0 };
        let mut sums = [integers[0]; N];
        for (Self(sum), x) in sums.iter_mut().zip(x) {
            // SAFETY: there are vectors, so the CPU has their instructions.
            unsafe {
                *sum = vdupq_n_s32(if F::BITS == 8 { cast(BIAS) } else { x.start::<F>(PART) });
                unrolled!(HALF in 0 1 => {
                    if const { HALF * F::PARTS / 2 == PART } {
                        let [a, b, c, d] = [0, 1, 2, 3].map(|i| integers[4 * HALF + i].xor(flip).0);
                        let words = x.words.as_chunks::<4>().0[HALF];
                        *sum = if SDOT {
                            let x = vld1q_s32(words.as_ptr());
                            sdot::<3>(sdot::<2>(sdot::<1>(sdot::<0>(*sum, a, x), b, x), c, x), d, x)
                        } else {
                            add_widened(*sum, [a, b, c, d], words)
                        };
                    }
                });
            }
        }
        sums
    }
}
