//! Ops that an application adds to a device.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tensor_ir::{Meta, Result};

use crate::Backend;

/// The server's side of a custom op. An error or a panic poisons the call's outputs.
pub trait CustomHandler: Send + Sync {
    /// The name that clients call it by.
    fn name(&self) -> &str;

    /// The shape rule: what the op makes from such inputs and these coded arguments.
    fn outputs(&self, inputs: &[Meta], arguments: &[u8]) -> Result<Vec<Meta>>;

    /// Makes the outputs, with `backend` as the device that the caller's session is on.
    fn run(
        &self,
        backend: &Backend,
        inputs: Vec<(Meta, Bytes)>,
        arguments: &[u8],
    ) -> Result<Vec<(Meta, Bytes)>>;
}

pub(crate) type CustomHandlers = BTreeMap<String, Arc<dyn CustomHandler>>;
