//! The elementary functions. A GPU's own are too coarse on some, have no `f64` forms, and leave NaN
//! and infinity to the driver, so these are series on a reduced argument.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use cubecl::prelude::*;

use super::bits;
use super::float::{
    equal, exponent, infinity, is_finite, is_nan, is_signed, is_wide, less, nan, negated_if,
    of_integer, one, opaque, real, scaled, top_exponent, two_to, zero,
};

/// A power series, by the coefficient of each power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Series {
    Exp,
    /// Of `2 atanh(s) / s`, in the square of `s`. The next three are in squares too.
    Atanh,
    Sine,
    Cosine,
    Erf,
}

impl Series {
    /// From the highest power down, as many as an `f32` needs, or an `f64` if `is_wide`.
    fn coefficients(self, is_wide: bool) -> Vec<f64> {
        let factorial = |n: i32| (1..=n).map(f64::from).product::<f64>();
        let alternating = |k: i32| (-1f64).powi(k);
        let terms = match (self, is_wide) {
            (Self::Exp, false) => 8,
            (Self::Exp, true) => 16,
            (Self::Atanh, false) => 5,
            (Self::Atanh, true) => 13,
            (Self::Sine | Self::Cosine, false) => 6,
            (Self::Sine | Self::Cosine | Self::Erf, _) => 10,
        };
        let coefficient = |k: i32| match self {
            Self::Exp => 1.0 / factorial(k),
            Self::Atanh => 2.0 / f64::from(2 * k + 1),
            Self::Sine => alternating(k) / factorial(2 * k + 1),
            Self::Cosine => alternating(k) / factorial(2 * k),
            Self::Erf => FRAC_2_SQRT_PI * alternating(k) / (factorial(k) * f64::from(2 * k + 1)),
        };
        (0..terms).rev().map(coefficient).collect()
    }
}

#[cube]
fn horner_step<F: Float>(sum: F, x: F, #[comptime] coefficient: f64) -> F {
    sum * x + real::<F>(coefficient)
}

#[cube]
#[allow(unused_variables, reason = "only its expansion reads them")]
fn series<F: Float>(x: F, #[comptime] which: Series) -> F {
    intrinsic!(|scope| {
        let coefficients = which.coefficients(is_wide::expand::<F>(scope));
        let first = real::expand::<F>(scope, coefficients[0]);
        coefficients[1..]
            .iter()
            .fold(first, |sum, next| horner_step::expand::<F>(scope, sum, x, *next))
    })
}

#[cube]
pub fn sqrt<F: Float>(x: F) -> F {
    select(x < zero::<F>(), nan::<F>(), x.sqrt())
}

/// Ties round to even, which not every driver's `round` does for `f64`.
#[cube]
pub fn round<F: Float>(x: F) -> F {
    let half = real::<F>(0.5f64);
    let below = x.abs().floor();
    let over = x.abs() - below;
    let is_odd = (below * half).floor() * real::<F>(2.0f64) != below;
    let goes_up = less::<F>(half, over) | (equal::<F>(over, half) & is_odd);
    negated_if::<F>(is_signed::<F>(x), below + select(goes_up, one::<F>(), zero::<F>()))
}

/// Results below the least normal number are zero.
#[cube]
pub fn exp<F: Float>(x: F) -> F {
    let top = top_exponent::<F>();
    let is_wide = is_wide::<F>();
    // ln 2 is in two parts, the first so short that its product with an exponent is exact.
    let high = real::<F>(comptime!(if is_wide { 0.6931471803691238 } else { 0.693359375 }));
    let low =
        real::<F>(comptime!(if is_wide { 1.9082149292705877e-10 } else { -2.1219444005469057e-4 }));
    let limit = real::<F>(comptime!(f64::from(top + 2) * LN_2));
    let held = clamp(x, -limit, limit);
    let power = (held * real::<F>(LOG2_E) + real::<F>(0.5f64)).floor();
    let rest = opaque::<F>(held - power * high) - power * low;
    let result = scaled::<F>(series::<F>(rest, Series::Exp), i32::cast_from(power));
    select(is_nan::<F>(x), x, select(i32::cast_from(power) + top <= 0, zero::<F>(), result))
}

/// `log((1 + s) / (1 - s))`, for `|s|` up to 0.18.
#[cube]
fn log_of_ratio<F: Float>(s: F) -> F {
    s * series::<F>(s * s, Series::Atanh)
}

