//! Decoding: of all ids at once, and of one after another.

use anyhow::{Result, anyhow};
use tokenizers::{ModelWrapper, Tokenizer};

use super::settings::Settings;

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
pub struct Stream<'a> {
    tokenizer: &'a Tokenizer,
    cleans_up: bool,
    /// The ids of the last piece, and then those that are held back. A decoder treats the first
    /// token in a way of its own, so new ones need some before them.
    ids: Vec<u32>,
    /// How many of them are of the last piece, and their text.
    shown: usize,
    shown_text: String,
}

impl<'a> Stream<'a> {
    /// One at the start of a text.
    pub fn new(tokenizer: &'a Tokenizer, cleans_up: bool) -> Self {
        Self { tokenizer, cleans_up, ids: Vec::new(), shown: 0, shown_text: String::new() }
    }

    /// The text that `id` completes, which may be none.
    pub fn step(&mut self, id: u32) -> Result<String> {
        let added = self.tokenizer.get_added_vocabulary();
        let token = self.tokenizer.id_to_token(id).filter(|token| !added.is_special_token(token));
        let Some(token) = token else { return Ok(String::new()) };
        self.ids.push(id);
        // A run of byte tokens is decoded as one: a bad byte at its end replaces them all.
        if token.len() == 6 && token.starts_with("<0x") && token.ends_with('>') {
            return Ok(String::new());
        }
        let text = decode(self.tokenizer, &self.ids)?;
        let piece = text.strip_prefix(&self.shown_text).unwrap_or_default();
        // All that `clean_up` replaces starts with a space, and has at most three more characters.
        let may_lose_space = self.cleans_up && piece.chars().rev().take(3).any(|it| it == ' ');
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) || may_lose_space {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        self.shown_text = decode(self.tokenizer, &self.ids)?;
        Ok(if self.cleans_up { clean_up(piece) } else { piece.into() })
    }
}
