//! Runs a language model on any Teletensor device, and streams its answer.

mod prompt;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::HumanBytes;
use language_model::program::{connect, exit_code, log, not_negative, print};
use language_model::{Generation, Settings, Share, Source, Text};
use teletensor::{DType, Device, DeviceStats, Profile, Quantization};

const DEFAULT_PROMPT: &str = "Explain in two sentences why the sky is blue.";

/// Runs a Llama, Qwen2 or GPT-2 model on a Teletensor device.
#[derive(Parser)]
struct Arguments {
    /// A model's or a LoRA adapter's folder, a checkpoint that the server publishes, or a Hugging Face ID or ID@REVISION
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// cpu, wgpu:N, or a server's device string; repeat it to split the model's layers over several
    /// [default: a server inside this process]
    #[arg(long = "device", value_name = "SPEC", env = "TELETENSOR_DEVICE")]
    devices: Vec<String>,
    /// Each device's part of the layers, such as 10,20 or 1,2 [default: by their free memory]
    #[arg(long, value_name = "N,N…", value_delimiter = ',', value_parser = not_negative)]
    split: Vec<f64>,
    /// The most tokens of prompt and answer together [default: the model's context]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// A file with the token, or with lines of `SERVER TOKEN` [default: TELETENSOR_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// What to ask [default: what is piped in, or else a question about the sky]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Go on from the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Draw tokens with the model's own settings, in place of taking the likeliest
    #[arg(long)]
    sample: bool,
    /// Draw tokens at this temperature; 0 takes the likeliest
    #[arg(long, value_name = "T", value_parser = not_negative)]
    temperature: Option<f64>,
    /// Draw from the K likeliest tokens; 0 for all [default: the model's, or 50]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach P [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f64>,
    /// Draw from the tokens with at least P times the top probability [default: the model's, or 0]
    #[arg(long, value_name = "P", value_parser = probability)]
    min_p: Option<f64>,
    /// Make the tokens that are in the text less likely; 1 for no penalty [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = penalty)]
    repetition_penalty: Option<f64>,
    /// Makes the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Keep the weights on the device as f32, f16, bf16, q8_0 or q4_0 [default: as stored]
    #[arg(long, value_name = "D", value_parser = weight_dtype)]
    dtype: Option<(Option<DType>, Option<Quantization>)>,
    /// Write a trace of the run that Perfetto opens, and print the largest costs
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn is_sampled(&self) -> bool {
        match self.temperature {
            Some(temperature) => temperature > 0.0,
            None => self.sample || self.top_k.is_some() || self.top_p.or(self.min_p).is_some(),
        }
    }

