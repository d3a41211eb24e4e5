//! Vectors with a word from each of several rows of a weight.
//!
//! Each lane unpacks its own row and sums its own column of the result. So a format is written once
//! for all instruction sets, as if for one `u32`, and no sum ever crosses lanes.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use bytemuck::cast_slice;
use half::f16;
use tensor_ir::Quantization;

use super::formats::{Format, GROUP};
use super::rounded::{BIAS, Rounded};
use crate::simd::{MAX_LANES, Portable, Scalar, Simd};

/// The same place in each lane's row.
#[derive(Clone, Copy)]
pub struct Rows {
    /// In every fourth row. With `pitch` these reach all rows, and still fit in registers.
    fourths: [*const u8; MAX_LANES / 4],
    pitch: usize,
}

impl Rows {
    #[inline(always)]
    pub fn new(first: *const u8, pitch: usize) -> Self {
        Self { fourths: [0, 4, 8, 12].map(|row| first.wrapping_add(row * pitch)), pitch }
    }

    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        for at in &mut self.fourths {
            *at = at.wrapping_add(bytes);
            // If the compiler sees the step, it gives each row a pointer, and spills most of them.
            #[cfg(target_arch = "x86_64")]
            // SAFETY: there is no instruction.
            unsafe {
                std::arch::asm!(
                    "/* {} */",
                    inout(reg) * at,
                    options(pure, readonly, nostack, preserves_flags)
                )
            };
        }
    }

    /// The address of so many bytes on in one row.
    #[inline(always)]
    pub fn at<T>(&self, row: usize, byte: usize) -> *const T {
        self.fourths[row / 4].wrapping_add(row % 4 * self.pitch).wrapping_add(byte).cast()
    }
}

/// What the nibbles of the `IQ4` formats stand for, plus 128.
pub const LEVELS: [u8; 16] = {
    let (mut levels, mut i) = ([0; 16], 0);
    while i < 16 {
        levels[i] = Quantization::IQ4_LEVELS[i] as u8 ^ 128;
        i += 1;
    }
    levels
};

/// A vector of 32-bit words. Only a load makes one, so to have one shows that the CPU has its
/// instructions.
pub trait Lanes: Copy {
    /// The vector of `f32` with as many lanes.
    type Floats: Simd;
    /// Whether there are registers for the sums of eight rows of activations, and not only four.
    const IS_ROOMY: bool = false;

    /// Runs `work` compiled with the instructions. Mark it and all that it calls `#[inline(always)]`.
    ///
    /// # Safety
    /// The CPU has them.
    unsafe fn vectorize(work: impl FnOnce());

    /// The four words from byte `at` of each row.
    ///
    /// # Safety
    /// The CPU has the instructions, and the rows have those bytes.
    unsafe fn load4(rows: &Rows, at: usize) -> [Self; 4];

    /// # Safety
    /// As for [`load4`](Self::load4), with eight words.
    #[inline(always)]
    unsafe fn load8(rows: &Rows, at: usize) -> [Self; 8] {
        // SAFETY: the contract is the same.
        let ([a, b, c, d], [e, f, g, h]) =
            unsafe { (Self::load4(rows, at), Self::load4(rows, at + 16)) };
        [a, b, c, d, e, f, g, h]
    }

    fn and(self, mask: u32) -> Self;
    fn xor(self, mask: u32) -> Self;
    fn or(self, other: Self) -> Self;
    fn times(self, factor: u32) -> Self;
    fn left(self, bits: usize) -> Self;
    fn right(self, bits: usize) -> Self;
    /// Shifts right, and keeps the sign.
    fn right_signed(self, bits: usize) -> Self;
    /// The entry of [`LEVELS`] for each byte, which is below 16.
    fn levels(self) -> Self;
    /// The `f16` in the low half.
    fn half(self) -> Self::Floats;
    /// The signed integer times `unit`.
    fn scaled(self, unit: Self::Floats) -> Self::Floats;
    /// The signed integer less [`BIAS`], times `unit`, which has at most 22 significant bits.
    fn unbiased(self, unit: Self::Floats) -> Self::Floats;

    /// For each of `x`, [`BIAS`] plus the dot product of one `PART` of it with that part of
    /// `integers`, whose bytes are taken less `F::OFFSET`.
    fn dots<F: Format, const N: usize, const PART: usize>(
        integers: &[Self; 8],
        x: &[Rounded; N],
    ) -> [Self; N];
}

/// A loop that is unrolled, so that its shifts are constants and its vectors stay in registers.
/// What a `const` condition leaves out of it costs no time to compile.
macro_rules! unrolled {
    ($i:ident in $($each:literal)* => $body:block) => {
        $({ const $i: usize = $each; $body })*
    };
}
pub(super) use unrolled;

/// Methods of [`Lanes`] that are one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arguments:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) -> $result {
            // SAFETY: there is a vector, so the CPU has its instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;

/// One lane, for any CPU.
impl Lanes for u32 {
    type Floats = Scalar;

    unsafe fn vectorize(work: impl FnOnce()) {
        work()
    }

    #[inline(always)]
    unsafe fn load4(rows: &Rows, at: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for the bytes.
        unsafe { rows.at::<[u32; 4]>(0, at).read_unaligned() }
    }

    #[inline(always)]
    fn and(self, mask: u32) -> Self {
        self & mask
    }

    #[inline(always)]
    fn xor(self, mask: u32) -> Self {
        self ^ mask
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self | other
    }

    #[inline(always)]
    fn times(self, factor: u32) -> Self {
        self.wrapping_mul(factor)
    }

    #[inline(always)]
    fn left(self, bits: usize) -> Self {
        self << bits
    }

    #[inline(always)]
    fn right(self, bits: usize) -> Self {
        self >> bits
    }

    #[inline(always)]
    fn right_signed(self, bits: usize) -> Self {
        (self as i32 >> bits) as u32
    }

    #[inline(always)]
    fn levels(self) -> Self {
        Self::from_le_bytes(self.to_le_bytes().map(|nibble| LEVELS[usize::from(nibble & 15)]))
    }

    #[inline(always)]
    fn half(self) -> Scalar {
        Portable([f16::from_bits(self as u16).to_f32()])
    }

    #[inline(always)]
    fn scaled(self, unit: Scalar) -> Scalar {
        Portable([self as i32 as f32 * unit.0[0]])
    }

    #[inline(always)]
    fn unbiased(self, unit: Scalar) -> Scalar {
        self.wrapping_sub(BIAS.to_bits()).scaled(unit)
    }

    #[inline(always)]
    fn dots<F: Format, const N: usize, const PART: usize>(
        integers: &[Self; 8],
        x: &[Rounded; N],
    ) -> [Self; N] {
        let len = GROUP / F::PARTS;
        let weights = &cast_slice::<_, u8>(integers)[PART * len..][..len];
        x.each_ref().map(|x| {
            let pairs = weights.iter().zip(&cast_slice::<_, i8>(&x.words)[PART * len..]);
            let products = pairs.map(|(w, x)| i32::from(*w).wrapping_mul(i32::from(*x)));
            products.fold(x.start::<F>(PART), i32::wrapping_add) as u32
        })
    }
}
