//! The rotary frequencies that a `config.json` calls for.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use tensor_nn::RotaryEmbedding;

use crate::fields::Fields;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    /// What the rotated queries and keys are multiplied by.
    pub attention_factor: f64,
}

/// The rotary parameters, with what the rest of the configuration adds to them.
struct Parameters {
    own: Fields,
    base: f64,
    head_dim: usize,
    context: f64,
    /// The context that the model had before it was extended.
    original: f64,
}

impl Rope {
    pub fn parse(json: &Fields, head_dim: usize, context: usize) -> Result<Self> {
        ensure!(head_dim.is_multiple_of(2), "heads of the odd size {head_dim} cannot be rotated");
        let key = if json.is_on("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let own: Fields = json.get(key)?.unwrap_or_default();
        let original = "original_max_position_embeddings";
        let context = context as f64;
        let parameters = Parameters {
            base: own.get("rope_theta")?.or(json.get("rope_theta")?).unwrap_or(10_000.0),
            original: json.get(original)?.or(own.get(original)?).unwrap_or(context),
            own,
            head_dim,
            context,
        };
        parameters.rope(json.get("partial_rotary_factor")?).context(key)
    }
}

impl Parameters {
    fn rope(&self, partial: Option<f64>) -> Result<Rope> {
        ensure!(
            !self.own.iter().any(|(_, value)| value.is_object()),
            "parameters for each layer type are not supported"
        );
        let kind: Option<String> = self.own.get("rope_type")?.or(self.own.get("type")?);
        let kind = kind.as_deref().unwrap_or("default");
        // Without a scaling, these families rotate the whole head whatever the file says.
        let partial = self.own.get("partial_rotary_factor")?.or(partial).unwrap_or(1.0);
        ensure!(kind == "default" || partial == 1.0, "partial_rotary_factor is not supported");
        match kind {
            // Dynamic scaling starts only past the context, which no text here passes.
            "default" | "dynamic" => Ok(self.interpolated(1.0, |_, _| 0.0)),
            "linear" => Ok(self.interpolated(self.own.require("factor")?, |_, _| 1.0)),
            "llama3" => self.llama3(),
            "yarn" => self.yarn(),
            other => {
                bail!("the type {other:?} is not supported; linear, dynamic, llama3 and yarn are")
            }
        }
    }

    /// Divides each pair's frequency by `factor`, to the degree from 0 to 1 that `ramp` gives for
    /// its index and frequency.
    fn interpolated(&self, factor: f64, ramp: impl Fn(f64, f64) -> f64) -> Rope {
        let interpolate = |(index, frequency): (usize, f32)| {
            let frequency = f64::from(frequency);
            let ramp = ramp(index as f64, frequency).clamp(0.0, 1.0);
            (frequency * (1.0 - ramp + ramp / factor)) as f32
        };
        let plain = RotaryEmbedding::frequencies(self.head_dim, self.base);
        Rope {
            frequencies: plain.into_iter().enumerate().map(interpolate).collect(),
            attention_factor: 1.0,
        }
    }

    /// Wavelengths that are short beside the original context are kept, long ones are scaled by
    /// the factor, and those between are interpolated.
    fn llama3(&self) -> Result<Rope> {
        let low: f64 = self.own.require("low_freq_factor")?;
        let high: f64 = self.own.require("high_freq_factor")?;
        let ramp = |_, frequency| (high - self.original * frequency / TAU) / (high - low);
        Ok(self.interpolated(self.own.require("factor")?, ramp))
    }

    /// As `llama3`, but the ramp is linear in the pair's index, and attention is scaled.
    fn yarn(&self) -> Result<Rope> {
        let nonzero = |key| anyhow::Ok(self.own.get::<f64>(key)?.filter(|value| *value != 0.0));
        let factor: f64 = self.own.get("factor")?.unwrap_or(self.context / self.original);
        let size = self.head_dim as f64;
        let pair_with =
            |rotations: f64| size / 2.0 * (self.original / (rotations * TAU)).log(self.base);
        let mut first = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
        if !self.own.has("truncate") || self.own.is_on("truncate") {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(size - 1.0);
        let span = if first == last { 0.001 } else { last - first };

        let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(weight), Some(for_all)) => mscale(weight) / mscale(for_all),
            _ => mscale(1.0),
        };
        Ok(Rope {
            attention_factor: self.own.get("attention_factor")?.unwrap_or(implied),
            ..self.interpolated(factor, |index, _| (index - first) / span)
        })
    }
}
