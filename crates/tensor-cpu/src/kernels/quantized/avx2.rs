//! Eight rows of a weight at once, on AVX2.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::formats::Format;
use super::lanes::{LEVELS, Lanes, Rows, intrinsics, unrolled};
use super::rounded::{BIAS, Rounded};
use crate::simd::x86::{Avx2, with_avx2};

#[derive(Clone, Copy)]
pub struct Words(__m256i);

impl Lanes for Words {
    type Floats = Avx2;

    unsafe fn vectorize(work: impl FnOnce()) {
        // SAFETY: the contract is the same.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    unsafe fn load4(rows: &Rows, at: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for the instructions and the bytes.
        unsafe {
            let of = |row: usize| rows.at(row, at);
            let (a, b) = (_mm256_loadu2_m128i(of(4), of(0)), _mm256_loadu2_m128i(of(5), of(1)));
            let (c, d) = (_mm256_loadu2_m128i(of(6), of(2)), _mm256_loadu2_m128i(of(7), of(3)));
            let (ab_low, cd_low) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let (ab_high, cd_high) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            [
                Self(_mm256_unpacklo_epi64(ab_low, cd_low)),
                Self(_mm256_unpackhi_epi64(ab_low, cd_low)),
                Self(_mm256_unpacklo_epi64(ab_high, cd_high)),
                Self(_mm256_unpackhi_epi64(ab_high, cd_high)),
            ]
        }
    }

    intrinsics! {
        fn and(self, mask: u32) -> Self { Self(_mm256_and_si256(self.0, _mm256_set1_epi32(mask as i32))) }
        fn xor(self, mask: u32) -> Self { Self(_mm256_xor_si256(self.0, _mm256_set1_epi32(mask as i32))) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        fn times(self, factor: u32) -> Self { Self(_mm256_mullo_epi32(self.0, _mm256_set1_epi32(factor as i32))) }
        fn left(self, bits: usize) -> Self { Self(_mm256_sllv_epi32(self.0, _mm256_set1_epi32(bits as i32))) }
        fn right(self, bits: usize) -> Self { Self(_mm256_srlv_epi32(self.0, _mm256_set1_epi32(bits as i32))) }
        fn right_signed(self, bits: usize) -> Self { Self(_mm256_srav_epi32(self.0, _mm256_set1_epi32(bits as i32))) }
        fn levels(self) -> Self { Self(_mm256_shuffle_epi8(cast([LEVELS; 2]), self.0)) }
        fn half(self) -> Avx2 {
            let low = self.and(0xffff).0;
            Avx2(_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low))))
        }
        fn scaled(self, unit: Avx2) -> Avx2 { Avx2(_mm256_mul_ps(_mm256_cvtepi32_ps(self.0), unit.0)) }
        fn unbiased(self, unit: Avx2) -> Avx2 {
            Avx2(_mm256_fmsub_ps(cast(self.0), unit.0, _mm256_mul_ps(unit.0, _mm256_set1_ps(BIAS))))
        }
    }

    #[inline(always)]
    fn dots<F: Format, const N: usize, const PART: usize>(
        integers: &[Self; 8],
        x: &[Rounded; N],
    ) -> [Self; N] {
        // So many pairs of products fit in 16 bits. Of whole bytes, one does only if they are signed.
        let run = (128 >> F::BITS).clamp(1, 8 / F::PARTS);
        let mut sums = [integers[0]; N];
        for (Self(sum), x) in sums.iter_mut().zip(x) {
            // SAFETY: there are vectors, so the CPU has their instructions.
            unsafe {
                *sum =
                    _mm256_set1_epi32(if F::BITS == 8 { cast(BIAS) } else { x.start::<F>(PART) });
                let mut pairs = _mm256_setzero_si256();
                unrolled!(WORD in 0 1 2 3 4 5 6 7 => {
                    if const { WORD * F::PARTS / 8 == PART } {
                        let (mut w, mut x) = (integers[WORD].0, _mm256_set1_epi32(x.words[WORD]));
                        if const { F::BITS == 8 } {
                            let signed = integers[WORD].xor(0x8080_8080).0;
                            (w, x) = (_mm256_abs_epi8(signed), _mm256_sign_epi8(x, signed));
                        }
                        let more = _mm256_maddubs_epi16(w, x);
                        pairs = if WORD.is_multiple_of(run) { more } else { _mm256_add_epi16(pairs, more) };
                        if (WORD + 1).is_multiple_of(run) {
                            *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                        }
                    }
                });
            }
        }
        sums
    }
}
