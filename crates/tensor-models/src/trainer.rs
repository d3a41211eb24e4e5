//! AdamW steps on a language model, data-parallel over its replicas.

use std::path::Path;

use tensor_core::{Pending, Result, Tensor, no_grad};
use tensor_nn::{AdamW, Checkpoint, DataParallel, Module, Optimizer, clip_grad_norm};

use crate::model::Model;

const MAX_GRAD_NORM: f64 = 1.0;

/// The replicas of a model, each with its optimizer.
pub struct Trainer {
    replicas: DataParallel<Model>,
    optimizers: Vec<AdamW>,
}

impl Trainer {
    /// All replicas get the first one's weights.
    pub fn new(replicas: Vec<Model>, learning_rate: f64) -> Result<Self> {
        let replicas = DataParallel::new(replicas)?;
        let optimizer = |replica: &Model| AdamW::new(replica.named_parameters(), learning_rate);
        let optimizers = replicas.replicas().iter().map(optimizer).collect::<Result<_>>()?;
        Ok(Self { replicas, optimizers })
    }

    /// The first replica.
    pub fn model(&self) -> &Model {
        &self.replicas.replicas()[0]
    }

    /// Sets it for the steps that follow.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.optimizers.iter_mut().try_for_each(|optimizer| optimizer.set_learning_rate(rate))
    }

    /// Queues a step on equally long sequences, and the read of its loss, which is from before the
    /// update.
    pub fn step(&mut self, batch: &[&[u32]]) -> Result<Pending<Vec<f32>>> {
        let loss = self.replicas.backward(batch.len(), |model, rows| loss(model, &batch[rows]))?;
        for (replica, optimizer) in self.replicas.replicas().iter().zip(&mut self.optimizers) {
            clip_grad_norm(&replica.named_parameters(), MAX_GRAD_NORM)?;
            optimizer.step()?;
        }
        Ok(loss.to_vec_async())
    }

    /// The loss on equally long sequences, without a step.
    pub fn evaluate(&self, batch: &[&[u32]]) -> Result<f32> {
        no_grad(|| loss(self.model(), batch))?.item()
    }

    /// Writes `checkpoint` with the trained weights and the optimizer's state.
    pub fn save(&self, checkpoint: &Checkpoint, path: &Path) -> Result<()> {
        checkpoint.save(path, self.model(), &self.optimizers[0])
    }

    /// Gives every replica the weights and the optimizer's state of the checkpoint in `path`.
    pub fn restore(&mut self, path: &Path) -> Result<()> {
        for (replica, optimizer) in self.replicas.replicas().iter().zip(&mut self.optimizers) {
            Checkpoint::load(path, replica, optimizer)?;
        }
        Ok(())
    }
}

fn loss(model: &Model, batch: &[&[u32]]) -> Result<Tensor> {
    let length = batch.first().map_or(0, |sequence| sequence.len());
    model.loss(&Tensor::from_vec(batch.concat(), [batch.len(), length], model.device())?)
}
