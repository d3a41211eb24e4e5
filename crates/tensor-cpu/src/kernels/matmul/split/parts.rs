//! Splits values into `bf16` parts, and pairs neighbours along the inner dimension into words.

use std::arch::x86_64::*;

use half::bf16;

use crate::kernels::matmul::Matrix;
use crate::simd::x86::Avx512;
use crate::simd::{Simd, Weight, prefetch};

/// The values along the inner dimension that make one vector of pairs.
pub const STEP: usize = 32;

/// The instructions take what is below 2^-126 for zero, and an infinite value has parts of NaN. So a row
/// or column is split only if its largest magnitude is zero or within these bounds. The product of two
/// such then has all its bits above 2^-126.
const LEAST_IN_ROW: i32 = (127 - 60) << 23;
const LEAST_IN_COLUMN: i32 = (127 - 40) << 23;
const TOO_LARGE: i32 = (127 + 127) << 23;

/// The parts of `x`, each in the high halves of its words. The first is rounded, so that what the
/// products leave out has no bias.
#[inline]
#[target_feature(enable = "avx512f")]
fn split<const N: usize>(x: __m512) -> [__m512i; N] {
    let high_half = |bits| _mm512_castsi512_ps(_mm512_and_si512(bits, _mm512_set1_epi32(!0xffff)));
    let first = _mm512_add_epi32(_mm512_castps_si512(x), _mm512_set1_epi32(0x8000));
    let second = _mm512_sub_ps(x, high_half(first));
    let third = _mm512_sub_ps(second, high_half(_mm512_castps_si512(second)));
    let all = [first, _mm512_castps_si512(second), _mm512_castps_si512(third)];
    std::array::from_fn(|part| all[part])
}

/// Stores each part's words, with `even` in the low halves, and raises `largest` to both magnitudes.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn store_pairs<const N: usize>(
    [even, odd]: [__m512; 2],
    to: *mut f32,
    part_pitch: usize,
    largest: &mut __m512i,
) {
    let magnitude = |x| _mm512_castps_si512(_mm512_abs_ps(x));
    *largest = _mm512_max_epi32(*largest, _mm512_max_epi32(magnitude(even), magnitude(odd)));
    let (even, odd) = (split::<N>(even), split::<N>(odd));
    for part in 0..N {
        let low = _mm512_srli_epi32::<16>(even[part]);
        let words = _mm512_mask_blend_epi16(0xaaaa_aaaa, low, odd[part]);
        // SAFETY: the caller vouches for a vector in each part.
        unsafe { _mm512_storeu_si512(to.add(part * part_pitch).cast(), words) };
    }
}

/// The elements of `row` from `start`, and zeros past its end.
#[inline]
#[target_feature(enable = "avx2,f16c,avx512f")]
fn load<W: Weight>(row: &[W], start: usize) -> __m512 {
    let rest = row.get(start..).unwrap_or_default();
    // SAFETY: each load is of elements that the slice or the array has.
    unsafe {
        if rest.len() >= 16 {
            W::load::<Avx512>(rest.as_ptr()).0
        } else if size_of::<W>() == 4 {
            Avx512::load_first(rest.as_ptr().cast(), rest.len()).0
        } else {
            let mut padded = [W::zeroed(); 16];
            padded[..rest.len()].copy_from_slice(rest);
            W::load::<Avx512>(padded.as_ptr()).0
        }
    }
}

/// Splits `row`, and asks for the same elements `ahead` of it. False if it cannot be split.
///
/// # Safety
/// `to` has room for its pairs, up to a multiple of [`STEP`], in each of `N` parts `part_pitch` apart.
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw")]
pub unsafe fn split_row<const N: usize>(
    row: &[f32],
    ahead: usize,
    to: *mut f32,
    part_pitch: usize,
) -> bool {
    let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    let odds = _mm512_add_epi32(evens, _mm512_set1_epi32(1));
    let mut largest = _mm512_setzero_si512();
    for k in (0..row.len()).step_by(STEP) {
        prefetch(row.as_ptr().wrapping_add(ahead + k));
        prefetch(row.as_ptr().wrapping_add(ahead + k + 16));
        let (low, high) = (load(row, k), load(row, k + 16));
        let even = _mm512_permutex2var_ps(low, evens, high);
        let odd = _mm512_permutex2var_ps(low, odds, high);
        // SAFETY: the caller vouches for these words.
        unsafe { store_pairs::<N>([even, odd], to.add(k / 2), part_pitch, &mut largest) };
    }
    let reaches = |bits| _mm512_cmpge_epi32_mask(largest, _mm512_set1_epi32(bits)) != 0;
    // A NaN stays one in its second part.
    let has_nan = N > 1 && reaches(f32::INFINITY.to_bits() as i32 + 1);
    (!reaches(TOO_LARGE) && (reaches(LEAST_IN_ROW) || !reaches(1))) || has_nan
}

/// Swaps the rows and the columns of 16 by 16 words.
#[inline]
#[target_feature(enable = "avx512f")]
#[allow(clippy::needless_range_loop, reason = "constant indices keep these in registers")]
fn transpose(rows: &mut [__m512; 16]) {
    // First within each 128-bit quarter of four rows, and then the quarters themselves.
    let mut quads = *rows;
    for group in 0..4 {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| rows[4 * group + row]);
        let (ab_low, cd_low) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
        let (ab_high, cd_high) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
        quads[4 * group] = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
        quads[4 * group + 1] = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
        quads[4 * group + 2] = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
        quads[4 * group + 3] = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
    }
    for column in 0..4 {
        let [a, b, c, d] = [0, 4, 8, 12].map(|group| quads[group + column]);
        let (ab_even, cd_even) =
            (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d));
        let (ab_odd, cd_odd) =
            (_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d));
        rows[column] = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
        rows[column + 4] = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
        rows[column + 8] = _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even);
        rows[column + 12] = _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd);
    }
}

