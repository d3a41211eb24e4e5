//! The attention layer.

use tensor_core::{AttentionOptions, DType, Device, Error, Result, Tensor};

use crate::{KvCache, Linear, Members, Module};

/// Unlike PyTorch's, it takes the batch first, has four separate projections, and a `bool` mask is
/// true for the keys that take part. It is [`Tensor::attention`] between those projections.
///
/// ```
/// # use tensor_core::{AttentionOptions, DType, Device, Result, Tensor};
/// # use tensor_nn::MultiheadAttention;
/// # fn decode(x: &Tensor, encoded: &Tensor, beams: &Tensor, device: &Device) -> Result<()> {
/// let attention = MultiheadAttention::new(384, 6, device)?;
/// let cross = MultiheadAttention::new(384, 6, device)?.without_key_bias();
/// let mut cache = attention.new_cache(1, 448, DType::F32)?;
/// let context = cross.project_context(encoded)?;
/// let mut position = Tensor::zeros([1], DType::I32, device)?;
///
/// // Each step:
/// let y = attention.forward_cached(x, &mut cache, &position, AttentionOptions::default())?;
/// let y = cross.forward_cross(&y, &context, AttentionOptions::default())?;
/// position.add_(x.size(1)?)?;
/// cache.reorder(beams)?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    names: [&'static str; 4],
    heads: usize,
    key_heads: usize,
    head_size: usize,
}

impl MultiheadAttention {
    /// A layer with random weights, whose `heads` divide `size` among them.
    pub fn new(size: usize, heads: usize, device: &Device) -> Result<Self> {
        let linear = || Linear::new(size, size, device);
        Self::from_projections([linear()?, linear()?, linear()?, linear()?], heads)
    }

    /// A layer of these query, key, value and output projections. Keys and values may take inputs
    /// of another size than queries, and may have fewer heads, for grouped-query attention.
    pub fn from_projections([query, key, value, out]: [Linear; 4], heads: usize) -> Result<Self> {
        let [size, key_size, value_size] =
            [&query, &key, &value].map(|projection| projection.weight().value().shape()[0]);
        if size == 0 || !size.is_multiple_of(heads) {
            return Err(Error::invalid(format!(
                "attention: {heads} heads do not divide the size {size}"
            )));
        }
        let head_size = size / heads;
        let key_heads = key_size / head_size;
        let is_grouped = key_size.is_multiple_of(head_size) && heads.is_multiple_of(key_heads);
        if !is_grouped || value_size != key_size {
            return Err(Error::invalid(format!(
                "attention: keys of {key_size} and values of {value_size} must both be heads of \
                 {head_size}, in a number that divides {heads}"
            )));
        }
        let names = ["query", "key", "value", "out"];
        Ok(Self { query, key, value, out, names, heads, key_heads, head_size })
    }

    /// Names the projections as a checkpoint does, such as `["q_proj", "k_proj", "v_proj",
    /// "out_proj"]`. The default is `["query", "key", "value", "out"]`.
    pub fn with_names(self, names: [&'static str; 4]) -> Self {
        Self { names, ..self }
    }

    /// The same layer with no bias in its key projection, as Whisper's.
    pub fn without_key_bias(self) -> Self {
        Self { key: self.key.without_bias(), ..self }
    }

    /// Lets `x` attend to `context`, which may be `x` itself. Both are `[batch, length, size]`.
    pub fn forward(
        &self,
        x: &Tensor,
        context: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let queries = self.queries(x)?;
        let [keys, values] = self.keys_and_values(context)?;
        self.output(&queries.attention(&keys, &values, options)?)
    }

    /// An empty cache for [`forward_cached`](Self::forward_cached), with room for `capacity` tokens
    /// of each of `batch` sequences.
    pub fn new_cache(&self, batch: usize, capacity: usize, dtype: DType) -> Result<KvCache> {
        let device = self.key.weight().value().device();
        KvCache::new([batch, self.key_heads, capacity, self.head_size], dtype, &device)
    }

    /// Causal self-attention of the tokens `x`, which follow the first `position` in `cache` and
    /// are written there. A mask spans the cache's whole capacity. See [`KvCache::attend`].
    pub fn forward_cached(
        &self,
        x: &Tensor,
        cache: &mut KvCache,
        position: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let queries = self.queries(x)?;
        let [keys, values] = self.keys_and_values(x)?;
        self.output(&cache.attend([&queries, &keys, &values], position, options)?)
    }

    /// The keys and values of `context`, computed once for [`forward_cross`](Self::forward_cross).
    pub fn project_context(&self, context: &Tensor) -> Result<KvCache> {
        let [keys, values] = self.keys_and_values(context)?;
        KvCache::from_tensors(keys.contiguous()?, values.contiguous()?)
    }

    /// Lets `x` attend to a projected `context`. A context of one sequence serves a batch of any
    /// size, so beams share it without a copy.
    pub fn forward_cross(
        &self,
        x: &Tensor,
        context: &KvCache,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let queries = self.queries(x)?;
        let shared = |it: &Tensor| match *it.shape() {
            [1, heads, length, size] => it.expand([x.shape()[0], heads, length, size]),
            _ => Ok(it.clone()),
        };
        let keys = shared(context.keys())?;
        let values = shared(context.values())?;
        self.output(&queries.attention(&keys, &values, options)?)
    }

    fn queries(&self, x: &Tensor) -> Result<Tensor> {
        self.project(&self.query, self.heads, x)
    }

    fn keys_and_values(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let keys = self.project(&self.key, self.key_heads, x)?;
        Ok([keys, self.project(&self.value, self.key_heads, x)?])
    }

    /// Takes `[batch, length, size]` to `[batch, heads, length, head_size]`.
    fn project(&self, projection: &Linear, heads: usize, x: &Tensor) -> Result<Tensor> {
        let &[batch, length, _] = x.shape() else {
            return Err(Error::invalid(format!("attention: {x:?} is not [batch, length, size]")));
        };
        projection.forward(x)?.reshape([batch, length, heads, self.head_size])?.transpose(1, 2)
    }

    fn output(&self, heads: &Tensor) -> Result<Tensor> {
        self.out.forward(&heads.transpose(1, 2)?.flatten(2, 3)?)
    }
}

impl Module for MultiheadAttention {
    fn members(&self) -> Members {
        let [query, key, value, out] = self.names;
        Members::default()
            .module(query, &self.query)
            .module(key, &self.key)
            .module(value, &self.value)
            .module(out, &self.out)
    }
}
