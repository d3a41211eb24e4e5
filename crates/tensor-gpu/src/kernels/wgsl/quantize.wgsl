// Makes one block.
fn nibble(scaled: f32) -> u32 { return min(u32(max(scaled + 8.5, 0.0)), 15u); }

fn run(id: u32) {
    var extreme = x_at(id * 32u);
    for (var i = 1u; i < 32u; i++) {
        let value = x_at(id * 32u + i);
        if abs(value) > abs(extreme) { extreme = value; }
    }
    // Were the divisor a constant, a compiler would multiply by its rounded inverse.
    let scale = select(abs(extreme), extreme, BYTES == 18u) / divisor();
    let inverse = select(1.0 / scale, 0.0, scale == 0.0);
    let at = id * BYTES;
    out_set(at, pack_f16(scale));
    out_set(at + 1u, pack_f16(scale) >> 8u);
    for (var i = 0u; i < BYTES - 2u; i++) {
        let scaled = x_at(id * 32u + i) * inverse;
        if BYTES == 18u {
            out_set(at + 2u + i, nibble(scaled) | (nibble(x_at(id * 32u + i + 16u) * inverse) << 4u));
        } else {
            out_set(at + 2u + i, bitcast<u32>(i32(scaled + sign(scaled) * 0.49999997)));
        }
    }
}