/// Packs `b`, of at most 64 columns, as rows of pairs that are `pitch` apart, one part after another.
/// False if a column cannot be split.
///
/// # Safety
/// `to` has room for that, with the rows of `b` rounded up to a multiple of [`STEP`].
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw")]
#[allow(clippy::needless_range_loop, reason = "constant indices keep these in registers")]
pub unsafe fn pack_panel<W: Weight, const N: usize>(
    b: Matrix<W>,
    to: *mut f32,
    pitch: usize,
) -> bool {
    let [depth, width] = b.dims();
    let pairs = depth.next_multiple_of(STEP) / 2;
    let mut largest = [_mm512_setzero_si512(); 4];
    let largest = &mut largest[..width.div_ceil(16)];
    let line = |matrix: &Matrix<'_, W>, i: usize, start: usize| match i < matrix.dims()[0] {
        true => load(matrix.row(i), start),
        false => _mm512_setzero_ps(),
    };
    // SAFETY: the caller vouches for each row of pairs, and the loads keep within `b`.
    unsafe {
        if b.has_rows() {
            for pair in 0..pairs {
                for (j, largest) in (0..).step_by(16).zip(&mut *largest) {
                    // The next panel's part of these rows.
                    for k in [2 * pair, 2 * pair + 1] {
                        prefetch(b.as_ptr().wrapping_add(k * b.strides()[0] + j + 2 * pitch));
                    }
                    let rows = [line(&b, 2 * pair, j), line(&b, 2 * pair + 1, j)];
                    store_pairs::<N>(rows, to.add(pair * pitch + j), pairs * pitch, largest);
                }
            }
        } else {
            let (columns, across) = (b.transposed(), b.strides()[1]);
            let is_bf16 = std::any::TypeId::of::<W>() == std::any::TypeId::of::<bf16>();
            for (j, largest) in (0..).step_by(16).zip(&mut *largest) {
                let mut k = 0;
                while k < 2 * pairs {
                    let first = b.as_ptr().wrapping_add(j * across + k);
                    let to = to.add(k / 2 * pitch + j);
                    let mut words = [_mm512_setzero_ps(); 16];
                    for i in 0..16 {
                        prefetch(first.wrapping_add((16 + i) * across));
                    }
                    if is_bf16 && j + 16 <= width && k + STEP <= depth {
                        // These are pairs already.
                        for i in 0..16 {
                            words[i] = _mm512_loadu_ps(first.add(i * across).cast());
                        }
                        transpose(&mut words);
                        let mut both = _mm512_setzero_si512();
                        for pair in 0..16 {
                            _mm512_storeu_ps(to.add(pair * pitch), words[pair]);
                            let bits = _mm512_castps_si512(words[pair]);
                            both = _mm512_max_epi16(
                                both,
                                _mm512_and_si512(bits, _mm512_set1_epi16(0x7fff)),
                            );
                        }
                        let either = _mm512_max_epi32(both, _mm512_slli_epi32::<16>(both));
                        *largest = _mm512_max_epi32(*largest, either);
                        k += STEP;
                        continue;
                    }
                    for i in 0..16 {
                        words[i] = line(&columns, j + i, k);
                    }
                    transpose(&mut words);
                    for pair in 0..8 {
                        let rows = [words[2 * pair], words[2 * pair + 1]];
                        store_pairs::<N>(rows, to.add(pair * pitch), pairs * pitch, largest);
                    }
                    k += 16;
                }
            }
        }
    }
    largest.iter().all(|&largest| {
        let reach = |bits| _mm512_cmpge_epi32_mask(largest, _mm512_set1_epi32(bits));
        reach(TOO_LARGE) == 0 && reach(1) == reach(LEAST_IN_COLUMN)
    })
}

/// Adds `row` times a panel to `sums`, in plain `f32`.
///
/// # Safety
/// `panel` is as [`pack_panel`] has left it, for as many rows as `row` has and columns as `sums`.
#[target_feature(enable = "avx512f")]
pub unsafe fn add_row(
    row: &[f32],
    panel: *const f32,
    [parts, pitch]: [usize; 2],
    sums: &mut [f32],
) {
    let pairs = row.len().next_multiple_of(STEP) / 2;
    for (j, sums) in (0..).step_by(16).zip(sums.chunks_mut(16)) {
        let mut totals = [_mm512_setzero_ps(); 2];
        // SAFETY: the caller vouches for these words.
        unsafe {
            for (pair, x) in row.chunks(2).enumerate() {
                let mut values = [_mm512_setzero_ps(); 2];
                for part in (0..parts).rev() {
                    let words =
                        _mm512_loadu_si512(panel.add((part * pairs + pair) * pitch + j).cast());
                    let halves = [
                        _mm512_slli_epi32::<16>(words),
                        _mm512_and_si512(words, _mm512_set1_epi32(!0xffff)),
                    ];
                    values =
                        [0, 1].map(|i| _mm512_add_ps(values[i], _mm512_castsi512_ps(halves[i])));
                }
                totals[0] = _mm512_fmadd_ps(_mm512_set1_ps(x[0]), values[0], totals[0]);
                totals[1] = _mm512_fmadd_ps(
                    _mm512_set1_ps(*x.get(1).unwrap_or(&0.0)),
                    values[1],
                    totals[1],
                );
            }
            let total = Avx512(_mm512_add_ps(totals[0], totals[1]));
            total
                .add(Avx512::load_first(sums.as_ptr(), sums.len()))
                .store_first(sums.as_mut_ptr(), sums.len());
        }
    }
}
