//! The functions that kernels share, in cubecl's dialect of Rust.
//!
//! WGSL has no `bf16` and no integers of 8, 16 or 64 bits. So buffers are words, an element of any
//! dtype is [`bits::Bits`], and what a dtype needs is chosen when the kernel is compiled.

pub mod bits;
pub mod dtype;
pub mod float;
pub mod functions;
pub mod operand;
pub mod ops;
pub mod random;
pub mod team;

use cubecl::prelude::*;

/// Lets a kernel copy a struct of values out of a `Sequence`.
macro_rules! copied_by_value {
    ($expand:ty) => {
        impl cubecl::frontend::DerefExpand for $expand {
            type Target = Self;

            fn __expand_deref_method(&self, _: &Scope) -> Self {
                *self
            }
        }
    };
}

pub(crate) use copied_by_value;

pub fn sequence_of<T: CubeType>(
    scope: &Scope,
    items: impl IntoIterator<Item = T::ExpandType>,
) -> SequenceExpand<T> {
    let mut sequence = Sequence::<T>::__expand_new(scope);
    items.into_iter().for_each(|item| sequence.__expand_push_method(scope, item));
    sequence
}

pub type Quad<T> = Vector<T, Const<4>>;

#[cube]
pub fn quad_of<T: Numeric>(a: T, b: T, c: T, d: T) -> Quad<T> {
    let mut quad = Quad::<T>::new(a);
    quad.insert(1usize, b);
    quad.insert(2usize, c);
    quad.insert(3usize, d);
    quad
}
