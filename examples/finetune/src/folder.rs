//! The folder that a run writes: its checkpoint, its loss curve, and at the end the model.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use language_model::{Model, Source};
use serde_json::Value;
use teletensor::nn::{Checkpoint, Optimizer};

const CHECKPOINT: &str = "checkpoint.safetensors";
/// What a model needs beside its configuration and its weights, where its source has it.
const COMPANIONS: [&str; 7] = [
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
];

/// Flags, each with a value that must not change when a run goes on.
pub type Settings = Vec<(&'static str, String)>;

/// What tells the weights of `source` from any others.
pub fn fingerprint(source: &Source) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for (name, data) in
        source.weights()?.iter().filter_map(|(name, it)| Some((name, it.data().ok()?)))
    {
        hasher.update(name.as_bytes()).update(&data.fingerprint()?);
    }
    Ok(format!("of weights {:.12}", hasher.finalize().to_hex()))
}

pub struct Folder {
    path: PathBuf,
    /// How many checkpoints this process has written.
    saves: Cell<usize>,
    resume: bool,
}

impl Folder {
    /// Refuses a folder in which this run would overwrite other work.
    pub fn new(path: &Path, resume: bool) -> Result<Self> {
        let (shown, has_checkpoint) = (path.display(), path.join(CHECKPOINT).exists());
        ensure!(!path.is_file(), "{shown} is a file; give --out a folder");
        ensure!(
            has_checkpoint || !resume,
            "{shown} has no {CHECKPOINT} to go on from; leave out --resume"
        );
        ensure!(
            resume || !has_checkpoint,
            "{shown} holds an earlier run; go on from it with --resume, or give another --out"
        );
        let taken = COMPANIONS
            .into_iter()
            .chain(["config.json", "model.safetensors"])
            .find(|name| !resume && path.join(name).exists());
        ensure!(
            taken.is_none(),
            "{shown} already has {}; give another --out",
            taken.unwrap_or_default()
        );
        fs::create_dir_all(path).with_context(|| format!("cannot make {shown}"))?;
        Ok(Self { path: path.into(), saves: Cell::new(0), resume })
    }

    pub fn saves(&self) -> usize {
        self.saves.get()
    }

    /// The losses of the run that this one goes on from, once that is known to be the same run.
    pub fn earlier_losses(&self, settings: &Settings, steps: usize) -> Result<Vec<f32>> {
        if !self.resume && self.saves() == 0 {
            return Ok(Vec::new());
        }
        let path = self.path.join(CHECKPOINT);
        let Checkpoint { step, notes, .. } = Checkpoint::read(&path)?;
        let note = |name: &str| {
            notes
                .get(name)
                .with_context(|| format!("{} was not written by finetune", path.display()))
        };
        for (flag, value) in settings {
            ensure!(
                note(flag)? == value,
                "the checkpoint is from a run with {flag} {}, and this one has {value}",
                note(flag)?
            );
        }
        let losses: Vec<f32> = serde_json::from_str(note("losses")?)
            .with_context(|| format!("the losses in {} are damaged", path.display()))?;
        ensure!(losses.len() <= steps, "the checkpoint is at step {step}, past --steps {steps}");
        Ok(losses)
    }

    pub fn restore(&self, model: &Model, optimizer: &mut dyn Optimizer) -> Result<()> {
        Checkpoint::load(self.path.join(CHECKPOINT), model, optimizer)
            .map(drop)
            .context("the checkpoint does not fit the model")
    }

    pub fn save(
        &self,
        model: &Model,
        optimizer: &dyn Optimizer,
        settings: &Settings,
        losses: &[f32],
    ) -> Result<()> {
        let mut checkpoint = Checkpoint::new(losses.len() as u64);
        checkpoint
            .notes
            .extend(settings.iter().map(|(flag, value)| (flag.to_string(), value.clone())));
        checkpoint.notes.insert("losses".into(), serde_json::to_string(losses)?);
        checkpoint.save(self.path.join(CHECKPOINT), model, optimizer)?;
        self.saves.set(self.saves() + 1);
        self.write("loss.svg", crate::curve::draw(losses).as_bytes())
    }

    /// Writes `model`, which was loaded from the folder `source`, as Hugging Face lays one out.
    pub fn write_model(&self, source: &Path, model: &Model) -> Result<()> {
        let read = |name| language_model::files::text(&source.join(name));
        for name in COMPANIONS.into_iter().filter(|name| source.join(name).exists()) {
            self.write(name, read(name)?.as_bytes())?;
        }
        // Otherwise transformers would round the trained weights to the source's dtype.
        let mut config: serde_json::Map<String, Value> =
            serde_json::from_str(&read("config.json")?)?;
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
        config.insert("tie_word_embeddings".into(), model.is_tied().into());
        self.write("config.json", &serde_json::to_vec_pretty(&config)?)?;
        Ok(model.save(&self.path.join("model.safetensors"))?)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        fs::write(self.path.join(name), bytes)
            .with_context(|| format!("cannot write {}", self.path.join(name).display()))
    }
}
