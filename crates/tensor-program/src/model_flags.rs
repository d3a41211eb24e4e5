//! The flags that say where a language model runs, and how it is loaded.

use std::path::PathBuf;

use teletensor::models::LoadOptions;
use teletensor::{DType, Quantization};

use crate::not_negative;

/// Where a language model runs, and how it is loaded.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelFlags {
    /// cpu, wgpu:N, or a server's device string; repeat it to split the model's layers over several
    /// [default: this machine]
    #[arg(long = "device", value_name = "SPEC", env = "TELETENSOR_DEVICE")]
    pub devices: Vec<String>,
    /// Each device's proportion of the layers, such as 10,20 or 1,2 [default: by their free memory]
    #[arg(long, value_name = "N,N…", value_delimiter = ',', value_parser = not_negative)]
    pub split: Vec<f64>,
    /// The most tokens of prompt and answer together [default: the model's context]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// A file with the token, or with lines of `SERVER TOKEN` [default: TELETENSOR_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Keep the weights on the device as f32, f16, bf16, q8_0 or q4_0 [default: as stored]
    #[arg(long, value_name = "D", value_parser = weight_dtype)]
    dtype: Option<WeightDType>,
    /// Run the layers in f32, f16 or bf16; the last two convert the weights too
    /// [default: the weights' dtype if every device has tensor cores for it, or else f32]
    #[arg(long, value_name = "D", value_parser = float_dtype)]
    activations: Option<DType>,
    /// Keep the KV cache in f32, f16 or bf16 [default: f16 for a quantized GGUF file, or else as the activations]
    #[arg(long, value_name = "D", value_parser = float_dtype)]
    cache_dtype: Option<DType>,
}

#[derive(Clone, Copy, Debug)]
enum WeightDType {
    Float(DType),
    Quantized(Quantization),
}

impl ModelFlags {
    /// What the flags say about loading.
    pub fn load_options(&self) -> LoadOptions {
        let mut options = match self.dtype {
            Some(WeightDType::Float(dtype)) => LoadOptions::default().dtype(dtype),
            Some(WeightDType::Quantized(format)) => LoadOptions::default().quantization(format),
            None => LoadOptions::default(),
        };
        if let Some(dtype) = self.activations {
            options = options.activations(dtype);
        }
        if let Some(dtype) = self.cache_dtype {
            options = options.cache(dtype);
        }
        if let Some(context) = self.context {
            options = options.context(context);
        }
        options.split(self.split.clone())
    }
}

fn float_dtype(text: &str) -> Result<DType, &'static str> {
    match text.parse::<DType>() {
        Ok(dtype @ (DType::F32 | DType::F16 | DType::BF16)) => Ok(dtype),
        _ => Err("give f32, f16 or bf16"),
    }
}

fn weight_dtype(text: &str) -> Result<WeightDType, &'static str> {
    match (float_dtype(text), text.parse::<Quantization>()) {
        (Ok(dtype), _) => Ok(WeightDType::Float(dtype)),
        (_, Ok(format)) if format.is_writable() => Ok(WeightDType::Quantized(format)),
        (_, Ok(_)) => Err("that format is only read, from a GGUF file; give q8_0 or q4_0"),
        _ => Err("give f32, f16 or bf16, or q8_0 or q4_0"),
    }
}
