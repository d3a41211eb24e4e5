//! An encoder with its tokenizer: from texts to vectors.

mod pooling;

use std::cmp::Reverse;
use std::path::Path;

use anyhow::ensure;
use tensor_core::{Device, Error, Result, Tensor};

use self::pooling::Pooling;
use crate::error;
use crate::load_options::LoadOptions;
use crate::model::Model;
use crate::source::Source;
use crate::tokenizer::Tokenizer;

/// The most tokens in a batch, padding included, unless one text has more. It bounds the memory
/// that a call takes on the device.
const BATCH_TOKENS: usize = 2048;

/// A BERT encoder that gives one vector for each text, pooled as sentence-transformers does.
///
/// ```no_run
/// # use tensor_models::EmbeddingModel;
/// # fn main() -> tensor_core::Result<()> {
/// # let device = tensor_core::Device::from_env()?;
/// let model = EmbeddingModel::from_pretrained("sentence-transformers/all-MiniLM-L6-v2", &device)?;
/// let vectors = model.embed(&["A cat.", "A small dog."])?;
/// let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct EmbeddingModel {
    model: Model,
    tokenizer: Tokenizer,
    pooling: Pooling,
}

impl EmbeddingModel {
    /// Loads a folder, a GGUF file, a checkpoint that the device's server publishes, or a hub id.
    pub fn from_pretrained(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::from_pretrained_on(model, std::slice::from_ref(device), &LoadOptions::default())
    }

    /// As [`from_pretrained`](Self::from_pretrained), with `options`, and split over `devices`.
    pub fn from_pretrained_on(
        model: impl AsRef<Path>,
        devices: &[Device],
        options: &LoadOptions,
    ) -> Result<Self> {
        let name = model.as_ref().to_string_lossy();
        let load = || {
            let source = Source::find(&name, devices)?;
            let checkpoint = source.checkpoint()?;
            ensure!(
                checkpoint.config().is_encoder(),
                "{name} is a language model, and embeddings need an encoder; give a BERT, such as sentence-transformers/all-MiniLM-L6-v2"
            );
            let tokenizer = Tokenizer::read(source.folder())?;
            let pooling = Pooling::read(&source, &tokenizer)?;
            Ok(Self { model: checkpoint.load_on(devices, options)?, tokenizer, pooling })
        };
        load().map_err(error::public)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens of a text, special tokens included.
    pub fn context(&self) -> usize {
        self.model.config().context
    }

    /// Its vocabulary size.
    pub fn vocabulary(&self) -> usize {
        self.model.config().vocabulary
    }

    /// The length of an embedding.
    pub fn dimensions(&self) -> usize {
        self.model.config().hidden()
    }

    /// The embedding of each text, with an L2 norm of 1. A text past the
    /// [`context`](Self::context) is refused, and never truncated.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let inputs = texts.iter().map(|text| self.tokenizer.encode(text.as_ref()));
        self.embed_ids(&inputs.collect::<Result<Vec<_>>>()?)
    }

    /// As [`embed`](Self::embed), for the ids that [`Tokenizer::encode`] gives.
    pub fn embed_ids(&self, inputs: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        for (index, ids) in inputs.iter().enumerate() {
            self.check(index, ids)?;
        }
        let order = longest_first(inputs);
        // All batches are queued before the first is read, so they share one round trip.
        let mut reads = Vec::new();
        for batch in batches(&order, inputs) {
            let rows = Vec::from_iter(batch.iter().map(|&index| &inputs[index][..]));
            reads.push((batch, self.embed_batch(&rows)?.to_vec_async::<f32>()));
        }
        let mut embeddings = vec![Vec::new(); inputs.len()];
        for (batch, read) in reads {
            for (&index, embedding) in batch.iter().zip(read.wait()?.chunks(self.dimensions())) {
                embeddings[index] = embedding.to_vec();
            }
        }
        Ok(embeddings)
    }

    fn check(&self, index: usize, ids: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.context(), self.vocabulary());
        let fault = if ids.is_empty() {
            "has no tokens; give one or more".to_owned()
        } else if ids.len() > context {
            format!("has {} tokens, past the model's context of {context}; split it", ids.len())
        } else if let Some(id) = ids.iter().find(|id| **id as usize >= vocabulary) {
            format!("has the token id {id}, outside the vocabulary of {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("input {index} {fault}")))
    }

    /// `[rows, dimensions]`. The first row is the longest.
    fn embed_batch(&self, rows: &[&[u32]]) -> Result<Tensor> {
        let (device, longest) = (self.model.device(), rows[0].len());
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        for row in rows {
            ids.extend(row.iter().copied().chain(std::iter::repeat(0)).take(longest));
            mask.extend((0..longest).map(|position| position < row.len()));
        }
        let ids = Tensor::from_vec(ids, [rows.len(), longest], device)?;
        let mask = Tensor::from_vec(mask, [rows.len(), longest], device)?;
        self.pooling.apply(&self.model.encode(&ids, &mask)?, &mask)?.normalize(2.0, 1, 1e-12)
    }
}

fn longest_first(inputs: &[Vec<u32>]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..inputs.len());
    order.sort_by_key(|&index| Reverse(inputs[index].len()));
    order
}

/// Cuts `order` into batches of similar lengths, so that little of each is padding.
fn batches<'a>(mut order: &'a [usize], inputs: &[Vec<u32>]) -> Vec<&'a [usize]> {
    let mut batches = Vec::new();
    while let Some(&first) = order.first() {
        let longest = inputs[first].len();
        let fitting = order.iter().take((BATCH_TOKENS / longest).max(1));
        let count = fitting.take_while(|&&index| 2 * inputs[index].len() >= longest).count();
        let (batch, rest) = order.split_at(count);
        batches.push(batch);
        order = rest;
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_bounded_and_at_most_half_padding() {
        let inputs = [3, 600, 3000, 5, 600, 600, 2, 600, 299].map(|length| vec![0; length]);
        let order = longest_first(&inputs);
        let want: [&[usize]; 6] = [&[2], &[1, 4, 5], &[7], &[8], &[3, 0], &[6]];
        assert_eq!(batches(&order, &inputs), want);
    }
}
