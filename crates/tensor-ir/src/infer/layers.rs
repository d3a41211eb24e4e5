//! Rules for norms, rotary embedding and optimizer steps.

use super::{
    Outputs, broadcasts_to, gradient_of, last_dim, replace_dim, require, same_dtype, size_of,
    weight_dtype,
};
use crate::{AdamParams, DType, Meta, Result};

/// A norm's parameters have one value for each of `size` features. Either they or `x` may be half
/// precision where the other is `f32`.
fn parameters_fit(x: &Meta, parameters: &[&Meta], size: usize, eps: f64) -> Result<Meta> {
    require!(eps >= 0.0, "eps is {eps}");
    for parameter in parameters {
        weight_dtype(parameter, x).or_else(|_| weight_dtype(x, parameter))?;
        require!(*parameter.shape == [size], "a weight, bias or statistic must be [{size}]");
    }
    Ok(*x)
}

pub fn norm(x: &Meta, parameters: &[&Meta], eps: f64) -> Result<Meta> {
    parameters_fit(x, parameters, last_dim(x)?, eps)
}

pub fn batch_norm(x: &Meta, parameters: &[&Meta], eps: f64) -> Result<Meta> {
    parameters_fit(x, parameters, size_of(x, 1)?, eps)
}

pub fn batch_norm_train(x: &Meta, parameters: &[&Meta], eps: f64) -> Result<[Meta; 3]> {
    let dtype = if x.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let statistic = Meta::new(&[size_of(x, 1)?], dtype)?;
    require!(x.shape.numel() > x.shape[1], "it needs several values in each channel");
    Ok([batch_norm(x, parameters, eps)?, statistic, statistic])
}

pub fn group_norm(x: &Meta, parameters: &[&Meta], groups: usize, eps: f64) -> Result<Meta> {
    let channels = size_of(x, 1)?;
    let divides = (1..=channels).contains(&groups) && channels.is_multiple_of(groups);
    require!(divides, "{groups} groups do not divide {channels} channels");
    parameters_fit(x, parameters, channels, eps)
}

/// The gradients of the input, the weight and the bias of a norm that gives `output`.
pub fn norm_grad(output: &Meta, weight: &Meta, gradient: &Meta) -> Result<[Meta; 3]> {
    gradient_of(output, gradient).map(|()| [*output, *weight, *weight])
}

pub fn rope(x: &Meta, cos: &Meta, sin: &Meta) -> Result<Meta> {
    let size = last_dim(x)?;
    require!(size.is_multiple_of(2), "the last dimension, {size}, is odd");
    let half = replace_dim(x, x.shape.len() - 1, &[size / 2])?;
    for angles in [cos, sin] {
        same_dtype(x, angles)?;
        broadcasts_to(angles, &half.shape)?;
    }
    Ok(*x)
}

pub fn adam_step(params: &AdamParams, updated: &[&Meta], gradient: &Meta) -> Result<Outputs> {
    require!(params.step > 0, "the step is 0; count steps from 1");
    optimizer_step(updated, gradient)
}

/// `updated` are the weight and its optimizer's state.
pub fn optimizer_step(updated: &[&Meta], gradient: &Meta) -> Result<Outputs> {
    let alike = updated.iter().all(|it| *it == gradient);
    require!(alike, "the weight, its state and its gradient differ in shape or dtype");
    Ok(updated.iter().map(|it| **it).collect())
}
