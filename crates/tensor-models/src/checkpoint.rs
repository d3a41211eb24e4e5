//! A model folder, checked as a whole before any of it is loaded.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tensor_core::{DType, Device, Quantization, WeightData};
use tensor_nn::WeightFiles;

use crate::adapter::Adapter;
use crate::config::{Config, Family};
use crate::decode::PREFILL_CHUNK;
use crate::fields::Fields;
use crate::hub::progress;
use crate::load::Loader;
use crate::model::Model;
use crate::parts::{Expected, Layout, Part, Parts};
use crate::source::Source;
use crate::split::{MemoryNeeds, Placement};
use crate::weight::Tuning;

/// A model's configuration and weights, known to fit each other.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) config: Config,
    pub(crate) parts: Parts,
    /// It has the token embedding and the head under their own names, even if they are one.
    pub(crate) files: WeightFiles,
    pub(crate) adapter: Option<Adapter>,
    pub(crate) tuning: Tuning,
    /// The dtype of the matrices on the device, if it is not the stored one.
    pub(crate) dtype: Option<DType>,
    pub(crate) format: Option<Quantization>,
    /// The dtype of the activations, if it is not left to the weights and the devices.
    pub(crate) activations: Option<DType>,
}

impl Checkpoint {
    /// Checks that `folder` has every tensor that its configuration calls for. Nothing is loaded.
    pub fn open(folder: &Path) -> Result<Self> {
        Source::open(folder)?.checkpoint()
    }

    pub(crate) fn new(mut config: Config, stored: &WeightFiles, source: &str) -> Result<Self> {
        let parts = Parts::new(&config, stored);
        let ends = [&parts.tokens, &parts.head].map(|part| &part.weights[0].0);
        let has = |name: &str| stored.get(name).is_ok();
        let mut tensors = BTreeMap::new();
        for (name, shape) in parts.tensors() {
            // Of a tied pair, either stands for the other.
            let tied = ends.into_iter().find(|end| config.tied && ends.contains(&name) && has(end));
            let found = tied.filter(|_| !has(name)).unwrap_or(name);
            let at = || format!("{found} in {source}");
            let data = stored.get(found)?.data().with_context(at)?;
            let dtype = data.dtype();
            ensure!(dtype.is_float(), "{} is {dtype}; only float weights are supported", at());
            ensure!(
                data.shape() == shape,
                "{} is {:?}, and config.json calls for {shape:?}",
                at(),
                data.shape()
            );
            tensors.insert(name.as_str(), data);
        }
        let last = stored.iter().filter_map(|(name, _)| parts.layer_of(name)).max().unwrap_or(0);
        ensure!(
            last < config.layers,
            "{source} has weights for {} layers, and its config.json calls for {}; \
             give it the config.json that belongs to them",
            last.saturating_add(1),
            config.layers
        );
        if config.tied && ends.into_iter().all(|name| has(name)) {
            config.tied = are_equal(ends.map(|name| &tensors[name.as_str()]))?;
        }
        let files =
            WeightFiles::from_data(source, tensors.iter().map(|(name, data)| (*name, data)));
        Ok(Self {
            config,
            parts,
            files,
            adapter: None,
            tuning: Tuning::Frozen,
            dtype: None,
            format: None,
            activations: None,
        })
    }

    /// Applies the adapter that has the settings `json` and the tensors `files`.
    pub(crate) fn with_adapter(mut self, json: &Fields, files: WeightFiles) -> Result<Self> {
        let (adapter, replaced) = Adapter::new(json, files, &self.parts)?;
        let ends = [&self.parts.tokens, &self.parts.head].map(|part| &part.weights[0].0);
        let may_untie = replaced.iter().any(|(name, _)| ends.contains(&name));
        let mut tensors = BTreeMap::new();
        for (name, stored) in self.files.iter() {
            tensors.insert(name.to_owned(), stored.data()?);
        }
        tensors.extend(replaced);
        if self.config.tied && may_untie {
            self.config.tied = are_equal(ends.map(|name| &tensors[name]))?;
        }
        let tensors = tensors.iter().map(|(name, data)| (name.as_str(), data));
        let files = WeightFiles::from_data("the adapted model", tensors);
        Ok(Self { files, adapter: Some(adapter), ..self })
    }

    /// Whether `part` is a head that takes no memory, because the token embedding serves for it.
    fn is_tied_head(&self, part: &Part) -> bool {
        self.config.tied && std::ptr::eq(part, &self.parts.head)
    }

    /// Keeps the matrices on the device as `dtype`: `f32`, `f16` or `bf16`.
    pub fn with_dtype(self, dtype: Option<DType>) -> Self {
        Self { dtype, ..self }
    }

    /// Keeps the matrices quantized, where their sides are whole blocks and they are not trained.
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

