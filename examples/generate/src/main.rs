//! Runs a language model on any Teletensor device, and streams its answer.

mod arguments;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::HumanBytes;
use teletensor::models::Tokenizer;
use teletensor::models::unstable::{
    Generated, Generation, GenerationConfig, Placement, Source, split,
};
use teletensor::{DType, Device};
use tensor_program::{Traffic, connect, exit_code, log, piped_prompt, print, profiled};

use crate::arguments::Arguments;

const DEFAULT_PROMPT: &str = "Explain in two sentences why the sky is blue.";

fn run(arguments: &Arguments) -> Result<()> {
    // Whatever can be refused is refused before the download, or at least before the upload.
    let given = match &arguments.prompt {
        Some(prompt) => Some(prompt.clone()),
        None => piped_prompt()?,
    };
    let question = given.as_deref().unwrap_or(DEFAULT_PROMPT);
    ensure!(!question.trim().is_empty(), "the prompt is empty; give some text with --prompt");
    let create = |path: &PathBuf| {
        File::create(path)
            .with_context(|| format!("cannot write the profile to {}", path.display()))
    };
    let trace = arguments.profile.as_ref().map(create).transpose()?;
    let Arguments { load, sampling, .. } = arguments;
    let (_server, devices) = connect(&load.devices, load.token_file.as_deref())?;

    let source = Source::find(&arguments.model, &devices)?;
    let checkpoint = source.checkpoint()?.with_options(&load.load_options());
    let tokenizer = Tokenizer::read(source.folder())?;
    let mut settings =
        GenerationConfig::read(source.folder(), checkpoint.config(), sampling.is_sampled())?;
    sampling.override_config(&mut settings);
    let prompt = tokenizer.encode_prompt(question, arguments.raw)?;
    let longest = checkpoint.config().context;
    let context = load.context.unwrap_or(longest);
    ensure!(context <= longest, "--context {context} is past the model's own, {longest}");
    let generation = Generation {
        prompt: &prompt,
        max_tokens: arguments.max_tokens as usize,
        context,
        temperature: settings.temperature,
        stop: &settings.stop,
    };
    let placements = split(&checkpoint, &generation, &devices, &load.split)?;
    if devices.len() > 1 {
        for Placement { device, layers } in &placements {
            log(format_args!("layers {layers:?} on {device}"));
        }
    }
    if given.is_none() {
        log(format_args!(
            "no --prompt is given and nothing was piped in, so the default is asked: {question}"
        ));
    }

    let model = checkpoint.load_split(&placements)?;
    if let Some(seed) = sampling.seed {
        model.device().manual_seed(seed);
    }
    let show = |piece: &str| if arguments.json { Ok(()) } else { print(piece) };
    let (streamed, profile) = profiled(if trace.is_some() { &devices } else { &[] }, || {
        generation.stream(&model, &settings, &tokenizer, show)
    })?;
    let (generated, answer) = streamed?;
    report(arguments, &prompt, &generated, &answer, model.activations(), &devices)?;
    if let Some((profile, trace)) = profile.zip(trace) {
        profile.write_trace(trace).context("cannot write the profile")?;
        log(profile.to_string().trim_end());
    }
    Ok(())
}

/// Prints the JSON object, or else ends the text and logs the rates.
fn report(
    arguments: &Arguments,
    prompt: &[u32],
    generated: &Generated,
    answer: &str,
    activations: DType,
    devices: &[Device],
) -> Result<()> {
    let tokens = &generated.tokens;
    let prefill = prompt.len() as f64 / generated.prefill.as_secs_f64();
    let decode = (tokens.len() - 1) as f64 / generated.decode.as_secs_f64().max(f64::MIN_POSITIVE);
    let traffic = Traffic::of(devices)?;
    if arguments.json {
        let mut report = serde_json::json!({
            "prompt_ids": prompt,
            "token_ids": tokens,
            "text": answer,
            "activations": activations.name(),
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
        });
        traffic.add_to(&mut report);
        return print(format_args!("{report}\n"));
    }
    print("\n")?;
    log(format_args!(
        "{} prompt tokens at {prefill:.0} tokens/s, {} new at {decode:.1} tokens/s; {} sent, {} received",
        prompt.len(),
        tokens.len(),
        HumanBytes(traffic.bytes_sent),
        HumanBytes(traffic.bytes_received),
    ));
    if devices.len() > 1 {
        log(format_args!(
            "activations moved {} times between servers, and {} times through this client",
            traffic.moves_between_servers, traffic.moves_through_client
        ));
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run(&Arguments::parse()))
}