#[cube]
pub fn log<F: Float>(x: F) -> F {
    let top = top_exponent::<F>();
    let shift = select(exponent::<F>(x) + top == 0, 60i32, 0i32);
    let normal = x * two_to::<F>(shift);
    let power = exponent::<F>(normal * real::<F>(FRAC_1_SQRT_2)) + 1;
    let near_one = scaled::<F>(normal, -power);
    let ratio = (near_one - one::<F>()) / (near_one + one::<F>());
    let result = F::cast_from(power - shift) * real::<F>(LN_2) + log_of_ratio::<F>(ratio);
    let usual = select(x < zero::<F>(), nan::<F>(), select(is_finite::<F>(x), result, x));
    select(equal::<F>(x, zero::<F>()), -infinity::<F>(), usual)
}

#[cube]
pub fn log1p<F: Float>(x: F) -> F {
    // Half of the least normal numbers is subnormal, which NVIDIA's GPUs flush to zero.
    let is_tiny = less::<F>(x.abs(), real::<F>(1e-20f64));
    let near = select(is_tiny, x, log_of_ratio::<F>(x / (real::<F>(2.0f64) + x)));
    select(less::<F>(x.abs(), real::<F>(0.25f64)), near, log::<F>(one::<F>() + x))
}

/// Word `index` of the bits of 1 / 2π, which start after a word of zeros.
#[cube]
fn turn_word(index: u32) -> u32 {
    let early =
        select(index == 1, 0x28be_60dbu32, select(index == 2, 0x9391_054au32, 0x7f09_d5f4u32));
    let late =
        select(index == 4, 0x7d4d_3770u32, select(index == 5, 0x36d8_a566u32, 0x4f10_e410u32));
    select(index == 0, 0u32, select(index < 4, early, late))
}

/// What is left of `x`, which is not negative, after the nearest number of quarter turns; and the
/// last bits of that number.
#[cube]
fn in_quarters<F: Float>(x: F) -> (F, u32) {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) {
        // π / 2 is in three parts, the first two so short that their products are exact up to 10^8.
        let count = (x * real::<F>(FRAC_2_PI) + real::<F>(0.5f64)).floor();
        let first = opaque::<F>(x - count * real::<F>(1.570796325802803f64));
        let second = opaque::<F>(first - count * real::<F>(9.920935739593517e-10f64));
        let rest = second - count * real::<F>(5.721188726109832e-18f64);
        let quarters = count - real::<F>(4.0f64) * (count * real::<F>(0.25f64)).floor();
        (clamp(rest, -one::<F>(), one::<F>()), u32::cast_from(quarters))
    } else {
        // Whole turns overflow out of an integer product, so even a huge angle keeps its precision.
        let first = u32::cast_from(clamp(exponent::<F>(x) + 9, 0i32, 136i32));
        let middle = turn_word(first / 32 + 1);
        let window = bits::bits(
            bits::funnel_left(middle, turn_word(first / 32 + 2), first % 32),
            bits::funnel_left(turn_word(first / 32), middle, first % 32),
        );
        let turn = bits::mul(window, bits::unsigned((u32::reinterpret(x) & 0x7f_ffff) | 0x80_0000));
        let quarters = (turn.high + 0x2000_0000) >> 30;
        let rest = of_integer::<F>(bits::bits(turn.low, turn.high - (quarters << 30)));
        let is_small = x < real::<F>(0.78f64);
        (
            select(is_small, x, rest * real::<F>(3.4061215800865545e-19f64)),
            select(is_small, 0u32, quarters),
        )
    }
}

/// The sine of `|x|` plus so many quarter turns.
#[cube]
fn shifted_sine<F: Float>(x: F, shift: u32) -> F {
    let (rest, quarters) = in_quarters::<F>(x.abs());
    let quadrant = quarters + shift;
    let sine = rest * series::<F>(rest * rest, Series::Sine);
    let size = select((quadrant & 1) == 1, series::<F>(rest * rest, Series::Cosine), sine);
    select(is_finite::<F>(x), negated_if::<F>((quadrant & 2) == 2, size), nan::<F>())
}

#[cube]
pub fn sin<F: Float>(x: F) -> F {
    negated_if::<F>(is_signed::<F>(x), shifted_sine::<F>(x, 0u32))
}

#[cube]
pub fn cos<F: Float>(x: F) -> F {
    shifted_sine::<F>(x, 1u32)
}

/// Lambert's continued fraction near zero, where the form with `exp` would cancel.
#[cube]
pub fn tanh<F: Float>(x: F) -> F {
    let is_wide = is_wide::<F>();
    let terms = comptime!(if is_wide { 9u32 } else { 5u32 });
    let mut below = real::<F>(comptime!(f64::from(2 * terms + 1)));
    #[unroll]
    for term in 0..terms {
        below = real::<F>(comptime!(f64::from(2 * (terms - term) - 1))) + x * x / below;
    }
    let two = real::<F>(2.0f64);
    let far = one::<F>() - two / (exp::<F>(two * x.abs()) + one::<F>());
    select(
        less::<F>(x.abs(), real::<F>(0.5f64)),
        x / below,
        negated_if::<F>(is_signed::<F>(x), far),
    )
}

