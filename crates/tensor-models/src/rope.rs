//! The rotary frequencies that a `config.json` calls for.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use tensor_nn::RotaryEmbedding;

use crate::fields::Fields;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// One for each pair that is rotated: for short texts, and then for long ones if those differ.
    pub frequencies: Vec<Vec<f32>>,
    /// A text of more tokens than this is long.
    pub long_after: Option<usize>,
    /// The checkpoint's tensors that divide the frequencies, in the same order.
    pub stored_divisors: &'static [&'static str],
    /// The context that its scaling is meant for, if it says so.
    pub context: Option<usize>,
    /// Whether neighbours are a pair, and not an element of each half.
    pub is_interleaved: bool,
    /// What the rotated queries and keys are multiplied by.
    pub attention_factor: f64,
}

/// The rotary parameters, with what the rest of the configuration adds to them.
struct Parameters {
    own: Fields,
    kind: String,
    base: f64,
    /// How many of a head's elements are rotated.
    size: usize,
    partial: f64,
    context: f64,
    /// The context that the model had before it was extended.
    original: f64,
}

impl Rope {
    /// That of a family which rotates whole heads.
    pub fn parse(json: &Fields, head_dim: usize, context: usize) -> Result<Self> {
        let (key, parameters) = Parameters::read(json, head_dim, context)?;
        let rope = || {
            // Without a scaling, these families rotate the whole head whatever the file says.
            let is_whole = parameters.kind == "default" || parameters.partial == 1.0;
            ensure!(is_whole, "partial_rotary_factor is not supported for this model type");
            parameters.rope()
        };
        rope().context(key)
    }

    /// Phi-3's, which may rotate only the start of a head, and whose only scaling is LongRoPE.
    pub fn parse_partial(json: &Fields, head_dim: usize, context: usize) -> Result<Self> {
        let (key, mut parameters) = Parameters::read(json, head_dim, context)?;
        let partial = parameters.partial;
        parameters.size = (head_dim as f64 * partial) as usize;
        ensure!(
            (2..=head_dim).contains(&parameters.size) && parameters.size.is_multiple_of(2),
            "a partial_rotary_factor of {partial} gives no whole pairs of a head of {head_dim}"
        );
        match parameters.kind.as_str() {
            "default" => parameters.rope(),
            // The last two are older names.
            "longrope" | "su" | "yarn" => parameters.longrope().context(key),
            other => bail!("{key}: the type {other:?} is not supported; longrope is"),
        }
    }

    pub fn pairs(&self) -> usize {
        self.frequencies[0].len()
    }
}

impl Parameters {
    /// Also gives the key that they are under.
    fn read(json: &Fields, head_dim: usize, context: usize) -> Result<(&'static str, Self)> {
        ensure!(head_dim.is_multiple_of(2), "heads of the odd size {head_dim} cannot be rotated");
        let key = if json.is_on("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let own: Fields = json.get(key)?.unwrap_or_default();
        ensure!(
            !own.iter().any(|(_, value)| value.is_object()),
            "{key}: parameters for each layer type are not supported for this model type"
        );
        let original = "original_max_position_embeddings";
        let partial = "partial_rotary_factor";
        let context = context as f64;
        let parameters = Self {
            kind: own.get("rope_type")?.or(own.get("type")?).unwrap_or("default".into()),
            base: own.get("rope_theta")?.or(json.get("rope_theta")?).unwrap_or(10_000.0),
            size: head_dim,
            partial: own.get(partial)?.or(json.get(partial)?).unwrap_or(1.0),
            original: json.get(original)?.or(own.get(original)?).unwrap_or(context),
            own,
            context,
        };
        Ok((key, parameters))
    }

    fn rope(&self) -> Result<Rope> {
        match self.kind.as_str() {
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

    /// Each pair has a factor for texts within the original context, and one for longer texts.
    fn longrope(&self) -> Result<Rope> {
        let plain = self.interpolated(1.0, |_, _| 0.0);
        let divided = |key| {
            let factors: Vec<f32> = self.own.require(key)?;
            let pairs = plain.pairs();
            ensure!(factors.len() == pairs, "{key} has {} numbers for {pairs}", factors.len());
            Ok(plain.frequencies[0].iter().zip(factors).map(|(it, by)| it / by).collect())
        };
        let factor: f64 = self.own.get("factor")?.unwrap_or(self.context / self.original);
        let implied = (1.0 + factor.max(1.0).log(self.original)).sqrt();
        Ok(Rope {
            frequencies: vec![divided("short_factor")?, divided("long_factor")?],
            long_after: Some(self.original as usize),
            attention_factor: self.own.get("attention_factor")?.unwrap_or(implied),
            ..plain
        })
    }

    /// Divides each pair's frequency by `factor`, to the degree from 0 to 1 that `ramp` gives for
    /// its index and frequency.
    fn interpolated(&self, factor: f64, ramp: impl Fn(f64, f64) -> f64) -> Rope {
        let interpolate = |(index, frequency): (usize, f32)| {
            let frequency = f64::from(frequency);
            let ramp = ramp(index as f64, frequency).clamp(0.0, 1.0);
            (frequency * (1.0 - ramp + ramp / factor)) as f32
        };
        let plain = RotaryEmbedding::frequencies(self.size, self.base);
        Rope {
            frequencies: vec![plain.into_iter().enumerate().map(interpolate).collect()],
            long_after: None,
            stored_divisors: &[],
            context: None,
            is_interleaved: false,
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
        let size = self.size as f64;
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
            context: Some((self.original * factor) as usize),
            ..self.interpolated(factor, |index, _| (index - first) / span)
        })
    }
}
