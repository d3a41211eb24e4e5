//! Every shape and dtype rule, in one pure function. A row of the op table states its rule, from
//! the parts here.

pub mod attention;
pub mod indexing;
pub mod layers;
pub mod math;
pub mod windows;

use smallvec::SmallVec;

use crate::{CustomCall, DType, DTypeSet, Dims, Error, Meta, Op, Result, Scalar};

/// The most inputs that one instruction has.
pub const MAX_INPUTS: usize = 256;

/// The outputs of an op.
pub type Outputs = SmallVec<[Meta; 1]>;

/// What a rule may give: one output, or several.
pub trait IntoOutputs {
    fn into_outputs(self) -> Outputs;
}

impl IntoOutputs for Meta {
    #[inline]
    fn into_outputs(self) -> Outputs {
        SmallVec::from_buf([self])
    }
}

impl<const N: usize> IntoOutputs for [Meta; N] {
    fn into_outputs(self) -> Outputs {
        self[..].into()
    }
}

impl IntoOutputs for Outputs {
    fn into_outputs(self) -> Outputs {
        self
    }
}

/// An op that [`infer`] has accepted, with the outputs that it makes. Backends take only this form.
#[derive(Debug)]
pub struct CheckedOp<'a> {
    op: &'a Op,
    outputs: Outputs,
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
pub(crate) use require;

/// Checks `op` against its inputs and works out its outputs.
///
/// The error names the op and the shape and dtype of each input.
#[inline(always)]
pub fn infer<'a>(op: &'a Op, inputs: &[&Meta]) -> Result<CheckedOp<'a>> {
    // Filled in place: moving shapes from one result to the next is most of what a small op costs.
    let mut checked = CheckedOp { op, outputs: Outputs::new() };
    match fill(op, inputs, &mut checked.outputs) {
        Ok(()) => Ok(checked),
        Err(why) => Err(describe(op, inputs, &why)),
    }
}

fn fill(op: &Op, inputs: &[&Meta], outputs: &mut Outputs) -> Result<()> {
    let takes = op.spec().dtypes();
    if let Some(first) = inputs.first() {
        dtype_in(first.dtype, takes, "its input")?;
    }
    op.rule(inputs, outputs)?;
    match (inputs, outputs.first()) {
        ([], Some(made)) => dtype_in(made.dtype, takes, "its output"),
        _ => Ok(()),
    }
}

/// Only the limits are known here. The runner asks the op's own rule.
pub fn custom(call: &CustomCall, inputs: &[&Meta]) -> Result<Outputs> {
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

pub fn fits(scalar: Scalar, dtype: DType) -> Result<()> {
    require!(scalar.fits(dtype), "{scalar} is not a value of {dtype}");
    Ok(())
}

pub fn size_of(x: &Meta, dim: usize) -> Result<usize> {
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

/// `x` with elements of `dtype`.
pub fn retyped(x: &Meta, dtype: DType) -> Meta {
    Meta { dtype, ..*x }
}

/// Checks that `gradient` is that of an op's `output`.
fn gradient_of(output: &Meta, gradient: &Meta) -> Result<()> {
    require!(output == gradient, "the gradient must be {output}");
    Ok(())
}

fn four_dims(x: &Meta, names: &str) -> Result<[usize; 4]> {
    (*x.shape).try_into().map_err(|_| Error::invalid(format!("{x} is not [{names}]")))
}

fn last_dim(x: &Meta) -> Result<usize> {
    x.shape.last().copied().ok_or_else(|| Error::invalid("its input has no dimension"))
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
