//! One block of [`Q8_0`](super::Quantization::Q8_0).

use half::f16;

use super::{inverse, largest_magnitude};

#[inline(always)]
pub fn pack(values: &[f32; 32], block: &mut [u8; 34]) {
    let scale = largest_magnitude(values) / 127.0;
    let inverse = inverse(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (byte, x) in block[2..].iter_mut().zip(values) {
        // With the number just below a half, truncation rounds ties away from zero.
        *byte = (x * inverse + 0.5f32.next_down().copysign(*x)) as i8 as u8;
    }
}

#[inline(always)]
pub fn unpack(block: &[u8; 34], values: &mut [f32; 32]) {
    let [low, high, integers @ ..] = *block;
    let scale = f16::from_le_bytes([low, high]).to_f32();
    for (value, byte) in values.iter_mut().zip(integers) {
        *value = scale * f32::from(byte as i8);
    }
}
