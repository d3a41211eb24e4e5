//! Ops that move elements: joins, gathers, scatters and embeddings.

use teletensor::{DType, Result, ScatterReduce, Tensor};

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
    ("scatter.src scatter_.src scatter.value scatter_.value", |a| scatter(a, None, true)),
    ("scatter_add scatter_add_", |a| scatter(a, Some("sum"), true)),
    ("scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce", |a| scatter(a, Some(a[4].text()?), true)),
    ("scatter_reduce.two scatter_reduce_.two", |a| scatter(a, Some(a[4].text()?), a[5].flag()?)),
    ("index_select", index_select),
    ("index_add index_add_", index_add),
    ("index_copy index_copy_", |a| slices(a, |x, dim, index, source| x.index_copy(dim, index, &source))),
    ("index.Tensor _unsafe_index.Tensor", index),
    ("index_put index_put_ _index_put_impl_ _unsafe_index_put", index_put),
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

fn scatter(arguments: &[Argument], reduce: Option<&str>, include_self: bool) -> Outcome<Argument> {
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
    let reduce = match reduce {
        None => return output(x, lowered(x, lifted(x)?.scatter(dim, &index, &source)?)?),
        Some("sum" | "add") => ScatterReduce::Sum,
        Some("prod" | "multiply") => ScatterReduce::Prod,
        Some("mean") => ScatterReduce::Mean,
        Some("amax") => ScatterReduce::Amax,
        Some("amin") => ScatterReduce::Amin,
        Some(_) => return Err(DECLINED),
    };
    output(x, lowered(x, lifted(x)?.scatter_reduce(dim, &index, &source, reduce, include_self)?)?)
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

fn slices(
    arguments: &[Argument],
    write: impl FnOnce(Tensor, usize, &Tensor, Tensor) -> Result<Tensor>,
) -> Outcome<Argument> {
    let [x, dim, index, source] = take(arguments)?;
    let x = x.view()?;
    let written = write(lifted(x)?, dim.dim(x.rank())?, &vector(index)?, lifted(source.view()?)?)?;
    output(x, lowered(x, written)?)
}

fn index_add(arguments: &[Argument]) -> Outcome<Argument> {
    let alpha = arguments[4].element(arguments[0].view()?.dtype)?;
    slices(arguments, |x, dim, index, source| {
        x.index_add(dim, index, &if alpha.to_f64() == 1.0 { source } else { source.mul(alpha)? })
    })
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

fn index_put(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, list, values, accumulate] = take(arguments)?;
    let x = x.view()?;
    let indices = indices(list)?;
    let indices = Vec::from_iter(indices.iter().map(Option::as_ref));
    let values = match values {
        Argument::Tensor(values) => values.tensor()?,
        _ => Tensor::full([], values.element(x.dtype)?, x.dtype, x.device())?,
    };
    output(x, x.tensor()?.index_put(&indices, &values, accumulate.flag()?)?.contiguous()?)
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
