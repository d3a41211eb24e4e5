//! The three types that kernels compute in, and conversion between them and stored dtypes.

use std::ops::{Add, Mul};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tensor_ir::{DType, Run, Scalar};

/// A type that kernels compute in: `f32` for itself and the half types, `f64` for itself, and
/// `i64` for the integers and `bool`, which wrap when they are stored.
pub trait ComputeType: Pod + PartialOrd + Send + Sync {
    /// What a long sum is kept in. An `f32` would stop growing at 2^24 terms.
    type Total: ComputeType;

    const DTYPE: DType;
    const ZERO: Self;
    const ONE: Self;
    /// At or below every value.
    const LEAST: Self;
    /// At or above every value.
    const GREATEST: Self;

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn into_f32(self) -> f32;
    fn into_f64(self) -> f64;
    fn into_i64(self) -> i64;
    fn from_total(total: Self::Total) -> Self;
    fn into_total(self) -> Self::Total;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    fn from_scalar(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Int { value } => Self::from_i64(value),
            other => Self::from_f64(other.to_f64()),
        }
    }

    #[inline(always)]
    fn from_bool(value: bool) -> Self {
        if value { Self::ONE } else { Self::ZERO }
    }

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The larger, or NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (other > self) | other.is_unordered() { other } else { self }
    }

    /// The smaller, or NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (other < self) | other.is_unordered() { other } else { self }
    }
}

macro_rules! compute_type {
    ($ty:ty, $total:ty, $dtype:ident, $least:ident, $greatest:ident, $add:path, $mul:path) => {
        #[allow(clippy::unnecessary_cast, reason = "one of the three is the type itself")]
        impl ComputeType for $ty {
            type Total = $total;

            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0 as $ty;
            const ONE: Self = 1 as $ty;
            const LEAST: Self = <$ty>::$least;
            const GREATEST: Self = <$ty>::$greatest;

            compute_type!(@convert f32, from_f32, into_f32);
            compute_type!(@convert f64, from_f64, into_f64);
            compute_type!(@convert i64, from_i64, into_i64);
            compute_type!(@convert $total, from_total, into_total);
            compute_type!(@binary plus, $add);
            compute_type!(@binary times, $mul);
        }
    };
    (@convert $other:ty, $from:ident, $into:ident) => {
        #[inline(always)]
        fn $from(value: $other) -> Self {
            value as Self
        }

        #[inline(always)]
        fn $into(self) -> $other {
            self as $other
        }
    };
    (@binary $name:ident, $function:path) => {
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            $function(self, other)
        }
    };
}
compute_type!(f32, f64, F32, NEG_INFINITY, INFINITY, Add::add, Mul::mul);
compute_type!(f64, f64, F64, NEG_INFINITY, INFINITY, Add::add, Mul::mul);
compute_type!(i64, i64, I64, MIN, MAX, i64::wrapping_add, i64::wrapping_mul);

/// Evaluates `$body` with `$compute` as the type that `$dtype` is computed in.
macro_rules! with_compute_type {
    ($dtype:expr, $compute:ident => $body:expr) => {
        if $dtype.is_float() {
            $crate::compute_type::with_real!($dtype, $compute => $body)
        } else {
            type $compute = i64;
            $body
        }
    };
}

/// As [`with_compute_type`], for a float dtype.
macro_rules! with_real {
    ($dtype:expr, $compute:ident => $body:expr) => {
        if $dtype == tensor_ir::DType::F64 {
            type $compute = f64;
            $body
        } else {
            type $compute = f32;
            $body
        }
    };
}

/// Evaluates `$body` with `$word` as an integer of `$dtype`'s size, for moving elements unread.
macro_rules! with_word {
    ($dtype:expr, $word:ident => $body:expr) => {
        match $dtype.size() {
            1 => {
                type $word = u8;
                $body
            }
            2 => {
                type $word = u16;
                $body
            }
            4 => {
                type $word = u32;
                $body
            }
            _ => {
                type $word = u64;
                $body
            }
        }
    };
}
pub(crate) use {with_compute_type, with_real, with_word};

/// Fills `out` with the converted elements of `run`.
#[inline(always)]
pub fn gather_run<S: Copy, T: Copy>(
    source: &[S],
    run: Run,
    out: &mut [T],
    convert: impl Fn(S) -> T,
) {
    let source = &source[run.offset..];
    match run.stride {
        0 => out.fill(convert(source[0])),
        1 => out.iter_mut().zip(&source[..run.len]).for_each(|(to, from)| *to = convert(*from)),
        stride => out.iter_mut().enumerate().for_each(|(i, to)| *to = convert(source[i * stride])),
    }
}

/// Exact, and unlike `bf16::to_f32` without a branch for NaN.
#[inline(always)]
pub fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Fills `out` with the elements of `run`, which `bytes` holds as `dtype`.
pub fn load<C: ComputeType>(dtype: DType, bytes: &[u8], run: Run, out: &mut [C]) {
    match dtype {
        DType::F64 => gather_run(cast_slice(bytes), run, out, C::from_f64),
        DType::F32 => gather_run(cast_slice(bytes), run, out, C::from_f32),
        DType::F16 if C::DTYPE == DType::F32 && run.stride == 1 => {
            let stored = &cast_slice::<u8, f16>(bytes)[run.offset..][..run.len];
            stored.convert_to_f32_slice(cast_slice_mut(out));
        }
        DType::F16 => gather_run(cast_slice(bytes), run, out, |x: f16| C::from_f32(x.to_f32())),
        DType::BF16 => gather_run(cast_slice(bytes), run, out, |x| C::from_f32(widen_bf16(x))),
        DType::I64 => gather_run(cast_slice(bytes), run, out, C::from_i64),
        DType::I32 => gather_run(cast_slice(bytes), run, out, |x: i32| C::from_i64(x.into())),
        DType::U32 => gather_run(cast_slice(bytes), run, out, |x: u32| C::from_i64(x.into())),
        DType::I16 => gather_run(cast_slice(bytes), run, out, |x: i16| C::from_i64(x.into())),
        DType::I8 => gather_run(cast_slice(bytes), run, out, |x: i8| C::from_i64(x.into())),
        _ => gather_run(bytes, run, out, |x| C::from_i64(x.into())),
    }
}

/// Writes `values` to `bytes` as `dtype`.
pub fn store<C: ComputeType>(values: &[C], dtype: DType, bytes: &mut [u8]) {
    let all = Run { offset: 0, stride: 1, len: values.len() };
    match dtype {
        DType::F64 => gather_run(values, all, cast_slice_mut(bytes), C::into_f64),
        DType::F32 => gather_run(values, all, cast_slice_mut(bytes), C::into_f32),
        DType::F16 if C::DTYPE == DType::F32 => {
            cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(cast_slice(values));
        }
        DType::F16 => {
            gather_run(values, all, cast_slice_mut(bytes), |x| f16::from_f32(x.into_f32()))
        }
        DType::BF16 => {
            gather_run(values, all, cast_slice_mut(bytes), |x| bf16::from_f32(x.into_f32()))
        }
        DType::I64 => gather_run(values, all, cast_slice_mut(bytes), C::into_i64),
        DType::I32 | DType::U32 => {
            gather_run(values, all, cast_slice_mut(bytes), |x| x.into_i64() as u32)
        }
        DType::I16 => gather_run(values, all, cast_slice_mut(bytes), |x| x.into_i64() as i16),
        DType::I8 | DType::U8 => gather_run(values, all, bytes, |x| x.into_i64() as u8),
        _ => gather_run(values, all, bytes, |x| u8::from(x != C::ZERO)),
    }
}
