//! A tensor as a kernel's argument.

use cubecl::server::Handle;
use tensor_ir::{DType, Layout, Result};

use super::{MAX_PLACES, too_many};
use crate::view::View;

/// A view whose last dimensions the kernel steps through by itself. It numbers the others as one.
#[derive(Clone)]
pub struct Binding {
    pub buffer: Handle,
    pub(super) dtype: DType,
    pub(super) offset: usize,
    pub(super) outer: Layout,
    pub(super) inner: Layout,
    pub(super) is_written: bool,
    pub(super) is_flag: bool,
    /// Whether the kernel reaches its elements in aligned fours.
    pub has_quads: bool,
}

impl Binding {
    pub fn new(buffer: &Handle, layout: &Layout, dtype: DType, inner: usize) -> Self {
        let rank = layout.dims().len();
        Self {
            buffer: buffer.clone(),
            dtype,
            offset: layout.offset,
            outer: layout.only(0..rank - inner).merged(),
            inner: layout.only(rank - inner..rank),
            is_written: false,
            is_flag: false,
            has_quads: false,
        }
    }

    pub fn written(self) -> Self {
        Self { is_written: true, ..self }
    }
}

impl View {
    /// The argument through which a kernel reads it, stepping through its last `inner` dimensions.
    pub fn input(&self, inner: usize) -> Result<Binding> {
        let (buffer, offset) = self.place()?;
        if self.numel() > MAX_PLACES {
            return Err(too_many(self.numel()));
        }
        Ok(Binding { offset, ..Binding::new(buffer, &self.layout, self.dtype, inner) })
    }

    pub fn output(&self, inner: usize) -> Result<Binding> {
        self.input(inner).map(Binding::written)
    }

    /// An input that is read by fours along `dim`, each in one load if it is aligned.
    pub fn quads_along(&self, dim: usize, inner: usize) -> Result<Binding> {
        Ok(Binding { has_quads: self.has_quads_along(dim), ..self.input(inner)? })
    }

    /// The same along the last dimension.
    pub fn quads(&self, inner: usize) -> Result<Binding> {
        self.quads_along(self.dims().len() - 1, inner)
    }
}
