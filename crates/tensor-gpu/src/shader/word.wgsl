// The 32-bit integers. What can overflow is computed as `long` and wraps, as on the CPU.

fn is_nan_$T(x: $T) -> bool { return false; }
fn neg_$T(x: $T) -> $T { return $T() - x; }
fn $T_of_bits(bits: vec2<u32>) -> $T { return bitcast<$T>(bits.x); }
fn $T_of_long(x: long) -> $T { return bitcast<$T>(x.x); }
fn long_of_$T(x: $T) -> long { return long(bitcast<u32>(x), select(0u, ~0u, x < $T())); }

fn floor_divide_$T(a: $T, b: $T) -> $T {
    return $T_of_long(floor_divide_long(long_of_$T(a), long_of_$T(b)));
}
fn remainder_$T(a: $T, b: $T) -> $T { return a - floor_divide_$T(a, b) * b; }
fn pow_$T(a: $T, b: $T) -> $T { return $T_of_long(pow_long(long_of_$T(a), long_of_$T(b))); }

// A driver may do anything for a count past 31, so none reaches it. A negative count is a huge one.
fn bitwise_left_shift_$T(a: $T, b: $T) -> $T { return select($T(), a << (u32(b) & 31u), u32(b) < 32u); }
fn bitwise_right_shift_$T(a: $T, b: $T) -> $T { return select((a >> 31u) >> 1u, a >> (u32(b) & 31u), u32(b) < 32u); }
