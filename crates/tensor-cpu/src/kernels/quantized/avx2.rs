//! Integer dot products with blocks, two at a time, on AVX2.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::x86_64::*;

use super::dots::{GROUP, Rounded, Tuned};
use crate::simd::{prefetch_stream, strided_rows};

/// The rows that share each load of the activations.
pub const ROWS: usize = 4;

/// Sets these `places` of `out` to the totals of `sums`.
#[inline]
#[target_feature(enable = "avx2")]
pub fn store_totals([a, b, c, d]: [__m256; ROWS], places: [usize; ROWS], out: &mut [f32]) {
    let folded = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    let totals = _mm_add_ps(_mm256_castps256_ps128(folded), _mm256_extractf128_ps::<1>(folded));
    let totals: [f32; ROWS] = bytemuck::cast(totals);
    for r in 0..ROWS {
        out[places[r]] = totals[r];
    }
}

/// As [`super::dots::dots`].
#[target_feature(enable = "avx2,fma,f16c")]
pub fn dots<F: Tuned>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    let pitch = blocks.len() / out.len();
    let (len, ones, nibbles) = (pitch / F::BYTES, _mm256_set1_epi16(1), _mm256_set1_epi8(15));
    for step in 0..out.len().div_ceil(ROWS) {
        let places = strided_rows::<ROWS>(step, out.len());
        let rows: [*const u8; ROWS] = std::array::from_fn(|r| blocks[places[r] * pitch..].as_ptr());
        let mut sums = [_mm256_setzero_ps(); ROWS];
        for at in (0..len).step_by(2) {
            // An odd row's last block is read twice, and meets zeros the second time.
            let (x, place, gap) =
                (&x[at / GROUP], at % GROUP, if at + 1 < len { F::BYTES } else { 0 });
            // SAFETY: each row has `len` blocks, and every load lies within one of them, or within
            // two neighbouring entries of `x`.
            unsafe {
                let low = _mm256_loadu_si256(x.low.as_ptr().add(place).cast());
                let high = _mm256_loadu_si256(x.high.as_ptr().add(place).cast());
                let offset = _mm256_slli_epi32::<3>(_mm256_loadu_si256(
                    x.minus_sums.as_ptr().add(place).cast(),
                ));
                let scales = _mm256_loadu_ps(x.scales.as_ptr().add(place).cast());
                for (row, sum) in rows.iter().zip(&mut sums) {
                    let (first, second) = (row.add(at * F::BYTES), row.add(at * F::BYTES + gap));
                    prefetch_stream(first);
                    let both =
                        |from| _mm256_loadu2_m128i(second.add(from).cast(), first.add(from).cast());
                    let products = if F::HAS_NIBBLES {
                        let half = |weights, x| {
                            _mm256_maddubs_epi16(_mm256_and_si256(weights, nibbles), x)
                        };
                        let pairs = _mm256_add_epi16(
                            half(both(2), low),
                            half(_mm256_srli_epi16::<4>(both(2)), high),
                        );
                        _mm256_add_epi32(_mm256_madd_epi16(pairs, ones), offset)
                    } else {
                        let half = |weights, x| {
                            let pairs = _mm256_maddubs_epi16(
                                _mm256_abs_epi8(weights),
                                _mm256_sign_epi8(x, weights),
                            );
                            _mm256_madd_epi16(pairs, ones)
                        };
                        _mm256_add_epi32(half(both(2), low), half(both(18), high))
                    };
                    let scale =
                        |block: *const u8| _mm_set1_epi16(block.cast::<i16>().read_unaligned());
                    let own =
                        _mm256_cvtph_ps(_mm_blend_epi32::<0b1100>(scale(first), scale(second)));
                    *sum = _mm256_fmadd_ps(
                        _mm256_mul_ps(own, scales),
                        _mm256_cvtepi32_ps(products),
                        *sum,
                    );
                }
            }
        }
        store_totals(sums, places, out);
    }
}
