//! A PEFT LoRA adapter: which of a model's weights it targets, and which tensors it replaces.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::Regex;
use serde_json::Value;
use tensor_core::{DType, Device, Tensor, WeightData};
use tensor_nn::WeightFiles;

use crate::fields::Fields;
use crate::hub::ADAPTER_CONFIG;
use crate::parts::{Layout, Part, Parts};
use crate::weight::Lora;

/// What PEFT puts before the name of each tensor.
pub(crate) const PREFIX: &str = "base_model.model.";

/// The settings that turn on a variant of LoRA which computes something else.
const VARIANTS: [&str; 11] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// Reads `adapter_config.json` in `folder`, and refuses what is not plain LoRA.
pub(crate) fn read_config(folder: &Path) -> Result<Fields> {
    let path = folder.join(ADAPTER_CONFIG);
    let json = Fields::read(&path)?;
    let check = || {
        let kind: String = json.require("peft_type")?;
        ensure!(kind == "LORA", "peft_type {kind:?} is not supported");
        if let Some(key) = VARIANTS.into_iter().find(|key| json.is_on(key)) {
            bail!("{key} is not supported");
        }
        // The other initialisations, such as PiSSA, also change the base model's weights.
        if let Some(Value::String(start)) = json.raw("init_lora_weights") {
            let is_plain = ["gaussian", "eva", "orthogonal"].contains(&start.as_str());
            ensure!(is_plain, "init_lora_weights {start:?} is not supported");
        }
        Ok(())
    };
    match check() {
        Ok(()) => Ok(json),
        Err(error) => bail!(
            "{}: {error:#}; only plain LoRA is applied, so merge this adapter into its model with PEFT",
            path.display()
        ),
    }
}

/// An adapter that is known to fit its model.
#[derive(Debug)]
pub(crate) struct Adapter {
    files: WeightFiles,
    /// By the name of the weight that each targets.
    loras: BTreeMap<String, StoredLora>,
}

/// `scale * B @ A` is added to a matrix `[out, in]`.
#[derive(Debug)]
struct StoredLora {
    /// The names of `A`, `[rank, in]`, and of `B`, `[out, rank]`.
    tensors: [String; 2],
    rank: usize,
    scale: f64,
}

/// The name that a tensor of an adapter has in its model, without the model's root.
fn plain_name(name: &str) -> String {
    let name = name.strip_prefix(PREFIX).unwrap_or(name);
    let rootless = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
    rootless.unwrap_or(name).replace(".base_layer.", ".")
}

impl Adapter {
    /// Matches every tensor of `files` with its place in `parts`. It also gives the tensors that
    /// take the place of the model's own, such as those of `modules_to_save`.
    pub fn new(
        json: &Fields,
        files: WeightFiles,
        parts: &Parts,
    ) -> Result<(Self, Vec<(String, WeightData)>)> {
        let mut left: BTreeMap<String, &str> =
            files.iter().map(|(name, _)| (plain_name(name), name)).collect();
        let checked = |name: &str, shape: &[usize]| {
            let data = files.get(name)?.data().with_context(|| name.to_owned())?;
            ensure!(
                data.dtype().is_float() && data.shape() == shape,
                "{name} is {} {:?}, and the model calls for floats {shape:?}; is it the adapter's base?",
                data.dtype(),
                data.shape()
            );
            Ok(data)
        };
        let mut replaced = Vec::new();
        for (name, shape) in parts.tensors() {
            if let Some(stored) = left.remove(&plain_name(name)) {
                replaced.push((name.clone(), checked(stored, shape)?));
            }
        }

        let rules = Rules::new(json)?;
        let mut loras = BTreeMap::new();
        for part in parts.all() {
            let suffixes = match part.layout {
                Layout::Vector | Layout::Experts => continue,
                Layout::Embedding => ["lora_embedding_A", "lora_embedding_B"],
                Layout::Transposed | Layout::Linear => ["lora_A.weight", "lora_B.weight"],
            };
            for (name, shape) in &part.weights {
                let plain = plain_name(name);
                let plain = plain.trim_end_matches(".weight");
                let (a, b) = match suffixes.map(|suffix| left.remove(&format!("{plain}.{suffix}")))
                {
                    [None, None] => continue,
                    [Some(a), Some(b)] => (a, b),
                    _ => bail!("it has only one of the two LoRA matrices of {plain}"),
                };
                let module = parts.module_name(plain);
                if !rules.targets(&module)? {
                    continue;
                }
                let (rank, scale) = rules.rank_and_scale(&module)?;
                let [inputs, outputs] = part.layout.inputs_and_outputs(shape);
                checked(a, &[rank, inputs])?;
                checked(b, &[outputs, rank])?;
                loras.insert(
                    name.clone(),
                    StoredLora { tensors: [a.into(), b.into()], rank, scale },
                );
            }
        }
        if let Some(name) = left.values().next() {
            bail!("the model has no place for {name}; is it the adapter's base?");
        }
        ensure!(!loras.is_empty() || !replaced.is_empty(), "it changes nothing in the model");
        Ok((Self { files, loras }, replaced))
    }

    /// The most bytes that the LoRA of `part` takes on its device.
    pub fn bytes(&self, part: &Part) -> u64 {
        let ranks = part.weights.iter().filter_map(|(name, _)| Some(self.loras.get(name)?.rank));
        let rank: usize = ranks.sum();
        if rank == 0 {
            return 0;
        }
        let sides = part.weights.iter().map(|(_, shape)| shape[0] + shape[1]);
        4 * rank as u64 * sides.sum::<usize>() as u64
    }

