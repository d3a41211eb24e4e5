//! Ops that move elements: joins, gathers, scatters and embeddings.

use teletensor::{DType, Result, ScatterReduce, Tensor};
use tensor_ir::Dims;

use super::reduce::{lifted, lowered};
use super::{Table, output, take};
use crate::argument::{Argument, wrap_dim};
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::promote;
use crate::view::View;

#[rustfmt::skip]
pub const KERNELS: Table = &[
    ("cat", cat),
    ("flip", flip),
    ("tril tril_", |a| output(a[0].view()?, a[0].tensor()?.tril(a[1].int()? as isize)?)),
    ("triu triu_", |a| output(a[0].view()?, a[0].tensor()?.triu(a[1].int()? as isize)?)),
    ("gather", gather),
    ("scatter.src scatter.value", |a| scatter(a, Target::New, Tensor::scatter_)),
    ("scatter_.src scatter_.value", |a| scatter(a, Target::Same, Tensor::scatter_)),
    ("scatter_add", |a| scatter(a, Target::New, Tensor::scatter_add_)),
    ("scatter_add_", |a| scatter(a, Target::Same, Tensor::scatter_add_)),
    ("scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce", |a| scatter_reduce(a, true)),
    ("scatter_reduce.two scatter_reduce_.two", |a| scatter_reduce(a, a[5].flag()?)),
    ("index_select", index_select),
    ("index_add", |a| index_add(a, Target::New)),
    ("index_add_", |a| index_add(a, Target::Same)),
    ("index_copy", |a| index_copy(a, Target::New)),
    ("index_copy_", |a| index_copy(a, Target::Same)),
    ("index.Tensor _unsafe_index.Tensor", index),
    ("index_put _unsafe_index_put", |a| index_put(a, Target::New)),
    ("index_put_ _index_put_impl_", |a| index_put(a, Target::Same)),
    ("masked_scatter_", |a| output(a[0].view()?, a[0].tensor()?.masked_scatter(&a[1].tensor()?, &a[2].tensor()?)?)),
    ("nonzero_static", nonzero_static),
    ("searchsorted.Tensor searchsorted.Scalar", |a| search(&a[0], &a[1], &a[2..])),
    ("bucketize.Tensor bucketize.Scalar", |a| require(a[1].view()?.rank() == 1).and_then(|()| search(&a[1], &a[0], &a[2..]))),
    ("embedding", embedding),
    ("embedding_dense_backward", embedding_backward),
];

fn cat(arguments: &[Argument]) -> Outcome<Argument> {
    let all = arguments[0].list()?.iter().map(Argument::view).collect::<Outcome<Vec<_>>>()?;
    let dtype = all.iter().try_fold(all[0].dtype, |dtype, view| promote(dtype, view.dtype))?;
    // An empty tensor of one dimension joins tensors of any shape.
    let parts: Vec<_> = all.iter().filter(|view| view.dims() != [0]).collect();
    let Some(first) = parts.first() else {
        return output(all[0], all[0].tensor()?.to_dtype(dtype)?);
    };
    let dim = arguments[1].dim(first.rank())?;
    let parts =
        parts.iter().map(|view| view.tensor()?.to_dtype(dtype)).collect::<Result<Vec<_>>>()?;
    output(first, Tensor::cat(&parts, dim)?)
}

fn flip(arguments: &[Argument]) -> Outcome<Argument> {
    let x = arguments[0].view()?;
    let mut flipped = lifted(x)?;
    let mut seen = 0u8;
    for dim in arguments[1].ints()? {
        let dim = wrap_dim(*dim, x.rank())?;
        require(seen >> dim & 1 == 0)?;
        seen |= 1 << dim;
        flipped = flipped.flip(dim)?;
    }
    output(x, lowered(x, flipped.contiguous()?)?)
}

fn gather(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, dim, index] = take(arguments)?;
    let x = x.view()?;
    let index = index.view()?;
    let dim = dim.dim(x.rank())?;
    if index.numel() == 0 {
        return output(x, Tensor::zeros(index.dims(), x.dtype, x.device())?);
    }
    output(x, lowered(index, lifted(x)?.gather(dim, &lifted(index)?)?)?)
}

/// Which tensor a write by index goes to.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    New,
    Same,
}

