//! A view of a counted buffer, and reading it in logical order.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use tensor_ir::{DType, Layout, Meta};

use crate::buffer::Buffer;
use crate::compute_type::{self, ComputeType};

/// The most elements that [`Reader::slice`] gives. No budget counts its spare vector.
pub const MAX_SPARE: usize = 4096;

/// A pointer, since each op moves its tensors several times and a layout is large.
#[derive(Clone)]
pub struct CpuTensor(Arc<View>);

pub struct View {
    pub buffer: Arc<Buffer>,
    pub layout: Layout,
    pub dtype: DType,
}

impl Deref for CpuTensor {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        &self.0
    }
}

impl CpuTensor {
    /// A row-major tensor that fills `buffer`.
    #[inline]
    pub fn new(buffer: impl Into<Arc<Buffer>>, dims: &[usize], dtype: DType) -> Self {
        Self(Arc::new(View { buffer: buffer.into(), layout: Layout::packed(dims), dtype }))
    }

    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.layout.dims()
    }

    pub fn meta(&self) -> Meta {
        Meta::new(self.dims(), self.dtype).expect("`infer` has checked its shape")
    }

    /// Another view of the same buffer.
    #[inline]
    pub fn view(&self, layout: Layout) -> Self {
        Self(Arc::new(View { buffer: self.buffer.clone(), layout, dtype: self.dtype }))
    }

    /// The whole buffer.
    #[inline]
    pub fn storage<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.buffer.bytes())
    }

    /// Whether this is row-major and all that its buffer holds.
    #[inline]
    pub fn is_packed(&self) -> bool {
        self.layout.numel() * self.dtype.size() == self.buffer.bytes().len()
            && self.layout.is_contiguous()
    }

    /// The elements of a contiguous tensor.
    #[inline]
    pub fn elements<T: Pod>(&self) -> &[T] {
        debug_assert!(self.layout.is_contiguous());
        &self.storage()[self.layout.offset..][..self.layout.numel()]
    }

    /// Whether this is `[batch, channels, ...]` with the channels innermost in memory, no gaps, and
    /// not row-major too. A convolution gives such a result, and the ops after it keep to that.
    #[inline]
    pub fn is_channels_last(&self) -> bool {
        let rank = self.dims().len();
        rank > 2
            && !self.layout.is_contiguous()
            && self.layout.move_dim(1, rank - 1).is_contiguous()
    }

    /// `[batch, channels, ...]` seen as `[batch, ..., channels]`.
    pub fn channels_to_last(&self) -> Self {
        self.view(self.layout.move_dim(1, self.dims().len() - 1))
    }

    /// The inverse of [`channels_to_last`](Self::channels_to_last).
    pub fn channels_to_second(&self) -> Self {
        self.view(self.layout.move_dim(self.dims().len() - 1, 1))
    }

    /// The bytes, if they are packed and nothing else can see them change.
    #[inline]
    pub fn exclusive(&mut self) -> Option<&mut [u8]> {
        if !self.is_packed() {
            return None;
        }
        Arc::get_mut(&mut Arc::get_mut(&mut self.0)?.buffer).map(Buffer::bytes_mut)
    }

    /// Whether nothing else can see its buffer change.
    pub fn is_sole_holder(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|view| Arc::get_mut(&mut view.buffer).is_some())
    }

    /// Whether [`exclusive`](Self::exclusive) is likely to give the bytes. This locks nothing.
    #[inline]
    pub fn seems_exclusive(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && Arc::strong_count(&self.buffer) == 1 && self.is_packed()
    }

    /// Reads this tensor as it is.
    #[inline]
    pub fn reader(&self) -> Reader<'_> {
        self.reader_of(&self.layout)
    }

    /// Reads this tensor broadcast to `dims`.
    #[inline]
    pub fn broadcast(&self, dims: &[usize]) -> Reader<'_> {
        if self.layout.numel() == dims.iter().product() {
            self.reader()
        } else {
            self.reader_of(&self.layout.expand(dims))
        }
    }

    /// Reads another view of this tensor's buffer.
    #[inline]
    pub fn reader_of(&self, layout: &Layout) -> Reader<'_> {
        Reader { bytes: self.buffer.bytes(), dtype: self.dtype, layout: layout.merged() }
    }
}

/// Gives any range of a view's elements, in logical order and as any compute type.
pub struct Reader<'a> {
    bytes: &'a [u8],
    dtype: DType,
    layout: Layout,
}

impl Reader<'_> {
    /// Fills `out` with the elements from place `start`.
    #[inline]
    pub fn read<C: ComputeType>(&self, start: usize, out: &mut [C]) {
        self.layout.runs(start, out.len(), |done, run| {
            compute_type::load(self.dtype, self.bytes, run, &mut out[done..done + run.len]);
        });
    }

    /// `len` elements from place `start`: borrowed if they lie side by side, or else in `spare`.
    #[inline]
    pub fn slice<'s, C: ComputeType>(
        &'s self,
        start: usize,
        len: usize,
        spare: &'s mut Vec<C>,
    ) -> &'s [C] {
        debug_assert!(len <= MAX_SPARE);
        if let Some((width, 1)) = self.layout.axes().next_back()
            && self.dtype == C::DTYPE
            && len > 0
            && (start + len <= width || start % width + len <= width)
        {
            return &bytemuck::cast_slice(self.bytes)[self.layout.offset_of(start)..][..len];
        }
        spare.resize(len, C::ZERO);
        self.read(start, spare);
        spare
    }
}