    /// The LoRA of the matrices of `part`, fused as they are, as `dtype`. It stays apart from them,
    /// so their dtype does not round it, and a server keeps one copy of them for all adapters.
    pub fn load(&self, part: &Part, dtype: DType, device: &Device) -> Result<Option<Lora>> {
        let outputs = |shape: &[usize]| part.layout.inputs_and_outputs(shape)[1];
        let mut downs = Vec::new();
        let mut ups = Vec::new();
        for (index, (name, _)) in part.weights.iter().enumerate() {
            let Some(StoredLora { tensors: [a, b], scale, .. }) = self.loras.get(name) else {
                continue;
            };
            let total =
                |range: &[(String, Vec<usize>)]| range.iter().map(|it| outputs(&it.1)).sum();
            let others = (total(&part.weights[..index]), total(&part.weights[index + 1..]));
            let up = self.files.load_as(b, DType::F32, device)?.mul(*scale)?;
            ups.push(up.pad(&[others, (0, 0)], 0.0)?);
            downs.push(self.files.load_as(a, DType::F32, device)?);
        }
        if downs.is_empty() {
            return Ok(None);
        }
        Ok(Some(Lora {
            down: Tensor::cat(&downs, 0)?.to_dtype(dtype)?.t()?,
            up: Tensor::cat(&ups, 1)?.to_dtype(dtype)?.t()?,
            is_transposed: part.layout != Layout::Linear,
        }))
    }
}

/// What `adapter_config.json` says of each module, by its name in transformers.
struct Rules<'a> {
    json: &'a Fields,
    targets: Option<Regex>,
    excluded: Option<Regex>,
    /// Empty for all.
    layers: Vec<usize>,
    ranks: Vec<(Regex, usize)>,
    alphas: Vec<(Regex, f64)>,
}

fn regex(key: &str, pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})$")).with_context(|| format!("a pattern in {key}"))
}

/// A pattern for whole names, or a list of how names end.
fn modules(json: &Fields, key: &str) -> Result<Option<Regex>> {
    let pattern = match json.raw(key) {
        Some(Value::String(pattern)) if pattern.eq_ignore_ascii_case("all-linear") => {
            return Ok(None);
        }
        Some(Value::String(pattern)) => pattern.clone(),
        Some(_) => {
            let ends: Vec<String> = json.list(key)?;
            format!(
                r"(.*\.)?({})",
                Vec::from_iter(ends.iter().map(|end| fancy_regex::escape(end))).join("|")
            )
        }
        None => return Ok(None),
    };
    regex(key, &pattern).map(Some)
}

/// Patterns for how names end, each with its value. The first that matches counts.
fn patterns<T: serde::de::DeserializeOwned>(json: &Fields, key: &str) -> Result<Vec<(Regex, T)>> {
    let values: Fields = json.get(key)?.unwrap_or_default();
    let entry = |(end, _): (&String, _)| {
        Ok((regex(key, &format!(r"(.*\.)?({end})"))?, values.require(end)?))
    };
    values.iter().map(entry).collect()
}

fn first_match<T: Copy>(patterns: &[(Regex, T)], module: &str) -> Result<Option<T>> {
    for (pattern, value) in patterns {
        if pattern.is_match(module)? {
            return Ok(Some(*value));
        }
    }
    Ok(None)
}

impl<'a> Rules<'a> {
    fn new(json: &'a Fields) -> Result<Self> {
        Ok(Self {
            json,
            targets: modules(json, "target_modules")?,
            excluded: modules(json, "exclude_modules")?,
            layers: json.list("layers_to_transform")?,
            ranks: patterns(json, "rank_pattern")?,
            alphas: patterns(json, "alpha_pattern")?,
        })
    }

    /// Whether PEFT gives `module` an adapter. It leaves the stored matrices of any other unused.
    fn targets(&self, module: &str) -> Result<bool> {
        let matches = |regex: &Option<Regex>| match regex {
            Some(regex) => anyhow::Ok(Some(regex.is_match(module)?)),
            None => Ok(None),
        };
        if matches(&self.excluded)? == Some(true) {
            return Ok(false);
        }
        let listed = self.json.raw("target_modules").and_then(Value::as_array);
        let is_named_in_full = listed.is_some_and(|names| names.iter().any(|name| *name == module));
        let follows_embedding = module == "lm_head" && self.json.is_on("ensure_weight_tying");
        let layer = module.split('.').find_map(|word| word.parse().ok());
        let is_in_layers =
            self.layers.is_empty() || layer.is_some_and(|it| self.layers.contains(&it));
        Ok(is_named_in_full
            || follows_embedding
            || (is_in_layers && matches(&self.targets)? != Some(false)))
    }

    fn rank_and_scale(&self, module: &str) -> Result<(usize, f64)> {
        let rank = first_match(&self.ranks, module)?.or(self.json.get("r")?).unwrap_or(8);
        let alpha =
            first_match(&self.alphas, module)?.or(self.json.get("lora_alpha")?).unwrap_or(8.0);
        ensure!(rank > 0, "the rank of {module} is 0");
        let divisor =
            if self.json.is_on("use_rslora") { (rank as f64).sqrt() } else { rank as f64 };
        Ok((rank, alpha / divisor))
    }
}
