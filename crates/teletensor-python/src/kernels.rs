//! ATen ops in terms of ours, by family.
//!
//! A kernel takes its schema's arguments in order. It never waits for the device, and it declines
//! what it cannot do exactly as PyTorch does, wrong input included.

mod attention;
mod convolution;
mod creation;
mod elementwise;
mod indexing;
mod loss;
mod matmul;
mod norm;
mod pointwise;
mod pool;
mod random;
mod reduce;
mod resample;

use pyo3::prelude::*;
use teletensor::Tensor;

use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::can_cast;
use crate::view::View;

type Function = fn(&[Argument]) -> Outcome<Argument>;

/// The overloads that share a function, apart by spaces. What the function gives for an in-place
/// overload is written to the first argument.
type Table = &'static [(&'static str, Function)];

const TABLES: [Table; 12] = [
    attention::KERNELS,
    convolution::KERNELS,
    creation::KERNELS,
    indexing::KERNELS,
    loss::KERNELS,
    matmul::KERNELS,
    norm::KERNELS,
    pointwise::KERNELS,
    pool::KERNELS,
    random::KERNELS,
    reduce::KERNELS,
    resample::KERNELS,
];

#[derive(Clone, Copy)]
pub struct Compute {
    function: Function,
    pub is_in_place: bool,
}

/// Each overload's name and kernel.
pub fn all() -> impl Iterator<Item = (&'static str, Compute)> {
    TABLES.into_iter().flatten().flat_map(|&(names, function)| {
        names.split_whitespace().map(move |name| {
            let base = name.split('.').next().unwrap_or(name);
            let is_in_place =
                base.ends_with('_') && (base.starts_with("__i") || !base.ends_with("__"));
            (name, Compute { function, is_in_place })
        })
    })
}

impl Compute {
    /// The outer error is from waiting for room in the device's queue.
    #[inline]
    pub fn run(self, py: Python<'_>, arguments: &[Argument]) -> PyResult<Outcome<Argument>> {
        if let Some(view) = arguments.iter().find_map(Argument::first_view) {
            view.session().pace(py)?;
        }
        Ok(if self.is_in_place { self.update(arguments) } else { (self.function)(arguments) })
    }

    fn update(self, arguments: &[Argument]) -> Outcome<Argument> {
        let target = arguments[0].view()?;
        if let Argument::Tensor(result) = (self.function)(arguments)? {
            require(result.dims() == target.dims() && can_cast(result.dtype, target.dtype))?;
            target.copy_from(&result)?;
        }
        Ok(Argument::None)
    }
}

/// The first `N` arguments.
fn take<const N: usize>(arguments: &[Argument]) -> Outcome<&[Argument; N]> {
    arguments.first_chunk().ok_or(DECLINED)
}

/// `value` as a kernel's result, on the device of `like`.
#[inline]
fn output(like: &View, value: Tensor) -> Outcome<Argument> {
    like.result(value).map(Argument::Tensor)
}

/// Several results, of which some may be undefined.
fn outputs<T: Into<Option<Tensor>>>(
    like: &View,
    values: impl IntoIterator<Item = T>,
) -> Outcome<Argument> {
    let each = |value: T| value.into().map_or(Ok(Argument::None), |value| output(like, value));
    values.into_iter().map(each).collect::<Outcome<_>>().map(Argument::List)
}

/// The `wanted` gradients of `forward`, by the library's own autodiff. This queues the forward pass
/// again, so it is for ops that have no backward op.
fn gradients<const N: usize>(
    inputs: [Tensor; N],
    wanted: [bool; N],
    gradient: &Tensor,
    forward: impl FnOnce(&[Tensor; N]) -> Outcome<Tensor>,
) -> Outcome<[Option<Tensor>; N]> {
    let mut leaves = inputs;
    for (leaf, _) in leaves.iter_mut().zip(wanted).filter(|(_, wanted)| *wanted) {
        *leaf = leaf.require_grad()?;
    }
    let y = forward(&leaves)?;
    if y.requires_grad() {
        y.backward_with(gradient)?;
    }
    let mut found = [const { None }; N];
    for (place, leaf) in leaves.iter().enumerate().filter(|(place, _)| wanted[*place]) {
        found[place] =
            Some(leaf.take_grad().map_or_else(|| leaf.zeros_like(), |it| it.contiguous())?);
    }
    Ok(found)
}

/// The gradient of the input, of `dims`, of an op that is linear.
fn transposed(
    gradient: &View,
    dims: &[usize],
    forward: impl FnOnce(&Tensor) -> Outcome<Tensor>,
) -> Outcome<Argument> {
    let x = Tensor::zeros(dims, gradient.dtype, gradient.device())?;
    let [found] = gradients([x], [true], &gradient.tensor()?, |[x]| forward(x))?;
    output(gradient, found.ok_or(DECLINED)?)
}
