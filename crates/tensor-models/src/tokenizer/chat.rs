//! A model's chat template, and what transformers gives it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokenizers::Tokenizer;

use super::jinja;
use super::messages::Chat;
use super::python::{Kind, Value};
use super::settings::Settings;
use crate::files;
use crate::hub::{DEFAULT_TEMPLATE, TEMPLATE};

/// A chat's messages. Deserialize it straight from their JSON text: a template may print a
/// message's keys in their order, which a `serde_json::Value` does not keep.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Conversation(Value);

impl Conversation {
    /// One turn of a user.
    pub fn of_prompt(prompt: &str) -> Result<Self> {
        let turn = Value::dict([("role", "user".into()), ("content", prompt.into())])?;
        Ok(Self(Value::seq(Kind::List, [turn])?))
    }

    /// As a template sees them: without `null` fields, and with reasoning under both usual names.
    fn messages(&self) -> Result<Value> {
        let messages = self.0.as_seq(Kind::List).filter(|it| !it.is_empty());
        let messages = messages.context("the messages must be a list of one or more")?;
        let normalize = |message: &Value| {
            let fields = message.as_dict().context("each message must be an object")?;
            let names = ["reasoning_content", "thinking", "reasoning"];
            let reasoning = names.iter().find_map(|name| message.get(name));
            let alias = |name: &str| reasoning.map(|it| (Value::from(name), it.clone()));
            let fields = fields.clone().into_iter().filter(|(_, it)| !matches!(it, Value::None));
            Value::dict(
                alias("thinking").into_iter().chain(fields).chain(alias("reasoning_content")),
            )
        };
        Value::try_seq(Kind::List, messages.iter().map(normalize))
    }
}

/// A chat template.
pub struct Template {
    /// None, if the model has templates for special uses only.
    source: Option<String>,
    /// The one for chats with tools, if that is another.
    tool_source: Option<String>,
    special_tokens: Vec<(String, Value)>,
    /// With `sanitize_control_tokens`, those that transformers spells out where a message has them.
    control_tokens: Vec<String>,
}

impl Template {
    /// The folder's template, if it has any. Files come before the settings.
    pub fn read(folder: &Path, settings: &Settings, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let paths = [DEFAULT_TEMPLATE, TEMPLATE];
        let path = paths.iter().map(|name| folder.join(name)).find(|path| path.exists());
        let source = match (path, settings.get("chat_template")) {
            (Some(path), _) => Some(files::text(&path)?),
            (None, Some(setting)) => default_template(setting).map(Into::into),
            (None, None) => return Ok(None),
        };
        let tool_path = folder.join(DEFAULT_TEMPLATE).with_file_name("tool_use.jinja");
        let tool_source = match settings.get("chat_template") {
            _ if tool_path.exists() => Some(files::text(&tool_path)?),
            setting => setting.and_then(|it| named_template(it, "tool_use")).map(Into::into),
        };
        let mut control_tokens = Vec::new();
        if settings.is_on("sanitize_control_tokens") {
            for token in tokenizer.get_added_tokens_decoder().into_values() {
                let is_listed =
                    settings.list("chat_control_tokens").contains(&(*token.content).into());
                let is_written = source.as_ref().is_some_and(|it| it.contains(&token.content));
                if token.special || is_listed || (is_written && !token.content.trim().is_empty()) {
                    control_tokens.push(token.content);
                }
            }
        }
        let named = settings.named.iter();
        let special_tokens = named.map(|(name, it)| (name.clone(), (*it.content).into())).collect();
        Ok(Some(Self { source, tool_source, special_tokens, control_tokens }))
    }

    /// The text of a conversation.
    pub fn render(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
    ) -> Result<String> {
        self.run(self.source(false)?, conversation, add_generation_prompt, Vec::new())
    }

    /// The text of `chat`, up to where the assistant's answer starts.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let source = self.source(!chat.tools.is_empty())?;
        self.run(source, &Conversation(chat.message_list()?), true, chat.variables()?)
    }

    /// The template for a chat with or without tools.
    pub fn source(&self, has_tools: bool) -> Result<&str> {
        let source = self.tool_source.as_deref().filter(|_| has_tools).or(self.source.as_deref());
        source.context("none of the model's chat templates is named \"default\"")
    }

    fn run(
        &self,
        source: &str,
        conversation: &Conversation,
        add_generation_prompt: bool,
        more_variables: Vec<(&str, Value)>,
    ) -> Result<String> {
        let messages = conversation.messages()?;
        if let Some(token) = self.control_tokens.iter().find(|token| mentions(&messages, token)) {
            bail!("a message holds {token}, and \"sanitize_control_tokens\" is not supported");
        }
        let mut variables = vec![
            ("messages", messages),
            ("add_generation_prompt", add_generation_prompt.into()),
            ("tools", Value::None),
            ("documents", Value::None),
        ];
        variables.extend(self.special_tokens.iter().map(|(name, it)| (name.as_str(), it.clone())));
        variables.extend(more_variables);
        let text = jinja::render(source, &variables).context("the model's chat template failed")?;
        ensure!(!text.is_empty(), "the model's chat template gave no text");
        Ok(text)
    }
}

/// The setting is one template, a dict of them by name, or a list of names and templates.
fn default_template(setting: &Value) -> Option<&str> {
    setting.as_str().or_else(|| named_template(setting, "default"))
}

fn named_template<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    let Some(list) = setting.as_seq(Kind::List) else { return setting.get(name)?.as_str() };
    list.iter().rfind(|it| it.get("name") == Some(&name.into()))?.get("template")?.as_str()
}

fn mentions(value: &Value, token: &str) -> bool {
    match value {
        Value::Seq(seq) => seq.items.iter().any(|item| mentions(item, token)),
        Value::Dict(dict) => {
            dict.entries.iter().any(|(key, item)| mentions(key, token) || mentions(item, token))
        }
        _ => value.as_str().is_some_and(|text| text.contains(token)),
    }
}
