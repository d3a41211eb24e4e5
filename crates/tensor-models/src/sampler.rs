//! Samples each token on the device. Nothing here reads a value back, so steps can be queued ahead.

use std::collections::BTreeMap;

use tensor_core::{DType, Device, Result, Tensor};

use crate::decode::Generation;
use crate::generation_config::GenerationConfig;

/// Keeps a division by a temperature, and a comparison with `top_p`, clear of `f32`'s zero.
const TINY: f64 = 1e-30;

/// A chosen token, `[1]`.
pub(crate) struct Choice {
    /// Always a valid id, which the next step takes.
    pub id: Tensor,
    /// The same, but negative if the logits were no numbers.
    pub checked: Tensor,
}

/// Sequences of one length whose last token may not follow the others.
struct BadWords {
    /// `[count, length - 1]`
    starts: Tensor,
    /// `[count]`
    ends: Tensor,
}

pub(crate) struct Sampler<'a> {
    settings: &'a GenerationConfig,
    temperature: f64,
    /// How long the text is, with the tokens that are only queued.
    len: usize,
    /// The text's ids, with room for the rest, if a rule looks back at them.
    text: Option<Tensor>,
    /// Ids that may not come while the text is shorter than a length.
    suppressed: Vec<(Tensor, usize)>,
    bad_words: Vec<BadWords>,
    invalid: Tensor,
}

fn ids_on(device: &Device, ids: impl IntoIterator<Item = u32>) -> Result<Tensor> {
    let ids: Vec<i64> = ids.into_iter().map(i64::from).collect();
    Tensor::from_slice(&ids, [ids.len()], device)
}

impl<'a> Sampler<'a> {
    /// For a text that grows to at most `capacity` tokens.
    pub fn new(
        generation: &Generation,
        settings: &'a GenerationConfig,
        vocabulary: usize,
        capacity: usize,
        device: &Device,
    ) -> Result<Self> {
        let len = generation.prompt.len();
        let exists = |id: &u32| (*id as usize) < vocabulary;
        let mut by_length = BTreeMap::<_, Vec<_>>::new();
        for word in settings.bad_words.iter().filter(|word| word.iter().all(exists)) {
            by_length.entry(word.len()).or_default().extend_from_slice(word);
        }

        let always = by_length.remove(&1).unwrap_or_default();
        let shortest =
            settings.min_new_tokens.map_or(settings.min_length, |new| len.saturating_add(new));
        let mut suppressed = Vec::new();
        for (ids, until) in [
            (&always[..], usize::MAX),
            (&settings.begin_suppress_tokens, len + 1),
            (generation.stop, shortest),
        ] {
            if until > len && ids.iter().any(exists) {
                suppressed.push((ids_on(device, ids.iter().copied().filter(exists))?, until));
            }
        }
        let mut bad_words = Vec::new();
        for (length, ids) in by_length {
            let words = ids_on(device, ids)?.reshape([-1, length as isize])?;
            bad_words.push(BadWords {
                starts: words.narrow(1, 0, length - 1)?,
                ends: words.select(1, -1)?,
            });
        }

        let looks_back = settings.repetition_penalty != 1.0
            || settings.no_repeat_ngram_size > 0
            || !bad_words.is_empty();
        let text = generation.prompt.iter().copied().chain(std::iter::repeat(0)).take(capacity);
        Ok(Self {
            settings,
            temperature: generation.temperature,
            len,
            text: looks_back.then(|| ids_on(device, text)).transpose()?,
            suppressed,
            bad_words,
            invalid: Tensor::full([1], -1, DType::I64, device)?,
        })
    }

