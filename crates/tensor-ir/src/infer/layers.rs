//! Rules for the fused ops of neural networks.

use super::{broadcasts_to, replace_dim, require, same_dtype, weight_dtype};
use crate::{DType, Dims, Error, Meta, Result, Shape, Window};

/// The largest stride, padding, dilation or window: with it, no coordinate overflows.
const MAX_GEOMETRY: usize = 1 << 24;

fn last_dim(x: &Meta) -> Result<usize> {
    x.shape.last().copied().ok_or_else(|| Error::invalid("its input has no dimension"))
}

fn four_dims(x: &Meta, names: &str) -> Result<[usize; 4]> {
    (*x.shape).try_into().map_err(|_| Error::invalid(format!("{x} is not [{names}]")))
}

pub fn norm(x: &Meta, parameters: &[&Meta], eps: f64) -> Result<Meta> {
    let size = last_dim(x)?;
    require!(eps >= 0.0, "eps is {eps}");
    for parameter in parameters {
        weight_dtype(x, parameter)?;
        require!(*parameter.shape == [size], "a weight or bias must be [{size}]");
    }
    Ok(*x)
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

pub fn attention(q: &Meta, k: &Meta, v: &Meta, mask: Option<&Meta>) -> Result<Meta> {
    const NAMES: &str = "batch, heads, length, size";
    same_dtype(q, k)?;
    same_dtype(q, v)?;
    let [batch, heads, queries, size] = four_dims(q, NAMES)?;
    let [key_batch, key_heads, keys, key_size] = four_dims(k, NAMES)?;
    let value_size = four_dims(v, NAMES)?[3];
    require!(k.shape[..3] == v.shape[..3], "keys and values differ in batch, heads or length");
    require!(batch == key_batch && size == key_size, "queries and keys differ in batch or size");
    let grouped = heads.is_multiple_of(key_heads);
    require!(grouped, "{heads} query heads are no multiple of {key_heads} key heads");
    let scores = Shape::new(&[batch, heads, queries, keys])?;
    if let Some(mask) = mask {
        if mask.dtype.is_float() {
            same_dtype(q, mask)?;
        } else {
            // A cast to floats would add the ones and zeros to the scores, and mask nothing.
            require!(
                mask.dtype == DType::Bool,
                "the mask is {}; make it bool with mask.ne(0), true for the keys that take part",
                mask.dtype
            );
        }
        broadcasts_to(mask, &scores)?;
    }
    Meta::new(&[batch, heads, queries, value_size], q.dtype)
}

/// How many places a window has along one dimension.
fn places(size: usize, kernel: usize, [stride, padding, dilation]: [usize; 3]) -> Result<usize> {
    let sane = |n| (1..=MAX_GEOMETRY).contains(&n);
    require!(
        sane(kernel) && sane(stride) && sane(dilation) && padding <= MAX_GEOMETRY,
        "kernel {kernel}, stride {stride} and dilation {dilation} must be 1 to {MAX_GEOMETRY}, \
         and padding {padding} no more"
    );
    let padded = size as u64 + 2 * padding as u64;
    let reach = (kernel as u64 - 1) * dilation as u64 + 1;
    require!(reach <= padded, "the window spans {reach}, and the padded input only {padded}");
    Ok(usize::try_from((padded - reach) / stride as u64 + 1).unwrap_or(usize::MAX))
}

pub fn conv2d(
    x: &Meta,
    weight: &Meta,
    bias: Option<&Meta>,
    geometry: [[usize; 2]; 3],
    groups: usize,
) -> Result<Meta> {
    same_dtype(x, weight)?;
    let [batch, channels, height, width] = four_dims(x, "batch, channels, height, width")?;
    let [out, per_group, rows, columns] = four_dims(weight, "out, in / groups, height, width")?;
    let divides = groups > 0 && out.is_multiple_of(groups);
    require!(divides, "{groups} groups do not divide {out} output channels");
    require!(
        per_group.checked_mul(groups) == Some(channels),
        "the input has {channels} channels, and the weight takes {per_group} in each of {groups} groups"
    );
    if let Some(bias) = bias {
        same_dtype(x, bias)?;
        require!(*bias.shape == [out], "the bias must be [{out}]");
    }
    let height = places(height, rows, geometry.map(|pair| pair[0]))?;
    let width = places(width, columns, geometry.map(|pair| pair[1]))?;
    Meta::new(&[batch, out, height, width], x.dtype)
}

/// `x` with its last two dimensions, which must not be empty, resized by `resize(axis, size)`.
fn pooled(x: &Meta, resize: impl Fn(usize, usize) -> Result<usize>) -> Result<Meta> {
    let mut dims = Dims::from_slice(&x.shape);
    let [.., height, width] = &mut dims[..] else {
        return Err(Error::invalid("its input needs at least two dimensions"));
    };
    require!(*height > 0 && *width > 0, "a pooled dimension is empty");
    (*height, *width) = (resize(0, *height)?, resize(1, *width)?);
    Meta::new(&dims, x.dtype)
}

pub fn pool2d(x: &Meta, window: &Window) -> Result<Meta> {
    pooled(x, |axis, size| {
        let (kernel, padding) = (window.kernel[axis], window.padding[axis]);
        require!(padding <= kernel / 2, "padding {padding} is more than half of kernel {kernel}");
        places(size, kernel, [window.stride[axis], padding, 1])
    })
}

pub fn adaptive_pool2d(x: &Meta, size: [usize; 2]) -> Result<Meta> {
    pooled(x, |axis, _| Ok(size[axis]))
}
