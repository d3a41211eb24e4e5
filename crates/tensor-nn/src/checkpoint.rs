//! All that a run needs to go on as if it had never stopped, in one safetensors file.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tensor_core::{Device, Result};

use crate::weights::{file_error, save_with_metadata};
use crate::{Module, Optimizer, Parameter, WeightFiles};

/// The keys of the file's metadata that hold the format's version, and the [`Facts`] as JSON.
const VERSION_KEY: &str = "teletensor_checkpoint_version";
const FACTS_KEY: &str = "teletensor_checkpoint";
const VERSION: &str = "1";

/// Where a run stands. It is saved with the model's weights, the optimizer's state and the random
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
struct Facts {
    step: u64,
    notes: BTreeMap<String, String>,
    optimizer_steps: u64,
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
    let mut seen = std::collections::HashSet::new();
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
        let (path, parameters, state) = (path.as_ref(), named(model, optimizer), optimizer.state());
        let facts = Facts {
            step: self.step,
            notes: self.notes.clone(),
            optimizer_steps: state.steps,
            learning_rate: state.learning_rate.to_string(),
            random: devices(&parameters).iter().map(Device::rng_state).collect(),
        };
        let facts = serde_json::to_string(&facts).map_err(|e| file_error(path, e))?;
        let tensors =
            parameters.into_iter().map(|(name, it)| (name, it.value().detach())).collect();
        save_with_metadata(path, tensors, &[(VERSION_KEY, VERSION), (FACTS_KEY, &facts)])
    }

    /// Reads only where the run stood.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        open(path.as_ref()).map(|(_, Facts { step, notes, .. })| Self { step, notes })
    }

    /// Puts `model`, `optimizer` and their devices' random numbers back as they were saved. If the
    /// file does not fit them, the error names the tensor, and nothing has changed.
    pub fn load(
        path: impl AsRef<Path>,
        model: &dyn Module,
        optimizer: &mut dyn Optimizer,
    ) -> Result<Self> {
        let (path, parameters) = (path.as_ref(), named(model, optimizer));
        let (file, facts) = open(path)?;
        let learning_rate = facts
            .learning_rate
            .parse()
            .map_err(|e| file_error(path, format_args!("its learning rate is damaged: {e}")))?;
        for (name, parameter) in &parameters {
            let (stored, value) = (file.get(name)?, parameter.value());
            if (stored.shape(), stored.dtype()?) != (value.shape(), value.dtype()) {
                return Err(file_error(
                    path,
                    format_args!(
                        "{name} is {}{:?} there, and {value:?} here",
                        stored.dtype()?,
                        stored.shape()
                    ),
                ));
            }
        }
        if let Some((name, _)) =
            file.iter().find(|(name, _)| parameters.iter().all(|(known, _)| known != name))
        {
            return Err(file_error(
                path,
                format_args!("it has {name}, which this model or optimizer has not"),
            ));
        }
        for (name, parameter) in &parameters {
            parameter.set(&file.load(name, &parameter.value().device())?)?;
        }
        devices(&parameters)
            .iter()
            .zip(facts.random)
            .for_each(|(device, state)| device.set_rng_state(state));
        let state = optimizer.state_mut();
        (state.steps, state.learning_rate) = (facts.optimizer_steps, learning_rate);
        Ok(Self { step: facts.step, notes: facts.notes })
    }
}

fn open(path: &Path) -> Result<(WeightFiles, Facts)> {
    let file = WeightFiles::open(path)?.without_store();
    let facts = match file.metadata(VERSION_KEY) {
        None => return Err(file_error(path, "it holds weights, but is no checkpoint")),
        Some(VERSION) => serde_json::from_str(file.metadata(FACTS_KEY).unwrap_or_default()),
        Some(other) => {
            return Err(file_error(
                path,
                format_args!("its format, version {other}, needs a newer release"),
            ));
        }
    };
    Ok((file, facts.map_err(|e| file_error(path, format_args!("its metadata is damaged: {e}")))?))
}
