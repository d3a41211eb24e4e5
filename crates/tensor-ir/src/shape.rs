//! Shapes, and a shape with its dtype.

use std::{fmt, ops::Deref};

use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// The most dimensions that a tensor has.
pub const MAX_RANK: usize = 8;

/// The most elements that a shape spans, counting an empty dimension as one. It keeps every
/// stride, offset and byte count of a valid shape far from overflow.
const MAX_ELEMENTS: u64 = if usize::BITS >= 64 { 1 << 44 } else { usize::MAX as u64 };

/// One number for each dimension, not yet checked.
///
/// Read it as a slice, and make it with `collect` or `into`. The type behind it may change.
pub type Dims = SmallVec<[usize; 4]>;

/// The sizes of a tensor's dimensions: at most [`MAX_RANK`], with a product that cannot overflow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    rank: u8,
    dims: [usize; MAX_RANK],
}

impl Shape {
    /// The shape of a single number.
    pub const SCALAR: Self = Self { rank: 0, dims: [0; MAX_RANK] };

    /// Checks `dims` and makes a shape of them.
    pub fn new(dims: &[usize]) -> Result<Self> {
        if dims.len() > MAX_RANK {
            let rank = dims.len();
            return Err(Error::invalid(format!("rank {rank} is past the limit of {MAX_RANK}")));
        }
        let span = dims.iter().try_fold(1u64, |n, &size| n.checked_mul(size.max(1) as u64));
        if span.is_none_or(|span| span > MAX_ELEMENTS) {
            return Err(Error::invalid(format!(
                "shape {dims:?} is past the limit of {MAX_ELEMENTS} elements"
            )));
        }
        let mut shape = Self { rank: dims.len() as u8, ..Self::SCALAR };
        shape.dims[..dims.len()].copy_from_slice(dims);
        Ok(shape)
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.iter().product()
    }

    /// The shape that `self` and `other` broadcast to, by NumPy's rule.
    #[inline]
    pub fn broadcast(&self, other: &[usize]) -> Result<Self> {
        if self.len() == other.len() && self.iter().zip(other).all(|(a, b)| a == b) {
            return Ok(*self);
        }
        let (long, short) =
            if self.len() >= other.len() { (&**self, other) } else { (other, &**self) };
        let mut dims = Dims::from_slice(long);
        for (size, &other_size) in dims.iter_mut().rev().zip(short.iter().rev()) {
            if *size == 1 {
                *size = other_size;
            } else if other_size != 1 && other_size != *size {
                return Err(Error::invalid(format!("{self:?} and {other:?} do not broadcast")));
            }
        }
        Self::new(&dims)
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.dims[..self.rank as usize]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// All that is known of a tensor without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Meta {
    /// The sizes of its dimensions.
    pub shape: Shape,
    /// The type of its elements.
    pub dtype: DType,
}

impl Meta {
    /// Checks `dims` and pairs them with `dtype`.
    pub fn new(dims: &[usize], dtype: DType) -> Result<Self> {
        Ok(Self { shape: Shape::new(dims)?, dtype })
    }

    /// The bytes that the elements take when packed.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.shape.numel() as u64 * self.dtype.size() as u64
    }
}

impl fmt::Display for Meta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
