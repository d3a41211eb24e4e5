//! The MLP's activations, by the names that transformers gives them.

use std::f64::consts::SQRT_2;

use tensor_core::{Result, Tensor};

use crate::fields::Fields;

pub(crate) type Activation = fn(&Tensor) -> Result<Tensor>;

/// The one that `key` names, or else `default`.
pub(crate) fn read(json: &Fields, key: &str, default: &str) -> anyhow::Result<Activation> {
    Ok(match json.get::<String>(key)?.as_deref().unwrap_or(default) {
        "silu" | "swish" => Tensor::silu,
        "gelu" | "gelu_python" => Tensor::gelu,
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Tensor::gelu_tanh
        }
        "gelu_10" => |x| x.gelu()?.clamp(-10.0, 10.0),
        "quick_gelu" => |x| x.mul(1.702)?.sigmoid()?.mul(x),
        "relu" => Tensor::relu,
        "relu2" => |x| x.relu()?.square(),
        "relu6" => |x| x.clamp(0.0, 6.0),
        "leaky_relu" => |x| x.maximum(&x.mul(0.01)?),
        "hardswish" => |x| x.add(3.0)?.clamp(0.0, 6.0)?.mul(x)?.div(6.0),
        "mish" => |x| softplus(x)?.tanh()?.mul(x),
        "sqrtsoftplus" => |x| softplus(x)?.sqrt(),
        // The distribution function of a normal with this mean and deviation.
        "laplace" => |x| x.sub(LAPLACE_MEAN)?.div(0.282_095 * SQRT_2)?.erf()?.add(1.0)?.mul(0.5),
        "sigmoid" => Tensor::sigmoid,
        "tanh" => Tensor::tanh,
        "linear" => |x| Ok(x.clone()),
        other => anyhow::bail!("the activation {other:?} is not supported"),
    })
}

const LAPLACE_MEAN: f64 = 1.0 / SQRT_2;

/// `log(1 + exp(x))`, in a form that does not overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.abs()?.neg()?.exp()?.log1p()?.add(&x.relu()?)
}
