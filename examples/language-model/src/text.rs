//! Between text and token ids: the model's tokenizer and chat template.

mod chat;
mod class;
mod jinja;
mod python;
mod settings;
mod stream;
mod tokenizer;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use tokenizers::Tokenizer;

pub use self::chat::Conversation;
use self::chat::Template;
use self::class::Class;
use self::stream::{Stream, clean_up};

/// A model's tokenizer and chat template, as transformers reads them.
pub struct Text {
    tokenizer: Tokenizer,
    template: Option<Template>,
    /// Whether decoding takes away the spaces before punctuation.
    cleans_up: bool,
    /// Where Code Llama's tokenizer would cut a text in two, for the model to fill in the middle.
    fill_token: Option<String>,
    eos_token: Option<u32>,
}

impl Text {
    /// Reads them from a model folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let (tokenizer, settings) = tokenizer::read(folder)?;
        let eos_token = settings.token("eos_token").and_then(|it| tokenizer.token_to_id(it));
        let fill_token =
            settings.token("fill_token").filter(|_| settings.class == Class::CodeLlama);
        Ok(Self {
            template: Template::read(folder, &settings, &tokenizer)?,
            cleans_up: stream::cleans_up(&settings, &tokenizer),
            fill_token: fill_token.map(Into::into),
            tokenizer,
            eos_token,
        })
    }

    /// The tokenizer's EOS token, which ends a document.
    pub fn eos_token(&self) -> Option<u32> {
        self.eos_token
    }

    /// The ids of `prompt`: as a user's turn in the chat template, unless `raw` or there is none.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        let Some(template) = self.template.as_ref().filter(|_| !raw) else {
            return self.ids(prompt, true);
        };
        let chat = Conversation::of_prompt(prompt).and_then(|turn| template.render(&turn, true));
        let chat = chat.map_err(|e| anyhow!("{e:#}; mend the template, or skip it with --raw"))?;
        // A template writes the special tokens itself.
        self.encode_plain(&chat)
    }

    /// The ids of a text to train on, without a template or special tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    /// The ids of a whole conversation to train on, in the chat template.
    pub fn encode_conversation(&self, messages: &Conversation) -> Result<Vec<u32>> {
        self.encode_plain(&self.render(messages, false)?)
    }

    /// The text that the chat template makes of `messages`. With `add_generation_prompt`, it ends
    /// where the assistant's answer starts.
    pub fn render(&self, messages: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let template = self.template.as_ref().context("the model has no chat template")?;
        template.render(messages, add_generation_prompt)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        if let Some(token) = self.fill_token.as_ref().filter(|token| text.contains(*token)) {
            bail!("filling in the middle is not supported; take {token} out of the text");
        }
        let encoded = self.tokenizer.encode_fast(text, add_special_tokens);
        Ok(encoded.map_err(|e| anyhow!("cannot tokenize the text: {e}"))?.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let text = stream::decode(&self.tokenizer, ids)?;
        Ok(if self.cleans_up { clean_up(&text) } else { text })
    }

    /// Turns ids into text one at a time. What a later token could change is held back, so the
    /// pieces always add up to the start of what [`decode`](Self::decode) gives.
    pub fn stream(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = Stream::new(&self.tokenizer, self.cleans_up);
        move |id| stream.step(id)
    }
}
