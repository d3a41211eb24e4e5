//! A language model with its tokenizer: from text to text.

use std::path::Path;

use tensor_core::{DType, Device, Error, Result};

use crate::decode::Generation;
use crate::error;
use crate::generation_config::GenerationConfig;
use crate::model::Model;
use crate::source::Source;
use crate::tokenizer::Tokenizer;

/// A Llama, Qwen2 or GPT-2 model on a device.
#[derive(Debug)]
pub struct LanguageModel {
    model: Model,
    tokenizer: Tokenizer,
    source: Source,
}

/// How a [`LanguageModel`] is loaded. By default its weights keep their stored dtype. Its
/// activations take that dtype too where the device has tensor cores for it, and are else `f32`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    activations: Option<DType>,
}

impl LoadOptions {
    /// The dtype of the activations and the KV cache: `f32`, `f16` or `bf16`. For the last two, the
    /// weights are converted to it.
    pub fn activations(mut self, dtype: DType) -> Self {
        self.activations = Some(dtype);
        self
    }
}

/// How a [`LanguageModel`] generates. The default is at most 256 tokens, each the most likely, in
/// answer to a user's turn.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: usize,
    temperature: f64,
    is_raw: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, is_raw: false }
    }
}

impl GenerateOptions {
    /// The most tokens to generate.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Above 0, tokens are sampled at this temperature, with the model's own top-k, top-p and
    /// min-p. [`Device::manual_seed`] makes that repeatable.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Continues the prompt as it is, without the model's chat template.
    pub fn raw(self) -> Self {
        Self { is_raw: true, ..self }
    }
}

impl LanguageModel {
    /// Loads a folder, a checkpoint that the device's server publishes, a hub id, or `ID@REVISION`.
    /// Each may be a model, or a LoRA adapter that names one.
    pub fn from_pretrained(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::from_pretrained_with(model, device, &LoadOptions::default())
    }

    /// As [`from_pretrained`](Self::from_pretrained), with `options`.
    pub fn from_pretrained_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &LoadOptions,
    ) -> Result<Self> {
        let load = || {
            let source =
                Source::find(&model.as_ref().to_string_lossy(), std::slice::from_ref(device))?;
            let checkpoint = source.checkpoint()?.with_activations(options.activations);
            let tokenizer = Tokenizer::read(source.folder())?;
            Ok(Self { model: checkpoint.load(device)?, tokenizer, source })
        };
        load().map_err(error::public)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The text that follows `prompt`, under the rules of the model's `generation_config.json`.
    pub fn generate(&self, prompt: &str, options: &GenerateOptions) -> Result<String> {
        self.stream(prompt, options, |_| ())
    }

    /// As [`generate`](Self::generate), and calls `on_text` with each piece of the text as it comes.
    pub fn stream(
        &self,
        prompt: &str,
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str),
    ) -> Result<String> {
        let &GenerateOptions { max_tokens, temperature, is_raw } = options;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::invalid(format!(
                "the temperature is {temperature}; give a number from 0 up"
            )));
        }
        let config = self.model.config();
        let settings = GenerationConfig::read(self.source.folder(), config, temperature > 0.0)
            .map_err(error::public)?;
        let prompt = self.tokenizer.encode_prompt(prompt, is_raw).map_err(error::public)?;
        let generation = Generation {
            prompt: &prompt,
            max_tokens,
            context: config.context,
            temperature,
            stop: &settings.stop,
        };
        generation.capacity(config).map_err(Error::invalid)?;
        let streamed = generation.stream(&self.model, &settings, &self.tokenizer, |piece| {
            on_text(piece);
            Ok(())
        });
        streamed.map(|(_, text)| text).map_err(error::public)
    }
}
