//! Sixteen rows of a weight at once, on AVX-512 with VNNI.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::formats::Format;
use super::lanes::{LEVELS, Lanes, Rows, intrinsics, unrolled};
use super::rounded::{BIAS, Rounded};
use crate::simd::x86::Avx512;

#[derive(Clone, Copy)]
pub struct Vnni(__m512i);

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_vnni(work: impl FnOnce()) {
    work()
}

/// Transposes the four words in each quarter of four vectors.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose([a, b, c, d]: [__m512i; 4]) -> [Vnni; 4] {
    let (ab_low, cd_low) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
    let (ab_high, cd_high) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
    [
        Vnni(_mm512_unpacklo_epi64(ab_low, cd_low)),
        Vnni(_mm512_unpackhi_epi64(ab_low, cd_low)),
        Vnni(_mm512_unpacklo_epi64(ab_high, cd_high)),
        Vnni(_mm512_unpackhi_epi64(ab_high, cd_high)),
    ]
}

/// 32 bytes of each of two rows.
///
/// # Safety
/// As for [`Lanes::load8`].
#[inline(always)]
unsafe fn load_two(first: *const __m256i, second: *const __m256i) -> __m512i {
    // SAFETY: the contract is the same.
    unsafe {
        let first = _mm512_castsi256_si512(_mm256_loadu_si256(first));
        _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(second))
    }
}

impl Lanes for Vnni {
    type Floats = Avx512;
    const IS_ROOMY: bool = true;

    unsafe fn vectorize(work: impl FnOnce()) {
        // SAFETY: the contract is the same.
        unsafe { with_vnni(work) }
    }

    #[inline(always)]
    unsafe fn load4(rows: &Rows, at: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for the instructions and the bytes.
        unsafe {
            let mut quarters = [_mm512_setzero_si512(); 4];
            for (r, vector) in quarters.iter_mut().enumerate() {
                let of = |row: usize| rows.at(row, at);
                let low = _mm256_loadu2_m128i(of(r + 4), of(r));
                let high = _mm256_loadu2_m128i(of(r + 12), of(r + 8));
                *vector = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            transpose(quarters)
        }
    }

    #[inline(always)]
    unsafe fn load8(rows: &Rows, at: usize) -> [Self; 8] {
        // SAFETY: the caller vouches for the instructions and the bytes.
        unsafe {
            let [mut first, mut second] = [[_mm512_setzero_si512(); 4]; 2];
            for r in 0..4 {
                let low = load_two(rows.at(r, at), rows.at(r + 4, at));
                let high = load_two(rows.at(r + 8, at), rows.at(r + 12, at));
                first[r] = _mm512_shuffle_i32x4::<0b10_00_10_00>(low, high);
                second[r] = _mm512_shuffle_i32x4::<0b11_01_11_01>(low, high);
            }
            let ([a, b, c, d], [e, f, g, h]) = (transpose(first), transpose(second));
            [a, b, c, d, e, f, g, h]
        }
    }

    intrinsics! {
        fn and(self, mask: u32) -> Self { Self(_mm512_and_si512(self.0, _mm512_set1_epi32(mask as i32))) }
        fn xor(self, mask: u32) -> Self { Self(_mm512_xor_si512(self.0, _mm512_set1_epi32(mask as i32))) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn times(self, factor: u32) -> Self { Self(_mm512_mullo_epi32(self.0, _mm512_set1_epi32(factor as i32))) }
        fn left(self, bits: usize) -> Self { Self(_mm512_sllv_epi32(self.0, _mm512_set1_epi32(bits as i32))) }
        fn right(self, bits: usize) -> Self { Self(_mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32))) }
        fn right_signed(self, bits: usize) -> Self { Self(_mm512_srav_epi32(self.0, _mm512_set1_epi32(bits as i32))) }
        fn levels(self) -> Self { Self(_mm512_shuffle_epi8(cast([LEVELS; 4]), self.0)) }
        fn half(self) -> Avx512 { Avx512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0))) }
        fn scaled(self, unit: Avx512) -> Avx512 { Avx512(_mm512_mul_ps(_mm512_cvtepi32_ps(self.0), unit.0)) }
        fn unbiased(self, unit: Avx512) -> Avx512 {
            Avx512(_mm512_fmsub_ps(cast(self.0), unit.0, _mm512_mul_ps(unit.0, _mm512_set1_ps(BIAS))))
        }
    }

    #[inline(always)]
    fn dots<F: Format, const N: usize, const PART: usize>(
        integers: &[Self; 8],
        x: &[Rounded; N],
    ) -> [Self; N] {
        // SAFETY: there are vectors, so the CPU has their instructions.
        unsafe {
            // Each product waits for the last of its sum, so rows take turns, and one row has two sums.
            let (mut sums, mut odd) = ([integers[0]; N], _mm512_setzero_si512());
            let is_split = N == 1 && F::PARTS == 1;
            for (sum, x) in sums.iter_mut().zip(x) {
                sum.0 = _mm512_set1_epi32(x.start::<F>(PART));
            }
            unrolled!(WORD in 0 1 2 3 4 5 6 7 => {
                if const { WORD * F::PARTS / 8 == PART } {
                    for row in 0..N {
                        let sum = if is_split && WORD % 2 == 1 { &mut odd } else { &mut sums[row].0 };
                        *sum = _mm512_dpbusd_epi32(*sum, integers[WORD].0, _mm512_set1_epi32(x[row].words[WORD]));
                    }
                }
            });
            sums[0].0 = _mm512_add_epi32(sums[0].0, odd);
            sums
        }
    }
}
