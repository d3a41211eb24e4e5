//! The tokens of a GGUF file, and what llama.cpp makes of each.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::damaged;
use crate::fields::Fields;

/// llama.cpp ends an answer at these, and takes them for control tokens.
const END_TOKENS: [&str; 19] = [
    "</s>",
    "<EOT>",
    "<PAD>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<fim_pad>",
    "<reponame>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<｜end▁of▁sentence｜>",
    "[PAD]",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Algorithm {
    /// Byte-level BPE, by a list of merges.
    Bpe,
    /// BPE by the tokens' scores, with a token for each byte to fall back on.
    SentencePiece,
    WordPiece,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal,
    /// It is found in a text as it is, and decoding leaves it out.
    Control,
    /// It is found in a text as it is.
    UserDefined,
    /// It only pads the vocabulary to the size of the token table.
    Unused,
}

pub struct Vocabulary<'a> {
    pub algorithm: Algorithm,
    /// By id.
    pub tokens: Vec<(&'a str, Kind)>,
    metadata: &'a Fields,
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Fields) -> Result<Self> {
        let algorithm = match metadata.get::<String>("tokenizer.ggml.model")?.as_deref() {
            Some("gpt2") => Algorithm::Bpe,
            Some("llama") => Algorithm::SentencePiece,
            Some("bert") => Algorithm::WordPiece,
            None | Some("none" | "no_vocab") => {
                bail!("it has no tokenizer; convert the model again")
            }
            Some(other) => bail!(
                "its tokenizer, {:?}, is not supported; give the model as safetensors",
                format!("{other:.60}")
            ),
        };
        let texts = strings(metadata, "tokenizer.ggml.tokens")?;
        let types = per_token(metadata, "tokenizer.ggml.token_type", texts.len())?;
        let kind = |id: usize, text| match types.get(id).and_then(Value::as_i64) {
            // To Gemma and Qwen, `</s>` is a tag of HTML.
            _ if END_TOKENS.contains(&text) && text != "</s>" => Kind::Control,
            _ if text.is_empty() => Kind::Unused,
            Some(2 | 3) => Kind::Control,
            Some(4) => Kind::UserDefined,
            Some(5) => Kind::Unused,
            _ => Kind::Normal,
        };
        let tokens = texts.into_iter().enumerate().map(|(id, text)| (text, kind(id, text)));
        Ok(Self { algorithm, tokens: tokens.collect(), metadata })
    }

    /// The id of the special token that the file calls `name`, such as `bos` or `padding`.
    pub fn special(&self, name: &str) -> Option<usize> {
        let default = match (self.algorithm, name) {
            (Algorithm::SentencePiece, "unknown") | (Algorithm::WordPiece, "padding") => Some(0),
            (Algorithm::SentencePiece, "bos") => Some(1),
            (Algorithm::SentencePiece, "eos") => Some(2),
            (Algorithm::WordPiece, "unknown") => Some(100),
            (Algorithm::WordPiece, "bos") => Some(101),
            (Algorithm::WordPiece, "seperator") => Some(102),
            _ => None,
        };
        // As llama.cpp does, this passes over an id outside the vocabulary, which means "none".
        let is_token = |id: &usize| *id < self.tokens.len();
        let stated = self.metadata.get(&format!("tokenizer.ggml.{name}_token_id")).ok().flatten();
        stated.filter(is_token).or(default.filter(is_token))
    }

    /// The ids that end an answer.
    pub fn stop_tokens(&self) -> Vec<usize> {
        let mut ids =
            Vec::from_iter(["eos", "eot", "eom"].iter().filter_map(|it| self.special(it)));
        for (id, (text, kind)) in self.tokens.iter().enumerate() {
            if *kind == Kind::Control && END_TOKENS.contains(text) && !ids.contains(&id) {
                ids.push(id);
            }
        }
        ids
    }

    /// The score of each token, or none if the file has none.
    pub fn scores(&self) -> Result<Vec<f32>> {
        let scores = per_token(self.metadata, "tokenizer.ggml.scores", self.tokens.len())?;
        Ok(scores.iter().map(|it| it.as_f64().map_or(f32::MIN, |score| score as f32)).collect())
    }
}

/// A key's list of strings, which is too long to copy.
pub fn strings<'a>(metadata: &'a Fields, key: &str) -> Result<Vec<&'a str>> {
    let list = metadata.raw(key).and_then(Value::as_array);
    let strings = list.and_then(|list| list.iter().map(Value::as_str).collect());
    strings.with_context(|| damaged(format_args!("it has no list of strings as {key}")))
}

/// A key's value for each of `count` tokens, or none if there is no such key.
fn per_token<'a>(metadata: &'a Fields, key: &str, count: usize) -> Result<&'a [Value]> {
    let Some(list) = metadata.raw(key) else { return Ok(&[]) };
    let list = list.as_array().map_or(&[][..], Vec::as_slice);
    ensure!(
        list.len() >= count,
        damaged(format_args!("{key} has {} values for {count} tokens", list.len()))
    );
    Ok(list)
}
