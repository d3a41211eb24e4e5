// 64-bit integers as their low and high words, so that they work on every adapter.
alias long = vec2<u32>;

fn is_nan_long(x: long) -> bool { return false; }
fn long_of_bits(bits: vec2<u32>) -> long { return bits; }
fn long_of_long(x: long) -> long { return x; }
fn long_of_bool(x: bool) -> long { return long(u32(x), 0u); }

fn is_negative(x: long) -> bool { return x.y >= 0x80000000u; }
fn less_unsigned(a: long, b: long) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn less_long(a: long, b: long) -> bool {
    return less_unsigned(a ^ long(0u, 0x80000000u), b ^ long(0u, 0x80000000u));
}

fn add_long(a: long, b: long) -> long { return a + b + long(0u, u32(a.x + b.x < a.x)); }
fn sub_long(a: long, b: long) -> long { return a - b - long(0u, u32(a.x < b.x)); }
fn neg_long(x: long) -> long { return sub_long(long(), x); }
fn abs_long(x: long) -> long { return select(x, neg_long(x), is_negative(x)); }

// The whole product of two words, from their halves.
fn mul_wide(a: u32, b: u32) -> long {
    let parts = vec4(a & 0xffffu, a & 0xffffu, a >> 16u, a >> 16u)
        * vec4(b & 0xffffu, b >> 16u, b & 0xffffu, b >> 16u);
    let middle = parts.y + (parts.x >> 16u) + (parts.z & 0xffffu);
    return long(a * b, parts.w + (parts.z >> 16u) + (middle >> 16u));
}

fn mul_long(a: long, b: long) -> long {
    return mul_wide(a.x, b.x) + long(0u, a.x * b.y + a.y * b.x);
}

// The bits that cross between the words go in two shifts, so that neither is by 32.
fn bitwise_left_shift_long(a: long, b: long) -> long {
    let n = b.x & 31u;
    let near = long(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(long(), select(near, long(0u, near.x), b.x >= 32u), b.y == 0u && b.x < 64u);
}

fn bitwise_right_shift_long(a: long, b: long) -> long {
    let n = b.x & 31u;
    let fill = select(0u, ~0u, is_negative(a));
    let near = long((a.x >> n) | ((a.y << 1u) << (31u - n)), bitcast<u32>(bitcast<i32>(a.y) >> n));
    return select(long(fill), select(near, long(near.y, fill), b.x >= 32u), b.y == 0u && b.x < 64u);
}

fn doubled(x: long, carry: u32) -> long { return long((x.x << 1u) | carry, (x.y << 1u) | (x.x >> 31u)); }

fn floor_divide_long(a: long, b: long) -> long {
    let divisor = abs_long(b);
    var quotient = abs_long(a);
    var rest = long();
    if (quotient.y | divisor.y) == 0u {
        rest.x = quotient.x % divisor.x;
        quotient.x /= divisor.x;
    } else {
        // The dividend's bits leave at the top as the quotient's come in at the bottom.
        for (var bit = 0u; bit < 64u; bit++) {
            rest = doubled(rest, quotient.y >> 31u);
            let fits = !less_unsigned(rest, divisor);
            rest = select(rest, sub_long(rest, divisor), fits);
            quotient = doubled(quotient, u32(fits));
        }
    }
    if is_negative(a) == is_negative(b) { return quotient; }
    return sub_long(neg_long(quotient), long_of_bool(any(rest != long())));
}

fn remainder_long(a: long, b: long) -> long { return sub_long(a, mul_long(floor_divide_long(a, b), b)); }

// A negative power is rounded towards zero.
fn pow_long(base: long, exponent: long) -> long {
    if is_negative(exponent) && any(abs_long(base) != long(1u, 0u)) { return long(); }
    var result = long(1u, 0u);
    var square = base;
    for (var bits = abs_long(exponent); any(bits != long()); bits = long((bits.x >> 1u) | (bits.y << 31u), bits.y >> 1u)) {
        result = select(result, mul_long(result, square), (bits.x & 1u) == 1u);
        square = mul_long(square, square);
    }
    return result;
}
