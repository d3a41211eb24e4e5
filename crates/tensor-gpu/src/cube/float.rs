//! The bits of `f32` and `f64`. A driver may assume that there is no NaN and no infinity, and that
//! floats are real numbers, so what depends on those is done on the bits.

use cubecl::ir::{ConstantValue, ExpandValue};
use cubecl::prelude::*;

use super::bits::{self, Bits};

/// Whether `F` is `f64`.
#[cube]
#[allow(clippy::extra_unused_type_parameters, reason = "only its expansion reads it")]
pub fn is_wide<F: Float>() -> comptime_type!(bool) {
    intrinsic!(|scope| F::__expand_size(scope) == 8)
}

/// A constant, with all the digits that `F` holds.
#[cube]
#[allow(unused_variables, reason = "only its expansion reads them")]
pub fn real<F: Float>(#[comptime] value: f64) -> F {
    intrinsic!(
        |scope| ExpandValue::constant(ConstantValue::Float(value), F::elem_type(scope)).into()
    )
}

#[cube]
pub fn zero<F: Float>() -> F {
    real::<F>(0.0f64)
}

#[cube]
pub fn one<F: Float>() -> F {
    real::<F>(1.0f64)
}

#[cube]
pub fn of_bits<F: Float>(x: Bits) -> F {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) {
        F::reinterpret((u64::cast_from(x.high) << 32) | u64::cast_from(x.low))
    } else {
        F::reinterpret(x.low)
    }
}

#[cube]
pub fn bits_of<F: Float>(x: F) -> Bits {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) {
        let all = u64::reinterpret(x);
        bits::bits(u32::cast_from(all), u32::cast_from(all >> 32))
    } else {
        bits::unsigned(u32::reinterpret(x))
    }
}

/// The word that holds the sign and the exponent.
#[cube]
fn top_word<F: Float>(x: F) -> u32 {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) { bits_of::<F>(x).high } else { bits_of::<F>(x).low }
}

#[cube]
fn of_top_word<F: Float>(word: u32) -> F {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) {
        of_bits::<F>(bits::bits(0u32, word))
    } else {
        of_bits::<F>(bits::unsigned(word))
    }
}

/// The bits of the mantissa that lie in the top word.
#[cube]
fn top_mantissa<F: Float>() -> comptime_type!(u32) {
    let is_wide = is_wide::<F>();
    comptime!(if is_wide { 20u32 } else { 23u32 })
}

/// The largest exponent of a finite number.
#[cube]
pub fn top_exponent<F: Float>() -> comptime_type!(i32) {
    let is_wide = is_wide::<F>();
    comptime!(if is_wide { 1023i32 } else { 127i32 })
}

/// Zero, though no compiler can know that: launches have one layer of workgroups.
#[cube]
fn unknown_zero() -> u32 {
    CUBE_POS_Z
}

/// `x`, as something that a compiler cannot regroup with what is done to it.
#[cube]
pub fn opaque<F: Float>(x: F) -> F {
    let all = bits_of::<F>(x);
    of_bits::<F>(bits::bits(all.low | unknown_zero(), all.high))
}

/// `x`, as something that a compiler cannot tell to be `x`, even if that is opaque already.
#[cube]
pub fn distinct<F: Float>(x: F) -> F {
    let all = bits_of::<F>(x);
    of_bits::<F>(bits::bits(all.low ^ unknown_zero(), all.high))
}

/// One step of Kahan's summation: the new sum, and by how much it is too large.
#[cube]
pub fn add_compensated<F: Float>(sum: F, excess: F, term: F) -> (F, F) {
    let corrected = opaque::<F>(term - excess);
    let next = opaque::<F>(sum + corrected);
    (next, select(is_finite::<F>(next), opaque::<F>(next - sum) - corrected, zero::<F>()))
}

/// WGSL has no constants for infinity and NaN, so these are made when the kernel runs.
#[cube]
pub fn infinity<F: Float>() -> F {
    let mantissa = top_mantissa::<F>();
    of_top_word::<F>(unknown_zero() | comptime!(0x7fff_ffffu32 >> mantissa << mantissa))
}

#[cube]
pub fn nan<F: Float>() -> F {
    of_top_word::<F>(unknown_zero() | 0x7ff8_0000u32)
}

#[cube]
pub fn is_nan<F: Float>(x: F) -> bool {
    let is_wide = is_wide::<F>();
    let all = bits_of::<F>(x);
    if comptime!(is_wide) {
        bits::less_unsigned(
            bits::bits(0u32, 0x7ff0_0000u32),
            bits::bits(all.low, all.high & 0x7fff_ffff),
        )
    } else {
        (all.low & 0x7fff_ffff) > 0x7f80_0000
    }
}

#[cube]
pub fn is_signed<F: Float>(x: F) -> bool {
    top_word::<F>(x) > 0x7fff_ffff
}

