//! Between text and token ids: the model's tokenizer and chat template.

mod build;
mod chat;
mod class;
mod jinja;
mod messages;
mod python;
mod sentencepiece;
mod settings;
mod stream;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use tensor_core::{Device, Error, Tensor};

pub use self::chat::Conversation;
use self::chat::Template;
use self::class::Class;
pub use self::messages::{Chat, Message, Tool, ToolCall};
use self::sentencepiece::SentencePiece;
pub(crate) use self::stream::Stream as Detokenizer;
use self::stream::clean_up;
use crate::error;

/// A model's tokenizer. It gives the ids that transformers' `AutoTokenizer` gives from the same files.
pub struct Tokenizer {
    tokenizer: Arc<tokenizers::Tokenizer>,
    template: Option<Template>,
    /// Whether decoding takes away the spaces before punctuation.
    cleans_up: bool,
    /// It stands in for the merges of a tokenizer that has scores.
    sentencepiece: Option<SentencePiece>,
    /// Where Code Llama's tokenizer would cut a text in two, for the model to fill in the middle.
    fill_token: Option<String>,
    eos_token: Option<u32>,
    pad_token: Option<u32>,
}

impl Tokenizer {
    /// The ids of `text`, with the special tokens that the model puts around one. It is never truncated.
    pub fn encode(&self, text: &str) -> tensor_core::Result<Vec<u32>> {
        self.ids(text, true).map_err(Error::invalid)
    }

    /// The ids of several texts as `u32`, padded on the right, and a `bool` mask that is false at the
    /// padding. Both are `[texts, longest]`. A model without a pad token is padded with id 0.
    pub fn encode_batch(
        &self,
        texts: &[impl AsRef<str>],
        device: &Device,
    ) -> tensor_core::Result<(Tensor, Tensor)> {
        let rows = texts.iter().map(|text| self.encode(text.as_ref()));
        let rows = rows.collect::<tensor_core::Result<Vec<_>>>()?;
        let Some(longest) = rows.iter().map(Vec::len).max() else {
            return Err(Error::invalid("there is no text to encode; give one or more"));
        };
        let shape = [rows.len(), longest];
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        for mut row in rows {
            mask.extend((0..longest).map(|position| position < row.len()));
            row.resize(longest, self.pad_token.unwrap_or(0));
            ids.extend(row);
        }
        Ok((Tensor::from_vec(ids, shape, device)?, Tensor::from_vec(mask, shape, device)?))
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> tensor_core::Result<String> {
        let text = stream::decode(&self.tokenizer, ids).map_err(error::public)?;
        Ok(if self.cleans_up { clean_up(&text) } else { text })
    }

    /// The id of a token such as `[CLS]`, if the vocabulary has it.
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// The bytes that a token stands for, which may be part of a character. Those of a special token
    /// are its name.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.detokenizer().token_bytes(id)
    }

    /// Whether the model has a chat template. One without only continues texts.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The text that the chat template makes of `chat`, up to where the assistant's answer starts.
    pub fn render_chat(&self, chat: &Chat) -> tensor_core::Result<String> {
        let text = self.template().and_then(|template| template.render_chat(chat));
        text.map_err(|error| Error::invalid(format_args!("{error:#}")))
    }
}

#[doc(hidden)]
impl Tokenizer {
    /// Reads it and the chat template from a model folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let (tokenizer, settings) = build::read(folder)?;
        let id_of = |name| settings.token(name).and_then(|token| tokenizer.token_to_id(token));
        let fill_token =
            settings.token("fill_token").filter(|_| settings.class == Class::CodeLlama);
        Ok(Self {
            template: Template::read(folder, &settings, &tokenizer)?,
            cleans_up: stream::cleans_up(&settings, &tokenizer),
            sentencepiece: settings.scores.as_deref().map(SentencePiece::new),
            fill_token: fill_token.map(Into::into),
            eos_token: id_of("eos_token"),
            pad_token: id_of("pad_token"),
            tokenizer: Arc::new(tokenizer),
        })
    }

    /// The EOS token, which ends a document.
    pub(crate) fn eos_token(&self) -> Option<u32> {
        self.eos_token
    }

    /// The ids of `prompt`: as a user's turn in the chat template, unless `raw` or there is none.
    pub fn encode_prompt(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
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
        self.template()?.render(messages, add_generation_prompt)
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().context("the model has no chat template")
    }

    /// The chat template that a chat with tools goes through.
    pub(crate) fn tool_template(&self) -> Option<&str> {
        self.template.as_ref()?.source(true).ok()
    }

    /// The id of `token`, if it is one that decoding leaves out.
    pub(crate) fn special_token(&self, token: &str) -> Option<u32> {
        let is_special = self.tokenizer.get_added_vocabulary().is_special_token(token);
        self.token_to_id(token).filter(|_| is_special)
    }

    /// The ids of `text`. Of one with far more than `limit`, they are those of a start of it that has
    /// more than `limit` too, so that refusing a huge text takes little time.
    pub fn encode_up_to(&self, text: &str, add_special: bool, limit: usize) -> Result<Vec<u32>> {
        // The cut may add a few tokens that the whole text does not have.
        let too_many = limit.saturating_add(64);
        let mut length = too_many.saturating_mul(6);
        loop {
            let ids = self.ids(&text[..text.floor_char_boundary(length)], add_special)?;
            if length >= text.len() || ids.len() > too_many {
                return Ok(ids);
            }
            length = length.saturating_mul(3);
        }
    }

    pub(crate) fn detokenizer(&self) -> Detokenizer {
        Detokenizer::new(self.tokenizer.clone(), self.cleans_up)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        if let Some(token) = self.fill_token.as_ref().filter(|token| text.contains(*token)) {
            bail!("filling in the middle is not supported; take {token} out of the text");
        }
        let encoded = match &self.sentencepiece {
            Some(pieces) => pieces.encode(&self.tokenizer, text, add_special_tokens),
            None => self.tokenizer.encode_fast(text, add_special_tokens),
        };
        Ok(encoded.map_err(|e| anyhow!("cannot tokenize the text: {e}"))?.get_ids().to_vec())
    }

    /// Turns ids into text one at a time. What a later token could change is held back, so the
    /// pieces always add up to the start of what [`decode`](Self::decode) gives.
    pub fn stream(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.detokenizer();
        move |id| stream.step(id)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.tokenizer.get_vocab_size(true))
    }
}
