// The floats. WGSL's own functions are too coarse on some GPUs, have no `f64` forms, and leave
// NaN and infinity to the driver, so these are series on a reduced argument.

fn is_finite_$T(x: $T) -> bool { return exponent_$T(x) <= TOP_EXPONENT_$T; }
fn neg_$T(x: $T) -> $T { return -x; }
fn div_$T(a: $T, b: $T) -> $T { return a / b; }
fn floor_$T(x: $T) -> $T { return floor(x); }
fn ceil_$T(x: $T) -> $T { return ceil(x); }
fn reciprocal_$T(x: $T) -> $T { return 1.0 / x; }
fn sqrt_$T(x: $T) -> $T { return select(sqrt(x), nan_$T(), x < 0.0); }
fn rsqrt_$T(x: $T) -> $T { return 1.0 / sqrt_$T(x); }

// Ties round to even, which not every driver's `round` does for `f64`.
fn round_$T(x: $T) -> $T {
    let below = floor(abs(x));
    let over = abs(x) - below;
    let size = below + $T_of_bool(over > 0.5 || (over == 0.5 && floor(below * 0.5) * 2.0 != below));
    return select(size, -size, is_signed_$T(x));
}

// `x * 2^n`, in two steps so that each factor exists.
fn scaled_$T(x: $T, n: i32) -> $T { return opaque_$T(x * two_to_$T(n >> 1u)) * two_to_$T(n - (n >> 1u)); }

// Results below the least normal number are zero.
fn exp_$T(x: $T) -> $T {
    let limit = $T(TOP_EXPONENT_$T + 2) * 0.6931471805599453;
    let held = clamp(x, -limit, limit);
    let n = round(held * 1.4426950408889634);
    let r = opaque_$T(held - n * LN2_HIGH_$T) - n * LN2_LOW_$T;
    var sum = $T(1);
    for (var k = 2 * TERMS_$T - 3; k > 0; k--) { sum = 1.0 + sum * (r * (1.0 / $T(k))); }
    return select(select(scaled_$T(sum, i32(n)), $T(), n <= -$T(TOP_EXPONENT_$T)), x, is_nan_$T(x));
}

// `2 atanh(s)`, which is `log((1 + s) / (1 - s))`, for `|s|` up to 0.18.
fn log_series_$T(s: $T) -> $T {
    var sum = $T();
    for (var k = 2 * TERMS_$T - 6; k >= 0; k--) { sum = 2.0 / $T(2 * k + 1) + sum * (s * s); }
    return s * sum;
}

fn log_$T(x: $T) -> $T {
    let shift = select(0, 60, exponent_$T(x) == -TOP_EXPONENT_$T);
    let normal = x * two_to_$T(shift);
    let n = exponent_$T(normal * 0.7071067811865476) + 1;
    let m = scaled_$T(normal, -n);
    let result = $T(n - shift) * 0.6931471805599453 + log_series_$T((m - 1.0) / (m + 1.0));
    let usual = select(x, result, is_finite_$T(x));
    return select(select(usual, nan_$T(), x < 0.0), -infinity_$T(), eq_$T(x, $T()));
}

fn log1p_$T(x: $T) -> $T {
    // Half of the least normal numbers is subnormal, which NVIDIA's GPUs flush to zero.
    let near = select(log_series_$T(x / (2.0 + x)), x, lt_$T(abs(x), 1e-20));
    return select(log_$T(1.0 + x), near, lt_$T(abs(x), 0.25));
}

// The sine of `x` plus so many quarter turns.
fn shifted_sine_$T(x: $T, quarters: u32) -> $T {
    let reduced = in_quarters_$T(x);
    let quadrant = u32(reduced.y) + quarters;
    let square = reduced.x * reduced.x;
    var sums = vec2<$T>(1.0);
    for (var k = 2 * TERMS_$T; k > 0; k -= 2) {
        sums = 1.0 - sums * (square * vec2(1.0 / $T(k * (k + 1)), 1.0 / $T(k * (k - 1))));
    }
    let size = select(reduced.x * sums.x, sums.y, (quadrant & 1u) == 1u);
    return select(nan_$T(), select(size, -size, (quadrant & 2u) == 2u), is_finite_$T(x));
}

