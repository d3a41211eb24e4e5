//! AVX2 and AVX-512 vectors.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Level, Simd, Weight};

pub fn detect() -> impl Iterator<Item = Level> {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    let bf16 = avx512 && is_x86_feature_detected!("avx512bf16");
    let amx = avx512 && super::amx::is_usable();
    let levels = [
        (avx2, Level::Avx2),
        (avx512, Level::Avx512),
        (bf16, Level::Avx512Bf16),
        (amx, Level::Amx),
    ];
    levels.into_iter().filter_map(|(is_there, level)| is_there.then_some(level))
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Methods of [`Simd`] that are one intrinsic expression each.
macro_rules! intrinsics {
    ($(fn $name:ident $(<$weight:ident>)? ($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name $(<$weight: Weight>)? ($($arguments)*) $(-> $result)? {
            // SAFETY: the trait's contract gives the instructions and valid pointers.
            unsafe { $body }
        }
    )*};
}

/// The mask of the first `count` lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn first_of_8(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[inline(always)]
fn first_of_16(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as u16
}

#[derive(Clone, Copy)]
pub struct Avx2(pub __m256);

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE: usize = 2;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn load(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        fn load_f16(from: *const f16) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        fn load_bf16(from: *const bf16) -> Self {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide)))
        }
        fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self.0) }
        fn add(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(other.0, self.0)) }
        fn add_product(self, a: Self, b: Self) -> Self { Self(_mm256_fmadd_ps(a.0, b.0, self.0)) }
        fn load_first(from: *const f32, count: usize) -> Self { Self(_mm256_maskload_ps(from, first_of_8(count))) }
        fn store_first(self, to: *mut f32, count: usize) { _mm256_maskstore_ps(to, first_of_8(count), self.0) }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn four_sums(each: [Self; 4]) -> [f32; 4] {
            let [a, b, c, d] = each;
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
        fn transpose<W>(from: *const W, from_stride: usize, to: *mut f32, to_stride: usize) {
            // Each group of four rows is transposed within the 128-bit halves; then halves swap.
            let mut quads = [[_mm256_setzero_ps(); 4]; 2];
            for (group, quad) in quads.iter_mut().enumerate() {
                for (row, vector) in quad.iter_mut().enumerate() {
                    *vector = W::load::<Self>(from.add((4 * group + row) * from_stride)).0;
                }
                let [a, b, c, d] = *quad;
                let (ab_low, cd_low) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                let (ab_high, cd_high) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                *quad = [
                    _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                    _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
                ];
            }
            #[allow(clippy::needless_range_loop, reason = "constant indices keep these in registers")]
            for column in 0..4 {
                let (top, bottom) = (quads[0][column], quads[1][column]);
                _mm256_storeu_ps(to.add(column * to_stride), _mm256_permute2f128_ps::<0x20>(top, bottom));
                _mm256_storeu_ps(to.add((column + 4) * to_stride), _mm256_permute2f128_ps::<0x31>(top, bottom));
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE: usize = 4;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn load(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        fn load_f16(from: *const f16) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        fn load_bf16(from: *const bf16) -> Self {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))
        }
        fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self.0) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(other.0, self.0)) }
        fn add_product(self, a: Self, b: Self) -> Self { Self(_mm512_fmadd_ps(a.0, b.0, self.0)) }
        fn load_first(from: *const f32, count: usize) -> Self { Self(_mm512_maskz_loadu_ps(first_of_16(count), from)) }
        fn store_first(self, to: *mut f32, count: usize) { _mm512_mask_storeu_ps(to, first_of_16(count), self.0) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn four_sums(each: [Self; 4]) -> [f32; 4] {
            // Each 128-bit quarter first gets its own part of the four sums.
            let [a, b, c, d] = each;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            let quarters = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps::<1>(quarters));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
        fn transpose<W>(from: *const W, from_stride: usize, to: *mut f32, to_stride: usize) {
            Avx2::transpose(from, from_stride, to, to_stride)
        }
    }
}
