//! Every shape and dtype rule, in one pure function.

mod indexing;
mod layers;
mod maths;

use smallvec::SmallVec;

use crate::{CustomCall, DType, DTypeSet, Dims, Error, Meta, Op, Result, Scalar};

/// The most inputs that one instruction has.
pub const MAX_INPUTS: usize = 256;

/// An op that [`infer`] has accepted, with the outputs that it makes. Backends take only this form.
#[derive(Debug)]
pub struct CheckedOp<'a> {
    op: &'a Op,
    outputs: SmallVec<[Meta; 1]>,
}

impl<'a> CheckedOp<'a> {
    /// The op.
    #[inline]
    pub fn op(&self) -> &'a Op {
        self.op
    }

    /// The shape and dtype of each output.
    #[inline]
    pub fn outputs(&self) -> &[Meta] {
        &self.outputs
    }
}

/// Returns an [`ErrorKind::InvalidUse`](crate::ErrorKind) error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format_args!($($message)*)));
        }
    };
}
use require;

/// Checks `op` against its inputs and works out its outputs.
///
/// The error names the op and the shape and dtype of each input.
#[inline]
pub fn infer<'a>(op: &'a Op, inputs: &[&Meta]) -> Result<CheckedOp<'a>> {
    let outputs = match op {
        Op::Custom { call } => custom(call, inputs),
        Op::Drop => first_output(op, inputs).map(|_| SmallVec::new()),
        Op::Sort { .. } => first_output(op, inputs)
            .map(|meta| [meta, Meta { dtype: DType::I64, ..meta }][..].into()),
        _ => first_output(op, inputs).map(|meta| SmallVec::from_buf([meta])),
    };
    match outputs {
        Ok(outputs) => Ok(CheckedOp { op, outputs }),
        Err(why) => Err(describe(op, inputs, &why)),
    }
}

/// Only the limits are known here. The runner asks the op's own rule.
fn custom(call: &CustomCall, inputs: &[&Meta]) -> Result<SmallVec<[Meta; 1]>> {
    for (count, limit, what) in [
        (call.name.len(), CustomCall::MAX_NAME, "bytes of name"),
        (call.arguments.len(), CustomCall::MAX_ARGUMENTS, "bytes of arguments"),
        (inputs.len(), MAX_INPUTS, "inputs"),
        (call.outputs.len(), CustomCall::MAX_OUTPUTS, "outputs"),
    ] {
        require!(count <= limit, "{count} {what} are past the limit of {limit}");
    }
    call.outputs.iter().map(|(dims, dtype)| Meta::new(dims, *dtype)).collect()
}

#[cold]
fn describe(op: &Op, inputs: &[&Meta], why: &Error) -> Error {
    let shown: Vec<_> = inputs.iter().take(8).map(ToString::to_string).collect();
    let more = if inputs.len() > shown.len() { ", …" } else { "" };
    why.context(format_args!("{}({}{more})", op.spec(), shown.join(", ")))
}

