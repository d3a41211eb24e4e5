//! The folder that a run writes: its checkpoint, its loss curve, and at the end the model.

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teletensor::models::unstable::Trainer;
use teletensor::models::unstable::hub::COMPANIONS;
use teletensor::nn::Checkpoint;

use crate::settings::Settings;

const CHECKPOINT: &str = "checkpoint.safetensors";
const LOCK: &str = ".lock";
/// What makes a folder a model's. An adapter that lay there would be applied to the trained model.
const MODEL_FILES: [&str; 4] =
    ["adapter_config.json", "config.json", "model.safetensors", "model.safetensors.index.json"];

pub struct Folder {
    path: PathBuf,
    /// How many checkpoints this process has written.
    saves: Cell<usize>,
    resume: bool,
    _lock: File,
}

/// Refuses a folder in which this run would overwrite other work.
fn check_vacant(path: &Path, resume: bool) -> Result<()> {
    let shown = path.display();
    ensure!(!path.is_file(), "{shown} is a file; give --out a folder");
    let has_checkpoint = path.join(CHECKPOINT).exists();
    if resume {
        ensure!(has_checkpoint, "{shown} has no {CHECKPOINT} to go on from; leave out --resume");
    } else if has_checkpoint {
        bail!("{shown} holds an earlier run; go on from it with --resume, or give another --out");
    } else if let Some(name) =
        MODEL_FILES.iter().chain(&COMPANIONS).find(|it| path.join(it).exists())
    {
        bail!("{shown} already has {name}; give another --out");
    }
    Ok(())
}

impl Folder {
    /// Takes the folder for as long as this process lives.
    pub fn new(path: &Path, resume: bool) -> Result<Self> {
        let shown = path.display();
        // A folder that is refused is left as it was.
        if !path.join(LOCK).exists() {
            check_vacant(path, resume)?;
        }
        let lock = fs::create_dir_all(path)
            .and_then(|()| File::create(path.join(LOCK)))
            .with_context(|| format!("cannot write to {shown}"))?;
        // Any other error means a file system without locks, as some clusters have.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("{shown} is in use by another run; wait for it to end, or give another --out");
        }
        check_vacant(path, resume)?;
        Ok(Self { path: path.into(), saves: Cell::new(0), resume, _lock: lock })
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
        let losses = notes
            .get("losses")
            .with_context(|| format!("{} was not written by finetune", path.display()))?;
        settings.check_against(&notes)?;
        let losses: Vec<f32> = serde_json::from_str(losses)
            .with_context(|| format!("the losses in {} are damaged", path.display()))?;
        ensure!(losses.len() <= steps, "the checkpoint is at step {step}, past --steps {steps}");
        Ok(losses)
    }

    pub fn restore(&self, trainer: &mut Trainer) -> Result<()> {
        trainer
            .restore(&self.path.join(CHECKPOINT))
            .context("the checkpoint does not fit the model")
    }

    pub fn save(&self, trainer: &Trainer, settings: &Settings, losses: &[f32]) -> Result<()> {
        let mut checkpoint = Checkpoint::new(losses.len() as u64);
        checkpoint.notes = settings.notes();
        checkpoint.notes.insert("losses".into(), serde_json::to_string(losses)?);
        trainer.save(&checkpoint, &self.path.join(CHECKPOINT))?;
        self.saves.set(self.saves() + 1);
        let curve = self.path.join("loss.svg");
        fs::write(&curve, crate::curve::draw(losses))
            .with_context(|| format!("cannot write {}", curve.display()))
    }
}