    /// Says what is to be trained. Weights that are trained are `f32`, and so are the activations.
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The memory that the model takes for a text of `capacity` tokens, `prompt` of them given,
    /// with a KV cache of the dtype `cache`.
    pub(crate) fn needs(
        &self,
        prompt: usize,
        capacity: usize,
        cache: DType,
    ) -> Result<MemoryNeeds> {
        let &Config { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, .. } =
            &self.config;
        let floats = |count: usize, times: usize| (4 * count as u64).saturating_mul(times as u64);
        let part = |part: &Part| {
            let tensor = |(_, shape): &Expected| {
                let count = shape.iter().product::<usize>() as u64;
                if let Some(format) = self.matrix_format(part)?.filter(|_| shape.len() > 1) {
                    return Ok(count / format.block_len() as u64 * format.block_bytes() as u64);
                }
                let size =
                    if shape.len() > 1 { self.matrix_dtype(part)? } else { DType::F32 }.size();
                Ok(count * size as u64)
            };
            let own = part.tensors().filter(|_| !self.is_tied_head(part)).map(tensor);
            let adapter = self.adapter.as_ref().map_or(0, |adapter| adapter.bytes(part));
            own.sum::<Result<u64>>().map(|bytes| bytes + adapter)
        };
        let cache_per_token = 2 * (kv_heads * head_dim) as u64 * cache.size() as u64;
        let cache_bytes = cache_per_token.saturating_mul(capacity as u64);
        let layer =
            |parts: &[Part; 6]| Ok(parts.iter().map(part).sum::<Result<u64>>()? + cache_bytes);
        // What is alive at once while a chunk of the prompt passes a layer, or while a slab of a
        // tensor is converted. Half precision counts as `f32`, to which a kernel may widen it.
        let activations = floats(
            4 * (hidden + intermediate) + 3 * (heads + 2 * kv_heads) * head_dim,
            prompt.min(PREFILL_CHUNK),
        );
        let mask = match &self.config.window {
            Some(_) => floats(capacity, prompt.min(PREFILL_CHUNK)),
            None => 0,
        };
        let largest =
            self.parts.tensors().map(|(_, shape)| shape.iter().product()).max().unwrap_or(0);
        let converting = match (self.format, self.config.family) {
            (Some(_), Family::Gpt2) => floats(hidden * intermediate.max(3 * hidden), 3),
            // Each thread of a CPU widens a strip of a matrix.
            (Some(_), _) => floats(intermediate, 4096),
            (None, _) => {
                floats(largest.min(1 << 20), if self.asked_dtype().is_some() { 3 } else { 0 })
            }
        };
        Ok(MemoryNeeds {
            // Choosing a token takes several copies of the logits, and room to sort them.
            ends: self.parts.ends().into_iter().map(part).sum::<Result<u64>>()?
                + floats(vocabulary, 12),
            layer: self
                .parts
                .layers
                .iter()
                .map(layer)
                .try_fold(0, |most, bytes: Result<u64>| bytes.map(|it| it.max(most)))?,
            working: converting.max(activations + mask + floats(capacity, 8 * prompt.min(48))),
        })
    }

    /// Sends all of the weights to `device`, showing progress.
    pub fn load(self, device: &Device) -> Result<Model> {
        let whole = Placement { device: device.clone(), layers: 0..self.config.layers };
        self.load_split(&[whole])
    }

    /// Sends each device the weights of its layers, showing progress. The first also gets the embeddings.
    pub fn load_split(mut self, placements: &[Placement]) -> Result<Model> {
        let first = &placements.first().context("no device is given")?.device;
        let activations = self.activations_on(placements.iter().map(|it| &it.device))?;
        let bytes = |part: &Part, (name, shape): &Expected| {
            let data = self.files.get(name)?.data()?;
            let format = self
                .matrix_format(part)?
                .filter(|_| shape.len() > 1 && part.layout != Layout::Transposed);
            let sent = if let Some(format) = format { data.quantized(format)? } else { data };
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
        let model = Loader::new(&self, activations).model(placements)?;
        for Placement { device, .. } in placements {
            device.sync().with_context(|| device.to_string())?;
        }
        Ok(model)
    }

    pub(crate) fn matrix_format(&self, part: &Part) -> Result<Option<Quantization>> {
        let Some((name, shape)) = part.weights.first() else { return Ok(None) };
        let Some(format) = self.format else { return Ok(None) };
        let is_whole = |size: &usize| size.is_multiple_of(format.block_len());
        let sides = if part.layout == Layout::Transposed { &shape[..] } else { &shape[1..] };
        let fits = shape.len() == 2 && sides.iter().all(is_whole);
        let fits =
            fits && self.tuning != Tuning::Full && self.files.get(name)?.dtype()? != DType::F64;
        Ok(fits.then_some(format))
    }

    pub(crate) fn matrix_dtype(&self, part: &Part) -> Result<DType> {
        let stored = self.files.get(&part.weights[0].0)?.dtype()?;
        Ok(if self.tuning == Tuning::Full || stored == DType::F64 {
            self.asked_dtype().unwrap_or(DType::F32)
        } else {
            self.asked_dtype().unwrap_or(stored)
        })
    }
}

fn are_equal([a, b]: [&WeightData; 2]) -> Result<bool> {
    Ok(a.dtype() == b.dtype() && a.fingerprint()? == b.fingerprint()?)
}