fn first_output(op: &Op, inputs: &[&Meta]) -> Result<Meta> {
    let takes = op.spec().dtypes();
    if let Some(first) = inputs.first() {
        dtype_in(first.dtype, takes, "its input")?;
    }
    let made = |dims: &[usize], dtype: DType| {
        dtype_in(dtype, takes, "its output")?;
        Meta::new(dims, dtype)
    };
    match (op, inputs) {
        (Op::Drop | Op::Contiguous | Op::Unary { .. }, [x]) => Ok(**x),
        (Op::Binary { .. }, [a, b]) => maths::binary(a, b),
        (Op::BinaryScalar { scalar, .. }, [x]) => fits(*scalar, x.dtype).map(|()| **x),
        (Op::Compare { .. }, [a, b]) => Ok(Meta { dtype: DType::Bool, ..maths::binary(a, b)? }),
        (Op::CompareScalar { scalar, .. }, [x]) => {
            fits(*scalar, if x.dtype.is_float() { x.dtype } else { DType::I64 })?;
            Ok(Meta { dtype: DType::Bool, ..**x })
        }
        (Op::Full { dims, dtype, value }, []) => fits(*value, *dtype).and(made(dims, *dtype)),
        (Op::Arange { len, dtype, start, step }, []) => {
            maths::arange(*len, *dtype, *start, *step).and(made(&[*len], *dtype))
        }
        (Op::Random { dims, dtype, .. }, []) => made(dims, *dtype),
        (Op::Cast { dtype }, [x]) => Ok(Meta { dtype: *dtype, ..**x }),
        (Op::Where, [a, b, condition]) => maths::select(a, b, condition),
        (Op::Reduce { op, dims, keepdim }, [x]) => maths::reduce(x, *op, *dims, *keepdim),
        (Op::ArgReduce { dim, keepdim, .. }, [x]) => maths::arg_reduce(x, *dim, *keepdim),
        (Op::Cumsum { dim }, [x]) => {
            size_of(x, *dim).map(|_| Meta { dtype: maths::sum_dtype(x.dtype), ..**x })
        }
        (Op::Sort { dim, k, .. }, [x]) => maths::sort(x, *dim, *k),
        (Op::Matmul, [a, b]) => maths::matmul(a, b),
        (Op::Quantize { format }, [x]) => format.blocks_of(&x.shape),
        (Op::Dequantize { format }, [x]) => format.values_of(&x.shape),
        (Op::QuantizedMatmul { format }, [a, blocks]) => {
            maths::quantized_matmul(a, blocks, *format)
        }
        (Op::Reshape { dims }, [x]) => indexing::reshape(x, dims),
        (Op::Permute { order }, [x]) => indexing::permute(x, order),
        (Op::Expand { dims }, [x]) => indexing::expand(x, dims),
        (Op::Slice { dim, start, len, step }, [x]) => indexing::slice(x, *dim, *start, *len, *step),
        (Op::SliceAssign { starts }, [x, source]) => indexing::slice_assign(x, source, starts),
        (Op::SliceAssignAt { dim }, [x, source, at]) => indexing::assign_at(x, source, at, *dim),
        (Op::Concat { dim }, [first, rest @ ..]) => indexing::concat(first, rest, *dim),
        (Op::Pad { before, after, value }, [x]) => {
            fits(*value, x.dtype).and(indexing::pad(x, before, after))
        }
        (Op::Gather { dim }, [x, index]) => indexing::gather(x, index, *dim),
        (Op::ScatterAdd { dim }, [x, index, source]) => indexing::scatter(x, index, source, *dim),
        (Op::IndexSelect { dim }, [x, index]) => indexing::index_select(x, index, *dim),
        (Op::Softmax { dim, .. }, [x]) => size_of(x, *dim).map(|_| **x),
        (Op::Norm { eps, .. }, [x, _] | [x, _, _]) => layers::norm(x, &inputs[1..], *eps),
        (Op::Rope { .. }, [x, cos, sin]) => layers::rope(x, cos, sin),
        (Op::Attention { causal, masked, positioned, .. }, [q, k, v, rest @ ..])
            if rest.len() == usize::from(*masked) + usize::from(*positioned) =>
        {
            if let Some(at) = rest.last().filter(|_| *positioned) {
                require!(*causal, "a position needs causal attention");
                position(at)?;
            }
            layers::attention(q, k, v, rest.first().copied().filter(|_| *masked))
        }
        (Op::Conv2d { stride, padding, dilation, groups }, [x, weight] | [x, weight, _]) => {
            let geometry = [*stride, *padding, *dilation];
            layers::conv2d(x, weight, inputs.get(2).copied(), geometry, *groups)
        }
        (Op::Pool2d { window, .. }, [x]) => layers::pool2d(x, window),
        (Op::AdaptivePool2d { size, .. }, [x]) => layers::adaptive_pool2d(x, *size),
        _ => Err(Error::invalid(format!("it does not take {} inputs", inputs.len()))),
    }
}

#[inline]
fn dtype_in(dtype: DType, set: DTypeSet, what: &str) -> Result<()> {
    require!(set.contains(dtype), "{what} is {dtype}, and must be one of {set}");
    Ok(())
}

#[inline]
fn same_dtype(a: &Meta, b: &Meta) -> Result<()> {
    require!(a.dtype == b.dtype, "dtypes {} and {} differ; cast one of them", a.dtype, b.dtype);
    Ok(())
}

/// Weights have the dtype of the activations, or half precision beside `f32`.
fn weight_dtype(x: &Meta, weight: &Meta) -> Result<()> {
    match (x.dtype, weight.dtype) {
        (DType::F32, DType::F16 | DType::BF16) => Ok(()),
        _ => same_dtype(x, weight),
    }
}

fn fits(scalar: Scalar, dtype: DType) -> Result<()> {
    require!(scalar.fits(dtype), "{scalar} is not a value of {dtype}");
    Ok(())
}

fn size_of(x: &Meta, dim: usize) -> Result<usize> {
    require!(dim < x.shape.len(), "there is no dimension {dim} at rank {}", x.shape.len());
    Ok(x.shape[dim])
}

/// `x` with the dimensions `with` in the place of `dim`.
fn replace_dim(x: &Meta, dim: usize, with: &[usize]) -> Result<Meta> {
    size_of(x, dim)?;
    let dims: SmallVec<[usize; 16]> =
        x.shape[..dim].iter().chain(with).chain(&x.shape[dim + 1..]).copied().collect();
    Meta::new(&dims, x.dtype)
}

fn position(at: &Meta) -> Result<()> {
    require!(at.shape.numel() == 1, "a position is one number, not {at}");
    dtype_in(at.dtype, DTypeSet::INDEX, "the position")
}

/// Checks that `x` broadcasts to `dims` and does not widen them.
fn broadcasts_to(x: &Meta, dims: &[usize]) -> Result<()> {
    let wide: Dims = x.shape.broadcast(dims)?.iter().copied().collect();
    require!(*wide == *dims, "{:?} does not broadcast to {dims:?}", x.shape);
    Ok(())
}
