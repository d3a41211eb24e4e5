//! What is asked of the engine, and what it answers.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender};
use futures_util::{Stream, StreamExt};
use tensor_core::{Error, Result};

use super::Command;
use crate::config::Config;
use crate::generation_config::GenerationConfig;

/// A text to continue, as token ids.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The ids to continue.
    pub prompt: Vec<u32>,
    /// The most tokens to add. The text also ends with the context.
    pub max_tokens: usize,
    /// How its tokens are chosen, and which of them end it.
    pub sampling: GenerationConfig,
    /// Makes its sampling repeatable. Without one it draws from its device's generator.
    pub seed: Option<u64>,
    /// Asks for each token's log-probability, and for so many of the most likely tokens with theirs.
    pub logprobs: Option<usize>,
}

/// Why a request was not taken.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// The prompt is empty, or has an id outside the vocabulary, or a setting is out of range.
    #[error(transparent)]
    Invalid(Error),
    /// The context cannot hold the prompt and a token more.
    #[error(
        "the prompt has {prompt} tokens, and the context of {context} must hold an answer too; shorten it"
    )]
    TooLong {
        /// The prompt's tokens.
        prompt: usize,
        /// The context's.
        context: usize,
    },
    /// As many requests are waiting as may.
    #[error("too many requests are waiting; try again when some have finished")]
    QueueFull,
    /// A device's session is lost, and the model with it.
    #[error(transparent)]
    Unavailable(Error),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(error) | Refusal::Unavailable(error) => error,
            Refusal::TooLong { .. } => Self::invalid(refusal),
            Refusal::QueueFull => Self::new(tensor_core::ErrorKind::OutOfMemory, refusal),
        }
    }
}

/// Checks a prompt against the model, and gives the length that its text can reach.
pub(crate) fn capacity(
    config: &Config,
    context: usize,
    prompt: &[u32],
    max_tokens: usize,
) -> Result<usize, Refusal> {
    let invalid = |message: &str| Err(Refusal::Invalid(Error::invalid(message)));
    let context = context.min(config.context);
    let vocabulary = config.vocabulary;
    if config.is_encoder() {
        invalid("the model is an encoder, which gives embeddings and no text")
    } else if prompt.is_empty() {
        invalid("the prompt is empty")
    } else if max_tokens == 0 {
        invalid("no token is asked for")
    } else if prompt.len() >= context {
        Err(Refusal::TooLong { prompt: prompt.len(), context })
    } else if let Some(id) = prompt.iter().find(|id| **id as usize >= vocabulary) {
        invalid(&format!("the prompt has the token id {id}, and the model has only {vocabulary}"))
    } else {
        Ok(context.min(prompt.len().saturating_add(max_tokens)))
    }
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// Its id. With [`Finish::Stop`] it is the stop token.
    pub id: u32,
    /// Its log-probability under the model alone, if that was asked for.
    pub logprob: Option<f32>,
    /// The most likely tokens in its place with their log-probabilities, the likeliest first.
    pub alternatives: Vec<(u32, f32)>,
    /// Why the text ends with it, if it does.
    pub finish: Option<Finish>,
}

/// Why a text ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token came.
    Stop,
    /// It reached `max_tokens`, or the end of the context.
    Length,
}

/// A request's tokens, as they come. They end with one that has a `finish`, or with an error.
///
/// Dropping this cancels the request, and frees its part of the KV cache.
#[derive(Debug)]
pub struct Tokens {
    pub(super) receiver: UnboundedReceiver<Result<Token>>,
    pub(super) cached: Arc<AtomicUsize>,
    pub(super) engine: Option<UnboundedSender<Command>>,
}

impl Tokens {
    /// Blocks this thread for the next token. It is also a [`Stream`] of them.
    pub fn wait(&mut self) -> Option<Result<Token>> {
        tensor_platform::block_on(self.next(), None, "await the stream")
            .unwrap_or_else(|error| Some(Err(error)))
    }

    /// How many tokens of the prompt were in the cache already. It is known from the first token on.
    pub fn cached(&self) -> usize {
        self.cached.load(Relaxed)
    }
}

impl Stream for Tokens {
    type Item = Result<Token>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.receiver.poll_next_unpin(cx)
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        self.receiver.close();
        if let Some(engine) = &self.engine {
            // An engine that has ended has nothing to free.
            let _ = engine.unbounded_send(Command::Wake);
        }
    }
}
