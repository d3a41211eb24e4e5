//! Transcendental functions. The `f32` ones have no branch or call, so loops over them vectorise.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use num_traits::Float;

use crate::compute_type::ComputeType;

/// A compute type that is a float.
pub trait Real: ComputeType + Float {
    fn fast_exp(self) -> Self;
    /// As `fast_exp`, for a value of at most 80. `FMA` says whether `mul_add` is quick.
    fn exp_of_small<const FMA: bool>(self) -> Self;
    fn fast_ln(self) -> Self;
    fn fast_tanh(self) -> Self;
    fn fast_erf(self) -> Self;
    fn round_to_even(self) -> Self;

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::ONE / (Self::ONE + (-self).fast_exp())
    }
}

impl Real for f64 {
    fn fast_exp(self) -> Self {
        self.exp()
    }

    fn exp_of_small<const FMA: bool>(self) -> Self {
        self.exp()
    }

    fn fast_ln(self) -> Self {
        self.ln()
    }

    fn fast_tanh(self) -> Self {
        self.tanh()
    }

    fn fast_erf(self) -> Self {
        libm::erf(self)
    }

    fn round_to_even(self) -> Self {
        self.round_ties_even()
    }
}

/// The polynomial with these coefficients, lowest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for i in (0..N - 1).rev() {
        sum = sum * x + coefficients[i];
    }
    sum
}

/// Below this, `exp` is no normal number.
const LOWEST: f32 = -87.3;
/// Adding this rounds to an integer, and leaves that number in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// ln(2) in two parts, the first so short that its product with an exponent is exact.
const HIGH: f32 = 355.0 / 512.0;
const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;

