//! Loads a module's parameters from stored tensors of the same names.

use std::collections::{BTreeMap, HashMap, HashSet};

use tensor_core::{DType, Device, Error, Result, Tensor};

use super::report::{LoadReport, ShapeMismatch};
use super::{StoredTensor, WeightFiles};
use crate::Parameter;

/// Buffers that PyTorch's modules store, and that hold nothing learnt.
const BOOKKEEPING: [&str; 3] = ["num_batches_tracked", "position_ids", "rotary_emb.inv_freq"];

/// How [`Module::load_state_dict_with`](crate::Module::load_state_dict_with) matches stored tensors
/// with parameters. The default is strict.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    is_lenient: bool,
    keeps_half_precision: bool,
    renames: Vec<Rename>,
    ignored: Vec<String>,
}

#[derive(Clone, Debug)]
enum Rename {
    StripPrefix(String),
    Replace { from: String, to: String },
}

impl LoadOptions {
    /// With `false`, what fits is loaded and the rest is reported. Unlike in PyTorch, that holds for
    /// a tensor of the wrong shape too.
    pub fn strict(self, strict: bool) -> Self {
        Self { is_lenient: !strict, ..self }
    }

    /// A float parameter becomes `f16` or `bf16` if it is stored so. Otherwise it keeps its dtype.
    pub fn keep_half_precision(self) -> Self {
        Self { keeps_half_precision: true, ..self }
    }

    /// Takes `prefix`, such as `bert.`, off the stored names that start with it.
    pub fn strip_prefix(mut self, prefix: &str) -> Self {
        self.renames.push(Rename::StripPrefix(prefix.into()));
        self
    }

    /// Replaces `from` with `to` wherever a stored name has it. Renames apply in the order of the calls.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.renames.push(Rename::Replace { from: from.into(), to: to.into() });
        self
    }

    /// Leaves out the parameters, and the stored tensors once renamed, whose names start with `prefix`.
    pub fn ignore(mut self, prefix: &str) -> Self {
        self.ignored.push(prefix.into());
        self
    }

    fn renamed(&self, stored: &str) -> String {
        let mut name = stored.to_owned();
        for rename in &self.renames {
            name = match rename {
                Rename::StripPrefix(prefix) => name.strip_prefix(prefix).unwrap_or(&name).into(),
                Rename::Replace { from, to } => name.replace(from, to),
            };
        }
        name
    }

    fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|prefix| name.starts_with(prefix))
    }
}

/// A stored tensor, under its name in the file.
type Entry<'a> = (&'a str, &'a StoredTensor);

fn is_bookkeeping(name: &str) -> bool {
    let mut owners = BOOKKEEPING.iter().filter_map(|buffer| name.strip_suffix(buffer));
    owners.any(|owner| owner.is_empty() || owner.ends_with('.'))
}

/// `parameters` has a tied one under each of its names.
pub fn load_state_dict(
    parameters: &[(String, Parameter)],
    weights: &WeightFiles,
    options: &LoadOptions,
) -> Result<LoadReport> {
    let in_context = |error: Error| error.context(weights.path().display());
    let (sources, report) = match_names(parameters, weights, options).map_err(in_context)?;
    if !options.is_lenient && !report.is_empty() {
        return Err(in_context(report.to_error()));
    }

    let mut loaded = Vec::new();
    for (parameter, (name, stored)) in sources {
        let old = parameter.value();
        let stored_dtype = stored.dtype().map_err(|error| error.context(name))?;
        let is_half = matches!(stored_dtype, DType::F16 | DType::BF16);
        let stays_half = options.keeps_half_precision && is_half && old.dtype().is_float();
        let dtype = if stays_half { stored_dtype } else { old.dtype() };
        let new = weights.load_as(name, dtype, &old.device())?;
        loaded.push((parameter, if old.requires_grad() { new.require_grad()? } else { new }));
    }
    // A device tells of a lack of memory only when it is asked.
    let devices: HashSet<Device> = loaded.iter().map(|(_, new)| Tensor::device(new)).collect();
    let syncs: Vec<_> = devices.iter().map(Device::sync_async).collect();
    for sync in syncs {
        sync.wait().map_err(in_context)?;
    }
    for (parameter, new) in loaded {
        parameter.update(|value| Ok(std::mem::replace(value, new)))?;
    }
    Ok(report)
}

/// The stored tensor of each parameter that has one of its shape, and what is left on both sides.
fn match_names<'a>(
    parameters: &'a [(String, Parameter)],
    weights: &'a WeightFiles,
    options: &LoadOptions,
) -> Result<(Vec<(&'a Parameter, Entry<'a>)>, LoadReport)> {
    let mut unused = renamed_entries(weights, options)?;
    let wanted = Vec::from_iter(parameters.iter().filter(|(name, _)| !options.ignores(name)));
    let mut found = HashMap::<&Parameter, Entry>::new();
    let mut sources = Vec::new();
    let mut mismatched = Vec::new();
    let mut accounted_for = HashSet::new();
    for (name, parameter) in wanted.iter().copied() {
        let Some(entry @ (_, stored)) = unused.remove(name) else { continue };
        accounted_for.insert(parameter);
        let expected = parameter.value().shape().to_vec();
        if stored.shape() != expected {
            mismatched.push(ShapeMismatch {
                name: name.clone(),
                stored: stored.shape().into(),
                expected,
            });
        } else if let Some(first) = found.get(parameter) {
            check_tied(*first, entry)?;
        } else {
            found.insert(parameter, entry);
            sources.push((parameter, entry));
        }
    }
    // Any one name of a tied parameter will do, and it is missing only under its first.
    let missing = wanted
        .into_iter()
        .filter(|(name, parameter)| !is_bookkeeping(name) && accounted_for.insert(parameter))
        .map(|(name, parameter)| (name.clone(), parameter.value().shape().to_vec()));
    let unexpected = unused
        .into_iter()
        .filter(|(name, _)| !is_bookkeeping(name))
        .map(|(name, (_, stored))| (name, stored.shape().to_vec()));
    Ok((sources, LoadReport::new(missing.collect(), unexpected.collect(), mismatched)))
}

fn renamed_entries<'a>(
    weights: &'a WeightFiles,
    options: &LoadOptions,
) -> Result<BTreeMap<String, Entry<'a>>> {
    let mut entries = BTreeMap::new();
    for entry @ (stored_name, _) in weights.iter() {
        let name = options.renamed(stored_name);
        if !options.ignores(&name)
            && let Some((other, _)) = entries.insert(name.clone(), entry)
        {
            return Err(Error::invalid(format!(
                "{other} and {stored_name} are both renamed to {name}; make the rename more exact"
            )));
        }
    }
    Ok(entries)
}

/// Otherwise one of the two would be dropped unseen.
fn check_tied((first_name, first): Entry, (second_name, second): Entry) -> Result<()> {
    let first = first.data()?;
    let second = second.data()?;
    if first.dtype() == second.dtype() && first.fingerprint()? == second.fingerprint()? {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{first_name} and {second_name} differ, and the module ties them; untie them, or ignore one"
    )))
}
