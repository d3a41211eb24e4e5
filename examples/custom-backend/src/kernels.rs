//! The core ops. Their inputs have been checked, and their outputs are zeros and not empty.

use std::cmp::Ordering;
use std::rc::Rc;

use teletensor::backend::{BinaryOp, CoreOp, ReduceOp, ScatterOp, StopFlag};
use teletensor::{Error, Result, Scalar};

use crate::array::Number::{self, Float, Int};
use crate::array::{Array, offset};
use crate::functions::{binary, compare, random, unary};

pub fn run(op: CoreOp, inputs: &[Rc<Array>], outputs: &mut [Array], stop: &StopFlag) -> Result<()> {
    let (out, others) = outputs.split_at_mut(1);
    let out = &mut out[0];
    let (shape, dtype) = (out.meta.shape, out.meta.dtype);
    let number = |scalar: &Scalar| match dtype.is_float() {
        true => Float(scalar.to_f64()),
        false => Int(scalar.to_i64()),
    };
    let mut fill = |element: &dyn Fn(usize) -> Result<Number>| {
        (0..shape.numel()).try_for_each(|at| element(at).map(|value| out.set(at, value)))
    };
    // Gives the elements of an input that is broadcast to the output.
    let broadcast = |input: usize| {
        let strides = inputs[input].broadcast_strides(shape.len());
        move |at| inputs[input].get(offset(at, &shape, &strides))
    };
    match op {
        CoreOp::Full { value, .. } => fill(&|_| Ok(number(value))),
        CoreOp::Arange { start, step, .. } => fill(&|at| {
            let steps = binary(BinaryOp::Mul, number(step), Int(at as i64))?;
            binary(BinaryOp::Add, number(start), steps)
        }),
        CoreOp::Random { op, seed, counter, .. } => {
            fill(&|at| Ok(Float(random(*op, dtype, *seed, counter.wrapping_add(at as u64)))))
        }
        CoreOp::Cast { .. } => fill(&|at| Ok(inputs[0].get(at))),
        CoreOp::Bitcast { .. } | CoreOp::Reshape { .. } => {
            out.bytes.copy_from_slice(&inputs[0].bytes);
            Ok(())
        }
        CoreOp::Unary { op } => fill(&|at| Ok(unary(*op, inputs[0].get(at)))),
        CoreOp::Binary { op } => {
            let [a, b] = [0, 1].map(broadcast);
            fill(&|at| binary(*op, a(at), b(at)))
        }
        CoreOp::Compare { op } => {
            let [a, b] = [0, 1].map(broadcast);
            fill(&|at| Ok(Int(compare(*op, a(at), b(at)).into())))
        }
        CoreOp::Where => {
            let [a, b, condition] = [0, 1, 2].map(broadcast);
            fill(&|at| Ok(if condition(at) == Int(1) { a(at) } else { b(at) }))
        }
        CoreOp::InRange { subject, start, end } => fill(&|at| match inputs[0].get(at).int() {
            value if (*start..*end).contains(&value) => Ok(Int(value)),
            value => Err(Error::invalid(subject.error_message(value, *start, *end))),
        }),
        CoreOp::Reduce { op, dims, .. } => reduce(*op, *dims, &inputs[0], out),
        CoreOp::Cumsum { dim } => rows(&inputs[0], *dim).try_for_each(|mut row| {
            let add = |sum, at| {
                binary(BinaryOp::Add, sum, inputs[0].get(at)).inspect(|sum| out.set(at, *sum))
            };
            row.try_fold(number(&0.into()), add).map(drop)
        }),
        CoreOp::Sort { dim, descending, .. } => {
            sort(&inputs[0], *dim, *descending, [out, &mut others[0]]);
            Ok(())
        }
        CoreOp::Matmul { .. } => {
            let (a, b, rank) = (&inputs[0], &inputs[1], shape.len());
            let inner = a.meta.shape[a.meta.shape.len() - 1];
            let [mut left, mut right] = [a, b].map(|side| side.broadcast_strides(rank));
            let across = std::mem::take(&mut left[rank - 1]);
            let down = std::mem::take(&mut right[rank - 2]);
            fill(&|at| {
                stop.check()?;
                let (row, column) = (offset(at, &shape, &left), offset(at, &shape, &right));
                (0..inner).try_fold(number(&0.into()), |sum, k| {
                    let term =
                        binary(BinaryOp::Mul, a.get(row + k * across), b.get(column + k * down));
                    binary(BinaryOp::Add, sum, term?)
                })
            })
        }
        CoreOp::AsStrided { strides, offset: first, .. } => {
            fill(&|at| Ok(inputs[0].get(first + offset(at, &shape, strides))))
        }
        CoreOp::StridedAssign { strides, offset: first } => {
            let source = &inputs[1];
            out.bytes.copy_from_slice(&inputs[0].bytes);
            for at in 0..source.len() {
                out.set(first + offset(at, &source.meta.shape, strides), source.get(at));
            }
            Ok(())
        }
        CoreOp::Gather { dim } => {
            let place = indexed(&inputs[0], &inputs[1], *dim);
            fill(&|at| Ok(inputs[0].get(place(at)?)))
        }
        CoreOp::Scatter { op, dim } => {
            let place = indexed(&inputs[0], &inputs[1], *dim);
            out.bytes.copy_from_slice(&inputs[0].bytes);
            scatter(*op, place, &inputs[2], out)
        }
    }
}

