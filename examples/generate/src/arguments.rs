//! The flags.

use std::path::PathBuf;

use clap::Parser;
use tensor_program::{AnswerFlags, ModelFlags};

/// Runs a language model on a Teletensor device.
#[derive(Parser)]
pub struct Arguments {
    /// A model's or a LoRA adapter's folder, a GGUF file, a checkpoint that the server publishes, or a Hugging Face ID, ID@REVISION or ID:QUANT
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// What to ask [default: what is piped in, or else a question about the sky]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_tokens: u32,
    /// Write a trace of the run that Perfetto opens, and print the largest costs
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = "Model")]
    pub load: ModelFlags,
    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: AnswerFlags,
}
