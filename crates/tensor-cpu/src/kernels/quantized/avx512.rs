//! Integer dot products with blocks, four at a time, on AVX-512 with VNNI.
//!
//! A block is a whole number of 16-bit words, so one permutation of two loads gathers the scales
//! of a group, or sixteen bytes from each of its blocks.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::arch::x86_64::*;

use super::avx2::{ROWS, store_totals};
use super::dots::{GROUP, Rounded, Tuned};
use crate::simd::{prefetch_stream, strided_rows};

/// The permutation that takes, for each block of `words`, `count` words from word `first` on, `step`
/// apart. The two loads begin at the words `starts`.
const fn gather(words: usize, [first, count, step]: [usize; 3], starts: [usize; 2]) -> [u16; 32] {
    let (mut places, mut i) = ([0; 32], 0);
    while i < GROUP * count {
        let word = i / count * words + first + i % count * step;
        places[i] =
            if word < starts[0] + 32 { word - starts[0] } else { 32 + word - starts[1] } as u16;
        i += 1;
    }
    places
}

/// As [`super::dots::dots`].
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub fn dots<F: Tuned>(x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    let pitch = blocks.len() / out.len();
    for step in 0..out.len().div_ceil(ROWS) {
        let places = strided_rows::<ROWS>(step, out.len());
        let rows: [*const u8; ROWS] = std::array::from_fn(|r| blocks[places[r] * pitch..].as_ptr());
        let mut sums = [_mm512_setzero_ps(); ROWS];
        for (at, x) in (0..pitch).step_by(GROUP * F::BYTES).zip(x) {
            for line in 0..GROUP * F::BYTES / 64 {
                rows.iter().for_each(|row| prefetch_stream(row.wrapping_add(at + 64 * line)));
            }
            let words = (pitch - at) / 2;
            if 2 * words >= GROUP * F::BYTES {
                // SAFETY: each row has a whole group from `at`, and `add` asks for no more.
                add::<F>(x, &mut sums, |row, word| unsafe {
                    _mm512_loadu_si512(rows[row].add(at + 2 * word).cast())
                });
            } else {
                add::<F>(x, &mut sums, |row, word| {
                    let within = ((1u64 << words.saturating_sub(word).min(32)) - 1) as u32;
                    // SAFETY: the mask leaves out every word past the row's end.
                    unsafe {
                        _mm512_maskz_loadu_epi16(
                            within,
                            rows[row].wrapping_add(at + 2 * word).cast(),
                        )
                    }
                });
            }
        }
        let fold =
            |sum| _mm256_add_ps(_mm512_castps512_ps256(sum), _mm512_extractf32x8_ps::<1>(sum));
        store_totals([fold(sums[0]), fold(sums[1]), fold(sums[2]), fold(sums[3])], places, out);
    }
}

/// Adds one group of each row. `load` gives a row's 32 words from one on, all within the group.
#[inline]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn add<F: Tuned>(x: &Rounded, sums: &mut [__m512; ROWS], load: impl Fn(usize, usize) -> __m512i) {
    use bytemuck::cast;
    let second = if F::HAS_NIBBLES { 4 } else { 32 };
    let scale_places = cast(const { gather(F::BYTES / 2, [0, 4, 0], [0, 32]) });
    let low_places =
        cast(const { gather(F::BYTES / 2, [1, 8, 1], [0, if F::HAS_NIBBLES { 4 } else { 32 }]) });
    let high_places = cast(const { gather(17, [9, 8, 1], [4, 36]) });
    let offset = _mm512_sllv_epi32(
        cast(x.minus_sums),
        _mm512_set1_epi32(if F::HAS_NIBBLES { 3 } else { 7 }),
    );
    for (row, sum) in sums.iter_mut().enumerate() {
        let (a, b) = (load(row, 0), load(row, second));
        let bytes = _mm512_permutex2var_epi16(a, low_places, b);
        let (low, high) = if F::HAS_NIBBLES {
            let nibbles = |bytes| _mm512_and_si512(bytes, _mm512_set1_epi8(15));
            (nibbles(bytes), nibbles(_mm512_srli_epi16::<4>(bytes)))
        } else {
            let unsigned = |bytes| _mm512_xor_si512(bytes, _mm512_set1_epi8(i8::MIN));
            (
                unsigned(bytes),
                unsigned(_mm512_permutex2var_epi16(load(row, 4), high_places, load(row, 36))),
            )
        };
        let products =
            _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(offset, low, cast(x.low)), high, cast(x.high));
        let own =
            _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_permutex2var_epi16(a, scale_places, b)));
        *sum =
            _mm512_fmadd_ps(_mm512_mul_ps(own, cast(x.scales)), _mm512_cvtepi32_ps(products), *sum);
    }
}
