// What `real.wgsl` needs to know of `f64`; see `f32.wgsl`.

const TOP_EXPONENT_f64 = 1023;
const TERMS_f64 = 9;
const LN2_HIGH_f64 = 0.6931471803691238;
const LN2_LOW_f64 = 1.9082149292705877e-10;

fn f64_of_bits(bits: vec2<u32>) -> f64 { return bitcast<f64>((u64(bits.y) << 32u) | u64(bits.x)); }
fn bits_of_f64(x: f64) -> vec2<u32> { return vec2(u32(bitcast<u64>(x)), u32(bitcast<u64>(x) >> 32u)); }
fn opaque_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) | u64(unknown_zero())); }
fn distinct_f64(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ u64(unknown_zero())); }

fn infinity_f64() -> f64 { return f64_of_bits(vec2(unknown_zero(), 0x7ff00000u)); }
fn nan_f64() -> f64 { return f64_of_bits(vec2(unknown_zero(), 0x7ff80000u)); }
fn is_nan_f64(x: f64) -> bool { return less_unsigned(long(0u, 0x7ff00000u), bits_of_f64(x) & long(~0u, 0x7fffffffu)); }
fn is_signed_f64(x: f64) -> bool { return is_negative(bits_of_f64(x)); }
fn exponent_f64(x: f64) -> i32 { return i32((bits_of_f64(x).y >> 20u) & 0x7ffu) - 1023; }
fn two_to_f64(n: i32) -> f64 { return f64_of_bits(vec2(0u, u32(n + 1023) << 20u)); }
fn f64_of_long(x: long) -> f64 { return f64(bitcast<i32>(x.y)) * 4294967296.0 + f64(x.x); }

fn uniform_f64(block: vec2<u32>) -> f64 {
    return (f64(block.x) * 2097152.0 + f64(block.y >> 11u)) * (1.0 / 9007199254740992.0);
}

// π / 2 is in three parts, the first two so short that their products are exact up to 10^8.
fn in_quarters_f64(x: f64) -> vec2<f64> {
    let n = round(x * 0.6366197723675814);
    let rest = opaque_f64(opaque_f64(x - n * 1.570796325802803) - n * 9.920935739593517e-10) - n * 5.721188726109832e-18;
    return vec2(clamp(rest, -1.0, 1.0), n - 4.0 * floor(n * 0.25));
}

// A series whose terms all have one sign, so that nothing cancels.
fn erf_f64(x: f64) -> f64 {
    let held = clamp(x, -6.0, 6.0);
    let square = held * held;
    var sum = f64(1);
    for (var k = 241; k > 1; k -= 2) { sum = 1.0 + sum * (2.0 * square) / f64(k); }
    let result = select(1.1283791670955126 * held * sum * exp_f64(-square), sign_f64(x), square >= 36.0);
    return select(clamp(result, -1.0, 1.0), x, is_nan_f64(x));
}