/// `x`, with its sign turned if `is_turned`. A driver may lose the sign of a zero that it negates.
#[cube]
pub fn negated_if<F: Float>(is_turned: bool, x: F) -> F {
    let is_wide = is_wide::<F>();
    let all = bits_of::<F>(x);
    let sign = u32::cast_from(is_turned) << 31;
    if comptime!(is_wide) {
        of_bits::<F>(bits::bits(all.low, all.high ^ sign))
    } else {
        of_bits::<F>(bits::unsigned(all.low ^ sign))
    }
}

#[cube]
pub fn exponent<F: Float>(x: F) -> i32 {
    let mantissa = top_mantissa::<F>();
    let bias = top_exponent::<F>();
    i32::cast_from((top_word::<F>(x) & 0x7fff_ffff) >> mantissa) - bias
}

#[cube]
pub fn is_finite<F: Float>(x: F) -> bool {
    let top = top_exponent::<F>();
    exponent::<F>(x) <= top
}

#[cube]
pub fn two_to<F: Float>(power: i32) -> F {
    let mantissa = top_mantissa::<F>();
    let bias = top_exponent::<F>();
    of_top_word::<F>(u32::cast_from(power + bias) << mantissa)
}

/// `x * 2^power`, in two steps so that each factor exists.
#[cube]
pub fn scaled<F: Float>(x: F, power: i32) -> F {
    let half = power >> 1;
    opaque::<F>(x * two_to::<F>(half)) * two_to::<F>(power - half)
}

#[cube]
pub fn less<F: Float>(a: F, b: F) -> bool {
    !(is_nan::<F>(a) | is_nan::<F>(b)) & (a < b)
}

#[cube]
pub fn equal<F: Float>(a: F, b: F) -> bool {
    !(is_nan::<F>(a) | is_nan::<F>(b)) & (a == b)
}

/// NaN wins.
#[cube]
pub fn maximum<F: Float>(a: F, b: F) -> F {
    select(less::<F>(a, b) | is_nan::<F>(b), b, a)
}

#[cube]
pub fn of_integer<F: Float>(x: Bits) -> F {
    let is_wide = is_wide::<F>();
    let size = bits::abs(x);
    let result = if comptime!(is_wide) {
        F::cast_from(size.high) * real::<F>(4294967296.0f64) + F::cast_from(size.low)
    } else {
        let zeros = u32::leading_zeros(size.high);
        // The bits that do not fit leave a trace in the last one, so that rounding sees them.
        let trace = u32::cast_from((size.low << (zeros & 31)) != 0);
        let top = bits::funnel_left(size.high, size.low, zeros & 31) | trace;
        let large = F::cast_from(top) * two_to::<F>(32 - i32::cast_from(zeros));
        select(size.high == 0, F::cast_from(size.low), large)
    };
    negated_if::<F>(bits::is_negative(x), result)
}

/// Drops the fraction, and saturates.
#[cube]
pub fn to_integer<F: Float>(x: F) -> Bits {
    let size = x.abs().trunc();
    let high = (size * real::<F>(comptime!(0.5f64.powi(32)))).floor();
    let low = size - high * real::<F>(4294967296.0f64);
    let whole = bits::bits(u32::cast_from(low), u32::cast_from(high));
    let limit =
        bits::add(bits::bits(0xffff_ffffu32, 0x7fff_ffffu32), bits::truth(is_signed::<F>(x)));
    let signed = bits::choose(is_signed::<F>(x), bits::neg(whole), whole);
    let usual = bits::choose(exponent::<F>(x) >= 63, limit, signed);
    bits::choose(is_nan::<F>(x), bits::unsigned(0u32), usual)
}

/// `a / b` rounded as IEEE 754 has it, where all three are normal. A GPU's own may be 2.5 ulp off.
#[cube]
pub fn divide_exactly(a: f32, b: f32) -> f32 {
    let divisor = (u32::reinterpret(b) & 0x7f_ffff) | 0x80_0000;
    let dividend = (u32::reinterpret(a) & 0x7f_ffff) | 0x80_0000;
    let is_smaller = dividend < divisor;
    let mut rest = dividend << u32::cast_from(is_smaller);
    let mut quotient = 0u32;
    for _ in 0..25u32 {
        let fits = rest >= divisor;
        quotient = (quotient << 1) | u32::cast_from(fits);
        rest = (rest - select(fits, divisor, 0u32)) << 1;
    }
    let power = exponent::<f32>(a) - exponent::<f32>(b) - i32::cast_from(is_smaller);
    // A quotient of two such numbers never lies halfway between two others.
    let size = f32::reinterpret((u32::cast_from(power + 126) << 23) + ((quotient + 1) >> 1));
    let farthest = max(max(exponent::<f32>(a).abs(), exponent::<f32>(b).abs()), power.abs());
    let is_negative = (u32::reinterpret(a) ^ u32::reinterpret(b)) > 0x7fff_ffff;
    select(farthest < 127, negated_if::<f32>(is_negative, size), a / b)
}
