//! Which of a worker's devices each local device stands for.

use std::collections::BTreeMap;
use std::fmt;

use crate::{DeviceName, Error, Result};

/// Local devices, each with its own device of one worker.
#[derive(Clone, Debug, Default)]
pub struct DeviceMap(pub BTreeMap<DeviceName, DeviceName>);

impl DeviceMap {
    pub fn insert(&mut self, source: DeviceName, target: DeviceName) -> Result<()> {
        match self.0.iter().find(|(from, to)| (**from == source) != (**to == target)) {
            Some((from, to)) => Err(Error::invalid(format!(
                "{source} cannot map to {target}: {from} maps to {to} already, and a map is one-to-one"
            ))),
            None => {
                self.0.insert(source, target);
                Ok(())
            }
        }
    }

    /// The map for a worker that calls its devices `labels`.
    pub fn place(&self, labels: &[String]) -> Result<Placement> {
        let mut placement = Placement { labels: labels.into(), map: Self::default() };
        // Two spellings may turn out to be one device.
        for (source, target) in &self.0 {
            placement.map.insert(*source, DeviceName::Index(placement.index_of(*target)?))?;
        }
        // CPUs stand for each other, unless the map has another use for either.
        if let Ok(index) = placement.index_of(DeviceName::Cpu) {
            let _ = placement.map.insert(DeviceName::Cpu, DeviceName::Index(index));
        }
        Ok(placement)
    }
}

/// A map whose targets are indices of a worker's devices.
#[derive(Debug)]
pub struct Placement {
    labels: Vec<String>,
    map: DeviceMap,
}

impl Placement {
    pub fn index_of(&self, device: DeviceName) -> Result<usize> {
        let found = match device {
            DeviceName::Index(index) => Some(index).filter(|index| *index < self.labels.len()),
            named => self
                .labels
                .iter()
                .position(|label| label.split(' ').any(|name| name.parse() == Ok(named))),
        };
        found.ok_or_else(|| {
            Error::invalid(format!("it has no device {device}, only {:?}", self.labels))
        })
    }

    pub fn target_of(&self, source: DeviceName) -> Result<usize> {
        self.index_of(
            *self.map.0.get(&source).ok_or_else(|| missing(format_args!("from {source}")))?,
        )
    }

    pub fn source_of(&self, index: usize) -> Result<DeviceName> {
        let entry = self.map.0.iter().find(|(_, target)| **target == DeviceName::Index(index));
        entry
            .map(|(source, _)| *source)
            .ok_or_else(|| missing(format_args!("to its device {index} ({})", self.labels[index])))
    }
}

fn missing(entry: fmt::Arguments) -> Error {
    Error::invalid(format!("its device map has no entry {entry}; add one with set_device_map"))
}
