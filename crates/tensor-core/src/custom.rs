//! Ops that a server's own code provides.

#[cfg(feature = "remote-server")]
mod handler;

use std::fmt;

#[cfg(feature = "remote-server")]
pub use handler::CustomOp;
use serde::Serialize;
use tensor_ir::{CustomCall, Op};

use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// A tensor's shape and dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorSpec {
    shape: Vec<usize>,
    dtype: DType,
}

impl TensorSpec {
    /// A tensor of `shape` and `dtype`.
    pub fn new(shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        Self { shape: shape.as_ref().into(), dtype }
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

impl From<&Tensor> for TensorSpec {
    fn from(tensor: &Tensor) -> Self {
        Self::new(tensor.shape(), tensor.dtype())
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Calls the custom ops of a device's server.
#[derive(Clone, Debug)]
pub struct CustomOpClient(Device);

impl CustomOpClient {
    /// A client for the ops on `device`.
    pub fn new(device: &Device) -> Self {
        Self(device.clone())
    }

    /// Queues a call of the op `name`, and returns at once, as any op does.
    ///
    /// `arguments` must have the type that the server's op takes, in at most 64 KiB. The server
    /// checks `outputs` by the op's shape rule. If they differ, if the name is unknown, or if the
    /// handler fails or panics, the results are poisoned, and nothing else is.
    /// [`Tensor::with_gradient`] gives them a gradient.
    pub fn call(
        &self,
        name: &str,
        inputs: &[&Tensor],
        arguments: &impl Serialize,
        outputs: &[TensorSpec],
    ) -> Result<Vec<Tensor>> {
        let named = |error: Error| error.context(format_args!("custom op {name:?}"));
        let arguments = postcard::to_stdvec(arguments)
            .map_err(|e| named(Error::invalid(format!("its arguments cannot be coded: {e}"))))?;
        let outputs = outputs.iter().map(|spec| (spec.shape().into(), spec.dtype)).collect();
        let call = Box::new(CustomCall { name: name.into(), arguments, outputs });
        let handles: Vec<_> = inputs.iter().map(|input| &input.0).collect();
        let outputs = self
            .0
            .0
            .run_many(Op::Custom { call }, &handles, crate::ops::decompose)
            .map_err(named)?;
        let name = name.to_owned();
        let none = move |_| {
            Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "custom op {name:?} has no gradient; give it one with Tensor::with_gradient, or detach its inputs"
                ),
            ))
        };
        Ok(Tensor::with_gradient(
            outputs.into_iter().map(Tensor::untracked).collect(),
            inputs,
            none,
        ))
    }
}
