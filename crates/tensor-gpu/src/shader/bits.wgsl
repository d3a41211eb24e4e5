// What works on the bits of words: narrow dtypes, logic and random numbers.

// Rounds to nearest and to even. The built-in packing leaves that, and overflow, to the driver.
fn pack_f16(x: f32) -> u32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let packed = select(normal, u32(round(min(abs(x), 1.0) * 16777216.0)), size < 0x38800000u);
    return select(packed, 0x7e00u, size > 0x7f800000u) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn pack_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan_f32(x));
}

fn unpack_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn unpack_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn unpack_four_f16(bits: vec2<u32>) -> vec4<f32> { return vec4(unpack2x16float(bits.x), unpack2x16float(bits.y)); }
fn unpack_four_bf16(bits: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(bits.x << 16u, bits.x & 0xffff0000u, bits.y << 16u, bits.y & 0xffff0000u));
}

// Unpacking looks at the low bits alone, so a round trip wraps.
fn pack_i8(x: i32) -> u32 { return bitcast<u32>(x); }
fn pack_i16(x: i32) -> u32 { return bitcast<u32>(x); }
fn unpack_i8(bits: u32) -> i32 { return bitcast<i32>(bits << 24u) >> 24u; }
fn unpack_i16(bits: u32) -> i32 { return bitcast<i32>(bits << 16u) >> 16u; }

fn logical_not_u32(x: u32) -> u32 { return x ^ 1u; }
fn logical_and_u32(a: u32, b: u32) -> u32 { return a & b; }
fn logical_or_u32(a: u32, b: u32) -> u32 { return a | b; }
fn logical_xor_u32(a: u32, b: u32) -> u32 { return a ^ b; }

fn mixed(block: vec2<u32>, rotation: u32) -> vec2<u32> {
    let sum = block.x + block.y;
    return vec2(sum, ((block.y << rotation) | (block.y >> (32u - rotation))) ^ sum);
}

// Threefry-2x32 with 20 rounds: the bits that the CPU draws.
fn threefry(seed: long, counter: long) -> vec2<u32> {
    var keys = vec3(seed, seed.x ^ seed.y ^ 0x1bd11bdau);
    var block = counter + seed;
    for (var group = 1u; group < 6u; group++) {
        let by = select(vec4(17u, 29u, 16u, 24u), vec4(13u, 15u, 26u, 6u), group % 2u == 1u);
        keys = keys.yzx;
        block = mixed(mixed(mixed(mixed(block, by.x), by.y), by.z), by.w) + keys.xy + vec2(0u, group);
    }
    return block;
}