impl Target {
    /// Writes in `x`'s own buffer where it can, so that a step into a cache does not copy the cache.
    fn write(self, x: &View, write: impl FnOnce(&mut Tensor) -> Result<()>) -> Outcome<Argument> {
        let is_plain = x.rank() > 0 && x.numel() > 0 && x.layout.is_contiguous() && x.is_whole();
        if self == Self::Same && is_plain {
            x.storage.update(x.dtype, |value| {
                *value = value.reshape(x.dims())?;
                write(value)
            })?;
            return Ok(Argument::None);
        }
        let mut value = lifted(x)?;
        write(&mut value)?;
        output(x, lowered(x, value)?)
    }
}

fn scatter(
    arguments: &[Argument],
    target: Target,
    write: impl FnOnce(&mut Tensor, usize, &Tensor, &Tensor) -> Result<()>,
) -> Outcome<Argument> {
    let [x, dim, index, source] = take(arguments)?;
    let x = x.view()?;
    let dim = dim.dim(x.rank())?;
    if index.view()?.numel() == 0 {
        return output(x, x.tensor()?.contiguous()?);
    }
    let index = lifted(index.view()?)?;
    let source = match source {
        // A source may be larger than the index.
        Argument::Tensor(source) => {
            let mut source = lifted(source)?;
            require(source.rank() == index.rank())?;
            for (dim, len) in index.shape().iter().enumerate() {
                if source.shape()[dim] != *len {
                    source = source.narrow(dim, 0, *len)?;
                }
            }
            source
        }
        _ => Tensor::full(index.shape(), source.element(x.dtype)?, x.dtype, x.device())?,
    };
    target.write(x, |x| write(x, dim, &index, &source))
}

fn scatter_reduce(arguments: &[Argument], include_self: bool) -> Outcome<Argument> {
    let reduce = match arguments[4].text()? {
        "sum" | "add" => ScatterReduce::Sum,
        "prod" | "multiply" => ScatterReduce::Prod,
        "mean" => ScatterReduce::Mean,
        "amax" => ScatterReduce::Amax,
        "amin" => ScatterReduce::Amin,
        _ => return Err(DECLINED),
    };
    scatter(arguments, Target::New, |x, dim, index, source| {
        *x = x.scatter_reduce(dim, index, source, reduce, include_self)?;
        Ok(())
    })
}

fn vector(index: &Argument) -> Outcome<Tensor> {
    require(index.view()?.rank() <= 1)?;
    Ok(lifted(index.view()?)?)
}

fn index_select(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, dim, index] = take(arguments)?;
    let x = x.view()?;
    output(x, lowered(x, lifted(x)?.index_select(dim.dim(x.rank())?, &vector(index)?)?)?)
}

/// The tensor, the dimension, the index and the source of a write of whole slices.
fn slices(arguments: &[Argument]) -> Outcome<(&View, usize, Tensor, Tensor)> {
    let [x, dim, index, source] = take(arguments)?;
    let x = x.view()?;
    Ok((x, dim.dim(x.rank())?, vector(index)?, lifted(source.view()?)?))
}

fn index_add(arguments: &[Argument], target: Target) -> Outcome<Argument> {
    let (x, dim, index, source) = slices(arguments)?;
    let alpha = arguments[4].element(x.dtype)?;
    let source = if alpha.to_f64() == 1.0 { source } else { source.mul(alpha)? };
    target.write(x, |x| x.index_add_(dim, &index, &source))
}

fn index_copy(arguments: &[Argument], target: Target) -> Outcome<Argument> {
    let (x, dim, index, source) = slices(arguments)?;
    require(*source.shape() == *selected(x, dim, &index))?;
    copy_slices(x, target, dim, &index, &source)
}

/// The shape of the slices of `x` that an index of one dimension names.
fn selected(x: &View, dim: usize, index: &Tensor) -> Dims {
    let mut dims = Dims::from_slice(if x.rank() == 0 { &[1] } else { x.dims() });
    dims[dim] = index.numel();
    dims
}

fn copy_slices(
    x: &View,
    target: Target,
    dim: usize,
    index: &Tensor,
    source: &Tensor,
) -> Outcome<Argument> {
    let mut along = Dims::from_elem(1, source.rank());
    along[dim] = index.numel();
    let index = index.reshape(&along[..])?.expand(source.shape())?;
    target.write(x, |x| x.scatter_(dim, &index, source))
}

/// A mask needs a read, so it is declined.
fn indices(list: &Argument) -> Outcome<Vec<Option<Tensor>>> {
    let integers = |index: &Argument| {
        require(matches!(index.view()?.dtype, DType::I64 | DType::I32))?;
        index.tensor()
    };
    list.list()?.iter().map(|index| index.optional(integers)).collect()
}

