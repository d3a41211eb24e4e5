//! A model folder, checked as a whole before any of it is loaded.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tensor_core::{DType, Device, Quantization, WeightData};
use tensor_nn::WeightFiles;

use crate::adapter::Adapter;
use crate::config::Config;
use crate::fields::Fields;
use crate::hub::progress;
use crate::load::Loader;
use crate::model::Model;
use crate::parts::{Expected, Layout, Part, Parts};
use crate::precision::Form;
use crate::source::Source;
use crate::split::Placement;
use crate::weight::Tuning;

/// A model's configuration and weights, known to fit each other.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) config: Config,
    pub(crate) parts: Parts,
    /// It has the token embedding and the head under their own names, even if they are one.
    pub(crate) files: WeightFiles,
    /// The formats of those that are stored as blocks.
    pub(crate) stored_formats: BTreeMap<String, Quantization>,
    pub(crate) adapter: Option<Adapter>,
    pub(crate) tuning: Tuning,
    /// The dtype of the matrices on the device, if it is not the stored one.
    pub(crate) dtype: Option<DType>,
    pub(crate) format: Option<Quantization>,
    /// The dtype of the activations, if it is not left to the weights and the devices.
    pub(crate) activations: Option<DType>,
    /// The dtype of the KV cache, if it is not the activations'.
    pub(crate) cache: Option<DType>,
}

impl Checkpoint {
    /// Checks that `folder` has every tensor that its configuration calls for. Nothing is loaded.
    pub fn open(folder: &Path) -> Result<Self> {
        Source::open(folder)?.checkpoint()
    }

    /// The tensors that `formats` names are stored as blocks.
    pub(crate) fn new(
        mut config: Config,
        stored: &WeightFiles,
        formats: BTreeMap<String, Quantization>,
        source: &str,
    ) -> Result<Self> {
        let parts = Parts::new(&config, stored);
        let settings = if config.is_gguf { "metadata" } else { "config.json" };
        let tied_pair = parts.tied_pair().filter(|_| config.tied);
        let has = |name: &str| stored.get(name).is_ok();
        let mut tensors = BTreeMap::new();
        let mut stored_formats = BTreeMap::new();
        for (name, shape) in parts.tensors() {
            // Of a tied pair, either stands for the other.
            let pair = tied_pair.into_iter().filter(|pair| pair.contains(&name)).flatten();
            let mut candidates = [name.clone(), older_name(name)].into_iter().chain(pair.cloned());
            let found = candidates.find(|name| has(name)).unwrap_or_else(|| name.clone());
            let at = || format!("{found} in {source}");
            let data = stored.get(&found)?.data().with_context(at)?;
            let mut found_shape = data.shape().to_vec();
            if let Some(format) = formats.get(&found) {
                ensure!(shape.len() > 1, "{} is {format}; only matrices may be quantized", at());
                found_shape = format.values_of(data.shape()).with_context(at)?.shape.to_vec();
                stored_formats.insert(name.clone(), *format);
            } else {
                let dtype = data.dtype();
                ensure!(dtype.is_float(), "{} is {dtype}; only float weights are supported", at());
            }
            ensure!(
                found_shape == *shape,
                "{} is {found_shape:?}, and its {settings} calls for {shape:?}",
                at()
            );
            tensors.insert(name.as_str(), data);
        }
        let last = stored.iter().filter_map(|(name, _)| parts.layer_of(name)).max().unwrap_or(0);
        ensure!(
            last < config.layers,
            "{source} has weights for {} layers, and its {settings} calls for {}; \
             give it the {settings} that belongs to them",
            last.saturating_add(1),
            config.layers
        );
        // llama.cpp would use each tensor of a GGUF file, but for an encoder's classifier.
        let is_unused = |name: &str| !tensors.contains_key(name) && !name.starts_with("cls.");
        if let Some((name, _)) = stored.iter().find(|(name, _)| config.is_gguf && is_unused(name)) {
            bail!(
                "{source} has the tensor {name:.80?}, which is not supported in its architecture"
            );
        }
        if let Some(pair) = tied_pair.filter(|pair| pair.iter().all(|name| has(name))) {
            config.tied = are_equal(pair.map(|name| &tensors[name.as_str()]))?;
        }
        let files =
            WeightFiles::from_data(source, tensors.iter().map(|(name, data)| (*name, data)));
        Ok(Self {
            config,
            parts,
            files,
            stored_formats,
            adapter: None,
            tuning: Tuning::Frozen,
            dtype: None,
            format: None,
            activations: None,
            cache: None,
        })
    }

