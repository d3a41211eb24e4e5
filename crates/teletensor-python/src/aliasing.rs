//! The ops that every view of PyTorch comes down to. They send nothing.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensor_ir::{Dims, Layout, MAX_RANK};

use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::torch::Torch;
use crate::view::extent;

/// Gives the layout of a view of the first argument.
pub type Aliasing = fn(&[Argument]) -> Outcome<Layout>;

pub const VIEWS: [(&str, Aliasing); 3] =
    [("view", view), ("as_strided", as_strided), ("_reshape_alias", as_strided)];

fn view(arguments: &[Argument]) -> Outcome<Layout> {
    let x = arguments[0].view()?;
    let sizes = arguments[1].ints()?;
    require(x.numel() > 0 && sizes.len() <= MAX_RANK)?;
    let mut given = sizes.iter().filter(|size| **size != -1);
    let given = given.try_fold(1usize, |all, size| all.checked_mul((*size).try_into().ok()?));
    let given = given.filter(|given| x.numel().is_multiple_of(*given)).ok_or(DECLINED)?;
    let mut left = Some(x.numel() / given);
    let size = |size: &i64| if *size == -1 { left.take() } else { Some(*size as usize) };
    let dims: Dims = sizes.iter().map(size).collect::<Option<_>>().ok_or(DECLINED)?;
    require(left.is_none_or(|left| left == 1))?;
    x.layout.reshape(&dims).ok_or(DECLINED)
}

fn as_strided(arguments: &[Argument]) -> Outcome<Layout> {
    let x = arguments[0].view()?;
    let dims = arguments[1].sizes()?;
    let strides = arguments[2].sizes()?;
    require(x.numel() > 0 && dims.len() == strides.len() && dims.len() <= MAX_RANK)?;
    let offset = arguments.get(3).unwrap_or(&Argument::None).optional(Argument::size)?;
    let layout = Layout::of(offset.unwrap_or(x.layout.offset), dims.into_iter().zip(strides));
    require(extent(&layout).ok_or(DECLINED)? <= x.storage.nbytes() / x.dtype.size())?;
    // An expanded view may have more elements than PyTorch can count.
    let numel = layout.dims().iter().try_fold(1i64, |all, size| all.checked_mul(*size as i64));
    numel.map(|_| layout).ok_or(DECLINED)
}

/// A tensor of `layout` on the storage of `base`, whose own offset is `base_offset`.
#[inline]
pub fn reinterpret<'py>(
    torch: &Torch,
    base: &Bound<'py, PyAny>,
    layout: &Layout,
    base_offset: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let py = base.py();
    let sizes = PyTuple::new(py, layout.dims())?;
    let strides = PyTuple::new(py, layout.strides())?;
    torch.reinterpret.bind(py).call1((
        base,
        sizes,
        strides,
        layout.offset as i64 - base_offset as i64,
    ))
}
