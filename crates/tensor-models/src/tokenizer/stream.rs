//! Decoding: of all ids at once, and of one after another.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokenizers::{ModelWrapper, Tokenizer};

use super::settings::Settings;

/// No character takes this many tokens. Each held token is decoded again with the next, so a run of
/// stray bytes must not be held for ever.
const MAX_HELD_TOKENS: usize = 256;

/// The text of `ids`, without special tokens.
pub fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> Result<String> {
    tokenizer.decode(ids, true).map_err(|e| anyhow!("cannot decode the tokens: {e}"))
}

/// Whether transformers applies [`clean_up`]. For BPE, the usual setting is not enough.
pub fn cleans_up(settings: &Settings, tokenizer: &Tokenizer) -> bool {
    let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
    let insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    settings.is_on("clean_up_tokenization_spaces") && (!is_bpe || settings.is_on(insists))
}

/// Takes away the spaces before punctuation and English contractions.
pub fn clean_up(text: &str) -> String {
    let mut text = text.to_owned();
    for spaced in [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"] {
        text = text.replace(spaced, spaced.trim());
    }
    text
}

/// Gives the text of ids as soon as no later id can change it.
pub struct Stream {
    tokenizer: Arc<Tokenizer>,
    cleans_up: bool,
    /// The ids of the last piece, and then those that are held back. A decoder treats the first
    /// token in a way of its own, so new ones need some before them.
    ids: Vec<u32>,
    /// How many of them are of the last piece, and their text.
    shown: usize,
    shown_text: String,
}

impl Stream {
    /// One at the start of a text.
    pub fn new(tokenizer: Arc<Tokenizer>, cleans_up: bool) -> Self {
        Self { tokenizer, cleans_up, ids: Vec::new(), shown: 0, shown_text: String::new() }
    }

    /// Makes it one in the middle of a text, where a word's first token keeps its space.
    pub fn after_text(mut self) -> Result<Self> {
        self.ids = Vec::from_iter(self.tokenizer.token_to_id("a"));
        self.shown = self.ids.len();
        self.shown_text = decode(&self.tokenizer, &self.ids)?;
        Ok(self)
    }

    /// The text that `id` completes, which may be none.
    pub fn step(&mut self, id: u32) -> Result<String> {
        let added = self.tokenizer.get_added_vocabulary();
        let token = self.tokenizer.id_to_token(id).filter(|token| !added.is_special_token(token));
        let Some(token) = token else { return Ok(String::new()) };
        self.ids.push(id);
        // A run of byte tokens is decoded as one: a bad byte at its end replaces them all.
        if fallback_byte(&token).is_some() {
            return Ok(String::new());
        }
        let piece = self.held_text()?;
        // All that `clean_up` replaces starts with a space, and has at most three more characters.
        let may_lose_space = self.cleans_up && piece.chars().rev().take(3).any(|it| it == ' ');
        let may_change =
            piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) || may_lose_space;
        if may_change && self.ids.len() - self.shown < MAX_HELD_TOKENS {
            return Ok(String::new());
        }
        self.release(piece)
    }

    /// The text that is held back, for when no id follows.
    pub fn flush(&mut self) -> Result<String> {
        if self.ids.len() == self.shown {
            return Ok(String::new());
        }
        self.release(self.held_text()?)
    }

    fn held_text(&self) -> Result<String> {
        let text = decode(&self.tokenizer, &self.ids)?;
        Ok(text.strip_prefix(&self.shown_text).unwrap_or_default().into())
    }

    fn release(&mut self, piece: String) -> Result<String> {
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        self.shown_text = decode(&self.tokenizer, &self.ids)?;
        Ok(if self.cleans_up { clean_up(&piece) } else { piece })
    }

    /// The bytes that `id` stands for in the middle of a text, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let Some(token) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        if self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id) {
            return token.into_bytes();
        }
        let ids = Vec::from_iter(self.tokenizer.token_to_id("a").into_iter().chain([id]));
        let text = decode(&self.tokenizer, &ids).unwrap_or_default();
        let text = if ids.len() > 1 { text.strip_prefix('a').unwrap_or(&text) } else { &text };
        if !text.contains(char::REPLACEMENT_CHARACTER) {
            return text.into();
        }
        let bytes = fallback_byte(&token).map(|byte| vec![byte]);
        bytes
            .or_else(|| token.chars().map(byte_level_byte).collect())
            .unwrap_or_else(|| text.into())
    }
}

/// The byte of a token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|it| it.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The byte that a byte-level vocabulary writes as `letter`. A printable byte stands for itself,
/// and the others are numbered from U+0100.
fn byte_level_byte(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    match u8::try_from(letter) {
        Ok(byte) => is_printable(&byte).then_some(byte),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(letter as usize - 0x100),
    }
}
