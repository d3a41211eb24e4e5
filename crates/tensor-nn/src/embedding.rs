//! The lookup table.

use tensor_core::{Error, Result, Tensor};

/// A table with one row for each id.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Tensor,
}

impl Embedding {
    /// A table of `[ids, size]`.
    pub fn new(weight: &Tensor) -> Result<Self> {
        match weight.rank() {
            2 => Ok(Self { weight: weight.clone() }),
            _ => {
                Err(Error::invalid(format!("embedding: the weight {weight:?} is not [ids, size]")))
            }
        }
    }

    /// Takes integer ids of any shape to `[..., size]`, in the table's dtype.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.weight.index_select(0, ids)
    }
}
