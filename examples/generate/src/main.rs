//! Runs a language model on any Teletensor device, and streams its answer.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::HumanBytes;
use language_model::{Checkpoint, Generation, Text};
use teletensor::{DType, Device, RemoteServer, RunningServer};

/// Runs a Llama, Qwen2 or GPT-2 model on a Teletensor device.
#[derive(Parser)]
struct Arguments {
    /// A Hugging Face model id, or a model folder
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// cpu, or a server such as ws://127.0.0.1:3000 [default: a server inside this process]
    #[arg(long, value_name = "SPEC", env = "TELETENSOR_DEVICE")]
    device: Option<String>,
    /// What to ask
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        default_value = "Explain in two sentences why the sky is blue."
    )]
    prompt: String,
    /// Go on from the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Draw tokens at this temperature, in place of taking the likeliest
    #[arg(long, value_name = "T", value_parser = temperature)]
    temperature: Option<f64>,
    /// Makes the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Keep the weights on the device as f32, f16 or bf16 [default: as stored]
    #[arg(long, value_name = "D", value_parser = weight_dtype)]
    dtype: Option<DType>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1e6).contains(value))
        .ok_or("give a number from 0 up, such as 0.7")
}

fn weight_dtype(text: &str) -> Result<DType, &'static str> {
    let usable = |dtype: &DType| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    text.parse().ok().filter(usable).ok_or("give f32, f16 or bf16")
}

/// The device that was asked for, or else one on a server that this process starts.
fn connect(spec: Option<&str>) -> Result<(Option<RunningServer>, Device)> {
    if let Some(spec) = spec.filter(|spec| !spec.trim().is_empty()) {
        return Ok((None, spec.parse()?));
    }
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start()?;
    let device = server.device_strings().first().context("the server has no address")?.parse()?;
    Ok((Some(server), device))
}

fn run(arguments: &Arguments) -> Result<()> {
    // Whatever can be refused is refused before the download, or at least before the upload.
    anyhow::ensure!(
        !arguments.prompt.trim().is_empty(),
        "the prompt is empty; give some text with --prompt"
    );
    let (_server, device) = connect(arguments.device.as_deref())?;
    let folder = language_model::locate(&arguments.model)?;
    let (checkpoint, text) =
        (Checkpoint::open(&folder)?.with_dtype(arguments.dtype), Text::read(&folder)?);
    let prompt = text.encode(&arguments.prompt, arguments.raw)?;
    let generation = Generation {
        prompt: &prompt,
        max_tokens: arguments.max_tokens as usize,
        context: checkpoint.config().context,
        temperature: arguments.temperature.unwrap_or(0.0),
        stop: text.stop_tokens(),
    };
    generation.capacity(checkpoint.config())?;

    let model = checkpoint.load(&device)?;
    if let Some(seed) = arguments.seed {
        device.manual_seed(seed);
    }
    let (mut out, mut piece_of, mut shown) = (std::io::stdout(), text.stream(), String::new());
    let generated = generation.run(&model, |token| {
        if !arguments.json && !generation.stop.contains(&token) {
            let piece = piece_of(token)?;
            write!(out, "{piece}").and_then(|()| out.flush()).context("cannot print the answer")?;
            shown += &piece;
        }
        Ok(())
    })?;

    let tokens = &generated.tokens;
    let answer = text
        .decode(&tokens[..tokens.iter().take_while(|id| !generation.stop.contains(id)).count()])?;
    let prefill = prompt.len() as f64 / generated.prefill.as_secs_f64();
    let decode = (tokens.len() - 1) as f64 / generated.decode.as_secs_f64().max(f64::MIN_POSITIVE);
    let stats = device.stats()?;
    if arguments.json {
        let report = serde_json::json!({
            "prompt_ids": prompt,
            "token_ids": tokens,
            "text": answer,
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "bytes_sent": stats.bytes_sent,
            "bytes_received": stats.bytes_received,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "{}", answer.strip_prefix(&shown).unwrap_or_default())?;
    eprintln!(
        "{} prompt tokens at {prefill:.0} tokens/s, {} new at {decode:.1} tokens/s; {} sent, {} received",
        prompt.len(),
        tokens.len(),
        HumanBytes(stats.bytes_sent),
        HumanBytes(stats.bytes_received),
    );
    Ok(())
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}
