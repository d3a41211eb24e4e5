//! One choice of an answer, in the JSON of either endpoint.

use serde_json::{Map, Value, json};
use teletensor::models::{Chunk, FinishReason, Logprob, Message};

use super::Form;

/// JSON has no infinity, and this is what OpenAI gives for an impossible token.
const LEAST_LOGPROB: f32 = -9999.0;

/// What a choice has gained since it was last sent.
pub struct Choice {
    index: usize,
    form: Form,
    has_logprobs: bool,
    message: Message,
    /// Each token, and the most likely ones at its place.
    logprobs: Vec<(Logprob, Vec<Logprob>)>,
    finish: Option<FinishReason>,
    sent_calls: usize,
    /// The characters of the tokens whose log-probabilities are sent.
    sent_characters: usize,
}

impl Choice {
    pub fn new(index: usize, form: Form, has_logprobs: bool) -> Self {
        Self {
            index,
            form,
            has_logprobs,
            message: Message::default(),
            logprobs: Vec::new(),
            finish: None,
            sent_calls: 0,
            sent_characters: 0,
        }
    }

    pub fn add(&mut self, chunk: Chunk) {
        self.message.append(&chunk);
        self.logprobs.extend(chunk.logprob.map(|token| (token, chunk.alternatives)));
        self.finish = chunk.finish;
    }

    /// All of it, for an answer that is not streamed.
    pub fn whole(&mut self) -> Value {
        let logprobs = self.take_logprobs();
        let mut message = self.take_message(false);
        if self.form == Form::Chat {
            message["role"] = "assistant".into();
            message["refusal"] = Value::Null;
            if message.get("content").is_none() {
                message["content"] = json!(message.get("tool_calls").is_none().then_some(""));
            }
        }
        self.wrap("message", message, logprobs, self.finish)
    }

    /// What a stream starts with.
    pub fn opening(&self) -> Option<Value> {
        let role = json!({ "role": "assistant", "content": "" });
        (self.form == Form::Chat).then(|| self.wrap("delta", role, Value::Null, None))
    }

    /// What there is to stream. As at OpenAI, a chat's last delta is empty.
    pub fn take_deltas(&mut self) -> Vec<Value> {
        let has_news = self.message != Message::default() || !self.logprobs.is_empty();
        let mut finish = self.finish;
        let mut deltas = Vec::new();
        if has_news {
            let logprobs = self.take_logprobs();
            let delta = self.take_message(true);
            let finish = finish.take_if(|_| self.form == Form::Text);
            deltas.push(self.wrap("delta", delta, logprobs, finish));
        }
        if finish.is_some() {
            let nothing = self.take_message(true);
            deltas.push(self.wrap("delta", nothing, Value::Null, finish));
        }
        deltas
    }

    fn wrap(
        &self,
        key: &str,
        content: Value,
        logprobs: Value,
        finish: Option<FinishReason>,
    ) -> Value {
        let finish = finish.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls => "tool_calls",
        });
        let mut choice = json!({ "index": self.index, "finish_reason": finish });
        choice[if self.form == Form::Chat { key } else { "text" }] = content;
        choice["logprobs"] = logprobs;
        choice
    }

    fn take_message(&mut self, is_delta: bool) -> Value {
        let Message { content, reasoning, tool_calls, .. } = std::mem::take(&mut self.message);
        if self.form == Form::Text {
            return content.into();
        }
        let mut message = json!({});
        for (key, text) in [("content", content), ("reasoning_content", reasoning)] {
            if !text.is_empty() {
                message[key] = text.into();
            }
        }
        let mut calls = Vec::new();
        for call in tool_calls {
            let function = json!({ "name": call.name, "arguments": call.arguments });
            let mut call = json!({ "id": call.id, "type": "function", "function": function });
            if is_delta {
                call["index"] = self.sent_calls.into();
            }
            self.sent_calls += 1;
            calls.push(call);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn take_logprobs(&mut self) -> Value {
        let tokens = std::mem::take(&mut self.logprobs);
        match self.form {
            _ if !self.has_logprobs => Value::Null,
            Form::Chat => chat_logprobs(&tokens),
            Form::Text => text_logprobs(&tokens, &mut self.sent_characters),
        }
    }
}

fn chat_logprobs(tokens: &[(Logprob, Vec<Logprob>)]) -> Value {
    let describe = |token: &Logprob| json!({ "token": name(token, ""), "logprob": finite(token), "bytes": token.bytes });
    let entries = tokens.iter().map(|(token, alternatives)| {
        let mut entry = describe(token);
        entry["top_logprobs"] = alternatives.iter().map(describe).collect();
        entry
    });
    json!({ "content": Value::from_iter(entries), "refusal": null })
}

fn text_logprobs(tokens: &[(Logprob, Vec<Logprob>)], offset: &mut usize) -> Value {
    const PREFIX: &str = "bytes:";
    let mut offsets = Vec::new();
    let mut tops = Vec::new();
    for (token, alternatives) in tokens {
        offsets.push(*offset);
        let starts_character = |byte: &&u8| !matches!(byte, 0x80..0xC0);
        *offset += token.bytes.iter().filter(starts_character).count();
        // Of two tokens with one text, the likelier is put in last.
        let top = [token].into_iter().chain(alternatives.iter().rev());
        tops.push(Map::from_iter(top.map(|it| (name(it, PREFIX), finite(it).into()))));
    }
    json!({
        "tokens": Value::from_iter(tokens.iter().map(|(token, _)| name(token, PREFIX))),
        "token_logprobs": Value::from_iter(tokens.iter().map(|(token, _)| finite(token))),
        "top_logprobs": tops,
        "text_offset": offsets,
    })
}

fn finite(token: &Logprob) -> f32 {
    token.logprob.max(LEAST_LOGPROB)
}

/// A token's text. That of a part of a character is `prefix`, and then each byte as `\xNN`.
fn name(token: &Logprob, prefix: &str) -> String {
    let escaped = token.bytes.iter().map(|byte| format!("\\x{byte:02x}"));
    let spell = |_| format!("{prefix}{}", String::from_iter(escaped));
    str::from_utf8(&token.bytes).map_or_else(spell, Into::into)
}
