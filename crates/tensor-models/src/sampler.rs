//! Samples each sequence's token on the device. Nothing here waits for a value, so steps can be
//! queued ahead.

mod rules;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tensor_core::{DType, Result, Tensor};

pub(crate) use self::rules::Rules;
use crate::generation_config::GenerationConfig;
use crate::layer::joined;

/// Keeps a division by a temperature, and a comparison with `top_p`, clear of `f32`'s zero.
const TINY: f64 = 1e-30;

/// How one row of logits becomes a token.
pub(crate) struct Sampler<'a> {
    pub settings: &'a GenerationConfig,
    pub rules: &'a Rules,
    /// The seed of its random numbers, and how many of them come before its first token's. So a
    /// sequence draws the same ones, whatever is in the batch with it.
    pub random: (u64, u64),
    /// How many alternatives are wanted beside its token's log-probability.
    pub logprobs: Option<usize>,
}

/// A chosen token, as it is read back.
pub(crate) struct Choice {
    /// None if the logits were no numbers.
    pub id: Option<u32>,
    pub logprob: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
}

pub(crate) type Choices = BoxFuture<'static, Result<Vec<Choice>>>;

/// Chooses a token for each row of `logits`. It gives their ids, which are always valid, for the
/// next step, and the read of them.
pub(crate) fn choose(logits: &Tensor, samplers: &[Sampler]) -> Result<(Tensor, Choices)> {
    let mut ids = Vec::new();
    let mut winners = Vec::new();
    let mut start = 0;
    for alike in samplers.chunk_by(Sampler::shares_ops_with) {
        let scores = scores(logits.narrow(0, start, alike.len())?, alike)?;
        let best = scores.argmax(1, true)?;
        winners.push(scores.gather(1, &best)?);
        ids.push(best);
        start += alike.len();
    }
    let ids = joined(ids, 0)?;
    // A NaN wins an argmax, so one look at the winner checks all of the logits.
    let is_finite = joined(winners, 0)?.abs()?.le(f32::MAX)?;
    let checked = ids.masked_fill(&is_finite.logical_not()?, -1)?;
    let choices = read(logits, &ids, checked, samplers)?;
    Ok((ids.squeeze(1)?, choices))
}

impl Sampler<'_> {
    fn shares_ops_with(&self, other: &Self) -> bool {
        let cutoffs = |it: &GenerationConfig| (it.top_k, it.top_p, it.min_p);
        let temperature = self.settings.temperature;
        !self.rules.are_active()
            && !other.rules.are_active()
            && temperature == other.settings.temperature
            && (temperature == 0.0 || cutoffs(self.settings) == cutoffs(other.settings))
    }

    fn uniform(&self, logits: &Tensor) -> Result<Tensor> {
        let (seed, first) = self.random;
        let vocabulary = logits.shape()[1];
        let drawn = first.wrapping_add(self.rules.chosen() as u64 * vocabulary as u64);
        Tensor::rand_from(seed, drawn, [1, vocabulary], &logits.device())
    }
}

/// What each row's token is the largest of, for samplers that share their ops.
fn scores(mut logits: Tensor, alike: &[Sampler]) -> Result<Tensor> {
    let Sampler { settings, rules, .. } = alike[0];
    if rules.are_active() {
        logits = rules.apply(settings, logits.squeeze(0)?)?.unsqueeze(0)?;
    }
    if settings.temperature > 0.0 {
        logits = truncate(logits, settings)?;
        // Adding Gumbel noise and taking the largest samples the softmax. The noise of a zero
        // would be infinite.
        let uniform = alike.iter().map(|it| it.uniform(&logits)).collect::<Result<_>>()?;
        let noise = joined(uniform, 0)?.maximum(TINY)?.log()?.neg()?.log()?;
        logits.sub_(&noise.mul(settings.temperature)?)?;
    }
    Ok(logits)
}

/// Leaves the tokens that `top_k`, then `top_p`, then `min_p` keep. Each sets a floor for logits.
fn truncate(logits: Tensor, settings: &GenerationConfig) -> Result<Tensor> {
    let &GenerationConfig { temperature, top_k, top_p, min_p, .. } = settings;
    let all = logits.shape()[1];
    let k = if top_k == 0 { all } else { top_k.min(all) };
    let mut floor = None;
    if k < all || top_p < 1.0 {
        let (mut top, _) = logits.topk(k, 1, true)?;
        if top_p < 1.0 {
            let probabilities =
                top.sub(&top.narrow(1, 0, 1)?)?.div(temperature.max(TINY))?.softmax(1)?;
            let cumulative = probabilities.cumsum(1)?.sub(&probabilities)?;
            top = top.masked_fill(&cumulative.ge(top_p.max(TINY))?, f32::INFINITY)?;
        }
        floor = Some(top.min_dim(1, true)?);
    }
    if min_p > 0.0 {
        let least = logits.max_dim(1, true)?.add(temperature * min_p.ln())?;
        floor = Some(match floor {
            Some(floor) => floor.maximum(&least)?,
            None => least,
        });
    }
    match floor {
        Some(floor) => logits.masked_fill(&logits.lt(&floor)?, f32::NEG_INFINITY),
        None => Ok(logits),
    }
}

/// Reads the `checked` ids, and the log-probabilities that are wanted. Those are the model's own,
/// before any penalty or temperature.
fn read(logits: &Tensor, ids: &Tensor, checked: Tensor, samplers: &[Sampler]) -> Result<Choices> {
    let wanted = Vec::from_iter(samplers.iter().map(|it| it.logprobs));
    let most = wanted.iter().copied().max().flatten().map(|most| most.min(logits.shape()[1]));
    let width = 1 + most.unwrap_or(0);
    let (ids_read, logprobs_read) = match most {
        None => (checked.to_vec_async::<i64>(), None),
        Some(_) => {
            let all = logits.log_softmax(1)?;
            let (top, top_ids) = all.topk(width - 1, 1, true)?;
            let logprobs = Tensor::cat(&[all.gather(1, ids)?, top], 1)?;
            let ids = Tensor::cat(&[checked, top_ids.to_dtype(DType::I64)?], 1)?;
            (ids.to_vec_async(), Some(logprobs.to_vec_async::<f32>()))
        }
    };
    let choices = async move {
        let ids = ids_read.await?;
        let logprobs = if let Some(read) = logprobs_read { read.await? } else { Vec::new() };
        let choice = |(row, wanted): (usize, &Option<usize>)| {
            let first = row * width;
            let others = first + 1..first + 1 + wanted.unwrap_or(0).min(width - 1);
            Choice {
                id: u32::try_from(ids[first]).ok(),
                logprob: wanted.map(|_| logprobs[first]),
                alternatives: others.map(|at| (ids[at] as u32, logprobs[at])).collect(),
            }
        };
        Ok(wanted.iter().enumerate().map(choice).collect())
    };
    Ok(choices.boxed())
}
