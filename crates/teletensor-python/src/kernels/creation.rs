//! New tensors, fills and copies.

use std::sync::Arc;

use teletensor::{DType, Tensor};
use tensor_ir::{Layout, Shape};

use super::elementwise::memory_order;
use super::{Table, take};
use crate::argument::{Argument, MemoryFormat};
use crate::error::{DECLINED, Outcome, require};
use crate::session::Session;
use crate::torch::default_dtype;
use crate::view::{View, dense, row_major};

pub const KERNELS: Table = &[
    ("empty.memory_format", empty),
    ("empty_strided", empty_strided),
    ("arange", |a| arange(&Argument::Int(0), &a[0], &Argument::Int(1), &a[1..])),
    ("arange.start", |a| arange(&a[0], &a[1], &Argument::Int(1), &a[2..])),
    ("arange.start_step", |a| arange(&a[0], &a[1], &a[2], &a[3..])),
    ("zero_", |a| fill(a[0].view()?, &Argument::Int(0))),
    ("fill_.Scalar fill_.Tensor", fill_with),
    ("copy_", |a| fill(a[0].view()?, &a[1])),
    ("clone", |a| copy(a[0].view()?, a[0].view()?.session(), a[0].view()?.dtype, &a[1])),
    ("_to_copy", to_copy),
];

/// The device and the dtype among a factory's `dtype, layout, device`.
pub fn options(arguments: &[Argument]) -> Outcome<(Arc<Session>, Option<DType>)> {
    let [dtype, _, Argument::Device(index)] = take(arguments)? else { return Err(DECLINED) };
    Ok((Session::at(*index)?, dtype.dtype().ok()))
}

fn allocate(layout: Layout, rest: &[Argument]) -> Outcome<Argument> {
    let (session, dtype) = options(rest)?;
    View::empty(&session, dtype.map_or_else(default_dtype, Ok)?, layout).map(Argument::Tensor)
}

fn laid_out(dims: &[usize], format: &Argument) -> Outcome<Layout> {
    match *format {
        Argument::Format(MemoryFormat::ChannelsLast(rank)) => {
            require(dims.len() == rank)?;
            Ok(dense(dims, [0].into_iter().chain(2..rank).chain([1])))
        }
        _ => Ok(row_major(dims)),
    }
}

fn empty(arguments: &[Argument]) -> Outcome<Argument> {
    let [size, .., format] = take::<6>(arguments)?;
    allocate(laid_out(&Shape::new(&size.sizes()?)?, format)?, &arguments[1..])
}

fn empty_strided(arguments: &[Argument]) -> Outcome<Argument> {
    let shape = Shape::new(&arguments[0].sizes()?)?;
    let strides = arguments[1].sizes()?;
    require(shape.len() == strides.len())?;
    allocate(Layout::of(0, shape.iter().copied().zip(strides)), &arguments[2..])
}

fn arange(
    start: &Argument,
    end: &Argument,
    step: &Argument,
    rest: &[Argument],
) -> Outcome<Argument> {
    let (session, dtype) = options(rest)?;
    let is_whole = [start, end, step].iter().all(|it| it.int().is_ok());
    let dtype =
        dtype.map_or_else(|| if is_whole { Ok(DType::I64) } else { default_dtype() }, Ok)?;
    // Releases of PyTorch differ in how many integers lie before a fraction.
    require(dtype.is_float() || end.float()?.fract() == 0.0)?;
    require((end.float()? - start.float()?) / step.float()? >= 0.0)?;
    let value =
        Tensor::arange(start.scalar()?, end.scalar()?, step.scalar()?, dtype, &session.device)?;
    let layout = row_major(value.shape());
    View::holding(&session, value, layout).map(Argument::Tensor)
}

fn fill(target: &View, source: &Argument) -> Outcome<Argument> {
    match source {
        Argument::Tensor(source) => target.copy_from(source)?,
        _ => target.fill(source.element(target.dtype)?)?,
    }
    Ok(Argument::None)
}

fn fill_with(arguments: &[Argument]) -> Outcome<Argument> {
    let [target, value] = take(arguments)?;
    require(value.view().map_or(true, |value| value.rank() == 0))?;
    fill(target.view()?, value)
}

fn to_copy(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, dtype, _, device, _, _, format] = take(arguments)?;
    let x = x.view()?;
    let session = match device {
        Argument::Device(index) => &Session::at(*index)?,
        _ => x.session(),
    };
    copy(x, session, dtype.optional(Argument::dtype)?.unwrap_or(x.dtype), format)
}

fn copy(x: &View, session: &Arc<Session>, dtype: DType, format: &Argument) -> Outcome<Argument> {
    let layout = match format {
        Argument::None if x.is_dense() => Layout::of(0, x.layout.axes()),
        Argument::None => dense(x.dims(), memory_order(x.dims(), &[x.layout]).into_iter()),
        _ => laid_out(x.dims(), format)?,
    };
    let copy = View::empty(session, dtype, layout)?;
    copy.copy_from(x)?;
    Ok(Argument::Tensor(copy))
}