fn index(arguments: &[Argument]) -> Outcome<Argument> {
    let x = arguments[0].view()?;
    let indices = indices(&arguments[1])?;
    output(x, x.tensor()?.index(&Vec::from_iter(indices.iter().map(Option::as_ref)))?)
}

fn index_put(arguments: &[Argument], target: Target) -> Outcome<Argument> {
    let [x, list, values, accumulate] = take(arguments)?;
    let x = x.view()?;
    let indices = indices(list)?;
    let indices = Vec::from_iter(indices.iter().map(Option::as_ref));
    let values = match values {
        Argument::Tensor(values) => values.tensor()?,
        _ => Tensor::full([], values.element(x.dtype)?, x.dtype, x.device())?,
    };
    let accumulate = accumulate.flag()?;
    if let [before @ .., Some(index)] = &indices[..]
        && before.iter().all(Option::is_none)
        && index.rank() == 1
        && indices.len().max(values.rank()) <= x.rank()
        && x.numel() > 0
        && !accumulate
    {
        let dim = before.len();
        let index = index.to_dtype(DType::I64)?;
        let index = index.lt(0)?.where_cond(&index.add(x.dims()[dim])?, &index)?;
        let source = values.expand(&selected(x, dim, &index)[..])?;
        return copy_slices(x, target, dim, &index, &source);
    }
    output(x, x.tensor()?.index_put(&indices, &values, accumulate)?.contiguous()?)
}

fn nonzero_static(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, size, fill] = take(arguments)?;
    let found = x.tensor()?.to_dtype(DType::Bool)?.nonzero_static(size.size()?)?;
    let found = match fill.int()? {
        -1 => found,
        fill => found.masked_fill(&found.lt(0)?, fill)?,
    };
    output(x.view()?, found)
}

/// `rest` is `out_int32, right`, and for `searchsorted` also `side, sorter`.
fn search(sorted: &Argument, values: &Argument, rest: &[Argument]) -> Outcome<Argument> {
    let dtype = crate::promotion::result_type(&[sorted, values])?;
    let view: &View = sorted.view()?;
    let mut sorted = view.tensor()?.to_dtype(dtype)?;
    let mut right = rest[1].flag()?;
    if let [_, _, side, sorter] = rest {
        right = match side.optional(Argument::text)? {
            None => right,
            Some("right") => true,
            Some("left") if !right => false,
            Some(_) => return Err(DECLINED),
        };
        if let Some(sorter) = sorter.optional(Argument::tensor)? {
            require(sorter.shape() == view.dims())?;
            sorted = sorted.gather(-1, &sorter)?;
        }
    }
    let values = match values {
        Argument::Tensor(values) => values.tensor()?.to_dtype(dtype)?,
        _ => Tensor::full([], values.scalar()?, dtype, view.device())?,
    };
    let places = sorted.searchsorted(&values, right)?;
    output(view, if rest[0].flag()? { places.to_dtype(DType::I32)? } else { places })
}

fn embedding(arguments: &[Argument]) -> Outcome<Argument> {
    let table = arguments[0].view()?;
    require(table.rank() == 2)?;
    output(table, table.tensor()?.index_select(0, &arguments[1].tensor()?)?)
}

fn embedding_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, indices, rows, padding, by_frequency] = take(arguments)?;
    let gradient = gradient.view()?;
    let width = *gradient.dims().last().ok_or(DECLINED)?;
    let count = indices.view()?.numel();
    let indices = indices.view()?.reshaped(&[count])?;
    let mut slices = gradient.reshaped(&[count, width])?.upcast()?;
    let rows = rows.size()?;
    let dtype = slices.dtype();
    let zeros = |width| Tensor::zeros([rows, width], dtype, gradient.device());
    if by_frequency.flag()? {
        let ones = Tensor::ones([count, 1], slices.dtype(), gradient.device())?;
        slices =
            slices.div(&zeros(1)?.index_add(0, &indices, &ones)?.index_select(0, &indices)?)?;
    }
    if padding.int()? >= 0 {
        slices = slices.masked_fill(&indices.eq(padding.int()?)?.unsqueeze(1)?, 0)?;
    }
    let mut table = zeros(width)?;
    table.index_add_(0, &indices, &slices)?;
    output(gradient, table.to_dtype(gradient.dtype)?)
}
