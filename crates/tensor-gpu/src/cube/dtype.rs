//! How each dtype is stored, and how one becomes another.

use cubecl::prelude::*;
use tensor_ir::{DType, Scalar as Number};

use super::bits::{self, Bits};
use super::float;

/// The `Bits` of `value` in a kernel that computes with `dtype`.
pub fn encode(value: impl Into<Number>, dtype: DType) -> u64 {
    let value = value.into();
    match dtype {
        DType::F64 => value.to_f64().to_bits(),
        _ if dtype.is_float() => (value.to_f64() as f32).to_bits().into(),
        _ => value.to_i64() as u64,
    }
}

/// `f32` in the place of half precision, for a result on the way that is not to be rounded.
pub fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Rounds to nearest and to even. A GPU's own cast leaves that, and overflow, to the driver.
#[cube]
pub fn pack_f16(word: u32) -> u32 {
    let size = word & 0x7fff_ffff;
    let normal = min((size - 0x3800_0000 + 0xfff + ((size >> 13) & 1)) >> 13, 0x7c00u32);
    // Beside a half, the last bit of an `f32` is that of a subnormal `f16`.
    let subnormal = u32::reinterpret(f32::reinterpret(size) + 0.5f32) - 0x3f00_0000;
    let packed = select(size < 0x3880_0000, subnormal, normal);
    select(size > 0x7f80_0000, 0x7e00u32, packed) | ((word >> 16) & 0x8000)
}

/// The `f32` of the `f16` in the low half of `word`.
#[cube]
pub fn unpack_f16(word: u32, #[comptime] has_casts: bool) -> f32 {
    if has_casts {
        f32::cast_from(Vector::<half::f16, Const<2>>::reinterpret(word).extract(0usize))
    } else {
        let size = word & 0x7fff;
        let normal = (size << 13) + select(size >= 0x7c00, 0x7000_0000u32, 0x3800_0000u32);
        let subnormal =
            u32::reinterpret(f32::cast_from(size) * float::real::<f32>(comptime!(0.5f64.powi(24))));
        f32::reinterpret(select(size < 0x400, subnormal, normal) | ((word & 0x8000) << 16))
    }
}

/// The stored bits of an element of at most 32, at the bottom of a word whose rest is anything.
#[cube]
pub fn pack(x: Bits, #[comptime] dtype: DType) -> u32 {
    if comptime!(dtype == DType::F16) {
        pack_f16(x.low)
    } else if comptime!(dtype == DType::BF16) {
        let rounded = (x.low + 0x7fff + ((x.low >> 16) & 1)) >> 16;
        select((x.low & 0x7fff_ffff) > 0x7f80_0000, 0x7fc0u32, rounded)
    } else {
        x.low
    }
}

/// The inverse of [`pack`].
#[cube]
pub fn unpack(word: u32, #[comptime] dtype: DType, #[comptime] has_f16_casts: bool) -> Bits {
    let spare = comptime!(32 - 8 * dtype.size() as u32);
    if comptime!(dtype == DType::F16) {
        bits::unsigned(u32::reinterpret(unpack_f16(word, has_f16_casts)))
    } else if comptime!(dtype == DType::BF16) {
        bits::unsigned(word << 16)
    } else if comptime!(matches!(dtype, DType::I8 | DType::I16 | DType::I32)) {
        let sign = comptime!(1u32 << (31 - spare));
        let low = ((word & comptime!(u32::MAX >> spare)) ^ sign) - sign;
        bits::bits(low, 0 - (low >> 31))
    } else if comptime!(spare > 0) {
        bits::unsigned(word & comptime!(u32::MAX >> spare))
    } else {
        bits::unsigned(word)
    }
}

/// What `dtype` would give back if it stored `x`: a float is rounded, and an integer wraps.
#[cube]
pub fn rounded(x: Bits, #[comptime] dtype: DType) -> Bits {
    if comptime!(dtype.size() == 8 || dtype == DType::F32) {
        x
    } else {
        unpack(pack(x, dtype), dtype, false)
    }
}

#[cube]
fn cast_float<F: Float>(x: F, #[comptime] to: DType) -> Bits {
    if comptime!(to == DType::Bool) {
        bits::truth(!float::equal::<F>(x, float::zero::<F>()))
    } else if comptime!(to == DType::F64) {
        float::bits_of::<f64>(f64::cast_from(x))
    } else if comptime!(to.is_float()) {
        float::bits_of::<f32>(f32::cast_from(x))
    } else {
        float::to_integer::<F>(x)
    }
}

/// `x` as `to`, before that rounds it.
#[cube]
pub fn cast(x: Bits, #[comptime] from: DType, #[comptime] to: DType) -> Bits {
    if comptime!(from == DType::F64) {
        cast_float::<f64>(float::of_bits::<f64>(x), to)
    } else if comptime!(from.is_float()) {
        cast_float::<f32>(float::of_bits::<f32>(x), to)
    } else if comptime!(to == DType::Bool) {
        bits::truth(!bits::is_zero(x))
    } else if comptime!(to == DType::F64) {
        float::bits_of::<f64>(float::of_integer::<f64>(x))
    } else if comptime!(to.is_float()) {
        float::bits_of::<f32>(float::of_integer::<f32>(x))
    } else {
        x
    }
}
