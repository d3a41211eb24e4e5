//! Dimensions as callers write them: negative ones count from the end.

use smallvec::SmallVec;

use crate::sealed::Sealed;

/// A dimension's number. A negative one counts from the end, so `-1` is the last.
pub trait Dim: Copy + Sealed {
    #[doc(hidden)]
    fn signed(self) -> isize;
}

/// One [`Dim`], or an array, slice or vector of them.
pub trait DimList: Sealed {
    #[doc(hidden)]
    fn signed_list(self) -> SmallVec<[isize; 8]>;
}

macro_rules! dim {
    ($($ty:ty),*) => {$(
        impl Dim for $ty {
            fn signed(self) -> isize {
                self.try_into().unwrap_or(isize::MAX)
            }
        }

        impl DimList for $ty {
            fn signed_list(self) -> SmallVec<[isize; 8]> {
                [self].signed_list()
            }
        }
    )*};
}
dim!(usize, isize, i32);

impl Sealed for usize {}
impl Sealed for isize {}
impl<D: Dim> Sealed for &[D] {}
impl<D: Dim, const N: usize> Sealed for [D; N] {}
impl<D: Dim> Sealed for Vec<D> {}

impl<D: Dim> DimList for &[D] {
    fn signed_list(self) -> SmallVec<[isize; 8]> {
        self.iter().map(|dim| dim.signed()).collect()
    }
}

impl<D: Dim, const N: usize> DimList for [D; N] {
    fn signed_list(self) -> SmallVec<[isize; 8]> {
        self[..].signed_list()
    }
}

impl<D: Dim> DimList for Vec<D> {
    fn signed_list(self) -> SmallVec<[isize; 8]> {
        self[..].signed_list()
    }
}

/// The place below `count` that `index` names, if any.
pub(crate) fn resolve(index: isize, count: usize) -> Option<usize> {
    if index < 0 {
        count.checked_add_signed(index)
    } else {
        Some(index as usize).filter(|at| *at < count)
    }
}
