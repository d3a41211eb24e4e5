//! Attention.

use smallvec::SmallVec;
use tensor_ir::{AttentionParams, Meta, Op};

use super::Decomposed;
use super::cache::Sequences;
use crate::autodiff::{Backward, pullback};
use crate::{DType, Result, Tensor};

/// Which keys each query sees in [`Tensor::attention`], and how they are scored. By default it
/// sees all.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionOptions<'a> {
    causal: bool,
    position: Option<&'a Tensor>,
    window: Option<usize>,
    block_table: Option<&'a Tensor>,
    mask: Option<&'a Tensor>,
    scale: Option<f64>,
    softcap: Option<f64>,
}

impl<'a> AttentionOptions<'a> {
    /// Query `i` sees keys 0 to `i`.
    pub fn causal(mut self) -> Self {
        self.causal = true;
        self
    }

    /// Query `i` sees keys 0 to `position + i`, where `position` holds one integer, or one for each
    /// sequence. Later keys never reach the result, so keys and values can be whole caches. A
    /// position that is negative, or puts a query past the last key, poisons the result.
    pub fn causal_from(mut self, position: &'a Tensor) -> Self {
        self.position = Some(position);
        self.causal()
    }

    /// A sliding window: attention is causal, and a query sees only the last `len` keys, its own
    /// included.
    pub fn window(mut self, len: usize) -> Self {
        self.window = Some(len);
        self.causal()
    }

    /// Keys and values are paged caches, `[blocks, heads, block length, size]`, and the integers
    /// `[batch, blocks of a sequence]` list each sequence's blocks in order. An entry that names no
    /// block poisons the result, so fill a short sequence's row with any block, such as 0.
    pub fn block_table(mut self, table: &'a Tensor) -> Self {
        self.block_table = Some(table);
        self
    }

    /// What [`block_table`](Self::block_table) has set.
    #[doc(hidden)]
    pub fn table(&self) -> Option<&'a Tensor> {
        self.block_table
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`. A `bool` one is true for the keys
    /// that take part; a float one is added to the scores.
    pub fn mask(mut self, mask: &'a Tensor) -> Self {
        self.mask = Some(mask);
        self
    }

    /// What the scores are multiplied by. The default is `1 / sqrt(size)`.
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`, before the mask, as Gemma 2 does.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.softcap = Some(cap);
        self
    }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, all as `[batch, heads, length, size]`.
    ///
    /// With fewer key heads than query heads, each serves a group of neighbouring query heads.
    /// Keys and values may be `f16` or `bf16` where the queries are `f32`. A query that sees no key
    /// gives zeros. [`cache_write_`](Self::cache_write_) shows a step of decoding.
    pub fn attention(&self, keys: &Self, values: &Self, options: AttentionOptions) -> Result<Self> {
        let AttentionOptions { causal, position, window, block_table, mask, scale, softcap } =
            options;
        let size = self.shape().last().map_or(1, |size| *size.max(&1));
        let params = AttentionParams {
            scale: scale.unwrap_or_else(|| (size as f64).sqrt().recip()),
            softcap,
            causal,
            window,
            masked: mask.is_some(),
            positioned: position.is_some(),
            paged: block_table.is_some(),
            precision: self.0.client().precision(),
        };
        let rest: SmallVec<[_; 5]> =
            [keys, values].into_iter().chain(mask).chain(position).chain(block_table).collect();
        self.apply(Op::Attention { params }, &rest)
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    Ok(Some(match *op {
        Op::Attention { params } => vec![attention(&params, inputs, out)?],
        Op::AttentionGrad { params } => {
            let mut inputs = inputs.to_vec();
            let gradient = inputs.remove(3);
            let gradients = pullback(&Op::Attention { params }, &inputs, &[true; 3], &gradient)?;
            gradients.into_iter().flatten().collect()
        }
        _ => return Ok(None),
    }))
}

