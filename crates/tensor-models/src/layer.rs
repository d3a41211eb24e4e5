//! One transformer layer, of any family.

use tensor_core::{AttentionOptions, DType, Result, Tensor};
use tensor_nn::Parameter;

use crate::config::{Config, Experts, NormPlacement};
use crate::kv_cache::LayerCache;
use crate::rotary::Angles;
use crate::step::Inputs;
use crate::weight::Weight;

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub out: Linear,
    pub attention_out_norm: Norm,
    pub mlp_norm: Norm,
    pub mlp: Mlp,
    pub mlp_out_norm: Norm,
    pub scale: f64,
    /// Whether the model's sliding window applies to it.
    pub is_sliding: bool,
    pub is_last: bool,
}

#[derive(Debug)]
pub(crate) struct Linear {
    /// Their outputs lie side by side. There are several where a file has them in several formats.
    pub weights: Vec<Weight>,
    pub bias: Option<Parameter>,
}

#[derive(Debug)]
pub(crate) enum Norm {
    None,
    Rms { weight: Parameter, eps: f64 },
    RmsPlusOne { weight: Parameter, eps: f64 },
    Layer { weight: Parameter, bias: Option<Parameter>, eps: f64 },
}

#[derive(Debug)]
pub(crate) enum Mlp {
    Dense {
        up: Linear,
        down: Linear,
    },
    Experts {
        experts: Experts,
        router: Weight,
        /// The gate, up and down.
        matrices: Box<[Weight; 3]>,
    },
}

/// `pieces` side by side along `dim`.
pub(crate) fn joined(mut pieces: Vec<Tensor>, dim: isize) -> Result<Tensor> {
    if pieces.len() == 1 { Ok(pieces.remove(0)) } else { Tensor::cat(&pieces, dim) }
}

impl Layer {
    /// Takes `[batch, tokens, hidden]` through the layer. With a `cache`, the model's last layer
    /// gives only each sequence's last token.
    pub fn forward(
        &self,
        config: &Config,
        mut x: Tensor,
        inputs: &Inputs,
        angles: Option<&Angles>,
        cache: Option<&mut LayerCache>,
    ) -> Result<Tensor> {
        let qkv = self.queries_keys_values(config, &x, angles)?;
        let mut attended = self.attend(config, qkv, inputs, cache)?;
        if let Some(last) = inputs.last_tokens.as_ref().filter(|_| self.is_last) {
            x = x.index_select(1, last)?;
            attended = attended.index_select(1, last)?;
        }
        let add = |mut x: Tensor, y: Tensor, norm: &Norm| {
            if config.norm_placement == NormPlacement::After {
                x.add_(&y)?;
                norm.forward(&x)
            } else {
                x.add_(&norm.forward(&y)?).map(|()| x)
            }
        };
        let x = add(x, self.out.forward(&attended)?, &self.attention_out_norm)?;
        let y = self.mlp.forward(config, &self.mlp_norm.forward(&x)?)?;
        add(x, y, &self.mlp_out_norm)
    }

    /// Each as `[batch, heads, tokens, size]`.
    fn queries_keys_values(
        &self,
        config: &Config,
        x: &Tensor,
        angles: Option<&Angles>,
    ) -> Result<[Tensor; 3]> {
        let &Config { heads, kv_heads, head_dim, .. } = config;
        let shape = [x.shape()[0], x.shape()[1], heads + 2 * kv_heads, head_dim];
        let all = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let all = all.reshape(shape)?.transpose(1, 2)?;
        let values = all.narrow(1, heads + kv_heads, kv_heads)?;
        let rotate = |x: Tensor| if let Some(angles) = angles { angles.rotate(&x) } else { Ok(x) };
        if config.has_qk_norm {
            let queries = self.query_norm.forward(&all.narrow(1, 0, heads)?)?;
            let keys = self.key_norm.forward(&all.narrow(1, heads, kv_heads)?)?;
            return Ok([rotate(queries)?, rotate(keys)?, values]);
        }
        // Queries and keys lie side by side, and are rotated in one op.
        let both = rotate(all.narrow(1, 0, heads + kv_heads)?)?;
        Ok([both.narrow(1, 0, heads)?, both.narrow(1, heads, kv_heads)?, values])
    }

