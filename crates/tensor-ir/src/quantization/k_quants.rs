//! One block of each K-quant: 256 values in groups of 16 or 32, whose scales are small integers
//! that the block's own `f16` scale multiplies.

use super::half_at;

/// The low two bits of each value of a `group` of 16, as `q2_k` and `q3_k` store them.
#[inline(always)]
fn two_bits(bytes: &[u8], group: usize) -> [u8; 16] {
    let bytes = &bytes[group / 8 * 32 + group % 2 * 16..][..16];
    std::array::from_fn(|i| bytes[i] >> (group % 8 / 2 * 2) & 3)
}

/// The scale and the minimum of a `group` of 32, of six bits each, from the 12 bytes that hold all.
#[inline(always)]
fn scale_and_min(bytes: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        return (bytes[group] & 63, bytes[group + 4] & 63);
    }
    let low = bytes[group + 4];
    (low & 15 | bytes[group - 4] >> 6 << 4, low >> 4 | bytes[group] >> 6 << 4)
}

#[inline(always)]
pub fn unpack_q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    let [scale_unit, min_unit] = [half_at(block, 80), half_at(block, 82)];
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = scale_unit * f32::from(block[group] & 15);
        let min = min_unit * f32::from(block[group] >> 4);
        for (value, integer) in values.iter_mut().zip(two_bits(&block[16..], group)) {
            *value = scale * f32::from(integer) - min;
        }
    }
}

#[inline(always)]
pub fn unpack_q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    let unit = half_at(block, 108);
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale_low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let scale_high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        let scale = unit * f32::from((scale_low | scale_high << 4) as i8 - 32);
        let low = two_bits(&block[32..], group);
        let high = &block[group % 2 * 16..][..16];
        for (i, value) in values.iter_mut().enumerate() {
            *value = scale * f32::from((low[i] | (high[i] >> (group / 2) & 1) << 2) as i8 - 4);
        }
    }
}

/// A block of `q4_k` or `q5_k`. Bit `n` of each of `high` is the fifth bit of a value of group `n`.
#[inline(always)]
fn unpack_nibbles(head: &[u8], high: &[u8], nibbles: &[u8], values: &mut [f32; 256]) {
    let [scale_unit, min_unit] = [half_at(head, 0), half_at(head, 2)];
    let high = &high[..32];
    for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (scale, min) = scale_and_min(&head[4..], group);
        let scale = scale_unit * f32::from(scale);
        let min = min_unit * f32::from(min);
        let low = &nibbles[group / 2 * 32..][..32];
        for (i, value) in values.iter_mut().enumerate() {
            let integer = low[i] >> (group % 2 * 4) & 15 | (high[i] >> group & 1) << 4;
            *value = scale * f32::from(integer) - min;
        }
    }
}

#[inline(always)]
pub fn unpack_q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    unpack_nibbles(&block[..16], &[0; 32], &block[16..], values);
}

#[inline(always)]
pub fn unpack_q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    unpack_nibbles(&block[..16], &block[16..48], &block[48..], values);
}

#[inline(always)]
pub fn unpack_q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let unit = half_at(block, 208);
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = unit * f32::from(block[192 + group] as i8);
        let low = &block[group / 8 * 64 + group % 4 * 16..][..16];
        let high = two_bits(&block[128..], group);
        for (i, value) in values.iter_mut().enumerate() {
            let integer = low[i] >> (group % 8 / 4 * 4) & 15 | high[i] << 4;
            *value = scale * f32::from(integer as i8 - 32);
        }
    }
}
