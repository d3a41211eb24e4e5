//! A program's inputs, each read in the cheapest way that its strides allow.

use tensor_ir::{DType, Layout};

use crate::context::BLOCK;
use crate::simd::MAX_LANES;
use crate::tensor::CpuTensor;

/// The most elements of a bias or the like that are worth laying out again.
const MAX_PERIOD: usize = 4096;

pub enum Source {
    /// Contiguous `f32`.
    Dense(CpuTensor),
    /// From `skip` on, `values` has its `period` of elements, and a block more of their repeats.
    Periodic { values: Vec<f32>, skip: usize, period: usize },
    /// A view whose dimensions are merged.
    Strided(CpuTensor),
}

impl Source {
    pub fn constant(value: f32) -> Self {
        Self::periodic(1, |values| values[0] = value)
    }

    /// Reads the view `layout` of `x` in logical order.
    pub fn new(x: &CpuTensor, layout: &Layout) -> Self {
        let view = x.view(layout.merged());
        let period = match (view.dims(), view.layout.strides()) {
            (_, [1]) if x.dtype == DType::F32 => return Self::Dense(view),
            (_, [0]) => 1,
            (&[_, len], [0, _]) if len <= MAX_PERIOD => len,
            _ => return Self::Strided(view),
        };
        Self::periodic(period, |values| view.reader().read(0, values))
    }

    fn periodic(period: usize, fill: impl FnOnce(&mut [f32])) -> Self {
        let mut values = Vec::<f32>::with_capacity(period + BLOCK + MAX_LANES);
        let skip = values.as_ptr().align_offset(64).min(MAX_LANES);
        values.resize(skip + period, 0.0);
        fill(&mut values[skip..]);
        while let missing @ 1.. = skip + period + BLOCK - values.len() {
            values.extend_from_within(skip..values.len().min(skip + missing));
        }
        Self::Periodic { values, skip, period }
    }

    /// As many elements as `room` has, from place `start`. They are put there if they must be.
    #[inline]
    pub fn get<'a>(&'a self, start: usize, room: &'a mut [f32]) -> &'a [f32] {
        match self {
            Self::Dense(x) => &x.storage()[x.layout.offset + start..][..room.len()],
            Self::Periodic { values, skip, period } => {
                &values[skip + start % period..][..room.len()]
            }
            Self::Strided(_) => {
                self.read(start, room);
                room
            }
        }
    }

    /// Fills `out` with the elements from place `start`.
    #[inline]
    pub fn read(&self, start: usize, out: &mut [f32]) {
        match self {
            Self::Dense(x) => {
                out.copy_from_slice(&x.storage()[x.layout.offset + start..][..out.len()])
            }
            Self::Periodic { values, skip, period } => {
                out.copy_from_slice(&values[skip + start % period..][..out.len()]);
            }
            Self::Strided(x) => x.reader().read(start, out),
        }
    }
}
