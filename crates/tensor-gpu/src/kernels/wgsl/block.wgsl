// Reads the blocks of `w`. They have 34 or 18 bytes, so none is aligned.
fn word_at(at: u32) -> u32 {
    let shift = at % 4u * 8u;
    return (w[at / 4u] >> shift) | select(w[(at + 3u) / 4u] << ((32u - shift) & 31u), 0u, shift == 0u);
}

// Each format has a function that gives eight values of the block that starts `at`: the four from
// `4 * quarter`, and those 16 further on.
fn eight_of_q4_0(at: u32, quarter: u32) -> mat2x4<f32> {
    let scale = unpack_f16(word_at(at) & 0xffffu);
    let bits = vec4(word_at(at + 2u + 4u * quarter));
    let low = vec4<f32>((bits >> vec4(0u, 8u, 16u, 24u)) & vec4(15u));
    let high = vec4<f32>((bits >> vec4(4u, 12u, 20u, 28u)) & vec4(15u));
    return mat2x4((low - 8.0) * scale, (high - 8.0) * scale);
}

fn eight_of_q8_0(at: u32, quarter: u32) -> mat2x4<f32> {
    let scale = unpack_f16(word_at(at) & 0xffffu);
    let first = vec4(word_at(at + 2u + 4u * quarter));
    let second = vec4(word_at(at + 18u + 4u * quarter));
    let to_top = vec4(24u, 16u, 8u, 0u);
    let low = vec4<f32>(bitcast<vec4<i32>>(first << to_top) >> vec4(24u));
    let high = vec4<f32>(bitcast<vec4<i32>>(second << to_top) >> vec4(24u));
    return mat2x4(low * scale, high * scale);
}