fn attention(params: &AttentionParams, inputs: &[Tensor], out: &Meta) -> Result<Tensor> {
    let [mask, position, table] = params.optional(&inputs[3..]);
    let q = inputs[0].clone().upcast()?;
    let (batch, heads, queries) = (q.shape()[0], q.shape()[1], q.shape()[2]);
    let sequences = Sequences::new(inputs[1].shape(), queries, position, table)?;
    let keys = sequences.capacity;
    if keys == 0 || inputs[2].numel() == 0 {
        return sequences.poisoning(Tensor::zeros(&*out.shape, out.dtype, &q.device())?);
    }
    let mut k = sequences.gather(&inputs[1])?;
    let mut v = sequences.gather(&inputs[2])?;
    let hidden = params.causal.then(|| hidden(params, &q, &sequences)).transpose()?;
    if let Some(hidden) = &hidden
        && (params.positioned || keys > queries)
    {
        // A cache may hold NaN where no query looks, and a weight of zero would not stop that.
        let unseen = hidden.all_dim(-2, true)?.t()?;
        k = k.masked_fill(&unseen, 0)?;
        v = v.masked_fill(&unseen, 0)?;
    }

    // The queries of the heads that share a key head are the rows of one matmul.
    let key_heads = k.shape()[1];
    let grouped_matmul = |a: Tensor, b: &Tensor| {
        let rows = a.reshape([batch, key_heads, heads / key_heads * queries, b.shape()[2]])?;
        rows.matmul_with(b, params.precision)?.reshape([batch, heads, queries, b.shape()[3]])
    };
    let mut scores = grouped_matmul(q.mul(params.scale)?, &k.t()?)?;
    if let Some(cap) = params.softcap {
        scores = scores.div(cap)?.tanh()?.mul(cap)?;
    }
    if let Some(mask) = mask {
        scores = match mask.dtype() {
            DType::Bool => scores.masked_fill(&mask.logical_not()?, f64::NEG_INFINITY),
            _ => scores + mask.clone().upcast(),
        }?;
    }
    if let Some(hidden) = hidden {
        scores = scores.masked_fill(&hidden, f64::NEG_INFINITY)?;
    }
    let weights = if params.masked || (params.window.is_some() && queries > keys) {
        let sees_none = scores.detach().max_dim(-1, true)?.eq(f64::NEG_INFINITY)?;
        scores.masked_fill(&sees_none, 0)?.softmax(-1)?.masked_fill(&sees_none, 0)?
    } else {
        scores.softmax(-1)?
    };
    grouped_matmul(weights, &v)
}

/// Which keys causal attention hides from each query. It broadcasts to the scores.
fn hidden(params: &AttentionParams, q: &Tensor, sequences: &Sequences) -> Result<Tensor> {
    let queries = q.shape()[2];
    let mut own = q.iota(queries)?.unsqueeze(1)?;
    if let Some(positions) = &sequences.positions {
        own = own.add(&positions.reshape([-1, 1, 1, 1])?)?;
    }
    let keys = q.iota(sequences.capacity)?;
    let later = keys.gt(&own)?;
    // A longer window hides nothing, and might not be an `i64`.
    match params.window.filter(|window| *window < queries.max(sequences.capacity)) {
        Some(window) => later.logical_or(&keys.le(&own.sub(window)?)?),
        None => Ok(later),
    }
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let &Op::Attention { params } = op else { return Ok(None) };
    let op = Op::AttentionGrad { params };
    let has_kernel = y.0.client().channel().info()?.capabilities().runs(op.spec(), y.dtype());
    // That op gives no gradient of the mask.
    if !has_kernel || inputs[3..].iter().any(|input| input.requires_grad()) {
        return Ok(None);
    }
    let kept: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
    Ok(Some(Box::new(move |mut given| {
        let mut found = Vec::new();
        if let Some(gradient) = given.pop().flatten() {
            let rest: Vec<_> = kept[1..3].iter().chain([&gradient]).chain(&kept[3..]).collect();
            found = kept[0].apply_many(op, &rest)?;
        }
        let mut found = found.into_iter();
        Ok(kept.iter().map(|_| found.next()).collect())
    })))
}