    /// The token that follows the text, from its logits, `[vocabulary]`.
    pub fn choose(&mut self, mut logits: Tensor) -> Result<Choice> {
        if let Some(text) = &self.text {
            logits = self.penalize(logits, &text.narrow(0, 0, self.len)?)?;
        }
        for (ids, _) in self.suppressed.iter().filter(|(_, until)| self.len < *until) {
            logits = logits.masked_fill(&among(&logits, ids, None)?, f32::NEG_INFINITY)?;
        }
        if self.temperature > 0.0 {
            logits = self.truncate(logits)?;
            // Adding Gumbel noise and taking the largest samples the softmax. The noise of a
            // zero would be infinite.
            let uniform =
                Tensor::rand(logits.shape(), DType::F32, &logits.device())?.maximum(TINY)?;
            logits.sub_(&uniform.log()?.neg()?.log()?.mul(self.temperature)?)?;
        }
        // A NaN wins an argmax, so one look at the winner checks all of the logits.
        let id = logits.argmax(0, true)?;
        let is_finite = logits.gather(0, &id)?.abs()?.le(f32::MAX)?;
        if let Some(text) = &mut self.text {
            text.slice_assign_([self.len], &id)?;
        }
        self.len += 1;
        Ok(Choice { checked: is_finite.where_cond(&id, &self.invalid)?, id })
    }

    /// Applies the rules that depend on `text`, the ids so far.
    fn penalize(&self, mut logits: Tensor, text: &Tensor) -> Result<Tensor> {
        let penalty = self.settings.repetition_penalty;
        if penalty != 1.0 {
            let penalized =
                logits.lt(0.0)?.where_cond(&logits.mul(penalty)?, &logits.div(penalty)?)?;
            logits = among(&logits, text, None)?.where_cond(&penalized, &logits)?;
        }
        let size = self.settings.no_repeat_ngram_size;
        if (1..=self.len).contains(&size) {
            // Each earlier n-gram that starts as the text ends bans its last token.
            let count = self.len - size + 1;
            let mut matches = Tensor::ones([count], DType::Bool, &text.device())?;
            for at in 0..size - 1 {
                let same = text.narrow(0, at, count)?.eq(&text.narrow(0, count + at, 1)?)?;
                matches = matches.logical_and(&same)?;
            }
            let repeats = among(&logits, &text.narrow(0, size - 1, count)?, Some(&matches))?;
            logits = logits.masked_fill(&repeats, f32::NEG_INFINITY)?;
        }
        for BadWords { starts, ends } in
            self.bad_words.iter().filter(|words| words.starts.shape()[1] < self.len)
        {
            let length = starts.shape()[1];
            let matches =
                starts.eq(&text.narrow(0, self.len - length, length)?)?.all_dim(1, false)?;
            logits =
                logits.masked_fill(&among(&logits, ends, Some(&matches))?, f32::NEG_INFINITY)?;
        }
        Ok(logits)
    }

    /// Leaves the tokens that `top_k`, then `top_p`, then `min_p` keep. Each sets a floor for logits.
    fn truncate(&self, logits: Tensor) -> Result<Tensor> {
        let &GenerationConfig { top_k, top_p, min_p, .. } = self.settings;
        let all = logits.numel();
        let k = if top_k == 0 { all } else { top_k.min(all) };
        let mut floor = None;
        if k < all || top_p < 1.0 {
            let (mut top, _) = logits.topk(k, 0, true)?;
            if top_p < 1.0 {
                let probabilities =
                    top.sub(&top.narrow(0, 0, 1)?)?.div(self.temperature.max(TINY))?.softmax(0)?;
                let cumulative = probabilities.cumsum(0)?.sub(&probabilities)?;
                top = top.masked_fill(&cumulative.ge(top_p.max(TINY))?, f32::INFINITY)?;
            }
            floor = Some(top.min()?);
        }
        if min_p > 0.0 {
            let least = logits.max()?.add(self.temperature * min_p.ln())?;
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
}

/// For each of `logits`, whether its token is among `ids`, or among those of them that are `counted`.
fn among(logits: &Tensor, ids: &Tensor, counted: Option<&Tensor>) -> Result<Tensor> {
    let weights = match counted {
        Some(counted) => counted.to_dtype(DType::F32)?,
        None => Tensor::ones(ids.shape(), DType::F32, &ids.device())?,
    };
    logits.zeros_like()?.scatter_add(0, ids, &weights)?.gt(0.0)
}
