//! ggml's numbers for the types of tensors.

use anyhow::{Result, bail};
use tensor_core::{DType, Quantization};

/// By number, with ggml's names. The gaps are types that ggml has dropped.
#[rustfmt::skip]
const NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4",
    "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
];
const REMEDY: &str = "give a file of another quantization, such as Q4_K_M or Q8_0";

pub enum TensorType {
    Float(DType),
    Blocks(Quantization),
}

impl TensorType {
    pub fn of(number: u32) -> Result<Self> {
        let name = NAMES.get(number as usize).copied().unwrap_or_default();
        let format = Quantization::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(name));
        Ok(match (name, format) {
            (_, Some(format)) => Self::Blocks(*format),
            ("F32", _) => Self::Float(DType::F32),
            ("F16", _) => Self::Float(DType::F16),
            ("BF16", _) => Self::Float(DType::BF16),
            ("", _) => bail!("its format, ggml's type {number}, is not known; {REMEDY}"),
            _ => bail!("its format, {name}, is not supported; {REMEDY}"),
        })
    }
}
