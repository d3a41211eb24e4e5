//! One block of each format with 32 values that is only read: `q4_1`, `q5_0` and `q5_1`.

use super::half_at;

/// Integer `i` of 32: its nibble, and above that its bit of `high`.
#[inline(always)]
fn integer(nibbles: &[u8], high: u32, i: usize) -> u8 {
    (nibbles[i % 16] >> (i / 16 * 4) & 15) | ((high >> i & 1) as u8) << 4
}

#[inline(always)]
pub fn unpack_q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let min = half_at(block, 2);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(integer(&block[4..], 0, i)) + min;
    }
}

#[inline(always)]
pub fn unpack_q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let high = u32::from_le_bytes([block[2], block[3], block[4], block[5]]);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(integer(&block[6..], high, i) as i8 - 16);
    }
}

#[inline(always)]
pub fn unpack_q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let min = half_at(block, 2);
    let high = u32::from_le_bytes([block[4], block[5], block[6], block[7]]);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(integer(&block[8..], high, i)) + min;
    }
}
