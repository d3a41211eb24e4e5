//! The tensors that a configuration calls for: their names, and what shapes they must have.

use tensor_nn::WeightFiles;

use crate::config::{Config, Experts, NormKind, NormPlacement};
use crate::names::Names;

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
    /// `[out, in]` for each expert, or all of them as `[experts, out, in]`.
    Experts,
}

impl Layout {
    /// The sizes of what a matrix of `shape` takes and gives. An embedding takes an id.
    pub fn inputs_and_outputs(self, shape: &[usize]) -> [usize; 2] {
        if self == Self::Linear { [shape[1], shape[0]] } else { [shape[0], shape[1]] }
    }
}

/// The tensors of one layer or embedding. Several are fused into one along their first dimension.
/// It is empty where the model has no such module.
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
            Layout::Linear | Layout::Experts => vec![outputs, inputs],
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

#[derive(Debug, Default)]
pub struct LayerParts {
    pub attention_norm: Part,
    pub qkv: Part,
    pub qk_norms: [Part; 2],
    pub out: Part,
    pub attention_out_norm: Part,
    pub mlp_norm: Part,
    pub up: Part,
    pub down: Part,
    pub router: Part,
    /// Their gate, up and down.
    pub experts: [Part; 3],
    pub mlp_out_norm: Part,
}

impl LayerParts {
    /// `at` is what its names start with. `most` is how many experts are worth listing.
    fn new(config: &Config, index: usize, at: &str, most: usize) -> Self {
        let &Config { names, hidden, intermediate, head_dim, norm_placement, .. } = config;
        let [qkv_bias, out_bias, mlp_bias] = config.biases;
        let queries = config.heads * head_dim;
        let keys = config.kv_heads * head_dim;
        let linear = |modules: &[&str], outputs: &[usize], inputs, bias| {
            let modules = match modules {
                [fused] => vec![(*fused, outputs.iter().sum())],
                _ => modules.iter().copied().zip(outputs.iter().copied()).collect(),
            };
            Part::new(at, &modules, inputs, names.layout, bias)
        };
        let mut layer = Self {
            qkv: linear(names.qkv, &[queries, keys, keys], hidden, qkv_bias),
            out: linear(&[names.out], &[hidden], queries, out_bias),
            ..Self::default()
        };
        if norm_placement != NormPlacement::After {
            layer.attention_norm = norm(config, at, names.attention_norm, hidden);
            layer.mlp_norm = norm(config, at, names.mlp_norm, hidden);
        }
        if norm_placement != NormPlacement::Before {
            layer.attention_out_norm = norm(config, at, names.attention_out_norm, hidden);
            layer.mlp_out_norm = norm(config, at, names.mlp_out_norm, hidden);
        }
        if config.has_qk_norm {
            layer.qk_norms = names.qk_norms.map(|name| norm(config, at, name, head_dim));
        }
        if let Some(&Experts { count, intermediate, .. }) = config.experts_of(index) {
            layer.router = linear(&[names.router], &[count], hidden, false);
            let experts = |name: &str, outputs, inputs| {
                let each = |expert: usize| {
                    let module = name.replace("{}", &expert.to_string());
                    (format!("{at}{module}.weight"), vec![outputs, inputs])
                };
                let weights = if name.contains("{}") {
                    (0..count.min(most)).map(each).collect()
                } else {
                    vec![(format!("{at}{name}.weight"), vec![count, outputs, inputs])]
                };
                Part { weights, biases: Vec::new(), layout: Layout::Experts }
            };
            let [gate, up, down] = names.experts;
            layer.experts = [
                experts(gate, intermediate, hidden),
                experts(up, intermediate, hidden),
                experts(down, hidden, intermediate),
            ];
        } else {
            let outputs = &[intermediate; 2][..1 + usize::from(config.is_gated)];
            layer.up = linear(names.up, outputs, hidden, mlp_bias);
            layer.down = linear(&[names.down], &[hidden], intermediate, mlp_bias);
        }
        layer
    }

