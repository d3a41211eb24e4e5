//! Runs one op: as a view, in the buffer of an input, or into new tensors.

use smallvec::smallvec;
use teletensor::backend::{Meta, Op};
use teletensor::{DType, Result};
use tensor_ir::Layout;

use super::context::{Context, Views};
use super::cost::Cost;
use super::indices;
use super::view::View;

/// Whether this side runs an op outside the core, by views and copies.
pub fn needs_no_kernel(op: &Op) -> bool {
    use Op::*;
    matches!(op, Permute { .. } | Expand { .. } | Slice { .. } | SliceAssign { .. } | Pad { .. })
}

#[inline]
pub fn run(cx: &mut Context, op: &Op, mut inputs: Views, metas: &[Meta]) -> Result<Views> {
    // No kernel has to think about outputs that are all empty.
    if metas.iter().all(|meta| meta.shape.contains(&0)) {
        return metas.iter().map(|meta| cx.zeros(meta)).collect();
    }
    let out = &metas[0];
    if let Some(view) = inputs.first().and_then(|x| as_view(op, x, out)) {
        return Ok(smallvec![view]);
    }
    let cost = Cost::of(op, &inputs, out, cx.host.hardware)?;
    cx.pace(cost.seconds)?;
    for input in inputs.iter_mut() {
        if needs_widening(op, input.dtype) {
            *input = cx.widen(input)?;
        }
    }
    indices::guard(cx, op, &mut inputs)?;
    let _scratch = (cost.scratch > 0).then(|| cx.budget.reserve(cost.scratch)).transpose()?;
    if let Some(made) = by_copying(cx, op, &mut inputs, out)? {
        return Ok(smallvec![made]);
    } else if is_update(op) {
        return update(cx, op, inputs, metas);
    }

    let fits = |x: &View| x.dtype == out.dtype && x.dims() == &out.shape[..] && x.is_exclusive();
    if is_elementwise(op)
        && let Some(place) = inputs.iter().position(fits)
    {
        cx.update(op, &inputs, Some(&inputs[place]))?;
        return Ok(smallvec![inputs.swap_remove(place)]);
    }
    cx.make(op, &inputs, metas)
}

/// The result, if it is a view of the first input.
#[inline]
fn as_view(op: &Op, x: &View, out: &Meta) -> Option<View> {
    let layout = match op {
        Op::Reshape { dims } => x.layout.reshape(dims)?,
        Op::AsStrided { dims, strides, offset } => x.layout.as_strided(dims, strides, *offset),
        Op::Permute { order } => x.layout.permute(order.iter().copied()),
        Op::Expand { dims } => x.layout.expand(dims),
        Op::Slice { dim, start, len, step } => x.layout.slice(*dim, *start, *len, *step),
        Op::Contiguous if x.is_packed() => return Some(x.clone()),
        Op::Cast { .. } | Op::Reduce { dims: 0, .. } if x.dtype == out.dtype => x.layout,
        Op::Bitcast { .. } if x.dtype.size() == out.dtype.size() => x.layout,
        _ => return None,
    };
    Some(x.retyped(layout, out.dtype))
}

/// PyTorch only stores and copies `u32`, and wraps a scalar that an integer dtype does not hold.
#[inline]
fn needs_widening(op: &Op, dtype: DType) -> bool {
    match op {
        Op::CompareScalar { scalar, .. } if !scalar.fits(dtype) => true,
        _ if dtype != DType::U32 => false,
        Op::Cast { .. } | Op::Bitcast { .. } | Op::Reshape { .. } | Op::Contiguous => false,
        Op::StridedAssign { .. } | Op::SliceAssign { .. } | Op::Pad { .. } => false,
        _ => true,
    }
}

/// The result of an op that has no kernel of its own.
#[inline]
fn by_copying(cx: &mut Context, op: &Op, inputs: &mut [View], out: &Meta) -> Result<Option<View>> {
    let write_at = |cx: &mut Context, x: &View, source: &View, starts: &[usize]| {
        let narrowed =
            |layout: Layout, dim: usize| layout.slice(dim, starts[dim], source.dims()[dim], 1);
        cx.assign(&x.with((0..starts.len()).fold(x.layout, narrowed)), source)
    };
    Ok(Some(match (op, inputs) {
        (Op::Reshape { .. } | Op::Bitcast { .. }, [x]) => {
            cx.packed(x)?.retyped(Layout::packed(&out.shape), out.dtype)
        }
        (Op::InRange { .. }, [clamped]) => clamped.clone(),
        (Op::Reduce { dims: 0, .. }, [x]) if x.dtype == out.dtype => x.clone(),
        (Op::Reduce { dims: 0, .. }, x) => cx.make_one(&Op::Cast { dtype: out.dtype }, x, out)?,
        (Op::StridedAssign { .. } | Op::SliceAssign { .. }, [x, source]) if source.numel() == 0 => {
            x.clone()
        }
        (Op::StridedAssign { strides, offset }, [x, source]) => {
            cx.make_exclusive(x)?;
            cx.assign(&x.with(x.layout.as_strided(source.dims(), strides, *offset)), source)?;
            x.clone()
        }
        (Op::SliceAssign { starts }, [x, source]) => {
            cx.make_exclusive(x)?;
            write_at(cx, x, source, starts)?;
            x.clone()
        }
        (Op::Pad { before, value, .. }, [x]) => {
            let fill = Op::Full { dims: out.shape[..].into(), dtype: out.dtype, value: *value };
            let padded = cx.make_one(&fill, &[], out)?;
            if x.numel() > 0 {
                write_at(cx, &padded, x, before)?;
            }
            padded
        }
        _ => return Ok(None),
    }))
}

/// Whether its kernel takes `out`, which may be one of its inputs.
#[inline]
fn is_elementwise(op: &Op) -> bool {
    use Op::*;
    matches!(op, Unary { .. } | Math { .. } | Binary { .. } | BinaryScalar { .. } | Where)
        || matches!(op, Atan2 | LogAddExp)
}

/// Whether its kernel changes its first inputs into its outputs.
#[inline]
fn is_update(op: &Op) -> bool {
    use Op::*;
    matches!(op, Scatter { .. } | IndexAdd { .. } | SliceAssignAt { .. } | CacheWrite)
        || matches!(op, SgdStep { .. } | AdamStep { .. })
}

fn update(cx: &mut Context, op: &Op, mut inputs: Views, metas: &[Meta]) -> Result<Views> {
    if inputs.iter().all(|input| input.numel() > 0) {
        inputs[..metas.len()].iter_mut().try_for_each(|x| cx.make_exclusive(x))?;
        cx.update(op, &inputs, None)?;
    }
    let narrowed = |(x, meta): (View, &Meta)| match x.dtype == meta.dtype {
        true => Ok(x),
        false => cx.make_one(&Op::Cast { dtype: meta.dtype }, &[x], meta),
    };
    inputs.into_iter().zip(metas).map(narrowed).collect()
}