    /// Applies the adapter that has the settings `json` and the tensors `files`.
    pub(crate) fn with_adapter(mut self, json: &Fields, files: WeightFiles) -> Result<Self> {
        ensure!(!self.config.is_gguf, "its base is a GGUF file; give the base as safetensors");
        let (adapter, replaced) = Adapter::new(json, files, &self.parts)?;
        let is_replaced = |name: &&String| replaced.iter().any(|(other, _)| other == *name);
        let may_untie = self.parts.tied_pair().filter(|pair| pair.iter().any(is_replaced));
        let mut tensors = BTreeMap::new();
        for (name, stored) in self.files.iter() {
            tensors.insert(name.to_owned(), stored.data()?);
        }
        tensors.extend(replaced);
        if let Some(pair) = may_untie.filter(|_| self.config.tied) {
            self.config.tied = are_equal(pair.map(|name| &tensors[name]))?;
        }
        let tensors = tensors.iter().map(|(name, data)| (name.as_str(), data));
        let files = WeightFiles::from_data("the adapted model", tensors);
        Ok(Self { files, adapter: Some(adapter), ..self })
    }

    /// Whether `part` is a head that takes no memory, because the token embedding serves for it.
    pub(crate) fn is_tied_head(&self, part: &Part) -> bool {
        self.config.tied && std::ptr::eq(part, &self.parts.head)
    }

    /// Keeps the matrices on the device as `dtype`: `f32`, `f16` or `bf16`.
    pub fn with_dtype(self, dtype: Option<DType>) -> Self {
        Self { dtype, ..self }
    }

    /// Keeps the matrices quantized, where their sides are whole blocks and they are not trained.
    /// The embeddings, the head and the experts' routers keep at least eight bits.
    pub fn with_quantization(self, format: Option<Quantization>) -> Self {
        Self { format, ..self }
    }

    /// Runs the layers and keeps the KV cache in `activations`: `f32`, `f16` or `bf16`. For the last
    /// two, the matrices take that dtype too.
    ///
    /// With none, it is the dtype of the layers' matrices if every device has tensor cores for
    /// that, and else `f32`.
    pub fn with_activations(self, activations: Option<DType>) -> Self {
        Self { activations, ..self }
    }

    /// Keeps the KV cache as `f16` or `bf16` under `f32` activations.
    pub fn with_cache(self, cache: Option<DType>) -> Self {
        Self { cache, ..self }
    }

    /// Says what is to be trained. Weights that are trained are `f32`, and so are the activations.
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Sends all of the weights to `device`, showing progress.
    pub fn load(self, device: &Device) -> Result<Model> {
        let whole = Placement { device: device.clone(), layers: 0..self.config.layers };
        self.load_split(&[whole])
    }

    /// Sends each device the weights of its layers, showing progress. The first also gets the embeddings.
    pub fn load_split(mut self, placements: &[Placement]) -> Result<Model> {
        let first = &placements.first().context("no device is given")?.device;
        self.check_options()?;
        let activations = self.activations_on(placements.iter().map(|it| &it.device))?;
        let cache = self.cache_dtype(activations)?;
        let bytes = |part: &Part, tensor: &Expected| {
            let data = self.files.get(&tensor.0)?.data()?;
            let sent = match self.form(part, tensor)? {
                Form::Quantized(format) if part.layout != Layout::Transposed => {
                    data.quantized(format)?
                }
                _ => data,
            };
            anyhow::Ok(sent.bytes())
        };
        let parts = self.parts.all().filter(|part| !self.is_tied_head(part));
        let total = parts
            .flat_map(|part| part.tensors().map(move |it| (part, it)))
            .map(|(part, it)| bytes(part, it))
            .sum::<Result<_>>()?;
        let target = if placements.len() == 1 {
            format!("{first:.48}")
        } else {
            format!("{} devices", placements.len())
        };
        let bar = progress::bar(&format!("sending the weights to {target}"), total);
        self.files = self.files.on_progress(move |bytes| bar.inc(bytes));
        let model = Loader::new(&self, activations).model(placements, cache)?;
        for Placement { device, .. } in placements {
            device.sync().with_context(|| device.to_string())?;
        }
        Ok(model)
    }
}

/// What the first BERT checkpoints call a tensor.
fn older_name(name: &str) -> String {
    name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
}

fn are_equal([a, b]: [&WeightData; 2]) -> Result<bool> {
    Ok(a.dtype() == b.dtype() && a.fingerprint()? == b.fingerprint()?)
}
