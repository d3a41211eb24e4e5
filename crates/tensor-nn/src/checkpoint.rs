//! All that a training run needs to resume exactly, in one safetensors file.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tensor_core::{DType, Device, Result, Tensor};

use crate::optimizer::{Entry, REMAINDER};
use crate::weights::{file_error, save_with_metadata};
use crate::{Module, Optimizer, OptimizerState, Parameter, WeightFiles};

/// The keys of the file's metadata that hold the format's version, and the [`Metadata`] as JSON.
const VERSION_KEY: &str = "teletensor_checkpoint_version";
const METADATA_KEY: &str = "teletensor_checkpoint";
const VERSION: &str = "1";

/// A training run's progress. It is saved with the model's weights, the optimizer's state and the random
/// state of each device that holds a weight.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// How many steps are done.
    pub step: u64,
    /// Whatever else the program wants to keep.
    pub notes: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    step: u64,
    notes: BTreeMap<String, String>,
    optimizer_steps: u64,
    /// For the parameters that have not had a gradient at each of those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    parameter_steps: BTreeMap<String, u64>,
    /// As text, which keeps every bit.
    learning_rate: String,
    random: Vec<tensor_core::RngState>,
}

fn named(model: &dyn Module, optimizer: &dyn Optimizer) -> Vec<(String, Parameter)> {
    let weights =
        model.named_parameters().into_iter().map(|(name, it)| (format!("model.{name}"), it));
    weights
        .chain(optimizer.state().named_slots().map(|(name, it)| (format!("optimizer.{name}"), it)))
        .collect()
}

/// The devices of `parameters`, in the order in which they first hold one.
fn devices(parameters: &[(String, Parameter)]) -> Vec<Device> {
    let mut seen = HashSet::new();
    parameters
        .iter()
        .map(|(_, it)| it.value().device())
        .filter(|device| seen.insert(device.clone()))
        .collect()
}

impl Checkpoint {
    /// A checkpoint after `step` steps.
    pub fn new(step: u64) -> Self {
        Self { step, notes: BTreeMap::new() }
    }

    /// Writes the file `path`. An earlier one is replaced only once the new one is whole, so a
    /// poisoned tensor, a full disk or a kill leaves that as it was.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        model: &dyn Module,
        optimizer: &dyn Optimizer,
    ) -> Result<()> {
        let path = path.as_ref();
        let parameters = named(model, optimizer);
        let state = optimizer.state();
        let metadata = Metadata {
            step: self.step,
            notes: self.notes.clone(),
            optimizer_steps: state.steps,
            parameter_steps: (state.entries.iter().filter(|entry| entry.steps != state.steps))
                .map(|entry| (entry.name.clone(), entry.steps))
                .collect(),
            learning_rate: state.learning_rate.to_string(),
            random: devices(&parameters).iter().map(Device::rng_state).collect(),
        };
        let metadata = serde_json::to_string(&metadata).map_err(|e| file_error(path, e))?;
        let tensors =
            parameters.into_iter().map(|(name, it)| (name, it.value().detach())).collect();
        save_with_metadata(path, tensors, &[(VERSION_KEY, VERSION), (METADATA_KEY, &metadata)])
    }

    /// Reads only the step and the notes.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        open(path.as_ref()).map(|(_, Metadata { step, notes, .. })| Self { step, notes })
    }

    /// Puts `model`, `optimizer` and their devices' random numbers back as they were saved. If the
    /// file does not fit them, the error names the tensor, and nothing has changed.
    pub fn load(
        path: impl AsRef<Path>,
        model: &dyn Module,
        optimizer: &mut dyn Optimizer,
    ) -> Result<Self> {
        let path = path.as_ref();
        let (file, metadata) = open(path)?;
        let learning_rate = metadata
            .learning_rate
            .parse()
            .map_err(|e| file_error(path, format_args!("its learning rate is damaged: {e}")))?;
        check_fit(path, &file, model, optimizer.state())?;

        let state = optimizer.state_mut();
        state.steps = metadata.optimizer_steps;
        state.learning_rate = learning_rate;
        for entry in &mut state.entries {
            let is_stored = has_slots(&file, entry, state.slot_names);
            entry.slots = Vec::new();
            entry.remainder = None;
            if is_stored || entry.parameter.is_trainable() {
                entry.reset(state.slot_names)?;
            }
            let usual = if is_stored || state.slot_names.is_empty() { state.steps } else { 0 };
            entry.steps = metadata.parameter_steps.get(&entry.name).copied().unwrap_or(usual);
        }
        let parameters = named(model, optimizer);
        for (name, parameter) in parameters.iter().filter(|(name, _)| file.get(name).is_ok()) {
            parameter.set(&file.load(name, &parameter.value().device())?)?;
        }
        for (device, state) in devices(&parameters).iter().zip(metadata.random) {
            device.set_rng_state(state);
        }
        Ok(Self { step: metadata.step, notes: metadata.notes })
    }
}

fn slot_key(entry: &Entry, slot: &str) -> String {
    format!("optimizer.{}.{slot}", entry.name)
}

/// Whether `file` has state for `entry`. It has none for what was not trained when it was saved.
fn has_slots(file: &WeightFiles, entry: &Entry, slot_names: &[&str]) -> bool {
    slot_names.iter().chain([&REMAINDER]).any(|slot| file.get(&slot_key(entry, slot)).is_ok())
}

fn check_fit(
    path: &Path,
    file: &WeightFiles,
    model: &dyn Module,
    state: &OptimizerState,
) -> Result<()> {
    let mut known = HashSet::new();
    let mut check = |name: String, value: Tensor, other_dtype: DType| {
        let stored = file.get(&name)?;
        let shape = stored.shape();
        let dtype = stored.dtype()?;
        if shape != value.shape() || ![value.dtype(), other_dtype].contains(&dtype) {
            let why = format_args!("{name} is {dtype}{shape:?} there, and {value:?} here");
            return Err(file_error(path, why));
        }
        known.insert(name);
        Ok(())
    };
    for (name, parameter) in model.named_parameters() {
        check(format!("model.{name}"), parameter.value(), parameter.value().dtype())?;
    }
    let is_stored = |entry: &Entry| has_slots(file, entry, state.slot_names);
    // A file with no slot of this optimizer is another's, and the first that it lacks is named.
    let is_anothers = !state.entries.iter().any(is_stored);
    for entry in state.entries.iter().filter(|entry| is_anothers || is_stored(entry)) {
        let has_remainder = file.get(&slot_key(entry, REMAINDER)).is_ok();
        for slot in state.slot_names.iter().chain(has_remainder.then_some(&REMAINDER)) {
            check(slot_key(entry, slot), entry.parameter.value(), entry.slot_dtype())?;
        }
    }
    match file.iter().find(|(name, _)| !known.contains(*name)) {
        Some((name, _)) => Err(file_error(
            path,
            format_args!("it has {name}, which this model or optimizer has not"),
        )),
        None => Ok(()),
    }
}

fn open(path: &Path) -> Result<(WeightFiles, Metadata)> {
    let file = WeightFiles::open(path)?.without_store();
    let metadata = match file.metadata(VERSION_KEY) {
        None => return Err(file_error(path, "it holds weights, but is no checkpoint")),
        Some(VERSION) => serde_json::from_str(file.metadata(METADATA_KEY).unwrap_or_default()),
        Some(other) => {
            return Err(file_error(
                path,
                format_args!("its format, version {other}, needs a newer release"),
            ));
        }
    };
    Ok((
        file,
        metadata.map_err(|e| file_error(path, format_args!("its metadata is damaged: {e}")))?,
    ))
}
