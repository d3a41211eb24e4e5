//! What each family calls its weights, and what shapes they must have.

use teletensor::nn::WeightFiles;

use crate::config::{Config, Family};

/// A stored tensor's name and the shape that the configuration gives it.
pub type Expected = (String, Vec<usize>);

/// The tensors of one layer or table. Several are joined into one along their first dimension.
#[derive(Debug, Default)]
pub struct Part {
    pub weights: Vec<Expected>,
    pub biases: Vec<Expected>,
}

impl Part {
    /// `modules` have a name and an output size each; `shape` gives a weight's shape from the latter.
    fn new(
        prefix: &str,
        modules: &[(&str, usize)],
        shape: impl Fn(usize) -> Vec<usize>,
        bias: bool,
    ) -> Self {
        let weights =
            modules.iter().map(|(name, out)| (format!("{prefix}{name}.weight"), shape(*out)));
        let biases = modules
            .iter()
            .filter(|_| bias)
            .map(|(name, out)| (format!("{prefix}{name}.bias"), vec![*out]));
        Self { weights: weights.collect(), biases: biases.collect() }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Expected> {
        self.weights.iter().chain(&self.biases)
    }
}

#[derive(Debug)]
pub struct Parts {
    pub tokens: Part,
    /// Empty where positions are rotary.
    pub positions: Part,
    pub norm: Part,
    /// Empty where the token table is used again.
    pub head: Part,
    /// Each layer's attention norm, query-key-value, attention output, feed-forward norm, up and down.
    pub layers: Vec<[Part; 6]>,
}

impl Parts {
    pub fn new(config: &Config, files: &WeightFiles) -> Self {
        let &Config {
            family,
            hidden,
            inner,
            vocabulary,
            context,
            biases: [qkv_bias, out_bias, mlp_bias],
            ..
        } = config;
        let (queries, keys) =
            (config.heads * config.head_size, config.key_heads * config.head_size);
        // A checkpoint of the bare transformer lacks the prefix.
        let root = if family == Family::Gpt2 { "transformer." } else { "model." };
        let root = if files.iter().any(|(name, _)| name.starts_with(root)) { root } else { "" };

        let table = |prefix, name, rows| {
            Part::new(prefix, &[(name, rows)], |rows| vec![rows, hidden], false)
        };
        let norm = |prefix: &str, name| {
            Part::new(prefix, &[(name, hidden)], |size| vec![size], family == Family::Gpt2)
        };
        let linear = |prefix: &str, modules: &[(&str, usize)], inputs, bias| {
            Part::new(
                prefix,
                modules,
                |out| if family == Family::Gpt2 { vec![inputs, out] } else { vec![out, inputs] },
                bias,
            )
        };
        let layer = |index| match family {
            Family::Llama => {
                let at = &format!("{root}layers.{index}.");
                let qkv = [
                    ("self_attn.q_proj", queries),
                    ("self_attn.k_proj", keys),
                    ("self_attn.v_proj", keys),
                ];
                [
                    norm(at, "input_layernorm"),
                    linear(at, &qkv, hidden, qkv_bias),
                    linear(at, &[("self_attn.o_proj", hidden)], queries, out_bias),
                    norm(at, "post_attention_layernorm"),
                    linear(
                        at,
                        &[("mlp.gate_proj", inner), ("mlp.up_proj", inner)],
                        hidden,
                        mlp_bias,
                    ),
                    linear(at, &[("mlp.down_proj", hidden)], inner, mlp_bias),
                ]
            }
            Family::Gpt2 => {
                let at = &format!("{root}h.{index}.");
                [
                    norm(at, "ln_1"),
                    linear(at, &[("attn.c_attn", queries + 2 * keys)], hidden, qkv_bias),
                    linear(at, &[("attn.c_proj", hidden)], queries, out_bias),
                    norm(at, "ln_2"),
                    linear(at, &[("mlp.c_fc", inner)], hidden, mlp_bias),
                    linear(at, &[("mlp.c_proj", hidden)], inner, mlp_bias),
                ]
            }
        };
        let (tokens, positions, norm) = match family {
            Family::Llama => {
                (table(root, "embed_tokens", vocabulary), Part::default(), norm(root, "norm"))
            }
            Family::Gpt2 => {
                (table(root, "wte", vocabulary), table(root, "wpe", context), norm(root, "ln_f"))
            }
        };
        let head = if config.tied { Part::default() } else { table("", "lm_head", vocabulary) };
        // Past as many layers as there are tensors, one is missing for sure.
        let layers = (0..config.layers.min(files.iter().count() + 1)).map(layer).collect();
        Self { tokens, positions, norm, head, layers }
    }

    /// The parts before the first layer and after the last.
    pub fn ends(&self) -> [&Part; 4] {
        [&self.tokens, &self.positions, &self.norm, &self.head]
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Expected> {
        self.ends().into_iter().chain(self.layers.iter().flatten()).flat_map(Part::tensors)
    }
}
