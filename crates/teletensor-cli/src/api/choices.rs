//! A request's answer: all of its choices at once, or as a stream of events.

mod json;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde_json::{Value, json};
use teletensor::models::{Chunk, Completion};

use self::json::Choice;
use super::body::blocking;
use super::error::{Result, json_response};
use super::routes::now;
use crate::loader::Models;

/// A silent stream gets a comment this often, so that proxies keep it and a dead client is noticed.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Which of the two endpoints is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Chat,
    Text,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    Stream { with_usage: bool },
}

/// A chunk, with the index of its choice and the tokens of the prompt that were cached.
type Indexed = (usize, usize, teletensor::Result<Chunk>);

/// Dropping it cancels the choices that still run.
pub struct Answer {
    form: Form,
    delivery: Delivery,
    has_logprobs: bool,
    /// The fields that each event repeats.
    head: Value,
    running: SelectAll<BoxStream<'static, Indexed>>,
    choices: Vec<Choice>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    /// A server that drains keeps this model's session for as long as answers run on it.
    _models: Arc<Models>,
}

impl Answer {
    pub fn new(
        form: Form,
        model: String,
        delivery: Delivery,
        has_logprobs: bool,
        models: Arc<Models>,
    ) -> Self {
        let (prefix, object) = match (form, delivery) {
            (Form::Text, _) => ("cmpl", "text_completion"),
            (Form::Chat, Delivery::Whole) => ("chatcmpl", "chat.completion"),
            (Form::Chat, Delivery::Stream { .. }) => ("chatcmpl", "chat.completion.chunk"),
        };
        let id = format!("{prefix}-{:016x}", tensor_platform::random_seed());
        Self {
            form,
            delivery,
            has_logprobs,
            head: json!({ "id": id, "object": object, "created": now(), "model": model }),
            running: SelectAll::new(),
            choices: Vec::new(),
            prompt_tokens: 0,
            cached_tokens: 0,
            completion_tokens: 0,
            _models: models,
        }
    }

    /// Adds a choice, for whose prompt the usage counts `prompt_tokens`.
    pub fn add(&mut self, mut completion: Completion, prompt_tokens: usize) {
        let index = self.choices.len();
        self.choices.push(Choice::new(index, self.form, self.has_logprobs));
        self.prompt_tokens += prompt_tokens;
        let chunks = stream::poll_fn(move |context| {
            let chunk = completion.poll_next_unpin(context);
            let cached = completion.cached().min(prompt_tokens);
            chunk.map(|chunk| Some((index, cached, chunk?)))
        });
        self.running.push(chunks.boxed());
    }

    pub async fn respond(mut self) -> Result<Response> {
        if self.delivery == Delivery::Whole {
            while self.next_choice().await?.is_some() {}
            return blocking(move || {
                let choices = self.choices.iter_mut().map(Choice::whole).collect();
                Ok(json_response(self.envelope(choices, Some(self.usage())).to_string()))
            })
            .await;
        }
        let openings = self.choices.iter().filter_map(Choice::opening);
        let opening = String::from_iter(openings.map(|choice| self.event(choice)));
        let rest = stream::unfold(Some(self), |answer| async {
            let mut answer = answer?;
            let (events, is_last) = answer.next_events().await;
            Some((events, (!is_last).then_some(answer)))
        });
        let events = stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>);
        // The second keeps nginx from holding events back.
        let headers =
            [(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    /// Waits for a chunk, and gives the choice that it was added to. None when all have ended.
    async fn next_choice(&mut self) -> Result<Option<&mut Choice>> {
        let Some((index, cached, chunk)) = self.running.next().await else { return Ok(None) };
        let chunk = chunk?;
        self.completion_tokens += 1;
        if chunk.finish.is_some() {
            self.cached_tokens += cached;
        }
        self.choices[index].add(chunk);
        Ok(Some(&mut self.choices[index]))
    }

    /// The next text of the stream, and whether it is the last.
    async fn next_events(&mut self) -> (String, bool) {
        loop {
            let deltas = match tokio::time::timeout(KEEP_ALIVE, self.next_choice()).await {
                Ok(Ok(Some(choice))) => choice.take_deltas(),
                Ok(Ok(None)) => break,
                Ok(Err(error)) => return (data(&error.to_json()), true),
                Err(_) => return (": keep-alive\n\n".into(), false),
            };
            if !deltas.is_empty() {
                return (deltas.into_iter().map(|choice| self.event(choice)).collect(), false);
            }
        }
        let usage = self.streams_usage().then(|| self.envelope(Vec::new(), Some(self.usage())));
        (usage.as_ref().map(data).unwrap_or_default() + "data: [DONE]\n\n", true)
    }

    fn streams_usage(&self) -> bool {
        self.delivery == Delivery::Stream { with_usage: true }
    }

    fn event(&self, choice: Value) -> String {
        data(&self.envelope(vec![choice], self.streams_usage().then_some(Value::Null)))
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut envelope = self.head.clone();
        envelope["choices"] = choices.into();
        if let Some(usage) = usage {
            envelope["usage"] = usage;
        }
        envelope
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
        })
    }
}

fn data(json: &Value) -> String {
    format!("data: {json}\n\n")
}
