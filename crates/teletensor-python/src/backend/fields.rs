//! An op's fields, as the arguments that follow its tensors in the call of its kernel.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use smallvec::SmallVec;
use teletensor::backend::{Op, Window};
use teletensor::{DType, Scalar, bf16, f16};

use super::Host;
use super::view::View;

pub type Arguments<'py> = SmallVec<[Bound<'py, PyAny>; 8]>;

/// `scalar` as the kind of number that `dtype` holds, or PyTorch would change the result's dtype.
fn number(py: Python<'_>, scalar: Scalar, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    match dtype {
        DType::Bool => (scalar.to_i64() != 0).into_bound_py_any(py),
        _ if dtype.is_float() => scalar.to_f64().into_bound_py_any(py),
        _ => scalar.to_i64().into_bound_py_any(py),
    }
}

/// `scalar` as it is once stored. PyTorch refuses one that would become infinite.
fn rounded(scalar: Scalar, dtype: DType) -> Scalar {
    let single = scalar.to_f64() as f32;
    match dtype {
        DType::F32 => single.into(),
        DType::F16 => f16::from_f32(single).to_f32().into(),
        DType::BF16 => bf16::from_f32(single).to_f32().into(),
        _ => scalar,
    }
}

/// Appends the fields of `op` to `arguments`, which hold its `inputs`. An optional input that is
/// absent becomes `None`.
#[inline]
pub fn append<'py>(
    py: Python<'py>,
    host: &Host,
    op: &Op,
    inputs: &[View],
    arguments: &mut Arguments<'py>,
) -> PyResult<()> {
    macro_rules! push {
        ($($field:expr),*) => {{ $(arguments.push($field.into_bound_py_any(py)?);)* }};
    }
    let none = || py.None().into_bound(py);
    let window = |window: &Window| match *window {
        Window::Adaptive { size } => (size,).into_bound_py_any(py),
        Window::Sliding { kernel, stride, padding, dilation, ceil_mode, count_padding } => {
            (kernel, stride, padding, dilation, ceil_mode, count_padding).into_bound_py_any(py)
        }
    };
    match op {
        Op::Full { dims, dtype, value } => {
            let value = number(py, rounded(*value, *dtype), *dtype)?;
            push!(&dims[..], value, host.dtype(*dtype), &host.device);
        }
        Op::Arange { len, dtype, start, step } => {
            let [start, step] = [start, step].map(|it| number(py, *it, *dtype));
            push!(len, start?, step?, &host.device);
        }
        Op::Random { dims, dtype, seed, counter, .. } => {
            push!(&dims[..], host.dtype(*dtype), seed, counter, &host.device);
        }
        Op::Cast { dtype } => push!(host.dtype(*dtype)),
        Op::BinaryScalar { scalar, reversed, .. } => {
            // Half precision is computed as `f32`.
            let dtype = inputs[0].dtype;
            let is_single = dtype.is_float() && dtype != DType::F64;
            let scalar = if is_single { rounded(*scalar, DType::F32) } else { *scalar };
            push!(number(py, scalar, dtype)?, reversed);
        }
        Op::CompareScalar { scalar, .. } => {
            push!(number(py, rounded(*scalar, inputs[0].dtype), inputs[0].dtype)?);
        }
        Op::Reduce { dims, keepdim, .. } => {
            push!(Vec::from_iter((0..8usize).filter(|dim| dims >> dim & 1 == 1)), keepdim);
        }
        Op::ArgReduce { dim, keepdim, .. } => push!(dim, keepdim),
        Op::Sort { dim, descending, k } => push!(dim, descending, k),
        Op::Cumsum { dim }
        | Op::Gather { dim }
        | Op::Scatter { dim, .. }
        | Op::Softmax { dim, .. }
        | Op::SliceAssignAt { dim }
        | Op::Concat { dim }
        | Op::IndexSelect { dim }
        | Op::IndexAdd { dim } => push!(dim),
        Op::Fft { inverse: flag } | Op::Rope { interleaved: flag } => push!(flag),

        Op::Norm { eps, .. } => {
            arguments.resize_with(3, none);
            push!(eps);
        }
        Op::NormGrad { eps, .. } | Op::BatchNorm { eps } | Op::BatchNormTrain { eps } => push!(eps),
        Op::GroupNorm { groups, eps } | Op::GroupNormGrad { groups, eps } => push!(groups, eps),
        Op::BatchNormGrad { eps, training } => push!(eps, training),

        Op::Conv2d { params } => {
            arguments.resize_with(3, none);
            push!((params.stride, params.padding, params.dilation, params.groups));
        }
        Op::ConvTranspose2d { params, size } => {
            arguments.resize_with(3, none);
            push!((params.stride, params.padding, params.dilation, params.groups), size);
        }
        Op::Conv2dWeightGrad { params, kernel } => {
            push!((params.stride, params.padding, params.dilation, params.groups), kernel);
        }
        Op::Pool2d { window: it, .. } | Op::MaxPool2dIndices { window: it } => push!(window(it)?),
        Op::AvgPool2dGrad { window: it, size } => push!(window(it)?, size),
        Op::MaxPool2dGrad { size, .. } => push!(size),

        Op::Attention { params } | Op::AttentionGrad { params } => {
            let required = if matches!(op, Op::Attention { .. }) { 3 } else { 4 };
            let optional = Vec::from_iter(arguments.drain(required..));
            let [mask, position, table] = params.optional(&optional);
            // A window that is longer than any tensor hides nothing.
            let window = params.window.filter(|it| *it < 1 << 62);
            push!((mask, position, table, params.scale, params.softcap, params.causal, window));
        }
        Op::CacheWrite => arguments.resize_with(4, none),

        Op::SgdStep { params: it } => {
            if inputs.len() == 2 {
                arguments.insert(1, none());
            }
            push!(it.rate, it.momentum, it.dampening, it.weight_decay, it.nesterov);
        }
        Op::AdamStep { params: it } => {
            let usual = (it.rate, it.eps, it.weight_decay, it.decoupled, it.step);
            let factors = (it.gains(), it.decay(), it.corrected());
            push!((it.beta1, it.beta2), (!it.summed).then_some(usual), factors);
        }
        _ => {}
    }
    Ok(())
}
