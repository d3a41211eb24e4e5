//! What each family calls its weights, and what shapes they must have.

use tensor_nn::WeightFiles;

use crate::config::{Config, Family};

/// A stored tensor's name and the shape that the configuration gives it.
pub type Expected = (String, Vec<usize>);

/// What the dimensions of a weight are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Layout {
    /// A norm's scale.
    #[default]
    Vector,
    /// `[ids, width]`
    Embedding,
    /// `[out, in]`, as in PyTorch's `Linear`.
    Linear,
    /// `[in, out]`, as in GPT-2's `Conv1D`.
    Transposed,
}

impl Layout {
    /// The sizes of what a matrix of `shape` takes and gives. An embedding takes an id.
    pub fn inputs_and_outputs(self, shape: &[usize]) -> [usize; 2] {
        if self == Self::Linear { [shape[1], shape[0]] } else { [shape[0], shape[1]] }
    }
}

/// The tensors of one layer or embedding. Several are fused into one along their first dimension.
#[derive(Debug, Default)]
pub struct Part {
    pub weights: Vec<Expected>,
    pub biases: Vec<Expected>,
    pub layout: Layout,
}

impl Part {
    /// `modules` have a name and an output size each, and all take `inputs` values or ids.
    fn new(
        prefix: &str,
        modules: &[(&str, usize)],
        inputs: usize,
        layout: Layout,
        bias: bool,
    ) -> Self {
        let shape = |outputs| match layout {
            Layout::Vector => vec![outputs],
            Layout::Linear => vec![outputs, inputs],
            Layout::Embedding | Layout::Transposed => vec![inputs, outputs],
        };
        let weights =
            modules.iter().map(|(name, out)| (format!("{prefix}{name}.weight"), shape(*out)));
        let biases = modules
            .iter()
            .filter(|_| bias)
            .map(|(name, out)| (format!("{prefix}{name}.bias"), vec![*out]));
        Self { weights: weights.collect(), biases: biases.collect(), layout }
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
    pub head: Part,
    /// Each layer's attention norm, QKV, attention output, MLP norm, up and down.
    pub layers: Vec<[Part; 6]>,
    /// What transformers' names for all but the head start with.
    root: &'static str,
}

impl Parts {
    pub fn new(config: &Config, files: &WeightFiles) -> Self {
        let &Config {
            family,
            hidden,
            intermediate,
            vocabulary,
            context,
            biases: [qkv_bias, out_bias, mlp_bias],
            ..
        } = config;
        let queries = config.heads * config.head_dim;
        let keys = config.kv_heads * config.head_dim;
        let (full_root, layout) = match family {
            Family::Llama => ("model.", Layout::Linear),
            Family::Gpt2 => ("transformer.", Layout::Transposed),
        };
        // A checkpoint of the bare transformer lacks the prefix.
        let root =
            if files.iter().any(|(name, _)| name.starts_with(full_root)) { full_root } else { "" };

        let embedding = |prefix, name, rows| {
            Part::new(prefix, &[(name, hidden)], rows, Layout::Embedding, false)
        };
        let norm = |prefix: &str, name| {
            Part::new(prefix, &[(name, hidden)], hidden, Layout::Vector, family == Family::Gpt2)
        };
        let linear = |prefix: &str, modules: &[(&str, usize)], inputs, bias| {
            Part::new(prefix, modules, inputs, layout, bias)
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
                        &[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)],
                        hidden,
                        mlp_bias,
                    ),
                    linear(at, &[("mlp.down_proj", hidden)], intermediate, mlp_bias),
                ]
            }
            Family::Gpt2 => {
                let at = &format!("{root}h.{index}.");
                [
                    norm(at, "ln_1"),
                    linear(at, &[("attn.c_attn", queries + 2 * keys)], hidden, qkv_bias),
                    linear(at, &[("attn.c_proj", hidden)], queries, out_bias),
                    norm(at, "ln_2"),
                    linear(at, &[("mlp.c_fc", intermediate)], hidden, mlp_bias),
                    linear(at, &[("mlp.c_proj", hidden)], intermediate, mlp_bias),
                ]
            }
        };
        let (tokens, positions, norm) = match family {
            Family::Llama => {
                (embedding(root, "embed_tokens", vocabulary), Part::default(), norm(root, "norm"))
            }
            Family::Gpt2 => (
                embedding(root, "wte", vocabulary),
                embedding(root, "wpe", context),
                norm(root, "ln_f"),
            ),
        };
        let head = Part::new("", &[("lm_head", vocabulary)], hidden, Layout::Linear, false);
        // Past as many layers as there are tensors, one is missing for sure.
        let layers = (0..config.layers.min(files.iter().count() + 1)).map(layer).collect();
        Self { tokens, positions, norm, head, layers, root: full_root }
    }

    /// transformers' name for the module that is `plain` without the root.
    pub fn module_name(&self, plain: &str) -> String {
        if plain == "lm_head" { plain.into() } else { format!("{}{plain}", self.root) }
    }

    /// The number of the layer that a stored tensor is of.
    pub fn layer_of(&self, name: &str) -> Option<usize> {
        let name = name.strip_prefix(self.root).unwrap_or(name);
        let rest = name.strip_prefix("layers.").or(name.strip_prefix("h."))?;
        rest.split('.').next()?.parse().ok()
    }

    /// The parts before the first layer and after the last.
    pub fn ends(&self) -> [&Part; 4] {
        [&self.tokens, &self.positions, &self.norm, &self.head]
    }

    pub fn all(&self) -> impl Iterator<Item = &Part> {
        self.ends().into_iter().chain(self.layers.iter().flatten())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Expected> {
        self.all().flat_map(Part::tensors)
    }
}
