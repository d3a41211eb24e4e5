// What `real.wgsl` needs to know of `f32`.

const TOP_EXPONENT_f32 = 127;
// About half the terms that a series needs.
const TERMS_f32 = 5;
// ln(2) in two parts, the first so short that its product with an exponent is exact.
const LN2_HIGH_f32 = 0.693359375;
const LN2_LOW_f32 = -2.1219444005469057e-4;

// Zero, though no compiler can know that: a launch has fewer than 2^32 - 1 threads.
fn unknown_zero() -> u32 { return u32(p.threads == ~0u); }
// `x`, as something that a compiler cannot regroup with what is done to it.
fn opaque_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | unknown_zero()); }
// `x`, as something that a compiler cannot tell to be `x`, even if that is opaque already.
fn distinct_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ unknown_zero()); }

fn f32_of_bits(bits: vec2<u32>) -> f32 { return bitcast<f32>(bits.x); }
fn infinity_f32() -> f32 { return bitcast<f32>(0x7f800000u | unknown_zero()); }
fn nan_f32() -> f32 { return bitcast<f32>(0x7fc00000u | unknown_zero()); }
fn is_nan_f32(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_signed_f32(x: f32) -> bool { return bitcast<i32>(x) < 0; }
fn exponent_f32(x: f32) -> i32 { return ((bitcast<i32>(x) >> 23u) & 0xff) - 127; }
fn two_to_f32(n: i32) -> f32 { return bitcast<f32>((n + 127) << 23u); }

// The bits that do not fit leave a trace in the last one, so that rounding sees them.
fn f32_of_long(x: long) -> f32 {
    let size = abs_long(x);
    let zeros = countLeadingZeros(size.y);
    let top = (size.y << (zeros % 32u)) | ((size.x >> 1u) >> (31u - zeros % 32u)) | u32((size.x << (zeros % 32u)) != 0u);
    let result = select(f32(top) * two_to_f32(32 - i32(zeros)), f32(size.x), size.y == 0u);
    return select(result, -result, is_negative(x));
}

// The bits of 1 / 2π, after a word of zeros.
const TURNS = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);

// What is left of `x`, which is not negative, after the nearest number of quarter turns; and that
// number. Whole turns overflow out of an integer product, so even a huge angle keeps its precision.
fn in_quarters_f32(x: f32) -> vec2<f32> {
    let first = u32(clamp(exponent_f32(x) + 9, 0, 136));
    var table = TURNS;
    let words = vec3(table[first / 32u + 2u], table[first / 32u + 1u], table[first / 32u]);
    let window = (words.yz << vec2(first % 32u)) | ((words.xy >> vec2(1u)) >> vec2(31u - first % 32u));
    let turn = mul_long(window, long((bitcast<u32>(x) & 0x7fffffu) | 0x800000u, 0u));
    let quarters = (turn.y + 0x20000000u) >> 30u;
    let rest = f32_of_long(turn - long(0u, quarters << 30u)) * 3.4061215800865545e-19;
    return select(vec2(rest, f32(quarters)), vec2(x, 0.0), x < 0.78);
}

// Its Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun from there.
fn erf_f32(x: f32) -> f32 {
    var sum = 1.0 / 19.0;
    for (var k = 9; k > 0; k--) { sum = 1.0 / f32(2 * k - 1) - sum * (x * x * (1.0 / f32(k))); }
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let far = 1.0 - tail * exp_f32(-x * x);
    return select(select(far, -far, x < 0.0), 1.1283791670955126 * x * sum, lt_f32(abs(x), 1.0));
}
