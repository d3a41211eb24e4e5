//! Vector instructions, chosen at run time.
#![allow(unsafe_code, reason = "vector loads and stores take raw pointers")]

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "aarch64")]
pub mod neon;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::compute_type::widen_bf16;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// AVX-512 with dot products of `bf16`.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    /// AVX-512 with AMX's tiles of `bf16`.
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    pub const PORTABLE: Self = Self(Level::Portable);

    /// Each set that this CPU has, the widest last.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wider = x86::detect();
        #[cfg(target_arch = "aarch64")]
        let wider = [Level::Neon];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let wider = [];
        [Level::Portable].into_iter().chain(wider).map(Self)
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    #[inline(always)]
    pub fn level(self) -> Level {
        self.0
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "AVX-512 BF16",
            #[cfg(target_arch = "x86_64")]
            Level::Amx => "AMX",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "NEON",
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn has_avx512(self) -> bool {
        matches!(self.0, Level::Avx512 | Level::Avx512Bf16 | Level::Amx)
    }

    /// Whether `mul_add` is one instruction inside [`vectorize`](Self::vectorize), and no slow call.
    #[inline(always)]
    pub fn has_fma(self) -> bool {
        self != Self::PORTABLE
    }

    /// Runs `work` compiled for this set. Mark it and all that it calls `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Level::Portable => work(),
            // SAFETY: an `Isa` names only what `detect` found.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::with_avx2(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 | Level::Avx512Bf16 | Level::Amx => unsafe { x86::with_avx512(work) },
            #[cfg(target_arch = "aarch64")]
            Level::Neon => work(),
        }
    }
}

/// Evaluates `$body`, which must be inside `unsafe`, compiled for `$isa` and with `$simd` as its
/// [`Simd`] type.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.level() {
            $crate::simd::Level::Portable => {
                type $simd = $crate::simd::Portable<4, 2>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2 => {
                type $simd = $crate::simd::x86::Avx2;
                $crate::simd::x86::with_avx2(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512
            | $crate::simd::Level::Avx512Bf16
            | $crate::simd::Level::Amx => {
                type $simd = $crate::simd::x86::Avx512;
                $crate::simd::x86::with_avx512(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon => {
                type $simd = $crate::simd::neon::Neon;
                $body
            }
        }
    };
}
pub(crate) use with_simd;

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// A vector of `f32`.
///
/// Every method needs the CPU to have the instructions, and its pointers to be valid for
/// the elements that it touches. None needs alignment beyond the element's.
pub trait Simd: Copy {
    const LANES: usize;
    /// How many vectors wide a matrix tile of six rows can be and still stay in registers.
    const TILE: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const f16) -> Self;
    unsafe fn load_bf16(from: *const bf16) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// The larger. Where `other` is NaN it is `self`, which never is.
    unsafe fn max(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    unsafe fn sum(self) -> f32;

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        // SAFETY: the contract is the same.
        unsafe { self.add_product(other, Self::splat(-1.0)) }
    }

    /// The [`sum`](Self::sum) of each.
    #[inline(always)]
    unsafe fn four_sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        // SAFETY: the contract is the same.
        unsafe { [a.sum(), b.sum(), c.sum(), d.sum()] }
    }

    /// The first `count` lanes, and zeros.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count` elements, which are at most a vector's.
        unsafe {
            from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores the first `count` lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count` elements, which are at most a vector's.
        unsafe {
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }

    /// Widens and transposes a block of 8 by 8.
    #[inline(always)]
    unsafe fn transpose<W: Weight>(
        from: *const W,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for row in 0..8 {
            for column in 0..8 {
                // SAFETY: the caller vouches for both blocks.
                unsafe {
                    *to.add(column * to_stride + row) =
                        (*from.add(row * from_stride + column)).widen()
                };
            }
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    neon::prefetch(address.cast());
    let _ = address;
}

/// A stored type that the `f32` matrix kernels read directly.
pub trait Weight: Pod + Send + Sync {
    fn widen(self) -> f32;
    /// As [`Simd::load`].
    unsafe fn load<S: Simd>(from: *const Self) -> S;
}

macro_rules! weight {
    ($ty:ty, $load:ident, $widen:expr) => {
        impl Weight for $ty {
            #[inline(always)]
            fn widen(self) -> f32 {
                $widen(self)
            }

            #[inline(always)]
            unsafe fn load<S: Simd>(from: *const Self) -> S {
                // SAFETY: the contract is the same.
                unsafe { S::$load(from) }
            }
        }
    };
}
weight!(f32, load, std::convert::identity);
weight!(f16, load_f16, f16::to_f32);
weight!(bf16, load_bf16, widen_bf16);

/// One element, for what whole vectors leave over.
pub type Scalar = Portable<1, 1>;

/// Plain arrays, which the compiler turns into the target's baseline vectors.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize, const TILE: usize>(pub [f32; LANES]);

impl<const N: usize, const TILE: usize> Portable<N, TILE> {
    #[inline(always)]
    unsafe fn widen<W: Weight>(from: *const W) -> Self {
        // SAFETY: the caller vouches for `N` elements.
        let stored = unsafe { from.cast::<[W; N]>().read() };
        Self(std::array::from_fn(|i| stored[i].widen()))
    }
}

impl<const N: usize, const TILE: usize> Simd for Portable<N, TILE> {
    const LANES: usize = N;
    const TILE: usize = TILE;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self::widen(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self::widen(from) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self::widen(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { to.cast::<[f32; N]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| if other.0[i] > self.0[i] { other.0[i] } else { self.0[i] }))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Self(std::array::from_fn(|i| a.0[i] * b.0[i] + self.0[i]))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.0.iter().sum()
    }
}

/// Which `N` of `count` rows are read together, in turn `turn` of `count.div_ceil(N)`. Neighbouring
/// rows share pages, and a CPU follows only one stream in each, so these lie far apart. Past
/// the edge the last row is given again.
#[inline(always)]
pub fn strided_rows<const N: usize>(turn: usize, count: usize) -> [usize; N] {
    std::array::from_fn(|r| (turn + r * count.div_ceil(N)).min(count - 1))
}

/// Asks for what a stream from memory that is now at `at` will soon read.
#[inline(always)]
pub fn prefetch_stream<T>(at: *const T) {
    prefetch_far(at.cast::<u8>().wrapping_add(1024));
}

/// As [`prefetch`], but not into the first-level cache.
#[inline(always)]
pub fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T2 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    neon::prefetch_stream(address);
    let _ = address;
}