    /// Gives `[batch, tokens, heads * size]`.
    fn attend(
        &self,
        config: &Config,
        qkv: [Tensor; 3],
        inputs: &Inputs,
        cache: Option<&mut LayerCache>,
    ) -> Result<Tensor> {
        let options = |is_decoding: bool| {
            let mut options = AttentionOptions::default().scale(self.scale);
            if let Some(cap) = config.attention_cap {
                options = options.softcap(cap);
            }
            match &config.window {
                Some(window) if self.is_sliding && (window.covers_prompt || is_decoding) => {
                    options.window(window.size)
                }
                _ => options,
            }
        };
        let width = config.heads * config.head_dim;
        let shape = [qkv[0].shape()[0], qkv[0].shape()[2], width];
        let Some(cache) = cache else {
            let options = match &inputs.mask {
                Some(mask) => options(false).mask(mask),
                None => options(false).causal(),
            };
            return qkv[0].attention(&qkv[1], &qkv[2], options)?.transpose(1, 2)?.reshape(shape);
        };
        if let [segment] = &inputs.segments[..] {
            let attended = cache.attend(&qkv, segment, options(segment.shape.is_decoding))?;
            return attended.transpose(1, 2)?.reshape(shape);
        }
        let mut pieces = Vec::new();
        for segment in &inputs.segments {
            let [q, k, v] = qkv.each_ref().map(|all| segment.tokens_of(all));
            let attended =
                cache.attend(&[q?, k?, v?], segment, options(segment.shape.is_decoding))?;
            pieces.push(attended.transpose(1, 2)?.reshape([1, segment.shape.tokens(), width])?);
        }
        Tensor::cat(&pieces, 1)
    }
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = joined(self.weights.iter().map(|it| it.project(x)).collect::<Result<_>>()?, -1)?;
        if let Some(bias) = &self.bias { y + bias.value() } else { Ok(y) }
    }
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(x.clone()),
            Self::Rms { weight, eps } => x.rms_norm(&weight.value(), *eps),
            Self::RmsPlusOne { weight, eps } => x.rms_norm(&weight.value().add(1.0)?, *eps),
            Self::Layer { weight, bias, eps } => {
                x.layer_norm(&weight.value(), bias.as_ref().map(Parameter::value).as_ref(), *eps)
            }
        }
    }
}

impl Mlp {
    fn forward(&self, config: &Config, x: &Tensor) -> Result<Tensor> {
        let &Config { activation, intermediate, hidden, .. } = config;
        match self {
            Self::Dense { up, down } if config.is_gated => {
                let both = up.forward(x)?;
                let gate = activation(&both.narrow(2, 0, intermediate)?)?;
                down.forward(&(gate * both.narrow(2, intermediate, intermediate)?)?)
            }
            Self::Dense { up, down } => down.forward(&activation(&up.forward(x)?)?),
            Self::Experts { experts, router, matrices } => {
                let tokens = x.reshape([x.numel() / hidden, hidden])?;
                let chances = router.project(&tokens)?.to_dtype(DType::F32)?.softmax(-1)?;
                let (mut shares, index) = chances.topk(experts.active, -1, true)?;
                if experts.is_normalized {
                    shares = shares.div(&shares.sum_dim(-1, true)?)?;
                }
                let [gate, up, down] = &**matrices;
                let project = |by: &Weight, x| by.project_by_expert(x, &index, experts.count);
                let tokens = tokens.unsqueeze(1)?;
                let active = (activation(&project(gate, &tokens)?)? * project(up, &tokens)?)?;
                let shares = shares.to_dtype(x.dtype())?.unsqueeze(-1)?;
                (project(down, &active)? * shares)?.sum_dim(1, false)?.reshape(x.shape())
            }
        }
    }
}