    /// Puts what the flags say in the place of what the model says.
    fn overrule(&self, settings: &mut Settings) {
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

fn weight_dtype(text: &str) -> Result<(Option<DType>, Option<Quantization>), &'static str> {
    let usable = |dtype: &DType| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    let parsed = (text.parse().ok().filter(usable), text.parse().ok());
    Some(parsed).filter(|it| *it != (None, None)).ok_or("give f32, f16 or bf16, or q8_0 or q4_0")
}

/// Runs `work` while each of `devices` is profiled, on one time line.
fn profiled<T>(devices: &[Device], work: impl FnOnce() -> T) -> Result<(T, Option<Profile>)> {
    let Some((first, others)) = devices.split_first() else { return Ok((work(), None)) };
    let (inner, mut profile) = first.profile(|| profiled(others, work))?;
    let (output, rest) = inner?;
    rest.into_iter().for_each(|rest| profile.join(rest));
    Ok((output, Some(profile)))
}

fn run(arguments: &Arguments) -> Result<()> {
    // Whatever can be refused is refused before the download, or at least before the upload.
    let given = match &arguments.prompt {
        Some(prompt) => Some(prompt.clone()),
        None => prompt::piped()?,
    };
    let question = given.as_deref().unwrap_or(DEFAULT_PROMPT);
    anyhow::ensure!(
        !question.trim().is_empty(),
        "the prompt is empty; give some text with --prompt"
    );
    let create = |path: &PathBuf| {
        File::create(path)
            .with_context(|| format!("cannot write the profile to {}", path.display()))
    };
    let trace = arguments.profile.as_ref().map(create).transpose()?;
    let (_server, devices) = connect(&arguments.devices, arguments.token_file.as_deref())?;
    let (dtype, format) = arguments.dtype.unwrap_or_default();
    let source = Source::find(&arguments.model, &devices)?;
    let (checkpoint, text) = (
        source.checkpoint()?.with_dtype(dtype).with_quantization(format),
        Text::read(source.folder())?,
    );
    let mut settings =
        Settings::read(source.folder(), checkpoint.config(), arguments.is_sampled())?;
    arguments.overrule(&mut settings);
    let prompt = text.encode(question, arguments.raw)?;
    let longest = checkpoint.config().context;
    let context = arguments.context.unwrap_or(longest);
    anyhow::ensure!(context <= longest, "--context {context} is past the model's own, {longest}");
    let generation = Generation {
        prompt: &prompt,
        max_tokens: arguments.max_tokens as usize,
        context,
        temperature: settings.temperature,
        stop: &settings.stop,
    };
    let shares = language_model::split(&checkpoint, &generation, &devices, &arguments.split)?;
    if devices.len() > 1 {
        shares.iter().for_each(|Share { device, layers }| {
            log(format_args!("layers {layers:?} on {device}"))
        });
    }
    if given.is_none() {
        log(format_args!(
            "no --prompt is given and nothing was piped in, so the default is asked: {question}"
        ));
    }

    let model = checkpoint.load_split(&shares)?;
    if let Some(seed) = arguments.seed {
        model.device().manual_seed(seed);
    }
    let mut piece_of = text.stream();
    let mut shown = String::new();
    let show = |token| {
        if !arguments.json && !generation.stop.contains(&token) {
            let piece = piece_of(token)?;
            print(&piece)?;
            shown += &piece;
        }
        Ok(())
    };
    let (generated, profile) = profiled(if trace.is_some() { &devices } else { &[] }, || {
        generation.run_with(&model, &settings, show)
    })?;
    let generated = generated?;

    let tokens = &generated.tokens;
    let answer = text
        .decode(&tokens[..tokens.iter().take_while(|id| !generation.stop.contains(id)).count()])?;
    let prefill = prompt.len() as f64 / generated.prefill.as_secs_f64();
    let decode = (tokens.len() - 1) as f64 / generated.decode.as_secs_f64().max(f64::MIN_POSITIVE);
    let stats = devices.iter().map(Device::stats).collect::<Result<Vec<_>, _>>()?;
    let total = |count: fn(&DeviceStats) -> u64| stats.iter().map(count).sum::<u64>();
    let (sent, received) = (total(|it| it.bytes_sent), total(|it| it.bytes_received));
    let (between_servers, through_client) =
        (total(|it| it.moves_direct + it.moves_in_server), total(|it| it.moves_through_client));
    if arguments.json {
        let report = serde_json::json!({
            "prompt_ids": prompt,
            "token_ids": tokens,
            "text": answer,
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "bytes_sent": sent,
            "bytes_received": received,
            "reconnects": total(|it| it.reconnects),
            "moves_between_servers": between_servers,
            "moves_through_client": through_client,
        });
        print(format_args!("{report}\n"))?;
    } else {
        print(format_args!("{}\n", answer.strip_prefix(&shown).unwrap_or_default()))?;
    }
    if let Some((profile, trace)) = profile.zip(trace) {
        profile.write_trace(trace).context("cannot write the profile")?;
        log(profile.to_string().trim_end());
    }
    if arguments.json {
        return Ok(());
    }
    log(format_args!(
        "{} prompt tokens at {prefill:.0} tokens/s, {} new at {decode:.1} tokens/s; {} sent, {} received",
        prompt.len(),
        tokens.len(),
        HumanBytes(sent),
        HumanBytes(received),
    ));
    if devices.len() > 1 {
        log(format_args!(
            "activations moved {between_servers} times between servers, and {through_client} times through this client"
        ));
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run(&Arguments::parse()))
}
