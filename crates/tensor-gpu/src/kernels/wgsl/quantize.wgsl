// Each format says what its scale is made from, and gives the byte that starts with element `at`.
fn extreme_q8_0(value: f32) -> f32 { return abs(value); }
fn byte_q8_0(at: u32, inverse: f32) -> u32 {
    let scaled = x_at(at) * inverse;
    return bitcast<u32>(i32(scaled + sign(scaled) * 0.49999997));
}

fn extreme_q4_0(value: f32) -> f32 { return value; }
fn nibble(scaled: f32) -> u32 { return min(u32(max(scaled + 8.5, 0.0)), 15u); }
fn byte_q4_0(at: u32, inverse: f32) -> u32 {
    return nibble(x_at(at) * inverse) | (nibble(x_at(at + 16u) * inverse) << 4u);
}

// Makes one block.
fn run(id: u32) {
    var extreme = x_at(id * 32u);
    for (var i = 1u; i < 32u; i++) {
        let value = x_at(id * 32u + i);
        if abs(value) > abs(extreme) { extreme = value; }
    }
    // Were the divisor a constant, a compiler would multiply by its rounded inverse.
    let scale = extreme_$FORMAT(extreme) / divisor();
    let inverse = select(1.0 / scale, 0.0, scale == 0.0);
    let at = id * BYTES;
    out_set(at, pack_f16(scale));
    out_set(at + 1u, pack_f16(scale) >> 8u);
    for (var i = 0u; i < BYTES - 2u; i++) { out_set(at + 2u + i, byte_$FORMAT(id * 32u + i, inverse)); }
}
