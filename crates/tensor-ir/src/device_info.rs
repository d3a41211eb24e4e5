//! What a device is and what it can run.

use serde::{Deserialize, Serialize};

use crate::{
    CheckedOp, DType, DTypeSet, Error, ErrorKind, Meta, Op, OpSpec, Quantization, Result, printable,
};

/// What sort of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "u8", into = "u8")]
#[non_exhaustive]
pub enum DeviceKind {
    /// Neither of the others, or a kind that only a newer peer knows.
    Other = 0,
    /// A CPU.
    Cpu = 1,
    /// A GPU or another accelerator.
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

    /// A device that stores `stored`, and runs the core ops and those for which `has_kernel` holds.
    /// That is asked of one op of each row of the table, so it must not look at other fields than
    /// the family's member.
    pub fn core_and(stored: DTypeSet, has_kernel: impl Fn(&Op) -> bool) -> Self {
        Self::new(stored, |spec| {
            let op = spec.sample();
            if op.core().is_some() || has_kernel(&op) { stored } else { DTypeSet::NONE }
        })
    }

    /// A device that stores `stored`, and runs only the core ops. That is enough for every op.
    pub fn core(stored: DTypeSet) -> Self {
        Self::core_and(stored, |_| false)
    }

    /// Whether the device has a kernel for `op` on `dtype`.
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
    tensor_cores: DTypeSet,
}

fn printable_text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map(|text| printable(&text))
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(name: &str, kind: DeviceKind, capabilities: Capabilities) -> Self {
        Self { name: printable(name), kind, capabilities, tensor_cores: DTypeSet::NONE }
    }

    /// The same device, whose matmuls of `dtypes` run on tensor cores.
    #[must_use]
    pub fn with_tensor_cores(self, dtypes: DTypeSet) -> Self {
        Self { tensor_cores: dtypes, ..self }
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

    /// The dtypes whose matmuls run on tensor cores. By default there are none.
    pub fn tensor_cores(&self) -> DTypeSet {
        self.tensor_cores
    }

    /// What it runs.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The quantized formats that it multiplies as they are. It unpacks the others first.
    pub fn quantizations(&self) -> impl Iterator<Item = Quantization> {
        Quantization::ALL.iter().copied().filter(|&format| {
            self.capabilities.runs(Op::QuantizedMatmul { format }.spec(), DType::F32)
        })
    }

    /// Whether [`check_op`](Self::check_op) accepts the op.
    #[doc(hidden)]
    #[inline(always)]
    pub fn has_kernel(&self, checked: &CheckedOp, inputs: &[&Meta]) -> bool {
        let outputs = checked.outputs();
        let is_listed = match (checked.op(), inputs.first().copied().or(outputs.first())) {
            (Op::Custom { .. } | Op::Drop, _) | (_, None) => true,
            (op, Some(first)) => self.capabilities.runs(op.spec(), first.dtype),
        };
        is_listed && outputs.iter().all(|meta| self.dtypes().contains(meta.dtype))
    }

    /// Refuses an op that the device lacks, naming the op, the dtype and the device.
    #[doc(hidden)]
    #[inline]
    pub fn check_op(&self, checked: &CheckedOp, inputs: &[&Meta]) -> Result<()> {
        if self.has_kernel(checked, inputs) {
            return Ok(());
        }
        let spec = checked.op().spec();
        let all = || inputs.iter().copied().chain(checked.outputs()).map(|meta| meta.dtype);
        all().try_for_each(|dtype| self.check_dtype(&spec, dtype))?;
        all().next().map_or(Ok(()), |first| Err(self.lacks(&spec, first)))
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
