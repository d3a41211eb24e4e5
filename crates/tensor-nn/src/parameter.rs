//! A weight that layers share and optimizers change.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tensor_core::{DType, Device, Error, Result, Tensor, no_grad};

/// A cell that holds a weight. Clones are the same parameter, and compare equal: give one to two
/// layers to tie them.
///
/// A plain tensor converts into one that gets no gradient until an optimizer is given it, so
/// inference records nothing. Only [`set_trainable`](Self::set_trainable) keeps it from training.
#[derive(Clone)]
pub struct Parameter(Arc<Cell>);

struct Cell {
    value: Mutex<Tensor>,
    is_frozen: AtomicBool,
}

impl Parameter {
    /// A parameter that is trained.
    pub fn new(value: &Tensor) -> Result<Self> {
        value.require_grad().map(Self::holding)
    }

    /// One that no optimizer changes, such as a running statistic.
    pub fn frozen(value: &Tensor) -> Self {
        let parameter = Self::holding(value.detach());
        parameter.0.is_frozen.store(true, Ordering::Relaxed);
        parameter
    }

    fn holding(value: Tensor) -> Self {
        Self(Arc::new(Cell { value: Mutex::new(value), is_frozen: AtomicBool::new(false) }))
    }

    /// A trained one of `f32`, uniform within `1 / sqrt(fan_in)` of zero, as PyTorch's layers start.
    pub fn uniform(shape: impl AsRef<[usize]>, fan_in: usize, device: &Device) -> Result<Self> {
        let bound = (fan_in.max(1) as f64).sqrt().recip();
        Self::new(&Tensor::rand(shape, DType::F32, device)?.mul(2.0 * bound)?.sub(bound)?)
    }

    /// A trained one of `size` numbers of `f32` that are all `value`.
    pub(crate) fn full(size: usize, value: f64, device: &Device) -> Result<Self> {
        Self::new(&Tensor::full([size], value, DType::F32, device)?)
    }

    /// Its current value. While that is held, an update has to copy the weight.
    pub fn value(&self) -> Tensor {
        self.0.value.lock().clone()
    }

    /// Its value for an element-wise op with `x`: half precision becomes `f32` if `x` is. That is a
    /// copy, so it is for small parameters such as a bias.
    pub(crate) fn value_beside(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype() == DType::F32 { self.value().upcast() } else { Ok(self.value()) }
    }

    /// Converts it if it holds floats. Its gradient is then dropped.
    pub(crate) fn convert_floats(&self, dtype: DType) -> Result<()> {
        let mut value = self.0.value.lock();
        if value.dtype().is_float() && value.dtype() != dtype {
            let new = value.detach().to_dtype(dtype)?;
            *value = if value.requires_grad() { new.require_grad()? } else { new };
        }
        Ok(())
    }

    /// Whether it gets a gradient.
    pub fn is_trainable(&self) -> bool {
        self.0.value.lock().requires_grad()
    }

    /// Freezes it, or lets it be trained.
    pub fn set_trainable(&self, trainable: bool) -> Result<()> {
        let mut value = self.0.value.lock();
        if trainable != value.requires_grad() {
            *value = if trainable { value.require_grad()? } else { value.detach() };
        }
        self.0.is_frozen.store(!trainable, Ordering::Relaxed);
        Ok(())
    }

    /// Lets it be trained, unless it is frozen or holds no floats.
    pub(crate) fn train_unless_frozen(&self) -> Result<()> {
        if self.0.is_frozen.load(Ordering::Relaxed) || !self.value().dtype().is_float() {
            return Ok(());
        }
        self.set_trainable(true)
    }

    /// What backward passes have added up for it since the last step.
    pub fn grad(&self) -> Option<Tensor> {
        self.0.value.lock().grad()
    }

    /// Replaces its value with one of the same shape, which takes its dtype and its device. Its
    /// gradient is dropped.
    pub fn set(&self, new: &Tensor) -> Result<()> {
        let mut value = self.0.value.lock();
        if new.shape() != value.shape() {
            return Err(Error::invalid(format!("the parameter {value:?} cannot become {new:?}")));
        }
        let new = new.detach().to_device(&value.device())?.to_dtype(value.dtype())?;
        *value = if value.requires_grad() { new.require_grad()? } else { new };
        Ok(())
    }

    /// Changes it by in-place ops such as `sub_`, which are not recorded. `change` must not use
    /// this parameter in another way.
    pub fn update<T>(&self, change: impl FnOnce(&mut Tensor) -> Result<T>) -> Result<T> {
        no_grad(|| change(&mut self.0.value.lock()))
    }
}

/// Checks that a layer's weight has `rank`, and its bias one value for each of the `outputs` that
/// the weight's shape gives.
pub(crate) fn check_weights(
    layer: &str,
    weight: &Parameter,
    rank: usize,
    bias: Option<&Parameter>,
    outputs: impl FnOnce(&[usize]) -> usize,
) -> Result<()> {
    let weight = weight.value();
    if weight.rank() != rank {
        return Err(Error::invalid(format!(
            "{layer}: the weight {weight:?} does not have {rank} dimensions"
        )));
    }
    if let Some(bias) = bias.map(Parameter::value)
        && bias.shape() != [outputs(weight.shape())]
    {
        return Err(Error::invalid(format!(
            "{layer}: the bias {bias:?} does not fit the weight {weight:?}"
        )));
    }
    Ok(())
}

impl From<&Tensor> for Parameter {
    fn from(value: &Tensor) -> Self {
        let leaf = value.requires_grad().then(|| value.require_grad().ok()).flatten();
        Self::holding(leaf.unwrap_or_else(|| value.detach()))
    }
}

impl From<Tensor> for Parameter {
    fn from(value: Tensor) -> Self {
        Self::from(&value)
    }
}

impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Parameter {}

impl Hash for Parameter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Parameter").field(&self.value()).finish()
    }
}