    pub fn all(&self) -> impl Iterator<Item = &Part> {
        let attention = [&self.attention_norm, &self.qkv, &self.out, &self.attention_out_norm];
        let mlp = [&self.mlp_norm, &self.up, &self.down, &self.router, &self.mlp_out_norm];
        attention.into_iter().chain(&self.qk_norms).chain(mlp).chain(&self.experts)
    }
}

fn norm(config: &Config, prefix: &str, name: &str, size: usize) -> Part {
    Part::new(prefix, &[(name, size)], size, Layout::Vector, config.norm == NormKind::Layer)
}

#[derive(Debug)]
pub struct Parts {
    pub tokens: Part,
    pub positions: Part,
    pub token_types: Part,
    /// What divides the rotary frequencies.
    pub rope_divisors: Part,
    pub norm: Part,
    pub head: Part,
    pub layers: Vec<LayerParts>,
    names: &'static Names,
    /// What the stored names of all but the head start with.
    root: &'static str,
}

impl Parts {
    pub fn new(config: &Config, files: &WeightFiles) -> Self {
        let &Config { names, hidden, vocabulary, context, .. } = config;
        let starts_any = |start: &str| files.iter().any(|(name, _)| name.starts_with(start));
        let found = names.roots.iter().rfind(|(root, _)| starts_any(root));
        let (root, head) = found.copied().unwrap_or(("", names.roots[0].1));

        let embedding = |name, rows: Option<usize>| match rows {
            Some(rows) => Part::new(root, &[(name, hidden)], rows, Layout::Embedding, false),
            None => Part::default(),
        };
        let divisors = config
            .rope
            .iter()
            .flat_map(|rope| rope.stored_divisors.iter().map(|name| (*name, rope.pairs())));
        // Once more tensors are listed than are stored, one is missing for sure.
        let mut unlisted = files.iter().count() + 1;
        let layers = (0..config.layers).map_while(|index| {
            let at = format!("{root}{}{index}.", names.layer);
            let layer = (unlisted > 0).then(|| LayerParts::new(config, index, &at, unlisted))?;
            unlisted = unlisted.saturating_sub(layer.all().flat_map(Part::tensors).count());
            Some(layer)
        });
        Self {
            tokens: embedding(names.tokens, Some(vocabulary)),
            positions: embedding(names.positions, config.rope.is_none().then_some(context)),
            token_types: embedding(names.token_types, config.token_types),
            rope_divisors: Part::new("", &Vec::from_iter(divisors), 0, Layout::Vector, false),
            norm: norm(config, root, names.norm, hidden),
            head: if config.is_encoder() {
                Part::default()
            } else {
                Part::new("", &[(head, vocabulary)], hidden, Layout::Linear, false)
            },
            layers: layers.collect(),
            names,
            root,
        }
    }

    /// The names of the token embedding and of the head, if there is one.
    pub fn tied_pair(&self) -> Option<[&String; 2]> {
        Some([&self.tokens.weights[0].0, &self.head.weights.first()?.0])
    }

    /// transformers' name for the module that is `plain` without the root.
    pub fn module_name(&self, plain: &str) -> String {
        let (root, head) = self.names.roots[0];
        if plain == head { plain.into() } else { format!("{root}{plain}") }
    }

    /// The number of the layer that a stored tensor is of.
    pub fn layer_of(&self, name: &str) -> Option<usize> {
        let rest = name.strip_prefix(self.root)?.strip_prefix(self.names.layer)?;
        rest.split('.').next()?.parse().ok()
    }

    /// The parts before the first layer and after the last.
    pub fn ends(&self) -> [&Part; 6] {
        let Self { tokens, positions, token_types, rope_divisors, norm, head, .. } = self;
        [tokens, positions, token_types, rope_divisors, norm, head]
    }

    pub fn all(&self) -> impl Iterator<Item = &Part> {
        self.ends().into_iter().chain(self.layers.iter().flat_map(LayerParts::all))
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Expected> {
        self.all().flat_map(Part::tensors)
    }
}
