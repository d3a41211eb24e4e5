//! A chat as a program builds it: messages, tools, and what else its template takes.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tensor_core::Error;

use super::python::{Kind, Value};

/// The messages so far, and the tools that the model may call in its next one.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// With any, calls in the answer are parsed into [`ToolCall`]s.
    pub tools: Vec<Tool>,
    variables: Vec<(String, Value)>,
}

/// One turn of a [`Chat`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// Its text.
    pub content: String,
    /// What the assistant thought before it answered.
    pub reasoning: String,
    /// The calls that the assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// Who spoke.
    pub name: Option<String>,
}

/// A function that a model may call. Parse it from OpenAI's JSON form:
/// `{"type": "function", "function": {"name": …, "description": …, "parameters": …}}`.
/// Its keys keep their order, since a template prints them.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Tool(Value);

/// A model's call of a [`Tool`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// Ties the call to the message with its result.
    pub id: String,
    /// The function's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl FromStr for Tool {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self, Error> {
        serde_json::from_str(json).map_err(|e| Error::invalid(format!("a tool is not JSON: {e}")))
    }
}

impl Message {
    /// A message of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// A system prompt.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// A model's turn.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of `call`.
    pub fn tool(call: &ToolCall, result: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call.id.clone()), ..Self::new("tool", result) }
    }

    /// Templates ask whether a key is there, so empty fields are left out.
    fn to_value(&self) -> Result<Value> {
        let mut fields = vec![("role", (*self.role).into()), ("content", (*self.content).into())];
        if !self.reasoning.is_empty() {
            fields.push(("reasoning_content", (*self.reasoning).into()));
        }
        if !self.tool_calls.is_empty() {
            let calls = self.tool_calls.iter().map(ToolCall::to_value);
            fields.push(("tool_calls", Value::try_seq(Kind::List, calls)?));
        }
        fields.extend(self.tool_call_id.as_deref().map(|id| ("tool_call_id", id.into())));
        fields.extend(self.name.as_deref().map(|name| ("name", name.into())));
        Value::dict(fields)
    }
}

impl ToolCall {
    /// Templates take the arguments as an object, and would quote their text once more.
    fn to_value(&self) -> Result<Value> {
        let text = if self.arguments.trim().is_empty() { "{}" } else { &self.arguments };
        let arguments = serde_json::from_str(text).with_context(|| {
            format!("the arguments of the call {:.64?} are not JSON", self.name)
        })?;
        let function = Value::dict([("name", (*self.name).into()), ("arguments", arguments)])?;
        Value::dict([
            ("id", (*self.id).into()),
            ("type", "function".into()),
            ("function", function),
        ])
    }
}

impl Chat {
    /// A chat of `messages`, without tools.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }

    /// Gives the chat template a variable, whose value is the JSON text `json`. Qwen3 answers
    /// without reasoning after `set_variable("enable_thinking", "false")`.
    pub fn set_variable(&mut self, name: &str, json: &str) -> Result<(), Error> {
        if ["messages", "tools", "add_generation_prompt"].contains(&name) {
            return Err(Error::invalid(format!("the template's variable {name} cannot be set")));
        }
        let value = serde_json::from_str(json)
            .map_err(|e| Error::invalid(format!("the value of {name} is not JSON: {e}")))?;
        self.variables.push((name.into(), value));
        Ok(())
    }

    pub(super) fn message_list(&self) -> Result<Value> {
        ensure!(!self.messages.is_empty(), "the chat has no message; give one or more");
        Value::try_seq(Kind::List, self.messages.iter().map(Message::to_value))
    }

    /// The template's variables besides the messages. Of two with one name, the later counts.
    pub(super) fn variables(&self) -> Result<Vec<(&str, Value)>> {
        let mut all = Vec::from_iter(self.variables.iter().map(|(name, it)| (&**name, it.clone())));
        if !self.tools.is_empty() {
            let tools = self.tools.iter().map(|tool| tool.0.clone());
            all.push(("tools", Value::seq(Kind::List, tools)?));
        }
        Ok(all)
    }
}