/// The places of each row along `dim`.
fn rows(
    x: &Array,
    dim: usize,
) -> impl Iterator<Item = impl Iterator<Item = usize> + use<>> + use<> {
    let (len, stride) = (x.meta.shape[dim], x.strides()[dim]);
    (0..x.len() / len).map(move |row| {
        let first = row / stride * stride * len + row % stride;
        (0..len).map(move |i| first + i * stride)
    })
}

fn reduce(op: ReduceOp, mask: u8, x: &Array, out: &mut Array) -> Result<()> {
    let (join, identity) = match op {
        ReduceOp::Sum | ReduceOp::Mean => (BinaryOp::Add, Some(0)),
        ReduceOp::Prod => (BinaryOp::Mul, Some(1)),
        ReduceOp::Max => (BinaryOp::Maximum, None),
        ReduceOp::Min => (BinaryOp::Minimum, None),
        ReduceOp::Any => (BinaryOp::Or, Some(0)),
        ReduceOp::All => (BinaryOp::And, Some(1)),
    };
    // The dimensions that are kept, and those that are folded.
    let [kept, folded] = [0, 1].map(|bit| {
        let axes = x.meta.shape.iter().copied().zip(x.strides()).enumerate();
        axes.filter(|(dim, _)| mask >> dim & 1 == bit).map(|it| it.1).collect::<(Vec<_>, Vec<_>)>()
    });
    let count: usize = folded.0.iter().product();
    for at in 0..out.len() {
        let first = offset(at, &kept.0, &kept.1);
        let mut terms = (0..count).map(|term| x.get(first + offset(term, &folded.0, &folded.1)));
        let start = terms.next().or(identity.map(Int)).unwrap_or(Int(0));
        let total = terms.try_fold(start, |total, term| binary(join, total, term))?;
        out.set(at, if op == ReduceOp::Mean { Float(total.float() / count as f64) } else { total });
    }
    Ok(())
}

fn sort(x: &Array, dim: usize, descending: bool, [values, indices]: [&mut Array; 2]) {
    let rising = |a: &Number, b: &Number| -> Ordering {
        a.partial_cmp(b).unwrap_or_else(|| a.float().is_nan().cmp(&b.float().is_nan()))
    };
    for (from, to) in rows(x, dim).zip(rows(values, dim)) {
        let mut row: Vec<_> = from.map(|at| x.get(at)).zip(0..).collect();
        row.sort_by(|(a, _), (b, _)| if descending { rising(b, a) } else { rising(a, b) });
        for (at, (value, index)) in to.zip(row) {
            values.set(at, value);
            indices.set(at, Int(index));
        }
    }
}

/// Gives the place in `x` that each element of `index` names along `dim`.
fn indexed(x: &Array, index: &Array, dim: usize) -> impl Fn(usize) -> Result<usize> {
    let mut strides = x.strides();
    let (size, stride) = (x.meta.shape[dim], std::mem::take(&mut strides[dim]));
    move |at| match index.get(at).int() {
        chosen if (0..size as i64).contains(&chosen) => {
            Ok(offset(at, &index.meta.shape, &strides) + chosen as usize * stride)
        }
        chosen => Err(Error::invalid(format!("index {chosen} is out of range 0..{size}"))),
    }
}

fn scatter(
    op: ScatterOp,
    place: impl Fn(usize) -> Result<usize>,
    source: &Array,
    out: &mut Array,
) -> Result<()> {
    // What meets in one element is rounded once.
    let mut joined = std::collections::BTreeMap::new();
    for at in 0..source.len() {
        let place = place(at)?;
        let old = joined.entry(place).or_insert_with(|| out.get(place));
        let new = source.get(at);
        *old = match op {
            ScatterOp::Set => new,
            ScatterOp::Add => binary(BinaryOp::Add, *old, new)?,
            ScatterOp::Mul => binary(BinaryOp::Mul, *old, new)?,
            ScatterOp::Max => binary(BinaryOp::Maximum, *old, new)?,
            ScatterOp::Min => binary(BinaryOp::Minimum, *old, new)?,
        };
    }
    joined.into_iter().for_each(|(place, value)| out.set(place, value));
    Ok(())
}
