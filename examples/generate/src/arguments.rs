//! The flags.

use std::path::PathBuf;

use clap::Parser;
use teletensor::models::unstable::GenerationConfig;
use teletensor::{DType, Quantization};
use tensor_program::not_negative;

/// Runs a Llama, Qwen2 or GPT-2 model on a Teletensor device.
#[derive(Parser)]
pub struct Arguments {
    /// A model's or a LoRA adapter's folder, a checkpoint that the server publishes, or a Hugging Face ID or ID@REVISION
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// cpu, wgpu:N, or a server's device string; repeat it to split the model's layers over several
    /// [default: a server inside this process]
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
    /// What to ask [default: what is piped in, or else a question about the sky]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_tokens: u32,
    /// Sample with the model's generation config, in place of greedy decoding
    #[arg(long)]
    pub sample: bool,
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T", value_parser = not_negative)]
    pub temperature: Option<f64>,
    /// Sample from the K most likely tokens; 0 for all [default: the model's, or 50]
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Sample from the fewest tokens whose probabilities reach P [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub top_p: Option<f64>,
    /// Sample from the tokens with at least P times the top probability [default: the model's, or 0]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub min_p: Option<f64>,
    /// Make the tokens that are in the text less likely; 1 for no penalty [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = penalty)]
    pub repetition_penalty: Option<f64>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Keep the weights on the device as f32, f16, bf16, q8_0 or q4_0 [default: as stored]
    #[arg(long, value_name = "D", value_parser = weight_dtype)]
    pub dtype: Option<(Option<DType>, Option<Quantization>)>,
    /// Run the layers and keep the KV cache in f32, f16 or bf16; the last two convert the weights too
    /// [default: the weights' dtype if every device has tensor cores for it, or else f32]
    #[arg(long, value_name = "D", value_parser = float_dtype)]
    pub activations: Option<DType>,
    /// Write a trace of the run that Perfetto opens, and print the largest costs
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    pub fn is_sampled(&self) -> bool {
        match self.temperature {
            Some(temperature) => temperature > 0.0,
            None => self.sample || self.top_k.is_some() || self.top_p.or(self.min_p).is_some(),
        }
    }

    /// Puts what the flags say in the place of what the model says.
    pub fn override_config(&self, settings: &mut GenerationConfig) {
        let temperature = self.temperature.unwrap_or(settings.temperature);
        settings.temperature = if self.is_sampled() { temperature } else { 0.0 };
        settings.top_k = self.top_k.unwrap_or(settings.top_k);
        settings.top_p = self.top_p.unwrap_or(settings.top_p);
        settings.min_p = self.min_p.unwrap_or(settings.min_p);
        settings.repetition_penalty =
            self.repetition_penalty.unwrap_or(settings.repetition_penalty);
    }
}

fn probability(text: &str) -> Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|value| *value <= 1.0)
        .ok_or("give a number from 0 to 1, such as 0.9")
}

fn penalty(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|value| *value > 0.0).ok_or("give a number above 0, such as 1.1")
}

fn float_dtype(text: &str) -> Result<DType, &'static str> {
    match text.parse::<DType>() {
        Ok(dtype @ (DType::F32 | DType::F16 | DType::BF16)) => Ok(dtype),
        _ => Err("give f32, f16 or bf16"),
    }
}

fn weight_dtype(text: &str) -> Result<(Option<DType>, Option<Quantization>), &'static str> {
    if let Ok(dtype) = float_dtype(text) {
        return Ok((Some(dtype), None));
    }
    let format = text.parse().map_err(|_| "give f32, f16 or bf16, or q8_0 or q4_0")?;
    Ok((None, Some(format)))
}
