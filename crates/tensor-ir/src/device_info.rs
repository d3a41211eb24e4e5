//! What a device is and what it can run.

use serde::{Deserialize, Serialize};

use crate::{CheckedOp, DType, DTypeSet, Error, ErrorKind, Meta, Op, OpSpec, Result, printable};

/// What sort of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "u8", into = "u8")]
#[non_exhaustive]
pub enum DeviceKind {
    /// Neither of the others, or a kind that only a newer peer knows.
    Other = 0,
    /// A processor.
    Cpu = 1,
    /// A graphics card or another accelerator.
    Gpu = 2,
}

#[doc(hidden)]
impl From<u8> for DeviceKind {
    fn from(tag: u8) -> Self {
        [Self::Cpu, Self::Gpu].into_iter().find(|kind| *kind as u8 == tag).unwrap_or(Self::Other)
    }
}

#[doc(hidden)]
impl From<DeviceKind> for u8 {
    fn from(kind: DeviceKind) -> u8 {
        kind as u8
    }
}

/// The dtypes that a device stores, and those on which it runs each op.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "SparseCapabilities", into = "SparseCapabilities")]
pub struct Capabilities {
    stored: DTypeSet,
    by_code: Vec<DTypeSet>,
}

/// The wire form: the stored dtypes, then op codes with their dtypes.
type SparseCapabilities = (DTypeSet, Vec<(u16, DTypeSet)>);

impl Capabilities {
    /// Every op on every dtype.
    pub fn all() -> Self {
        Self::new(DTypeSet::ALL, |_| DTypeSet::ALL)
    }

    /// A device that stores `stored`, and runs each op on the dtypes that `runs` gives for it.
    pub fn new(stored: DTypeSet, runs: impl Fn(OpSpec) -> DTypeSet) -> Self {
        let row = |spec: OpSpec| (spec.code, runs(spec).intersection(spec.dtypes));
        (stored, OpSpec::all().into_iter().map(row).collect()).into()
    }

    /// Whether the device runs `op` on `dtype`.
    #[inline]
    pub fn runs(&self, op: OpSpec, dtype: DType) -> bool {
        self.stored.contains(dtype)
            && self.by_code.get(usize::from(op.code)).is_some_and(|set| set.contains(dtype))
    }
}

#[doc(hidden)]
impl From<SparseCapabilities> for Capabilities {
    fn from((stored, mut rows): SparseCapabilities) -> Self {
        rows.retain(|(_, dtypes)| *dtypes != DTypeSet::NONE);
        let len = rows.iter().map(|(code, _)| usize::from(*code) + 1).max().unwrap_or(0);
        let mut by_code = vec![DTypeSet::NONE; len];
        for (code, dtypes) in rows {
            by_code[usize::from(code)] = dtypes;
        }
        Self { stored, by_code }
    }
}

#[doc(hidden)]
impl From<Capabilities> for SparseCapabilities {
    fn from(all: Capabilities) -> Self {
        let rows = (0..=u16::MAX).zip(all.by_code).filter(|(_, set)| *set != DTypeSet::NONE);
        (all.stored, rows.collect())
    }
}

/// What a device is and what it can run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    #[serde(deserialize_with = "printable_text")]
    name: String,
    kind: DeviceKind,
    capabilities: Capabilities,
}

fn printable_text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map(|text| printable(&text))
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(name: &str, kind: DeviceKind, capabilities: Capabilities) -> Self {
        Self { name: printable(name), kind, capabilities }
    }

    /// The hardware's name, for people.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What sort of hardware it is.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// The dtypes that it stores.
    pub fn dtypes(&self) -> DTypeSet {
        self.capabilities.stored
    }

    /// What it runs.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Refuses an op that the device lacks, naming the op, the dtype and the device.
    #[doc(hidden)]
    #[inline]
    pub fn check_op(&self, checked: &CheckedOp, inputs: &[&Meta]) -> Result<()> {
        let spec = checked.op().spec();
        let first = inputs.first().copied().or(checked.outputs().first());
        let first = first.filter(|_| !matches!(checked.op(), Op::Custom { .. }));
        if let Some(meta) = first.filter(|meta| !self.capabilities.runs(spec, meta.dtype)) {
            return Err(self.lacks(&spec, meta.dtype));
        }
        checked.outputs().iter().try_for_each(|meta| self.check_dtype(&spec, meta.dtype))
    }

    /// Refuses a dtype that the device cannot store, for the action `doing`.
    #[doc(hidden)]
    #[inline]
    pub fn check_dtype(&self, doing: &dyn std::fmt::Display, dtype: DType) -> Result<()> {
        if self.dtypes().contains(dtype) { Ok(()) } else { Err(self.lacks(doing, dtype)) }
    }

    fn lacks(&self, op: &dyn std::fmt::Display, dtype: DType) -> Error {
        let name = &self.name;
        Error::new(ErrorKind::Unsupported, format!("{op} on {dtype} is not supported by {name}"))
    }
}
