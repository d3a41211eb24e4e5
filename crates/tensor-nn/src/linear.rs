//! The fully connected layer.

use tensor_core::{Error, Result, Tensor};

/// `x * weightᵀ + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Kept as the view that `matmul` takes, which spares an op in each call.
    transposed: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// A layer with a weight of `[out, in]` and a bias of `[out]`. The weight may have half
    /// precision where the inputs and the bias are `f32`.
    pub fn new(weight: &Tensor, bias: Option<Tensor>) -> Result<Self> {
        match (weight.shape(), &bias) {
            ([out, _], Some(bias)) if bias.shape() != [*out] => Err(Error::invalid(format!(
                "linear: the bias {bias:?} does not fit the weight {weight:?}"
            ))),
            ([_, _], _) => Ok(Self { transposed: weight.t()?, bias }),
            _ => Err(Error::invalid(format!("linear: the weight {weight:?} is not [out, in]"))),
        }
    }

    /// Takes `[..., in]` to `[..., out]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = x.matmul(&self.transposed)?;
        self.bias.as_ref().map_or_else(|| Ok(product.clone()), |bias| product.add(bias))
    }
}
