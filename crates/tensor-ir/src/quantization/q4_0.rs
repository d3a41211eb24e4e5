//! One block of [`Q4_0`](super::Quantization::Q4_0).

use half::f16;

use super::{inverse, largest_magnitude};

#[inline(always)]
pub fn pack(values: &[f32; 32], block: &mut [u8; 18]) {
    let largest = largest_magnitude(values).to_bits();
    let scale = values.iter().find(|x| x.abs().to_bits() == largest).unwrap_or(&0.0) / -8.0;
    let inverse = inverse(scale);
    let nibble = |x: f32| ((x * inverse + 8.5) as u8).min(15);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = nibble(values[i]) | nibble(values[i + 16]) << 4;
    }
}

#[inline(always)]
pub fn unpack(block: &[u8; 18], values: &mut [f32; 32]) {
    let [low, high, nibbles @ ..] = *block;
    let scale = f16::from_le_bytes([low, high]).to_f32();
    let integers: [i8; 32] =
        std::array::from_fn(|i| (nibbles[i % 16] >> (i / 16 * 4) & 15) as i8 - 8);
    for (value, integer) in values.iter_mut().zip(integers) {
        *value = scale * f32::from(integer);
    }
}