#[cube]
pub fn erf<F: Float>(x: F) -> F {
    let is_wide = is_wide::<F>();
    if comptime!(is_wide) {
        // A series whose terms all have one sign, so that nothing cancels.
        let held = min(x.abs(), real::<F>(6.0f64));
        let square = held * held;
        let mut sum = one::<F>();
        for term in 0..120u32 {
            sum = one::<F>() + sum * (square + square) / F::cast_from(241 - 2 * term);
        }
        let size = min(real::<F>(FRAC_2_SQRT_PI) * held * sum * exp::<F>(-square), one::<F>());
        let size = select(square >= real::<F>(36.0f64), one::<F>(), size);
        select(is_nan::<F>(x), x, negated_if::<F>(is_signed::<F>(x), size))
    } else {
        // Its Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun from there.
        let t = one::<F>() / (one::<F>() + real::<F>(0.3275911f64) * x.abs());
        let tail = horner_step::<F>(real::<F>(1.061405429f64), t, comptime!(-1.453152027));
        let tail = horner_step::<F>(tail, t, 1.421413741f64);
        let tail = horner_step::<F>(tail, t, comptime!(-0.284496736));
        let tail = horner_step::<F>(tail, t, 0.254829592f64);
        let far = negated_if::<F>(is_signed::<F>(x), one::<F>() - t * tail * exp::<F>(-x * x));
        select(less::<F>(x.abs(), one::<F>()), x * series::<F>(x * x, Series::Erf), far)
    }
}

#[cube]
pub fn sigmoid<F: Float>(x: F) -> F {
    one::<F>() / (one::<F>() + exp::<F>(-x))
}

#[cube]
pub fn gelu<F: Float>(x: F) -> F {
    real::<F>(0.5f64) * x * opaque::<F>(one::<F>() + erf::<F>(x * real::<F>(FRAC_1_SQRT_2)))
}

#[cube]
pub fn gelu_tanh<F: Float>(x: F) -> F {
    x * sigmoid::<F>(real::<F>(1.5957691216057308f64) * (x + real::<F>(0.044715f64) * x * x * x))
}

/// A small whole power is multiplied out, since `exp` would magnify the logarithm's error.
#[cube]
pub fn pow<F: Float>(base: F, power: F) -> F {
    let size = base.abs();
    let whole = select(less::<F>(power.abs(), real::<F>(64.0f64)), power.trunc(), zero::<F>());
    let mut result = one::<F>();
    let mut square = select(power < zero::<F>(), one::<F>() / size, size);
    let mut left = u32::cast_from(whole.abs());
    while left > 0 {
        result = select((left & 1) == 1, result * square, result);
        square = square * square;
        left >>= 1;
    }
    let is_done = equal::<F>(power, whole) | equal::<F>(size, one::<F>());
    let result = result * select(is_done, one::<F>(), exp::<F>((power - whole) * log::<F>(size)));
    let is_whole = equal::<F>(power.trunc(), power);
    let is_odd = is_whole & ((power * real::<F>(0.5f64)).trunc() * real::<F>(2.0f64) != power);
    let has_no_root = !is_whole & less::<F>(base, zero::<F>()) & is_finite::<F>(base);
    select(has_no_root, nan::<F>(), negated_if::<F>(is_signed::<F>(base) & is_odd, result))
}

/// Exact: it takes the divisor away at each scale at which it fits.
#[cube]
pub fn remainder<F: Float>(a: F, b: F) -> F {
    let is_defined = is_finite::<F>(a) & !is_nan::<F>(b) & (b != zero::<F>());
    let size = b.abs();
    let mut rest = a.abs();
    let mut power = exponent::<F>(rest) - exponent::<F>(size) + 1;
    while is_defined & (power >= 0) & (rest >= size) {
        let part = scaled::<F>(scaled::<F>(size, power >> 1), power - (power >> 1));
        rest = select(rest >= part, rest - part, rest);
        power -= 1;
    }
    let truncated = negated_if::<F>(a < zero::<F>(), rest);
    let differ = u32::cast_from(a < zero::<F>()) != u32::cast_from(b < zero::<F>());
    select(is_defined, select((rest != zero::<F>()) & differ, truncated + b, truncated), nan::<F>())
}
