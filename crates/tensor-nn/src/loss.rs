//! Losses. Each is computed in at least `f32`, and rounded once to the dtype of its input.

mod classes;
mod elementwise;

pub use classes::{CrossEntropyOptions, cross_entropy, cross_entropy_with, nll_loss};
pub use elementwise::{
    binary_cross_entropy, binary_cross_entropy_with_logits, huber_loss, kl_div, l1_loss, mse_loss,
    smooth_l1_loss,
};
use tensor_core::{Result, Tensor};

/// How the losses of the elements become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They are given as they are.
    None,
}

impl Reduction {
    fn apply(self, losses: Tensor) -> Result<Tensor> {
        match self {
            Self::Mean => losses.mean(),
            Self::Sum => losses.sum(),
            Self::None => Ok(losses),
        }
    }
}
