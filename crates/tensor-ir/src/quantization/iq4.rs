//! One block of each format whose nibbles name unevenly spaced levels: `iq4_nl` and `iq4_xs`.

use super::{Quantization, half_at};

#[inline(always)]
fn unpack_group(scale: f32, nibbles: &[u8], values: &mut [f32; 32]) {
    for (i, value) in values.iter_mut().enumerate() {
        let level = usize::from(nibbles[i % 16] >> (i / 16 * 4) & 15);
        *value = scale * f32::from(Quantization::IQ4_LEVELS[level]);
    }
}

#[inline(always)]
pub fn unpack_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    unpack_group(half_at(block, 0), &block[2..], values);
}

#[inline(always)]
pub fn unpack_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        let scale = unit * f32::from((low | high << 4) as i8 - 32);
        unpack_group(scale, &block[8 + 16 * group..], values);
    }
}
