//! A language model with its tokenizer: from text to text, for many callers at once.

use std::path::Path;

use tensor_core::{Device, Error, Result};

use crate::decode::stream_text;
use crate::engine::{Engine, EngineStats, Refusal, Request, Tokens};
use crate::error;
use crate::generation_config::GenerationConfig;
use crate::load_options::LoadOptions;
use crate::source::Source;
use crate::split::Placement;
use crate::tokenizer::Tokenizer;

/// A language model on a device, or split over several.
///
/// Any number of threads may use it at once. Their requests are batched, and a prefix that one has
/// computed, such as the earlier turns of a chat, serves the others.
#[derive(Debug)]
pub struct LanguageModel {
    engine: Engine,
    tokenizer: Tokenizer,
    placements: Vec<Placement>,
    /// For greedy decoding and for sampling. A setting that is not implemented may matter to only one.
    settings: [Result<GenerationConfig>; 2],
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
    /// Loads a folder, a GGUF file, a checkpoint that the device's server publishes, a hub id,
    /// `ID@REVISION` or `ID:QUANT`. Each may be a model, or a LoRA adapter that names one.
    pub fn from_pretrained(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::from_pretrained_with(model, device, &LoadOptions::default())
    }

    /// As [`from_pretrained`](Self::from_pretrained), with `options`.
    pub fn from_pretrained_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &LoadOptions,
    ) -> Result<Self> {
        Self::from_pretrained_on(model, std::slice::from_ref(device), options)
    }

    /// As [`from_pretrained_with`](Self::from_pretrained_with), with the layers split over `devices`.
    pub fn from_pretrained_on(
        model: impl AsRef<Path>,
        devices: &[Device],
        options: &LoadOptions,
    ) -> Result<Self> {
        let load = || {
            anyhow::ensure!(!devices.is_empty(), Error::invalid("no device is given"));
            let source = Source::find(&model.as_ref().to_string_lossy(), devices)?;
            let checkpoint = source.checkpoint()?;
            let config = checkpoint.config();
            let encoder = "the model is an encoder, which gives embeddings and no text";
            anyhow::ensure!(!config.is_encoder(), Error::invalid(encoder));
            let limits = options.limits(config)?;
            let settings = [false, true].map(|is_sampled| {
                GenerationConfig::read(source.folder(), config, is_sampled).map_err(error::public)
            });
            if let [Err(error), Err(_)] = &settings {
                return Err(error.clone().into());
            }
            let tokenizer = Tokenizer::read(source.folder())?;
            let model = checkpoint.load_on(devices, options)?;
            let placements = model.placements();
            Ok(Self { engine: Engine::start(model, limits)?, tokenizer, placements, settings })
        };
        load().map_err(error::public)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens of a prompt and its answer.
    pub fn context(&self) -> usize {
        self.engine.limits.context
    }

    /// How many token ids it has.
    pub fn vocabulary(&self) -> usize {
        self.engine.model.config().vocabulary
    }

    /// Which device has which of its layers.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// What the model's `generation_config.json` says. Unless `is_sampled`, the temperature is 0.
    /// A setting there that would change the text, and is not implemented, is an error.
    pub fn generation_config(&self, is_sampled: bool) -> Result<GenerationConfig> {
        let settings = self.settings[usize::from(is_sampled)].clone()?;
        Ok(if is_sampled { settings } else { GenerationConfig { temperature: 0.0, ..settings } })
    }

    /// Starts a request, and returns at once.
    pub fn submit(&self, request: Request) -> Result<Tokens, Refusal> {
        self.engine.submit(request)
    }

    /// What it is doing, and has done.
    pub fn stats(&self) -> EngineStats {
        self.engine.stats()
    }

    /// Why it serves no more requests, if a device's session is lost. Connect and load it again.
    pub fn failure(&self) -> Option<Error> {
        self.engine.failure()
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
        let sampling =
            GenerationConfig { temperature, ..self.generation_config(temperature > 0.0)? };
        let stop = sampling.stop.clone();
        let prompt = self.tokenizer.encode_prompt(prompt, is_raw).map_err(error::public)?;
        let mut tokens =
            self.submit(Request { prompt, max_tokens, sampling, ..Request::default() })?;
        let show = |piece: &str| {
            on_text(piece);
            Ok(())
        };
        let streamed = stream_text(&self.tokenizer, &stop, show, |emit| {
            std::iter::from_fn(|| tokens.wait()).try_for_each(|token| emit(token?.id))
        });
        streamed.map(|((), text)| text).map_err(error::public)
    }
}
