//! The call of an op that a server has registered.

use serde::{Deserialize, Serialize};

use super::{Field, FieldSource};
use crate::{DType, Dims};

/// A call of a custom op.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CustomCall {
    /// The name that it is registered under.
    pub name: String,
    /// Its arguments, coded with postcard.
    pub arguments: Vec<u8>,
    /// The outputs that the caller expects. The op's own rule has to agree.
    pub outputs: Vec<(Dims, DType)>,
}

impl CustomCall {
    /// The most bytes of a name.
    pub const MAX_NAME: usize = 128;
    /// The most bytes of arguments.
    pub const MAX_ARGUMENTS: usize = 64 << 10;
    /// The most outputs.
    pub const MAX_OUTPUTS: usize = 64;
}

impl Field for Box<CustomCall> {
    fn take(_: &mut dyn FieldSource, _: &str) -> Self {
        Self::default()
    }

    fn heap_bytes(&self) -> usize {
        let outputs = self.outputs.iter().map(|(dims, _)| 96 + dims.heap_bytes());
        self.name.len() + self.arguments.len() + outputs.sum::<usize>()
    }
}
