//! NEON vectors, which every AArch64 CPU has.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{Simd, Weight};

/// Asks for the cache line at `address` in L1. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and writes nothing.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}

/// As [`prefetch`], but in L2, so that a stream does not evict what L1 holds.
#[inline(always)]
pub fn prefetch_stream(address: *const u8) {
    // SAFETY: a prefetch never faults, and writes nothing.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}

/// Widens the bits of four `f16`.
#[inline]
#[target_feature(enable = "neon")]
pub fn widen_f16(bits: uint16x4_t) -> float32x4_t {
    vcvt_f32_f16(vreinterpret_f16_u16(bits))
}

/// Only moves lanes, so every bit is kept, even of a signalling NaN.
#[inline]
#[target_feature(enable = "neon")]
fn transpose_4x4([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let (ac_low, bd_low) = (vzip1q_f32(a, c), vzip1q_f32(b, d));
    let (ac_high, bd_high) = (vzip2q_f32(a, c), vzip2q_f32(b, d));
    [
        vzip1q_f32(ac_low, bd_low),
        vzip2q_f32(ac_low, bd_low),
        vzip1q_f32(ac_high, bd_high),
        vzip2q_f32(ac_high, bd_high),
    ]
}

#[derive(Clone, Copy)]
pub struct Neon(pub float32x4_t);

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for four elements.
        Self(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the caller vouches for four elements.
        Self(unsafe { widen_f16(vld1_u16(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: the caller vouches for four elements.
        Self(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for four elements.
        unsafe { vst1q_f32(to, self.0) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vaddq_f32(self.0, other.0) })
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vbslq_f32(vcgtq_f32(other.0, self.0), other.0, self.0) })
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vfmaq_f32(self.0, a.0, b.0) })
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        // SAFETY: the CPU has NEON.
        unsafe { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    unsafe fn transpose<W: Weight>(
        from: *const W,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for (row, column) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            // SAFETY: the caller vouches for both blocks, and this is a quarter of each.
            unsafe {
                let load = |i| W::load::<Self>(from.add((row + i) * from_stride + column)).0;
                let columns = transpose_4x4([load(0), load(1), load(2), load(3)]);
                for (i, vector) in columns.into_iter().enumerate() {
                    vst1q_f32(to.add((column + i) * to_stride + row), vector);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_transpose<W: Weight>(element: impl Fn(u16) -> W) {
        let (from_stride, to_stride) = (11, 9);
        let from = Vec::from_iter((0..8 * from_stride as u16).map(element));
        let mut got = vec![0.0; 8 * to_stride];
        // SAFETY: each has eight rows of at least eight elements.
        unsafe { Neon::transpose(from.as_ptr(), from_stride, got.as_mut_ptr(), to_stride) };
        for (at, got) in got.iter().enumerate() {
            let (row, column) = (at / to_stride, at % to_stride);
            let want = if column < 8 { from[column * from_stride + row].widen() } else { 0.0 };
            assert_eq!(got.to_bits(), want.to_bits(), "row {row}, column {column}");
        }
    }

    #[test]
    fn a_transpose_keeps_the_bits_of_signalling_nans_and_subnormals() {
        check_transpose(|i| f32::from_bits(0x7f80_0001 + u32::from(i)));
        check_transpose(|i| f32::from_bits(0x8000_0001 + u32::from(i)));
        check_transpose(|i| f16::from_bits(0x8001 + i));
        check_transpose(|i| bf16::from_bits(0x8001 + i));
    }
}
