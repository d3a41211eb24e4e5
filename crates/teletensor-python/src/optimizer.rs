//! Optimizer steps, as one op for each weight.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use teletensor::{AdamParams, SgdParams, Tensor};
use tensor_ir::Op;

use crate::argument::view_of;
use crate::error::{Outcome, require};
use crate::view::View;

type Tensors<'py> = Vec<Bound<'py, PyAny>>;

/// Queues `op(i)` for the `i`th tensors of `lists`. It updates those of all lists but the last.
fn step_each(py: Python<'_>, lists: &[&Tensors<'_>], op: impl Fn(usize) -> Op) -> PyResult<()> {
    crate::graph::forbid_replay();
    if lists.iter().any(|list| list.len() != lists[0].len()) {
        return Err(PyValueError::new_err("the lists of tensors differ in length"));
    }
    for i in 0..lists[0].len() {
        let views = lists.iter().map(|list| view_of(&list[i])).collect::<PyResult<Vec<_>>>()?;
        views[0].session().pace(py)?;
        step(&views, op(i))?;
    }
    Ok(())
}

fn step(views: &[View], op: Op) -> Outcome<()> {
    require(views.iter().all(|view| view.dims() == views[0].dims()))?;
    // In the weight's memory order, a channels-last weight is updated without a copy.
    let order = views[0].memory_order();
    let ordered =
        |view: &View| View { layout: view.layout.permute(order.iter().copied()), ..view.clone() };
    let views: Vec<_> = views.iter().map(ordered).collect();
    let inputs = views.iter().map(View::tensor).collect::<Result<Vec<Tensor>, _>>()?;
    let outputs = inputs[0].apply_many(op, &Vec::from_iter(&inputs[1..]))?;
    drop(inputs);
    views.iter().zip(outputs).try_for_each(|(view, output)| view.write(output))
}

#[pyfunction]
#[allow(clippy::too_many_arguments, reason = "they are those of PyTorch's fused step")]
pub fn adam_step(
    py: Python<'_>,
    weights: Tensors<'_>,
    gradients: Tensors<'_>,
    first_moments: Tensors<'_>,
    second_moments: Tensors<'_>,
    steps: Vec<u64>,
    rate: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    decoupled: bool,
) -> PyResult<()> {
    if steps.len() != weights.len() {
        return Err(PyValueError::new_err("each weight needs a step"));
    }
    let (beta1, beta2) = betas;
    let params =
        AdamParams { rate, beta1, beta2, eps, weight_decay, decoupled, summed: false, step: 0 };
    let lists = [&weights, &first_moments, &second_moments, &gradients];
    step_each(py, &lists, |i| Op::AdamStep { params: AdamParams { step: steps[i], ..params } })
}

#[pyfunction]
#[pyo3(signature = (weights, gradients, velocities, rate, momentum, dampening, weight_decay, nesterov))]
#[allow(clippy::too_many_arguments, reason = "they are those of PyTorch's fused step")]
pub fn sgd_step(
    py: Python<'_>,
    weights: Tensors<'_>,
    gradients: Tensors<'_>,
    velocities: Option<Tensors<'_>>,
    rate: f64,
    momentum: f64,
    dampening: f64,
    weight_decay: f64,
    nesterov: bool,
) -> PyResult<()> {
    let params = SgdParams { rate, momentum, dampening, weight_decay, nesterov };
    let lists: Vec<_> = [&weights].into_iter().chain(&velocities).chain([&gradients]).collect();
    step_each(py, &lists, |_| Op::SgdStep { params })
}
