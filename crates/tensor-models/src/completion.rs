//! From a request's tokens to its text: detokenizing, stop strings, reasoning and tool calls.

mod parser;
mod prompt;
mod stop;
mod tools;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};
use tensor_core::{Error, Result};

use self::parser::{Parser, Parts};
pub use self::prompt::Prompt;
use self::stop::StopStrings;
use crate::tokenizer::Detokenizer;
use crate::{
    Finish, GenerationConfig, LanguageModel, Message, Refusal, Request, Token, Tokens, ToolCall,
    error,
};

/// How a [`Prompt`] is completed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionOptions {
    /// How tokens are chosen, and which end the text.
    pub sampling: GenerationConfig,
    /// The most tokens to generate. The default is all that fit in the context.
    pub max_tokens: usize,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
    /// Gives each token's log-probability, and those of this many of the most likely.
    pub logprobs: Option<usize>,
    /// The text ends before the first of these. Reasoning and tool calls are not searched for them.
    pub stop: Vec<String>,
    /// If false, the answer ends with its first tool call. The default is true.
    pub parallel_tool_calls: bool,
}

impl CompletionOptions {
    /// The defaults, with `sampling` from [`LanguageModel::generation_config`].
    pub fn new(sampling: GenerationConfig) -> Self {
        Self {
            sampling,
            max_tokens: usize::MAX,
            seed: None,
            logprobs: None,
            stop: Vec::new(),
            parallel_tool_calls: true,
        }
    }
}

/// What one token adds to an answer. Text that a later token could change comes with that one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// The token's id.
    pub id: u32,
    /// More of the text.
    pub text: String,
    /// More of what a chat's answer has between `<think>` and `</think>`.
    pub reasoning: String,
    /// The calls that are complete with this token.
    pub tool_calls: Vec<ToolCall>,
    /// The token's log-probability, if that was asked for. A stop token has none.
    pub logprob: Option<Logprob>,
    /// The most likely tokens at its place, best first.
    pub alternatives: Vec<Logprob>,
    /// On the last chunk, why it is the last.
    pub finish: Option<FinishReason>,
}

/// A token and its log-probability.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub id: u32,
    /// What it stands for, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// Why an answer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// At a stop token or a stop string.
    Stop,
    /// At `max_tokens`, or at the end of the context.
    Length,
    /// The model waits for the results of its tool calls.
    ToolCalls,
}

/// An answer as it is generated: a [`Stream`] of one [`Chunk`] for each token. Dropping it cancels
/// the request.
pub struct Completion {
    /// None once the answer has ended, so that a stop string frees the KV cache at once.
    tokens: Option<Tokens>,
    detokenizer: Detokenizer,
    stop: StopStrings,
    parser: Option<Parser>,
    /// The special tokens that the parser has to see, with their text.
    markers: Vec<(u32, &'static str)>,
    parallel_tool_calls: bool,
    has_called: bool,
    cached: usize,
}

impl LanguageModel {
    /// Starts to complete `prompt`, beside any other requests.
    pub fn complete(
        &self,
        prompt: &Prompt,
        options: &CompletionOptions,
    ) -> Result<Completion, Refusal> {
        let tokenizer = self.tokenizer();
        let parser = prompt.parser.clone();
        let mut detokenizer = tokenizer.detokenizer();
        if parser.is_none() {
            detokenizer =
                detokenizer.after_text().map_err(|e| Refusal::Invalid(Error::invalid(e)))?;
        }
        let markers = parser.iter().flat_map(Parser::markers);
        let markers = markers.filter_map(|it| Some((tokenizer.special_token(it)?, it))).collect();
        let tokens = self.submit(Request {
            prompt: prompt.ids().to_vec(),
            max_tokens: options.max_tokens,
            sampling: options.sampling.clone(),
            seed: options.seed,
            logprobs: options.logprobs,
        })?;
        Ok(Completion {
            tokens: Some(tokens),
            detokenizer,
            stop: StopStrings::new(&options.stop),
            parser,
            markers,
            parallel_tool_calls: options.parallel_tool_calls,
            has_called: false,
            cached: 0,
        })
    }
}

impl Completion {
    /// Blocks until the next chunk. None after the last, and after an error.
    pub fn wait(&mut self) -> Option<Result<Chunk>> {
        tensor_platform::block_on(self.next(), None, "await the stream")
            .unwrap_or_else(|error| Some(Err(error)))
    }

    /// Blocks until the end, and gives the rest of the answer as the assistant's message.
    pub fn into_message(mut self) -> Result<Message> {
        let mut message = Message::assistant("");
        while let Some(chunk) = self.wait() {
            message.append(&chunk?);
        }
        Ok(message)
    }

    /// How many of the prompt's tokens came from the prefix cache. It is known with the first chunk.
    pub fn cached(&self) -> usize {
        self.cached
    }

    fn chunk(&mut self, token: Token) -> anyhow::Result<Chunk> {
        let is_stop_token = matches!(token.finish, Some(Finish::Stop));
        let mut piece = match self.markers.iter().find(|(id, _)| *id == token.id) {
            _ if is_stop_token => String::new(),
            Some((_, marker)) => self.detokenizer.flush()? + marker,
            None => self.detokenizer.step(token.id)?,
        };
        if token.finish.is_some() {
            piece += &self.detokenizer.flush()?;
        }
        let Parts { reasoning, text, mut tool_calls } = match &mut self.parser {
            Some(parser) => parser.push(&piece, token.finish.is_some()),
            None => Parts { text: piece, ..Parts::default() },
        };
        self.has_called |= !tool_calls.is_empty();
        let (mut text, has_stop_string) = self.stop.push(&text);
        let has_stopped = is_stop_token || has_stop_string;
        let finish = if self.has_called && !self.parallel_tool_calls {
            tool_calls.truncate(1);
            Some(FinishReason::ToolCalls)
        } else if has_stopped {
            Some(if self.has_called { FinishReason::ToolCalls } else { FinishReason::Stop })
        } else {
            token.finish.map(|_| FinishReason::Length)
        };
        if finish.is_some() {
            text += &self.stop.flush();
        }
        let describe =
            |(id, logprob)| Logprob { id, bytes: self.detokenizer.token_bytes(id), logprob };
        let logprob = token.logprob.filter(|_| !is_stop_token).map(|it| describe((token.id, it)));
        let alternatives = token.alternatives.into_iter().map(describe).collect();
        Ok(Chunk { id: token.id, text, reasoning, tool_calls, logprob, alternatives, finish })
    }
}

impl Stream for Completion {
    type Item = Result<Chunk>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Some(tokens) = &mut self.tokens else { return Poll::Ready(None) };
        let token = ready!(tokens.poll_next_unpin(context));
        self.cached = tokens.cached();
        let chunk = token.map(|token| self.chunk(token?).map_err(error::public));
        if !matches!(chunk, Some(Ok(Chunk { finish: None, .. }))) {
            self.tokens = None;
        }
        Poll::Ready(chunk)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("has_ended", &self.tokens.is_none()).finish()
    }
}

impl Message {
    /// Adds a chunk of an answer to the message that collects it.
    pub fn append(&mut self, chunk: &Chunk) {
        self.content += &chunk.text;
        self.reasoning += &chunk.reasoning;
        self.tool_calls.extend_from_slice(&chunk.tool_calls);
    }
}