impl Real for f32 {
    /// `2^n * e^r` with `|r| <= ln(2) / 2`. Results below the least normal number are zero.
    #[inline(always)]
    fn fast_exp(self) -> Self {
        let x = self.clamp(LOWEST, 89.0);
        let rounded = x * LOG2_E + ROUNDER;
        let n = rounded - ROUNDER;
        let r = x - n * HIGH - n * LOW;
        let series = [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
        // Two factors, because 2^128 is no `f32`.
        let n = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
        let result = polynomial(r, series) * power(n >> 1) * power(n.wrapping_sub(n >> 1));
        if self < LOWEST { 0.0 } else { result }
    }

    /// The same way, with a shorter polynomial that is fitted to that range.
    #[inline(always)]
    fn exp_of_small<const FMA: bool>(self) -> Self {
        let mul_add = |a: f32, b: f32, c: f32| if FMA { a.mul_add(b, c) } else { a * b + c };
        let rounded = mul_add(self, LOG2_E, ROUNDER + 127.0);
        let n = rounded - (ROUNDER + 127.0);
        let r = mul_add(n, -LOW, mul_add(n, -HIGH, self));
        let mut sum = 0.001_375_115;
        for coefficient in [0.008_368_988, 0.041_669_544, 0.166_665_18, 0.499_999_88, 1.0, 1.0] {
            sum = mul_add(sum, r, coefficient);
        }
        if self < LOWEST { 0.0 } else { sum * f32::from_bits(rounded.to_bits() << 23) }
    }

    /// `n ln(2) + 2 atanh((m - 1) / (m + 1))` for `2^n * m`, with `m` near 1.
    #[inline(always)]
    fn fast_ln(self) -> Self {
        let tiny = self < f32::MIN_POSITIVE;
        let bits = if tiny { self * 8_388_608.0 } else { self }.to_bits();
        let n = (bits >> 23) as i32 - if tiny { 150 } else { 127 };
        let m = f32::from_bits(bits & 0x007f_ffff | 0x3f80_0000);
        let (m, n) = if m > SQRT_2 { (m * 0.5, n + 1) } else { (m, n) };
        let s = (m - 1.0) / (m + 1.0);
        let series = s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
        let special = if self == 0.0 {
            f32::NEG_INFINITY
        } else if self < 0.0 {
            f32::NAN
        } else {
            self
        };
        if (self > 0.0) & (self < f32::INFINITY) { n as f32 * LN_2 + series } else { special }
    }

    /// Its Taylor series near zero, where the form with `exp` would cancel.
    #[inline(always)]
    fn fast_tanh(self) -> Self {
        let series =
            [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
        let near = self * polynomial(self * self, series);
        let far = (1.0 - 2.0 / ((2.0 * self.abs()).fast_exp() + 1.0)).copysign(self);
        if self.abs() < 0.4 { near } else { far }
    }

    /// Its Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun from there.
    #[inline(always)]
    fn fast_erf(self) -> Self {
        let series = [
            1.0,
            -1.0 / 3.0,
            1.0 / 10.0,
            -1.0 / 42.0,
            1.0 / 216.0,
            -1.0 / 1320.0,
            1.0 / 9360.0,
            -1.0 / 75_600.0,
            1.0 / 685_440.0,
            -1.0 / 6_894_720.0,
        ];
        let near = FRAC_2_SQRT_PI * self * polynomial(self * self, series);
        let t = 1.0 / (1.0 + 0.327_591_1 * self.abs());
        let tail =
            t * polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
        let far = (1.0 - tail * (-self * self).fast_exp()).copysign(self);
        if self.abs() < 1.0 { near } else { far }
    }

    #[inline(always)]
    fn round_to_even(self) -> Self {
        self.round_ties_even()
    }
}

/// Folds `values` through `map` with many accumulators, which lets the loop vectorise.
#[inline(always)]
pub fn fold<C: ComputeType>(
    values: &[C],
    start: C,
    map: impl Fn(C) -> C,
    join: impl Fn(C, C) -> C,
) -> C {
    const WIDTH: usize = 32;
    let (blocks, rest) = values.as_chunks::<WIDTH>();
    let mut total = start;
    if !blocks.is_empty() {
        let mut lanes = [start; WIDTH];
        for block in blocks {
            for i in 0..WIDTH {
                lanes[i] = join(lanes[i], map(block[i]));
            }
        }
        for lane in lanes {
            total = join(total, lane);
        }
    }
    for value in rest {
        total = join(total, map(*value));
    }
    total
}

/// The sum of `map` over `values`. It vectorises as [`fold`] does, and each accumulator hands its
/// sum on to a total after a few terms, before rounding errors can pile up.
#[inline(always)]
pub fn sum<C: ComputeType>(values: &[C], map: impl Fn(C) -> C) -> C::Total {
    const WIDTH: usize = 32;
    const TERMS: usize = 16;
    let (blocks, rest) = values.as_chunks::<WIDTH>();
    let mut total = C::Total::ZERO;
    if !blocks.is_empty() {
        let mut totals = [C::Total::ZERO; WIDTH];
        for run in blocks.chunks(TERMS) {
            let mut lanes = [C::ZERO; WIDTH];
            for block in run {
                for i in 0..WIDTH {
                    lanes[i] = lanes[i].plus(map(block[i]));
                }
            }
            for i in 0..WIDTH {
                totals[i] = totals[i].plus(lanes[i].into_total());
            }
        }
        for half in [16, 8, 4, 2, 1] {
            for i in 0..half {
                totals[i] = totals[i].plus(totals[i + half]);
            }
        }
        total = totals[0];
    }
    for value in rest {
        total = total.plus(map(*value).into_total());
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vector_forms_are_within_a_few_units_in_the_last_place() {
        type Pair = (&'static str, fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 6] = [
            (
                "fused exp",
                |x| x.clamp(-200.0, 80.0).exp_of_small::<true>(),
                |x| x.clamp(-200.0, 80.0).exp(),
            ),
            ("plain exp", |x| (-x.abs()).exp_of_small::<false>(), |x| (-x.abs()).exp()),
            ("exp", f32::fast_exp, f64::exp),
            ("ln", f32::fast_ln, f64::ln),
            ("tanh", f32::fast_tanh, f64::tanh),
            ("erf", f32::fast_erf, libm::erf),
        ];
        let edges = [0.0, f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73, 1.0];
        for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(edges) {
            for (name, fast, exact) in pairs {
                let (got, want) = (fast(x), exact(x.into()) as f32);
                let close = (got - want).abs() <= 5e-7 * want.abs() + 2.0 * f32::MIN_POSITIVE;
                let same = got == want || (got.is_nan() && want.is_nan());
                assert!(
                    same || (close && want.is_finite()),
                    "{name}({x:e}) = {got:e}, not {want:e}"
                );
            }
        }
    }
}