fn sin_$T(x: $T) -> $T { let y = shifted_sine_$T(abs(x), 0u); return select(y, -y, x < 0.0); }
fn cos_$T(x: $T) -> $T { return shifted_sine_$T(abs(x), 1u); }

// Lambert's continued fraction near zero, where the form with `exp` would cancel.
fn tanh_$T(x: $T) -> $T {
    var below = $T(2 * TERMS_$T + 1);
    for (var k = 2 * TERMS_$T - 1; k > 0; k -= 2) { below = $T(k) + x * x / below; }
    let far = 1.0 - 2.0 / (exp_$T(2.0 * abs(x)) + 1.0);
    return select(select(far, -far, x < 0.0), x / below, lt_$T(abs(x), 0.5));
}

fn sigmoid_$T(x: $T) -> $T { return 1.0 / (1.0 + exp_$T(-x)); }
fn silu_$T(x: $T) -> $T { return x * sigmoid_$T(x); }
fn gelu_$T(x: $T) -> $T { return 0.5 * x * opaque_$T(1.0 + erf_$T(x * 0.7071067811865476)); }
fn gelu_tanh_$T(x: $T) -> $T { return x * sigmoid_$T(1.5957691216057308 * (x + 0.044715 * x * x * x)); }

// A small whole power is multiplied out, since `exp` would magnify the logarithm's error.
fn pow_$T(a: $T, b: $T) -> $T {
    let size = abs(a);
    let whole = select($T(), trunc(b), lt_$T(abs(b), 64.0));
    var result = $T(1);
    var square = select(size, 1.0 / size, b < 0.0);
    for (var bits = u32(abs(whole)); bits > 0u; bits >>= 1u) {
        result = select(result, result * square, (bits & 1u) == 1u);
        square *= square;
    }
    result *= select(exp_$T((b - whole) * log_$T(size)), $T(1), eq_$T(b, whole) | eq_$T(size, 1.0));
    let is_whole = eq_$T(trunc(b), b);
    if is_signed_$T(a) && is_whole && trunc(b * 0.5) * 2.0 != b { return -result; }
    return select(result, nan_$T(), !is_whole & lt_$T(a, $T()) & is_finite_$T(a));
}

// Exact: it takes the divisor away at each scale at which it fits.
fn remainder_$T(a: $T, b: $T) -> $T {
    if !is_finite_$T(a) || is_nan_$T(b) || b == 0.0 { return nan_$T(); }
    let size = abs(b);
    var rest = abs(a);
    for (var n = exponent_$T(rest) - exponent_$T(size) + 1; n >= 0 && rest >= size; n--) {
        let part = scaled_$T(scaled_$T(size, n >> 1u), n - (n >> 1u));
        rest = select(rest, rest - part, rest >= part);
    }
    let truncated = select(rest, -rest, a < 0.0);
    return select(truncated, truncated + b, rest != 0.0 && (a < 0.0) != (b < 0.0));
}

// Drops the fraction, and saturates.
fn long_of_$T(x: $T) -> long {
    let size = trunc(abs(x));
    let high = floor(size * (1.0 / 4294967296.0));
    let whole = long(u32(size - high * 4294967296.0), u32(high));
    let limit = select(long(~0u, 0x7fffffffu), long(0u, 0x80000000u), x < 0.0);
    let usual = select(select(whole, neg_long(whole), x < 0.0), limit, high >= 2147483648.0);
    return select(usual, long(), is_nan_$T(x));
}

// The top `bits` of a word, as a fraction.
fn unit_$T(word: u32, bits: u32) -> $T { return $T(word >> (32u - bits)) / $T(1u << bits); }

fn normal_$T(block: vec2<u32>) -> $T {
    return sqrt(-2.0 * log_$T(1.0 - unit_$T(block.x, 24u))) * cos_$T(6.283185307179586 * unit_$T(block.y, 24u));
}
