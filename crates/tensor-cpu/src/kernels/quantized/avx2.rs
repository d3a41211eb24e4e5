//! Integer dot products with blocks, on AVX2.

use std::arch::x86_64::*;

use super::Rounded;

/// The rows that share each load of the activations.
const ROWS: usize = 4;

/// As [`super::dots`], for blocks of `BYTES`: 34 for `q8_0`, and 18 for `q4_0`.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn dots<const BYTES: usize>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    let (pitch, count) = (x.len() * BYTES, out.len());
    assert!(blocks.len() == count * pitch);
    let (ones, nibbles, halves) =
        (_mm256_set1_epi16(1), _mm256_set1_epi8(15), _mm256_set_epi64x(4, 4, 0, 0));
    for (group, out) in out.chunks_mut(ROWS).enumerate() {
        // Past the edge the last row is read again, and its extra sums are dropped.
        let rows: [*const u8; ROWS] =
            std::array::from_fn(|r| blocks[(group * ROWS + r).min(count - 1) * pitch..].as_ptr());
        let (mut sums, ahead) =
            ([_mm256_setzero_ps(); ROWS], rows[0].wrapping_add(2 * ROWS * pitch));
        for (at, x) in x.iter().enumerate() {
            // SAFETY: each row has `x.len()` blocks, and every load lies within block `at` of one,
            // or within `x`. A prefetch never faults.
            unsafe {
                for line in 0..(ROWS * BYTES).div_ceil(64) {
                    _mm_prefetch::<_MM_HINT_T0>(
                        ahead.wrapping_add(at * ROWS * BYTES + 64 * line).cast(),
                    );
                }
                let integers = _mm256_loadu_si256(x.integers.as_ptr().cast());
                let (biases, scale) =
                    (_mm256_loadu_si256(x.biases.as_ptr().cast()), _mm256_set1_ps(x.scale));
                for (row, sum) in rows.iter().zip(&mut sums) {
                    let block = row.add(at * BYTES);
                    // The instruction takes one side unsigned.
                    let pairs = if BYTES == 34 {
                        let weights = _mm256_loadu_si256(block.add(2).cast());
                        _mm256_maddubs_epi16(
                            _mm256_abs_epi8(weights),
                            _mm256_sign_epi8(integers, weights),
                        )
                    } else {
                        let twice =
                            _mm256_broadcastsi128_si256(_mm_loadu_si128(block.add(2).cast()));
                        let weights = _mm256_and_si256(_mm256_srlv_epi64(twice, halves), nibbles);
                        _mm256_sub_epi16(_mm256_maddubs_epi16(weights, integers), biases)
                    };
                    let own = _mm256_cvtph_ps(_mm_set1_epi16(block.cast::<i16>().read_unaligned()));
                    let products = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, ones));
                    *sum = _mm256_fmadd_ps(_mm256_mul_ps(own, scale), products, *sum);
                }
            }
        }
        let folded =
            _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
        let totals: [f32; ROWS] = bytemuck::cast(_mm_add_ps(
            _mm256_castps256_ps128(folded),
            _mm256_extractf128_ps::<1>(folded),
        ));
        out.iter_mut().zip(totals).for_each(|(out, total)| *out = total);
    }
}
