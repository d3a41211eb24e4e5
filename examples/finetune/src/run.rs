//! The training loop. It queues steps ahead of the losses that it has seen, and saves only what it
//! knows to be good.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use teletensor::models::unstable::{Corpus, Model, Trainer};
use teletensor::{ConnectionState, Device};
use tensor_program::log;

use crate::Arguments;
use crate::folder::Folder;
use crate::recover::ServerDraining;
use crate::settings::Settings;
use crate::signals::{self, Interrupted};

/// How many steps are queued beyond the last loss that was read.
const AHEAD: usize = 2;

fn check(loss: f32) -> Result<f32> {
    ensure!(loss.is_finite(), "the loss is {loss}; try a smaller --learning-rate");
    Ok(loss)
}

pub struct Run<'a> {
    trainer: Trainer,
    out: &'a Folder,
    settings: Settings,
    losses: Vec<f32>,
    /// The step of the checkpoint on disk; 0 for none.
    saved: usize,
}

impl<'a> Run<'a> {
    /// A run that goes on from the checkpoint in `out` if there are earlier `losses`.
    pub fn new(
        replicas: Vec<Model>,
        arguments: &Arguments,
        out: &'a Folder,
        settings: Settings,
        losses: Vec<f32>,
    ) -> Result<Self> {
        let default_rate = if arguments.lora.is_some() { 1e-3 } else { 5e-5 };
        let mut trainer = Trainer::new(replicas, default_rate)?;
        if !losses.is_empty() {
            out.restore(&mut trainer)?;
        }
        if let Some(rate) = arguments.learning_rate {
            trainer.set_learning_rate(rate)?;
        }
        Ok(Self { trainer, out, settings, saved: losses.len(), losses })
    }

    pub fn model(&self) -> &Model {
        self.trainer.model()
    }

    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    /// If `saves_early`, checkpoints also follow this call's steps 1, 2, 4 and so on up to the usual
    /// interval, so that a run gets on even if it is stopped often.
    pub fn train(
        &mut self,
        corpus: &Corpus,
        devices: &[Device],
        arguments: &Arguments,
        saves_early: bool,
    ) -> Result<()> {
        let steps = arguments.steps.get();
        let interval = arguments.checkpoint_every.get();
        let start = self.saved;
        let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(start as u64);
        let links = devices
            .iter()
            .filter_map(|it| it.watch_connection().transpose())
            .collect::<Result<Vec<_>, _>>()?;
        let mut queued = VecDeque::new();
        let trained: Result<()> = (start + 1..=steps).try_for_each(|step| {
            queued.push_back(self.trainer.step(&corpus.batch(step))?);
            let is_draining =
                links.iter().any(|link| matches!(link.state(), ConnectionState::Draining { .. }));
            let is_early =
                saves_early && step - start < interval && (step - start).is_power_of_two();
            let is_due = step % interval == 0 || step == steps || is_draining || is_early;
            let mut is_interrupted = signals::is_caught();
            while (is_due || is_interrupted || queued.len() > AHEAD)
                && let Some(loss) = queued.pop_front()
            {
                let loss = check(loss.wait()?[0])?;
                self.losses.push(loss);
                bar.set_message(format!("loss {loss:.3}"));
                bar.inc(1);
                is_interrupted = signals::is_caught();
            }
            if is_due || is_interrupted {
                self.save(corpus)?;
                if bar.is_hidden() {
                    log(format_args!("step {step}/{steps}: {}", bar.message()));
                }
            }
            if step < steps && self.saved == step && signals::is_caught() {
                Err(Interrupted.into())
            } else if step < steps && is_draining {
                Err(ServerDraining.into())
            } else {
                Ok(())
            }
        });
        bar.finish_and_clear();
        trained.with_context(|| match (self.losses.len(), self.saved) {
            (done, 0) => format!("stopped after step {done}, before the first checkpoint"),
            (done, saved) => format!(
                "stopped after step {done}; the checkpoint of step {saved} is kept for --resume"
            ),
        })
    }

    fn save(&mut self, corpus: &Corpus) -> Result<()> {
        // A step's loss is from before its update, so these weights have yet to show one.
        check(self.trainer.evaluate(&corpus.batch(self.losses.len() + 1)[..1])?)?;
        self.out.save(&self.trainer, &self.settings, &self.losses)?;
        self.saved = self.losses.len();
        Ok(())
    }
}
