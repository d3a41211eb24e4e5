//! Moves blocks between an image and its patch matrix, which has a row for each tap of each channel
//! and a column for each place of the kernel. The whole matrix never exists.

use std::ops::Range;

use tensor_ir::{ConvParams, Result, Run};

use crate::compute_type::{ComputeType, gather_run};
use crate::context::Context;
use crate::kernels::matmul::MatrixMut;
use crate::tensor::CpuTensor;

/// The geometry of a patch matrix. Each pair is `[height, width]`.
pub struct Patches {
    params: ConvParams,
    image: [usize; 2],
    kernel: [usize; 2],
    places: [usize; 2],
}

/// A part of a patch matrix, which is not empty.
pub struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Patches {
    /// From the shapes of a convolution's input, weight and output.
    pub fn new(params: &ConvParams, input: &[usize], weight: &[usize], output: &[usize]) -> Self {
        let [image, kernel, places] = [input, weight, output].map(|dims| [dims[2], dims[3]]);
        Self { params: *params, image, kernel, places }
    }

    /// The rows of one channel.
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The columns.
    pub fn places(&self) -> usize {
        self.places[0] * self.places[1]
    }

    /// The places along `axis` at which `tap` is not in the padding.
    #[inline]
    fn inside(&self, axis: usize, tap: usize) -> Range<usize> {
        let ConvParams { stride, padding, dilation, .. } = &self.params;
        let before = |edge: usize| {
            let room = edge.saturating_sub(tap * dilation[axis]);
            // Most strides are 1, and a division takes as long as a short run's copy.
            if stride[axis] > 1 { room.div_ceil(stride[axis]) } else { room }.min(self.places[axis])
        };
        before(padding[axis])..before(padding[axis] + self.image[axis])
    }

    /// Calls `visit(row, columns, [channel, y, x])` for each run of `block` that lies along one line
    /// of the image, from that element. `row` and `columns` count from the block's corner.
    #[inline]
    fn runs(
        &self,
        cx: &Context,
        Block { rows, columns }: &Block,
        mut visit: impl FnMut(usize, Range<usize>, [usize; 3]),
    ) -> Result<()> {
        let ConvParams { stride, padding, dilation, .. } = &self.params;
        let source = |axis: usize, place: usize, tap: usize| {
            place * stride[axis] + tap * dilation[axis] - padding[axis]
        };
        let width = self.places[1];
        let lines = columns.start / width..columns.end.div_ceil(width);
        let mut channel = rows.start / self.taps();
        let mut down = rows.start / self.kernel[1] % self.kernel[0];
        let mut across = rows.start % self.kernel[1];
        for row in 0..rows.len() {
            cx.stop.check()?;
            let vertical = self.inside(0, down);
            let horizontal = self.inside(1, across);
            for line in lines.start.max(vertical.start)..lines.end.min(vertical.end) {
                let start = columns.start.max(line * width + horizontal.start);
                let end = columns.end.min(line * width + horizontal.end);
                if start < end {
                    let y = source(0, line, down);
                    let x = source(1, start - line * width, across);
                    visit(row, start - columns.start..end - columns.start, [channel, y, x]);
                }
            }
            across += 1;
            if across == self.kernel[1] {
                across = 0;
                down += 1;
            }
            if down == self.kernel[0] {
                down = 0;
                channel += 1;
            }
        }
        Ok(())
    }

    /// Clears the room for a block, if [`unfold`](Self::unfold) may leave gaps in it.
    pub fn clear_padding<C: ComputeType>(&self, cx: &Context, room: &mut [C]) -> Result<()> {
        if self.params.padding == [0; 2] {
            return Ok(());
        }
        cx.slices(room, |_, part| part.fill(C::ZERO))
    }

    /// im2col: copies `block` of `x`'s image number `image` to `out`, whose rows are `pitch` apart.
    /// What lies in the padding is not written.
    pub fn unfold<C: ComputeType>(
        &self,
        cx: &Context,
        x: &CpuTensor,
        image: usize,
        block: &Block,
        out: &mut [C],
        pitch: usize,
    ) -> Result<()> {
        let input = x.storage::<C>();
        let strides = x.layout.strides();
        let origin = x.layout.offset + image * strides[0];
        let stride = self.params.stride[1].saturating_mul(strides[3]);
        self.runs(cx, block, |row, columns, [channel, y, x]| {
            let offset = origin + channel * strides[1] + y * strides[2] + x * strides[3];
            let run = Run { offset, stride, len: columns.len() };
            gather_run(input, run, &mut out[row * pitch..][columns], |value| value);
        })
    }

    /// col2im: adds `values`, which are `block` row by row, to `planes`, a row for each channel.
    pub fn fold<C: ComputeType>(
        &self,
        cx: &Context,
        values: &[C],
        block: &Block,
        planes: &mut MatrixMut<C>,
    ) -> Result<()> {
        let stride = self.params.stride[1];
        self.runs(cx, block, |row, columns, [channel, y, x]| {
            let sums = &mut planes.row(channel)[y * self.image[1] + x..];
            let terms = &values[row * block.columns.len()..][columns];
            if stride == 1 {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = sum.plus(*term));
            } else {
                for (i, term) in terms.iter().enumerate() {
                    sums[i * stride] = sums[i * stride].plus(*term);
                }
            }
        })
    }
}
