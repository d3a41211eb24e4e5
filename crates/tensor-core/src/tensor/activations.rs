//! Activations that are made of other ops. At a kink, the gradient is PyTorch's.

use crate::{Dim, Result, Tensor};

impl Tensor {
    /// `x` where it is positive, and else `negative_slope * x`. PyTorch's default is 0.01.
    pub fn leaky_relu(&self, negative_slope: f64) -> Result<Self> {
        self.steps_in_f32("leaky_relu", |x| x.gt(0)?.where_cond(x, &x.mul(negative_slope)?))
    }

    /// `x` where it is positive, and else `alpha * (e^x - 1)`. PyTorch's default is 1.
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        self.steps_in_f32("elu", |x| {
            let is_positive = x.gt(0)?;
            // An overflow in the branch that is not taken would make the gradient NaN.
            let negative = x.masked_fill(&is_positive, 0)?;
            is_positive.where_cond(x, &negative.expm1()?.mul(alpha)?)
        })
    }

    /// The scaled [`elu`](Self::elu) of self-normalizing networks.
    pub fn selu(&self) -> Result<Self> {
        self.steps_in_f32("selu", |x| x.elu(1.673_263_242_354_377_2)?.mul(1.050_700_987_355_480_5))
    }

    /// `log(1 + e^x)`, and `x` itself above 20, as with PyTorch's defaults.
    pub fn softplus(&self) -> Result<Self> {
        self.steps_in_f32("softplus", |x| {
            let is_linear = x.gt(20)?;
            is_linear.where_cond(x, &x.masked_fill(&is_linear, 0)?.exp()?.log1p()?)
        })
    }

    /// The logarithm of the sigmoid, without its underflow.
    pub fn log_sigmoid(&self) -> Result<Self> {
        self.steps_in_f32("log_sigmoid", |x| x.minimum(0)?.sub(&x.abs()?.neg()?.exp()?.log1p()?))
    }

    /// `x * tanh(softplus(x))`.
    pub fn mish(&self) -> Result<Self> {
        self.steps_in_f32("mish", |x| x.softplus()?.tanh()?.mul(x))
    }

    /// [`clamp`](Self::clamp), but with no gradient at the bounds.
    pub fn hardtanh(&self, min: f64, max: f64) -> Result<Self> {
        if min > max {
            return Err(self.misuse("hardtanh", format_args!("min {min} is above max {max}")));
        }
        if !self.requires_grad() && self.dtype().is_float() {
            return self.clamp(min, max);
        }
        self.masked_fill(&self.le(min)?, min)?.masked_fill(&self.ge(max)?, max)
    }

    /// `x` held between 0 and 6.
    pub fn relu6(&self) -> Result<Self> {
        self.hardtanh(0.0, 6.0)
    }

    /// `relu6(x + 3) / 6`.
    pub fn hardsigmoid(&self) -> Result<Self> {
        self.steps_in_f32("hardsigmoid", |x| x.add(3)?.relu6()?.div(6))
    }

    /// `x * hardsigmoid(x)`.
    pub fn hardswish(&self) -> Result<Self> {
        self.steps_in_f32("hardswish", |x| x.hardsigmoid()?.mul(x))
    }

    /// The gated linear unit: the first half along `dim` times the sigmoid of the second.
    pub fn glu(&self, dim: impl Dim) -> Result<Self> {
        let dim = self.dim("glu", dim)?;
        let size = self.shape()[dim];
        if !size.is_multiple_of(2) {
            return Err(self.misuse("glu", format_args!("dimension {dim} has an odd size")));
        }
        self.steps_in_f32("glu", |x| {
            x.slice(dim, ..size / 2)?.mul(&x.slice(dim, size / 2..)?.sigmoid()?)
        })
    }
}
