//! Between text and token ids: the model's tokenizer, chat template and stop tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use crate::files;

/// A model's tokenizer, chat template and stop tokens.
pub struct Text {
    tokenizer: Tokenizer,
    template: Option<String>,
    /// `bos_token` and its like, which templates use.
    special: Map<String, Value>,
    stop: Vec<u32>,
}

impl Text {
    /// Reads them from a model folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let damaged = |e| anyhow!("{} is damaged: {e}", path.display());
        let mut tokenizer: Tokenizer = files::text(&path)?.parse().map_err(damaged)?;
        // A prompt that is too long is refused, and never silently cut.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;

        let settings: Map<String, Value> =
            files::optional_json(&folder.join("tokenizer_config.json"))?;
        let token = |(name, value): (&String, &Value)| {
            let text = value
                .as_str()
                .or(value["content"].as_str())
                .filter(|_| name.ends_with("_token"))?;
            Some((name.clone(), text.into()))
        };
        let special: Map<String, Value> = settings.iter().filter_map(token).collect();

        let template = match (folder.join("chat_template.jinja"), settings.get("chat_template")) {
            (file, _) if file.exists() => Some(files::text(&file)?),
            (_, Some(Value::Array(named))) => named
                .iter()
                .find(|it| it["name"] == "default")
                .and_then(|it| it["template"].as_str())
                .map(Into::into),
            (_, single) => single.and_then(Value::as_str).map(Into::into),
        };

        let mut stop = Vec::from_iter(
            special.get("eos_token").and_then(|it| tokenizer.token_to_id(it.as_str()?)),
        );
        for name in ["generation_config.json", "config.json"] {
            let json: Value = files::optional_json(&folder.join(name))?;
            let ids = json["eos_token_id"]
                .as_array()
                .map_or(std::slice::from_ref(&json["eos_token_id"]), Vec::as_slice);
            stop.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        Ok(Self { tokenizer, template, special, stop })
    }

    /// The ids that end a text.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop
    }

    /// The ids of `prompt`: as a user's turn in the chat template, unless `raw` or there is none.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        let turn = [json!({ "role": "user", "content": prompt })];
        let chat = self.template.as_deref().filter(|_| !raw).map(|it| self.chat(it, &turn, true));
        let chat = chat.transpose().context("the model's chat template failed; --raw skips it")?;
        // A template writes the special tokens itself.
        let encoded = self.tokenizer.encode(chat.as_deref().unwrap_or(prompt), chat.is_none());
        Ok(encoded.map_err(|e| anyhow!("cannot tokenize the prompt: {e}"))?.get_ids().to_vec())
    }

    /// The ids of a text to train on, without a template or special tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.tokenizer.encode_fast(text, false);
        Ok(encoded.map_err(|e| anyhow!("cannot tokenize the text: {e}"))?.get_ids().to_vec())
    }

    /// The ids of a whole conversation to train on, in the chat template.
    pub fn encode_conversation(&self, messages: &[Value]) -> Result<Vec<u32>> {
        let template = self.template.as_deref().context("the model has no chat template")?;
        let chat = self.chat(template, messages, false);
        self.encode_plain(&chat.context("the model's chat template failed")?)
    }

    fn chat(
        &self,
        template: &str,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String, minijinja::Error> {
        let refuse = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", move |why: String| Err::<(), _>(refuse(why)));
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|e| refuse(e.to_string()))
        });
        let mut variables = self.special.clone();
        variables.insert("messages".into(), messages.into());
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        variables.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        jinja.render_str(&template.replace("\r\n", "\n"), variables)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(|e| anyhow!("cannot decode the tokens: {e}"))
    }

    /// Turns ids into text one at a time. A character that spans tokens comes with its last.
    pub fn stream(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |id| {
            Ok(stream
                .step(id)
                .map_err(|e| anyhow!("cannot decode token {id}: {e}"))?
                .unwrap_or_default())
        }
    }
}
