//! Scaled dot-product attention, forward and backward.

use teletensor::{DType, Tensor};
use tensor_ir::{AttentionParams, Op};

use super::{Table, outputs, take};
use crate::argument::Argument;
use crate::error::{Outcome, require};
use crate::promotion::widened;
use crate::view::{View, dense, row_major};

pub const KERNELS: Table = &[
    ("scaled_dot_product_attention", attention),
    ("_scaled_dot_product_fused_attention_overrideable", fused),
    ("_scaled_dot_product_fused_attention_overrideable_backward", fused_backward),
];

/// The op's fields, and its inputs: queries, keys, values and perhaps a mask.
fn prepare(
    [q, k, v, mask]: &[Argument; 4],
    [dropout, causal]: &[Argument; 2],
    scale: &Argument,
) -> Outcome<(AttentionParams, Vec<Tensor>)> {
    let queries = q.view()?;
    let causal = causal.flag()?;
    require(dropout.float()? == 0.0 && queries.rank() == 4 && queries.dtype == k.view()?.dtype)?;
    let mut inputs = vec![q.tensor()?, k.tensor()?, v.tensor()?];
    if let Some(mask) = mask.optional(Argument::tensor)? {
        require(!causal)?;
        inputs.push(if mask.dtype() == DType::F32 { mask.to_dtype(queries.dtype)? } else { mask });
    }
    let usual = (queries.dims()[3] as f64).sqrt().recip();
    let params = AttentionParams {
        scale: scale.optional(Argument::float)?.unwrap_or(usual),
        softcap: None,
        causal,
        window: None,
        masked: inputs.len() == 4,
        positioned: false,
        paged: false,
        precision: queries.device().matmul_precision(),
    };
    Ok((params, inputs))
}

/// As PyTorch's fused kernels, it keeps the heads inside the positions where the queries have them so.
fn forward(arguments: &[Argument], scale: &Argument) -> Outcome<View> {
    let (params, inputs) = prepare(take(arguments)?, take(&arguments[4..])?, scale)?;
    let y = inputs[0].apply(Op::Attention { params }, &Vec::from_iter(&inputs[1..]))?;
    let q = arguments[0].view()?;
    if q.memory_order()[..] != [0, 2, 1, 3] {
        return q.result(y);
    }
    let layout = dense(y.shape(), [0, 2, 1, 3].into_iter());
    View::holding(q.session(), y.transpose(1, 2)?.contiguous()?, layout)
}

fn attention(arguments: &[Argument]) -> Outcome<Argument> {
    let [q, k, .., scale, is_grouped] = take::<8>(arguments)?;
    require(is_grouped.flag()? || q.view()?.dims().get(1) == k.view()?.dims().get(1))?;
    forward(arguments, scale).map(Argument::Tensor)
}

/// Its other results are for its backward op, which here needs none of them.
fn fused(arguments: &[Argument]) -> Outcome<Argument> {
    let [_, k, .., scale] = take::<8>(arguments)?;
    let y = forward(arguments, scale)?;
    let unused = |dims: &[usize], dtype| {
        View::empty(y.session(), dtype, row_major(dims)).map(Argument::Tensor)
    };
    Ok(Argument::List(vec![
        Argument::Tensor(y.clone()),
        unused(&y.dims()[..3], widened(y.dtype))?,
        Argument::None,
        Argument::None,
        Argument::Int(y.dims()[2] as i64),
        Argument::Int(k.view()?.dims()[2] as i64),
        unused(&[], DType::I64)?,
        unused(&[], DType::I64)?,
        Argument::None,
    ]))
}

fn fused_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, _, _, _, _, wanted, .., scale] = take::<17>(arguments)?;
    let (params, mut inputs) = prepare(take(&arguments[1..])?, take(&arguments[12..])?, scale)?;
    let [.., wants_mask] = wanted.mask::<4>()?;
    require(!wants_mask)?;
    inputs.insert(3, gradient.tensor()?);
    let found =
        inputs[0].apply_many(Op::AttentionGrad { params }, &Vec::from_iter(&inputs[1..]))?;
    let found = found.iter().map(|it| it.contiguous().map(Some)).collect::<Result<Vec<_>, _>>()?;
    outputs(gradient.view()?, found.into_iter().chain([None]))
}
