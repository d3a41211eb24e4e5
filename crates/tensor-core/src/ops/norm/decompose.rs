//! Every norm and its gradients from means and element-wise ops. The norms differ only in how they
//! view their input.

use tensor_ir::{Dims, Meta, NormOp, Op};

use crate::ops::Decomposed;
use crate::{Result, Tensor};

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let Some(norm) = Norm::of(op, inputs[0].shape()) else { return Ok(None) };
    if let Op::NormGrad { .. } | Op::GroupNormGrad { .. } | Op::BatchNormGrad { .. } = op {
        return Ok(Some(norm.gradients(inputs, [true; 3])?.into_iter().flatten().collect()));
    }
    let normalized = norm.normalize(&inputs[0], inputs.get(3..).unwrap_or_default())?;
    let mut y = normalized.values.mul(&norm.parameter(&inputs[1])?)?;
    if let Some(bias) = inputs.get(2) {
        y = y.add(&norm.parameter(bias)?)?;
    }
    let mut outputs = vec![y.reshape(&*out.shape)?];
    if let (Op::BatchNormTrain { .. }, Some(mean)) = (op, normalized.mean) {
        outputs.extend([mean.reshape(-1)?, normalized.variance.reshape(-1)?]);
    }
    Ok(Some(outputs))
}

pub struct Norm {
    /// The view of the input.
    shape: Dims,
    /// That of a parameter, which has the same rank.
    parameter_shape: Dims,
    /// The dimensions that statistics are taken over.
    over: Dims,
    /// Whether the mean is subtracted.
    is_centered: bool,
    /// Whether the statistics follow the input, so that a gradient flows through them.
    has_own_statistics: bool,
    eps: f64,
}

struct Normalized {
    values: Tensor,
    mean: Option<Tensor>,
    variance: Tensor,
    /// The reciprocal of the standard deviation.
    scale: Tensor,
}

impl Norm {
    /// The norm that `op` is, or is the gradient of, on an input of shape `x`.
    pub fn of(op: &Op, x: &[usize]) -> Option<Self> {
        let new = |shape: &[usize], parameter_shape: &[usize], over: &[usize], eps| Self {
            shape: shape.into(),
            parameter_shape: parameter_shape.into(),
            over: over.into(),
            is_centered: true,
            has_own_statistics: true,
            eps,
        };
        let span = || x[2..].iter().product();
        let batch = |has_own_statistics, eps| Self {
            has_own_statistics,
            ..new(&[x[0], x[1], span()], &[1, x[1], 1], &[0, 2], eps)
        };
        Some(match *op {
            Op::Norm { op, eps } | Op::NormGrad { op, eps } => {
                // Rows keep their shape, since a reshape ends a GPU's chain of fused ops.
                let shape: Dims = if let [len] = *x { [1, len][..].into() } else { x.into() };
                let last = shape.len().checked_sub(1)?;
                let mut parameter_shape = Dims::from_elem(1, shape.len());
                parameter_shape[last] = shape[last];
                let layer = new(&shape, &parameter_shape, &[last], eps);
                match op {
                    NormOp::Layer => layer,
                    NormOp::Rms => Self { is_centered: false, ..layer },
                }
            }
            Op::GroupNorm { groups, eps } | Op::GroupNormGrad { groups, eps } => {
                let channels = x[1] / groups;
                new(&[x[0], groups, channels, span()], &[1, groups, channels, 1], &[2, 3], eps)
            }
            Op::BatchNorm { eps } => batch(false, eps),
            Op::BatchNormTrain { eps } => batch(true, eps),
            Op::BatchNormGrad { eps, training } => batch(training, eps),
            _ => return None,
        })
    }

    fn view(&self, x: &Tensor) -> Result<Tensor> {
        x.clone().upcast()?.reshape(&self.shape[..])
    }

    fn parameter(&self, parameter: &Tensor) -> Result<Tensor> {
        parameter.clone().upcast()?.reshape(&self.parameter_shape[..])
    }

    fn mean(&self, x: &Tensor) -> Result<Tensor> {
        x.mean_dim(&self.over[..], true)
    }

    /// By `statistics`, if these are a mean and a variance, and else by `x`'s own.
    fn normalize(&self, x: &Tensor, statistics: &[Tensor]) -> Result<Normalized> {
        let mut x = self.view(x)?;
        let mean = match statistics {
            [mean, _] => Some(self.parameter(mean)?),
            _ if self.is_centered => Some(self.mean(&x)?),
            _ => None,
        };
        if let Some(mean) = &mean {
            x = x.sub(mean)?;
        }
        let variance = match statistics {
            [_, variance] => self.parameter(variance)?,
            _ => self.mean(&x.square()?)?,
        };
        let scale = variance.add(self.eps)?.rsqrt()?;
        Ok(Normalized { values: x.mul(&scale)?, mean, variance, scale })
    }

    /// From the `inputs` of a gradient op, those of its outputs that are `wanted`.
    pub fn gradients(&self, inputs: &[Tensor], wanted: [bool; 3]) -> Result<[Option<Tensor>; 3]> {
        let x = &inputs[0];
        let weight = &inputs[1];
        if x.numel() == 0 {
            return Ok([Some(x.clone()), Some(weight.zeros_like()?), Some(weight.zeros_like()?)]);
        }
        let last = inputs.len() - 1;
        let gradient = self.view(&inputs[last])?;
        let normalized = self.normalize(x, &inputs[2..last])?;
        let of_input = || {
            let scaled = gradient.mul(&self.parameter(weight)?)?;
            let mut rest = scaled.clone();
            if self.has_own_statistics {
                let slope = self.mean(&scaled.mul(&normalized.values)?)?;
                rest = rest.sub(&normalized.values.mul(&slope)?)?;
                if self.is_centered {
                    rest = rest.sub(&self.mean(&scaled)?)?;
                }
            }
            rest.mul(&normalized.scale)?.reshape(x.shape())
        };
        let shared: Dims =
            (0..self.shape.len()).filter(|dim| self.parameter_shape[*dim] == 1).collect();
        let of_parameter = |terms: &Tensor| terms.sum_dim(&shared[..], true)?.reshape(-1);
        Ok([
            wanted[0].then(of_input).transpose()?,
            wanted[1].then(|| of_parameter(&gradient.mul(&normalized.values)?)).transpose()?,
            wanted[2].then(|| of_parameter(&gradient)).transpose()?,
        ])
    }
}
