//! Devices that the program around the command provides.

use std::fmt;

use teletensor::{Device, Error, Result};

/// What `serve` asks of a [`DeviceFamily`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceRequest<'a> {
    /// What follows the family's name and its colon: `cuda:0` of `torch:cuda:0`. It may be empty.
    pub name: &'a str,
    /// `--memory-limit`, in bytes.
    pub memory_limit: Option<u64>,
    /// `--threads`.
    pub threads: Option<usize>,
}

/// A GPU or another accelerator that a [`DeviceFamily`] has found on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accelerator {
    /// What follows the family's name and its colon, such as `cuda:0`.
    pub name: String,
    /// The hardware's name, for people.
    pub hardware: String,
    /// What drives it.
    pub api: String,
    /// Its memory in bytes.
    pub memory: u64,
}

type List = dyn Fn() -> Option<Vec<Accelerator>> + Send + Sync;
type Open = dyn Fn(DeviceRequest<'_>) -> Result<Device> + Send + Sync;

/// The devices whose strings start with one name, such as the `torch` of `torch:cuda:0`.
pub struct DeviceFamily {
    name: String,
    open: Box<Open>,
    list: Box<List>,
}

impl DeviceFamily {
    /// The family `name`. `open` makes each device, most often with `Device::from_backend`.
    pub fn new(
        name: impl Into<String>,
        open: impl Fn(DeviceRequest<'_>) -> Result<Device> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), open: Box::new(open), list: Box::new(|| None) }
    }

    /// Says how to find its accelerators. `devices` shows them. Unless `list` gives `None`, `serve`
    /// hosts them in place of wgpu's by default, and `cuda:N` means the one of that name. So an empty
    /// list says that this process may use no GPU, as when `CUDA_VISIBLE_DEVICES` hides them all.
    pub fn with_accelerators(
        mut self,
        list: impl Fn() -> Option<Vec<Accelerator>> + Send + Sync + 'static,
    ) -> Self {
        self.list = Box::new(list);
        self
    }

    /// Its accelerators, each with its device string.
    pub(crate) fn accelerators(&self) -> Option<Vec<(String, Accelerator)>> {
        let named = |it: Accelerator| (format!("{}:{}", self.name, it.name), it);
        Some((self.list)()?.into_iter().map(named).collect())
    }

    pub(crate) fn has_cuda(&self) -> bool {
        (self.list)().is_some_and(|all| all.iter().all(|it| it.name.starts_with("cuda:")))
    }

    /// The rest of the device string `spec`, if that is of this family.
    fn member<'a>(&self, spec: &'a str) -> Option<&'a str> {
        let spec = spec.trim();
        let (family, member) = spec.split_once(':').unwrap_or((spec, ""));
        family.eq_ignore_ascii_case(&self.name).then_some(member)
    }

    pub(crate) fn open(&self, request: DeviceRequest<'_>) -> Result<Device> {
        (self.open)(request)
    }
}

/// The family that `spec` belongs to, with its name there. `cuda:N` belongs to one that has CUDA.
pub(crate) fn family_of<'a>(
    spec: &'a str,
    families: &'a [DeviceFamily],
) -> Result<Option<(&'a DeviceFamily, &'a str)>> {
    let named = families.iter().find_map(|family| Some((family, family.member(spec)?)));
    if named.is_some() {
        return Ok(named);
    }
    let spec = spec.trim();
    match spec.split(':').next().unwrap_or_default().to_ascii_lowercase().as_str() {
        "cuda" => Ok(families.iter().find(|it| it.has_cuda()).map(|family| (family, spec))),
        "torch" => Err(Error::invalid(format!(
            "{spec} needs the `teletensor` command of the Python wheel, and Cargo built this one; \
             run `pip install .` in Teletensor's repository, in the environment that has PyTorch"
        ))),
        _ => Ok(None),
    }
}

impl fmt::Debug for DeviceFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceFamily").field(&self.name).finish()
    }
}
