//! Converts a weight's bytes on the host, while it is loaded.

use std::borrow::Cow;

use half::{bf16, f16};

use crate::{DType, Error, Quantization, Result};

fn refusal(bytes: &[u8], from: DType, to: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} bytes of {from} do not load as {to}", bytes.len()))
}

fn f32_values(bytes: &[u8], dtype: DType) -> Option<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        let (elements, []) = bytes.as_chunks() else { return None };
        Some(elements.iter().copied().map(value).collect())
    }
    match dtype {
        DType::F32 => each(bytes, f32::from_le_bytes),
        DType::F16 => each(bytes, |it| f16::from_le_bytes(it).to_f32()),
        DType::BF16 => each(bytes, |it| bf16::from_le_bytes(it).to_f32()),
        _ => None,
    }
}

/// Elements of dtype `from` as `to`. `f32`, `f16` and `bf16` convert, and round as a cast does.
pub fn converted(bytes: &[u8], from: DType, to: DType) -> Result<Cow<'_, [u8]>> {
    if from == to && bytes.len().is_multiple_of(from.size()) {
        return Ok(bytes.into());
    }
    let values = f32_values(bytes, from).ok_or_else(|| refusal(bytes, from, to))?.into_iter();
    Ok(Cow::Owned(match to {
        DType::F32 => Vec::from_iter(values.map(f32::to_le_bytes)).into_flattened(),
        DType::F16 => {
            Vec::from_iter(values.map(|it| f16::from_f32(it).to_le_bytes())).into_flattened()
        }
        DType::BF16 => {
            Vec::from_iter(values.map(|it| bf16::from_f32(it).to_le_bytes())).into_flattened()
        }
        _ => return Err(refusal(bytes, from, to)),
    }))
}

/// Whole blocks' worth of those three dtypes, as the blocks.
pub fn quantized(bytes: &[u8], from: DType, format: Quantization) -> Result<Vec<u8>> {
    let values = f32_values(bytes, from)
        .filter(|values| values.len().is_multiple_of(format.block_len()))
        .ok_or_else(|| refusal(bytes, from, format))?;
    let mut blocks = vec![0; format.blocks_of(&[values.len()])?.shape.numel()];
    format.quantize(&values, &mut blocks);
    Ok(blocks)
}
