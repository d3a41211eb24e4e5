//! The logits processors of one sequence: penalties, biases and bans.

use std::collections::BTreeMap;

use tensor_core::{DType, Device, Result, Tensor};

use crate::generation_config::GenerationConfig;

/// Sequences of one length whose last token may not follow the others.
struct BadWords {
    /// `[count, length - 1]`
    starts: Tensor,
    /// `[count]`
    ends: Tensor,
}

pub(crate) struct Rules {
    prompt_len: usize,
    /// How long the text is, with the tokens that are only queued.
    len: usize,
    /// The text's ids, if a rule looks back at them.
    text: Option<Tensor>,
    /// Ids that may not come while the text is shorter than a length.
    suppressed: Vec<(Tensor, usize)>,
    bad_words: Vec<BadWords>,
    /// Ids, and what is added to their logits.
    bias: Option<[Tensor; 2]>,
}

fn ids_on(device: &Device, ids: impl IntoIterator<Item = u32>) -> Result<Tensor> {
    let ids: Vec<i64> = ids.into_iter().map(i64::from).collect();
    Tensor::from_slice(&ids, [ids.len()], device)
}

impl Rules {
    /// For `text`, whose first `prompt_len` tokens are its prompt.
    pub fn new(
        settings: &GenerationConfig,
        text: &[u32],
        prompt_len: usize,
        vocabulary: usize,
        device: &Device,
    ) -> Result<Self> {
        let exists = |id: &u32| (*id as usize) < vocabulary;
        let mut by_length = BTreeMap::<_, Vec<_>>::new();
        for word in settings.bad_words.iter().filter(|word| word.iter().all(exists)) {
            by_length.entry(word.len()).or_default().extend_from_slice(word);
        }

        let always = by_length.remove(&1).unwrap_or_default();
        let shortest = settings
            .min_new_tokens
            .map_or(settings.min_length, |new| prompt_len.saturating_add(new));
        let mut suppressed = Vec::new();
        for (ids, until) in [
            (&always, usize::MAX),
            (&settings.begin_suppress_tokens, prompt_len + 1),
            (&settings.stop, shortest),
        ] {
            if until > text.len() && ids.iter().any(exists) {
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
        let mut bias = None;
        if !settings.logit_bias.is_empty() {
            let (ids, values): (Vec<u32>, Vec<f32>) = settings.logit_bias.iter().copied().unzip();
            bias =
                Some([ids_on(device, ids)?, Tensor::from_slice(&values, [values.len()], device)?]);
        }

        let looks_back = settings.repetition_penalty != 1.0
            || settings.presence_penalty != 0.0
            || settings.frequency_penalty != 0.0
            || settings.no_repeat_ngram_size > 0
            || !bad_words.is_empty();
        Ok(Self {
            prompt_len,
            len: text.len(),
            text: looks_back.then(|| ids_on(device, text.iter().copied())).transpose()?,
            suppressed,
            bad_words,
            bias,
        })
    }

    /// How many tokens have been chosen after the prompt.
    pub fn chosen(&self) -> usize {
        self.len - self.prompt_len
    }

    /// Whether [`apply`](Self::apply) has anything to do.
    pub fn are_active(&self) -> bool {
        self.text.is_some() || self.bias.is_some() || self.suppressed_now().next().is_some()
    }

    fn suppressed_now(&self) -> impl Iterator<Item = &Tensor> {
        self.suppressed.iter().filter(|(_, until)| self.len < *until).map(|(ids, _)| ids)
    }

    /// Changes the logits of the token that follows the text, `[vocabulary]`.
    pub fn apply(&self, settings: &GenerationConfig, mut logits: Tensor) -> Result<Tensor> {
        if let Some([ids, values]) = &self.bias {
            logits = logits.scatter_add(0, ids, values)?;
        }
        if let Some(text) = &self.text {
            logits = self.penalize(settings, logits, text)?;
        }
        for ids in self.suppressed_now() {
            logits = logits.masked_fill(&among(&logits, ids, None)?, f32::NEG_INFINITY)?;
        }
        Ok(logits)
    }

    /// Adds the id at `row` of `ids` to the text.
    pub fn push(&mut self, ids: &Tensor, row: usize) -> Result<()> {
        if let Some(text) = &mut self.text {
            *text = Tensor::cat(&[&*text, &ids.narrow(0, row, 1)?], 0)?;
        }
        self.len += 1;
        Ok(())
    }

    /// Applies the rules that depend on `text`, the ids so far.
    fn penalize(
        &self,
        settings: &GenerationConfig,
        mut logits: Tensor,
        text: &Tensor,
    ) -> Result<Tensor> {
        let penalty = settings.repetition_penalty;
        if penalty != 1.0 {
            let penalized =
                logits.lt(0.0)?.where_cond(&logits.mul(penalty)?, &logits.div(penalty)?)?;
            logits = among(&logits, text, None)?.where_cond(&penalized, &logits)?;
        }
        let &GenerationConfig { presence_penalty, frequency_penalty, .. } = settings;
        if (presence_penalty != 0.0 || frequency_penalty != 0.0) && self.len > self.prompt_len {
            let counts = count(&logits, &text.slice(0, self.prompt_len..)?, None)?;
            let presence = counts.minimum(1.0)?.mul(presence_penalty)?;
            logits = (logits - presence - counts.mul(frequency_penalty)?)?;
        }
        let size = settings.no_repeat_ngram_size;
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
}

/// For each of `logits`, how often its token is among `ids`, or among those of them that are `counted`.
fn count(logits: &Tensor, ids: &Tensor, counted: Option<&Tensor>) -> Result<Tensor> {
    let weights = match counted {
        Some(counted) => counted.to_dtype(DType::F32)?,
        None => Tensor::ones(ids.shape(), DType::F32, &ids.device())?,
    };
    logits.zeros_like()?.scatter_add(0, ids, &weights)
}

fn among(logits: &Tensor, ids: &Tensor, counted: Option<&Tensor>) -> Result<Tensor> {
    count(logits, ids, counted)?.gt(0.0)
}
