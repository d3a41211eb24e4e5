//! Trains a language model on texts or conversations, on one device or several, and saves a model folder.

mod curve;
mod folder;
mod recover;
mod run;
mod settings;
mod shortage;
mod signals;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use teletensor::Device;
use teletensor::models::Tokenizer;
use teletensor::models::unstable::{
    Checkpoint, Config, Corpus, DataFormat, Dataset, Generation, Model, Source, Tuning, split,
};
use tensor_program::{Traffic, exit_code, not_negative, print};

use crate::folder::Folder;
use crate::run::Run;
use crate::settings::Settings;
use crate::shortage::Shortage;

const DEFAULT_LENGTH: usize = 128;
/// A shorter text is more likely a mistake than something to train on.
const MIN_LENGTH: usize = 16;

/// Trains a language model on texts or conversations.
#[derive(Parser)]
struct Arguments {
    /// A model folder, a checkpoint that the server publishes, or a Hugging Face ID or ID@REVISION
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The training data: plain text, JSON Lines with `text` or chat `messages`, or CSV with a
    /// `text` column
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// How to read it [default: by its extension, or else by its first line]
    #[arg(long, value_parser = PossibleValuesParser::new(["text", "jsonl", "csv"]).try_map(|name| name.parse::<DataFormat>()))]
    format: Option<DataFormat>,
    /// Where the trained model, the loss curve and the checkpoint go
    #[arg(long, value_name = "DIR", default_value = "finetuned")]
    out: PathBuf,
    /// cpu, wgpu:N, or a server's device string; repeat it for data parallelism
    /// [default: a server inside this process]
    #[arg(long = "device", value_name = "SPEC", env = "TELETENSOR_DEVICE")]
    devices: Vec<String>,
    /// Split the layers over the devices and not the batch, in these proportions, such as 1,2
    #[arg(long, value_name = "N,N…", value_delimiter = ',', value_parser = not_negative)]
    split: Vec<f64>,
    /// A file with the token, or with lines of `SERVER TOKEN` [default: TELETENSOR_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The steps of the whole run, with those before a --resume
    #[arg(long, value_name = "N", default_value = "100")]
    steps: NonZero<usize>,
    /// Train only a LoRA of this rank for each linear layer, and not every weight
    #[arg(long, value_name = "RANK", num_args = 0..=1, default_missing_value = "8", value_parser = clap::value_parser!(u16).range(1..))]
    lora: Option<u16>,
    /// The batch size
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// The sequence length in tokens [default: 128, or what the text and the model allow]
    #[arg(long, value_name = "N")]
    length: Option<NonZero<usize>>,
    /// AdamW's learning rate [default: the checkpoint's; or 0.00005, and 0.001 with --lora]
    #[arg(long, value_name = "RATE", value_parser = not_negative)]
    learning_rate: Option<f64>,
    /// Seeds the batches and the LoRA's initial weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The steps between checkpoints
    #[arg(long, value_name = "N", default_value = "50")]
    checkpoint_every: NonZero<usize>,
    /// Resume from the checkpoint in --out
    #[arg(long)]
    resume: bool,
    /// How long to wait for a server after a lost session, or for memory that others hold
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = humantime::parse_duration)]
    patience: Duration,
    /// Print one JSON object, with each step's loss under `losses`
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn corpus(&self, ids: Vec<u32>, config: &Config) -> Result<Corpus> {
        let count = ids.len();
        let context = config.context;
        let fitting = count.saturating_sub(1).clamp(MIN_LENGTH, DEFAULT_LENGTH).min(context);
        let length = self.length.map_or(fitting, usize::from);
        ensure!(length <= context, "--length {length} is past the model's context, {context}");
        Corpus::new(ids, length, self.batch.into(), self.seed).with_context(|| {
            format!(
                "{} is too short: it has {count} tokens, and a sequence takes {}; add text, or give a smaller --length",
                self.text.display(),
                length + 1
            )
        })
    }

    /// One replica on each device, or one that is split over all.
    fn load(
        &self,
        open: impl Fn() -> Result<Checkpoint>,
        devices: &[Device],
        length: usize,
    ) -> Result<Vec<Model>> {
        devices.iter().for_each(|device| device.manual_seed(self.seed));
        if self.split.is_empty() {
            ensure!(
                usize::from(self.batch) >= devices.len(),
                "--batch {} is too small to share between {} devices",
                self.batch,
                devices.len()
            );
            return devices.iter().map(|device| open()?.load(device)).collect();
        }
        let sequence = Generation {
            prompt: &[0],
            max_tokens: length,
            context: usize::MAX,
            temperature: 0.0,
            stop: &[],
        };
        let checkpoint = open()?;
        let placements = split(&checkpoint, &sequence, devices, &self.split)?;
        Ok(vec![checkpoint.load_split(&placements)?])
    }
}

fn train(
    arguments: &Arguments,
    dataset: &Dataset,
    source: &Source,
    out: &Folder,
    devices: &[Device],
    shortage: &mut Shortage,
) -> Result<()> {
    let tuning = arguments.lora.map_or(Tuning::Full, |rank| Tuning::Lora(rank.into()));
    let open = || Ok(source.checkpoint()?.with_tuning(tuning));
    let config = open()?.config().clone();
    let corpus = arguments.corpus(dataset.encode(&Tokenizer::read(source.folder())?)?, &config)?;
    let settings = Settings::new(arguments, &corpus, source)?;
    let losses = out.earlier_losses(&settings, arguments.steps.get())?;

    shortage.estimate(arguments, &source.weights()?, corpus.length() * config.vocabulary, devices);
    let replicas = arguments.load(open, devices, corpus.length())?;
    let mut run = Run::new(replicas, arguments, out, settings, losses)?;
    let _deferred = signals::defer();
    run.train(&corpus, devices, arguments, shortage.has_occurred())?;
    run.model().save_pretrained(source, &arguments.out)?;

    let losses = run.losses();
    if arguments.json {
        let mut report =
            serde_json::json!({ "losses": losses, "out": arguments.out.display().to_string() });
        Traffic::of(devices)?.add_to(&mut report);
        return print(format_args!("{report}\n"));
    }
    print(format_args!(
        "The loss went from {:.3} to {:.3}. Try it with: generate --model {:?}\n",
        losses[0],
        losses[losses.len() - 1],
        arguments.out
    ))
}

fn run(arguments: &Arguments) -> Result<()> {
    // Whatever can be refused is refused before the download, or at least before the upload.
    let dataset = Dataset::read(&arguments.text, arguments.format)?;
    let out = Folder::new(&arguments.out, arguments.resume)?;
    signals::install()?;
    // Every try takes the same commit, though the hub's `main` may move meanwhile.
    let mut kept = None;
    recover::with_retries(arguments, &out, |devices, shortage| {
        let source = kept.take().map_or_else(|| Source::find(&arguments.model, devices), Ok)?;
        ensure!(
            !source.is_gguf(),
            "{} is GGUF, which cannot be trained; give the model's safetensors",
            arguments.model
        );
        let result = train(arguments, &dataset, &source, &out, devices, shortage);
        kept = (!source.is_published()).then_some(source);
        result
    })
}

fn main() -> ExitCode {
    let code = exit_code(run(&Arguments::parse()));
    signals::raise_caught();
    code
}
