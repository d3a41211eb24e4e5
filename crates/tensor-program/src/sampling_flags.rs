//! The flags that say how a language model's tokens are chosen.

use teletensor::models::GenerationConfig;

use crate::not_negative;

/// What is put in the place of a model's own generation config.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct SamplingFlags {
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T", value_parser = not_negative)]
    pub temperature: Option<f64>,
    /// Sample from the K most likely tokens; 0 for all [default: the model's, or 50]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the fewest tokens whose probabilities reach P [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f64>,
    /// Sample from the tokens with at least P times the top probability [default: the model's, or 0]
    #[arg(long, value_name = "P", value_parser = probability)]
    min_p: Option<f64>,
    /// Make the tokens that are in the text less likely; 1 for no penalty [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = penalty)]
    repetition_penalty: Option<f64>,
}

impl SamplingFlags {
    /// Puts what the flags say in the place of what the model says.
    pub fn override_config(&self, config: &mut GenerationConfig) {
        config.temperature = self.temperature.unwrap_or(config.temperature);
        config.top_k = self.top_k.unwrap_or(config.top_k);
        config.top_p = self.top_p.unwrap_or(config.top_p);
        config.min_p = self.min_p.unwrap_or(config.min_p);
        config.repetition_penalty = self.repetition_penalty.unwrap_or(config.repetition_penalty);
    }
}

/// The sampling flags of a program that answers one user, and is greedy unless one says otherwise.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct AnswerFlags {
    /// Sample with the model's generation config, in place of greedy decoding
    #[arg(long)]
    sample: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl AnswerFlags {
    /// Whether any flag asks for sampling.
    pub fn is_sampled(&self) -> bool {
        let SamplingFlags { temperature, top_k, top_p, min_p, .. } = self.sampling;
        match temperature {
            Some(temperature) => temperature > 0.0,
            None => self.sample || top_k.is_some() || top_p.or(min_p).is_some(),
        }
    }

    /// Puts what the flags say in the place of what the model says.
    pub fn override_config(&self, config: &mut GenerationConfig) {
        self.sampling.override_config(config);
        if !self.is_sampled() {
            config.temperature = 0.0;
        }
    }
}

fn probability(text: &str) -> Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|value| *value <= 1.0)
        .ok_or("give a number from 0 to 1, such as 0.9")
}

fn penalty(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|value| *value > 0.0).ok_or("give a number above 0, such as 1.1")
}
