//! A model's generation config: its stop tokens, and its logits processors.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tensor_core::Error;

use crate::config::Config;
use crate::fields::Fields;

/// How tokens are chosen, as a model's files say or a request does. The default changes no logit.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    /// The ids that end a text.
    pub stop: Vec<u32>,
    /// The sampling temperature; 0 is greedy.
    pub temperature: f64,
    /// Sampling keeps this many of the most likely tokens; 0 for all.
    pub top_k: usize,
    /// Sampling keeps the fewest tokens whose probabilities reach this.
    pub top_p: f64,
    /// Sampling keeps the tokens with at least this times the top probability.
    pub min_p: f64,
    /// Divides the positive logits of the tokens in the text so far, and multiplies the negative.
    pub repetition_penalty: f64,
    /// Is taken from the logit of each token that is in the answer so far.
    pub presence_penalty: f64,
    /// Is taken from it once for each time that the token is there.
    pub frequency_penalty: f64,
    /// Token ids, and what is added to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    pub(crate) no_repeat_ngram_size: usize,
    /// Sequences of ids whose last may not follow the others. None is empty.
    pub(crate) bad_words: Vec<Vec<u32>>,
    /// Ids that may not start the answer.
    pub(crate) begin_suppress_tokens: Vec<u32>,
    pub(crate) min_length: usize,
    /// It overrules `min_length`.
    pub(crate) min_new_tokens: Option<usize>,
    /// Without a cache, transformers has nothing that could forget for a window.
    pub(crate) use_cache: bool,
}

impl Default for GenerationConfig {
    fn default() -> Self {
        Self {
            stop: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            no_repeat_ngram_size: 0,
            bad_words: Vec::new(),
            begin_suppress_tokens: Vec::new(),
            min_length: 0,
            min_new_tokens: None,
            use_cache: true,
        }
    }
}

impl GenerationConfig {
    /// Reads `generation_config.json` in `folder`, or `config.json` if there is none. A setting that
    /// is not implemented is refused if it would change the text, which depends on `is_sampled`.
    #[doc(hidden)]
    pub fn read(folder: &Path, config: &Config, is_sampled: bool) -> Result<Self> {
        let own = folder.join("generation_config.json");
        let path = if own.exists() { own } else { folder.join("config.json") };
        let json = Fields::read(&path)?;
        let parse = || {
            let settings = Self::parse(&json)?;
            if let Some((key, value)) =
                json.iter().find(|(key, value)| settings.lacks(key, value, config, is_sampled))
            {
                anyhow::bail!(
                    "{key}: {:.40} is not supported; remove it to run without",
                    value.to_string()
                );
            }
            Ok(settings)
        };
        parse().with_context(|| path.display().to_string())
    }

    fn parse(json: &Fields) -> Result<Self> {
        // A negative id, which some files have for "none", matches no token.
        let ids = |key| {
            let ids = json.list::<i64>(key)?.into_iter().filter_map(|id| u32::try_from(id).ok());
            anyhow::Ok(Vec::from_iter(ids))
        };
        let within = |key, default: f64, most: f64| {
            let value = json.get(key)?.unwrap_or(default);
            ensure!(
                (0.0..=most).contains(&value),
                "{key} is {value}, and must be from 0 to {most}"
            );
            Ok(value)
        };
        let count = |key| anyhow::Ok(json.get::<i64>(key)?.map(|count| count.max(0) as usize));
        let stop = ids("eos_token_id")?;

        let mut bad_words: Vec<Vec<u32>> = json.get("bad_words_ids")?.unwrap_or_default();
        bad_words
            .retain(|word| !word.is_empty() && !matches!(word[..], [id] if stop.contains(&id)));
        bad_words.extend(ids("suppress_tokens")?.into_iter().map(|id| vec![id]));
        let repetition_penalty = within("repetition_penalty", 1.0, 1e6)?;
        ensure!(repetition_penalty > 0.0, "repetition_penalty is 0; 1 turns it off");
        Ok(Self {
            stop,
            temperature: within("temperature", 1.0, 1e6)?,
            top_k: count("top_k")?.unwrap_or(50),
            top_p: within("top_p", 1.0, 1e6)?,
            min_p: within("min_p", 0.0, 1.0)?,
            repetition_penalty,
            no_repeat_ngram_size: count("no_repeat_ngram_size")?.unwrap_or(0),
            bad_words,
            begin_suppress_tokens: ids("begin_suppress_tokens")?,
            min_length: count("min_length")?.unwrap_or(0),
            min_new_tokens: count("min_new_tokens")?,
            use_cache: json.get("use_cache")?.unwrap_or(true),
            ..Self::default()
        })
    }

    /// Refuses a setting that is out of range for a model of `vocabulary` tokens.
    pub(crate) fn check(&self, vocabulary: usize) -> tensor_core::Result<()> {
        let biases = self.logit_bias.iter().map(|(_, bias)| ("logit_bias", f64::from(*bias), -1e6));
        let numbers = [
            ("temperature", self.temperature, 0.0),
            ("top_p", self.top_p, 0.0),
            ("min_p", self.min_p, 0.0),
            ("repetition_penalty", self.repetition_penalty, 1e-6),
            ("presence_penalty", self.presence_penalty, -1e6),
            ("frequency_penalty", self.frequency_penalty, -1e6),
        ];
        for (name, value, least) in numbers.into_iter().chain(biases) {
            let most = if name == "min_p" { 1.0 } else { 1e6 };
            if !(least..=most).contains(&value) {
                let message =
                    format!("the {name} is {value}; give a number from {least} to {most}");
                return Err(Error::invalid(message));
            }
        }
        match self.logit_bias.iter().find(|(id, _)| *id as usize >= vocabulary) {
            Some((id, _)) => Err(Error::invalid(format!(
                "logit_bias has the token id {id}, and the model has only {vocabulary}"
            ))),
            None => Ok(()),
        }
    }

    /// Whether transformers would write another text for this key, by means that are not here.
    fn lacks(&self, key: &str, value: &Value, config: &Config, is_sampled: bool) -> bool {
        let is_not = |neutral: f64| value.as_f64() != Some(neutral);
        // These change at which token such a window starts to hold.
        let cache_forgets = config.only_cache_forgets();
        match key {
            _ if value.is_null() || *value == false => false,
            "num_beams"
            | "num_return_sequences"
            | "guidance_scale"
            | "encoder_repetition_penalty" => is_not(1.0),
            "encoder_no_repeat_ngram_size" => is_not(0.0),
            "penalty_alpha" => !is_sampled && self.top_k > 1 && is_not(0.0),
            "typical_p" => is_sampled && is_not(1.0),
            "epsilon_cutoff" | "eta_cutoff" => is_sampled && is_not(0.0),
            "top_h" => is_sampled,
            "cache_implementation" => {
                *value == "quantized"
                    || (cache_forgets && value.as_str().is_some_and(|it| it.contains("static")))
            }
            "prefill_chunk_size" => cache_forgets,
            "constraints"
            | "dola_layers"
            | "exponential_decay_length_penalty"
            | "force_words_ids"
            | "forced_bos_token_id"
            | "forced_eos_token_id"
            | "max_time"
            | "sequence_bias"
            | "stop_strings"
            | "token_healing"
            | "watermarking_config" => true,
            _ => false,
        }
    }
}
