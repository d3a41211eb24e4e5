//! Where a convolution finds its taps, and where it leaves its sums.

use std::ops::Range;

use tensor_ir::{ConvParams, Result};

use crate::context::Context;
use crate::kernels::matmul::{Disjoint, MatrixMut};
use crate::kernels::program::Epilogue;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The height or the width: tap `t` of place `p` is pixel `p * stride + origin + t * step` of `len`.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub places: usize,
    pub stride: usize,
    pub origin: i64,
    pub step: i64,
    pub taps: usize,
}

impl Axis {
    /// Both, from the shapes of a convolution's input, weight and output.
    pub fn of(params: &ConvParams, x: &[usize], weight: &[usize], out: &[usize]) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            len: x[2 + axis],
            places: out[2 + axis],
            stride: params.stride[axis],
            origin: -(params.padding[axis] as i64),
            step: params.dilation[axis] as i64,
            taps: weight[2 + axis],
        })
    }

    #[inline(always)]
    pub fn position(&self, place: usize, tap: usize) -> i64 {
        (place * self.stride) as i64 + self.origin + tap as i64 * self.step
    }

    /// That pixel, unless it is in the padding.
    #[inline(always)]
    pub fn pixel(&self, place: usize, tap: usize) -> Option<usize> {
        let at = self.position(place, tap);
        ((at as u64) < self.len as u64).then_some(at as usize)
    }

    /// Whether each place has one tap, which is its own pixel.
    fn is_identity(&self) -> bool {
        self.taps == 1 && self.stride == 1 && self.origin == 0 && self.places == self.len
    }
}

/// The image, row and column of each of `places`, which count through a grid of `size` for each image.
#[inline(always)]
pub fn coordinates(places: Range<usize>, size: [usize; 2]) -> impl Iterator<Item = [usize; 3]> {
    let line = places.start / size[1];
    let mut next = [line / size[0], line % size[0], places.start % size[1]];
    places.map(move |_| {
        let [image, y, x] = next;
        next = match [y + 1 == size[0], x + 1 == size[1]] {
            [_, false] => [image, y, x + 1],
            [false, true] => [image, y + 1, 0],
            [true, true] => [image + 1, 0, 0],
        };
        [image, y, x]
    })
}

/// Contiguous `[batch, height, width, channels]`, and the taps that are taken from it.
#[derive(Clone, Copy)]
pub struct Image<'a, C> {
    pub pixels: &'a [C],
    pub batch: usize,
    pub channels: usize,
    pub groups: usize,
    pub axes: [Axis; 2],
}

impl<'a, C: Real> Image<'a, C> {
    pub fn new(x: &'a CpuTensor, groups: usize, axes: [Axis; 2]) -> Self {
        Self { pixels: x.elements(), batch: x.dims()[0], channels: x.dims()[3], groups, axes }
    }

    /// For generic code that has found out that `C` is `f32`.
    pub fn as_f32(&self) -> Image<'a, f32> {
        let Self { batch, channels, groups, axes, .. } = *self;
        Image { pixels: bytemuck::cast_slice(self.pixels), batch, channels, groups, axes }
    }

    /// The places of one image.
    pub fn size(&self) -> [usize; 2] {
        self.axes.map(|axis| axis.places)
    }

    /// The rows of the patch matrix: the places of all images.
    pub fn places(&self) -> usize {
        self.batch * self.axes[0].places * self.axes[1].places
    }

    /// Its columns: a group's channels for each tap in turn.
    pub fn depth(&self) -> usize {
        self.axes[0].taps * self.axes[1].taps * (self.channels / self.groups)
    }

    /// Row `y` of an image, with all its channels.
    #[inline(always)]
    pub fn line(&self, image: usize, y: usize) -> &'a [C] {
        let len = self.axes[1].len * self.channels;
        &self.pixels[(image * self.axes[0].len + y) * len..][..len]
    }

    /// A block of a group's patch matrix, with its pitch: in place if the image is that matrix, or
    /// else unfolded into `room`.
    pub fn patches<'r>(
        &self,
        group: usize,
        places: Range<usize>,
        columns: Range<usize>,
        room: &'r mut [C],
    ) -> (&'r [C], usize)
    where
        'a: 'r,
    {
        let per_group = self.channels / self.groups;
        if self.is_patch_matrix() {
            let start = places.start * self.channels + group * per_group + columns.start;
            return (&self.pixels[start..], self.channels);
        }
        // Neighbouring taps of all channels lie side by side, and are copied at once.
        let [down, across] = self.axes;
        let span = if self.groups == 1 && across.step == 1 { across.taps } else { 1 } * per_group;
        let mut runs = Vec::new();
        let mut column = columns.start;
        while column < columns.end {
            let (tap, channel) = (column / per_group, column % per_group);
            let len = (span - column % span).min(columns.end - column);
            runs.push(([tap / across.taps, tap % across.taps], group * per_group + channel, len));
            column += len;
        }
        let mut rest = &mut *room;
        for [image, y, x] in coordinates(places, self.size()) {
            for &(tap, channel, len) in &runs {
                let run;
                (run, rest) = rest.split_at_mut(len);
                let line = down.pixel(y, tap[0]).map_or(&[][..], |y| self.line(image, y));
                let first =
                    across.position(x, tap[1]).clamp(-(across.taps as i64), across.len as i64);
                copy_clipped(line, first * self.channels as i64 + channel as i64, run);
            }
        }
        (room, columns.len())
    }

    /// Whether [`patches`](Self::patches) needs no room.
    pub fn is_patch_matrix(&self) -> bool {
        self.axes.iter().all(Axis::is_identity)
    }
}

/// Fills `run` with `line` from `start`, and with zeros where that lies outside it.
#[inline(always)]
fn copy_clipped<C: Real>(line: &[C], start: i64, run: &mut [C]) {
    if let Some(whole) = usize::try_from(start).ok().and_then(|at| line.get(at..at + run.len())) {
        // A call would take several times as long as a group's few channels.
        return match run.len() {
            1 => run[0] = whole[0],
            2 => run[..2].copy_from_slice(&whole[..2]),
            4 => run[..4].copy_from_slice(&whole[..4]),
            8 => run[..8].copy_from_slice(&whole[..8]),
            _ => run.copy_from_slice(whole),
        };
    }
    run.fill(C::ZERO);
    let inside = |at: i64| at.clamp(0, line.len() as i64) as usize;
    if let part @ [_, ..] = &line[inside(start)..inside(start + run.len() as i64)] {
        run[(-start).max(0) as usize..][..part.len()].copy_from_slice(part);
    }
}

/// A grid of places within `[batch, height, width, filters]`.
#[derive(Clone, Copy)]
pub struct Output<'a, C> {
    elements: &'a Disjoint<'a, C>,
    pub filters: usize,
    pub batch: usize,
    pub size: [usize; 2],
    /// Where the first place is, and how far apart images, rows and columns are.
    offset: usize,
    pub strides: [usize; 3],
    bias: Option<&'a [C]>,
    epilogue: Epilogue<'a>,
}

impl<'a, C: Real> Output<'a, C> {
    pub fn new(
        elements: &'a Disjoint<'a, C>,
        [batch, height, width, filters]: [usize; 4],
        bias: Option<&'a [C]>,
        epilogue: Epilogue<'a>,
    ) -> Self {
        let strides = [height * width * filters, width * filters, filters];
        Self { elements, filters, batch, size: [height, width], offset: 0, strides, bias, epilogue }
    }

    /// The places from `first`, `step` apart.
    pub fn phase(&self, first: [usize; 2], step: [usize; 2]) -> Self {
        let size = [0, 1].map(|axis| (self.size[axis] - first[axis]).div_ceil(step[axis]));
        let stride = |axis: usize| self.strides[1 + axis] * step[axis].min(self.size[axis]);
        let strides = [self.strides[0], stride(0), stride(1)];
        Self { size, offset: self.start([0, first[0], first[1]]), strides, ..*self }
    }

    /// The places of some `images`.
    pub fn images(&self, images: Range<usize>) -> Self {
        Self { batch: images.len(), offset: self.start([images.start, 0, 0]), ..*self }
    }

    /// Whether all places are equally far apart.
    pub fn is_matrix(&self) -> bool {
        let [height, width] = self.size;
        self.strides[..2] == [height * self.strides[1], width * self.strides[2]]
    }

    #[inline(always)]
    fn start(&self, [image, y, x]: [usize; 3]) -> usize {
        self.offset + image * self.strides[0] + y * self.strides[1] + x * self.strides[2]
    }

    /// `filters` of `count` places from `first`: in one row, unless it [is a matrix](Self::is_matrix).
    ///
    /// # Safety
    /// Nothing else uses them meanwhile.
    #[inline(always)]
    pub unsafe fn part(
        &self,
        first: [usize; 3],
        count: usize,
        filters: &Range<usize>,
    ) -> MatrixMut<'a, C> {
        let start = self.start(first) + filters.start;
        // SAFETY: the contract is the same.
        unsafe { self.elements.matrix(start, [count, filters.len()], self.strides[2]) }
    }

    /// Adds the bias to the sums in a [`part`](Self::part), and applies the epilogue.
    pub fn finish(
        &self,
        cx: &Context,
        first: [usize; 3],
        filters: &Range<usize>,
        part: &mut MatrixMut<C>,
    ) -> Result<()> {
        if let Some(bias) = self.bias {
            cx.isa.vectorize(
                #[inline(always)]
                || {
                    for row in 0..part.rows() {
                        for (sum, bias) in part.row(row).iter_mut().zip(&bias[filters.clone()]) {
                            *sum = *sum + *bias;
                        }
                    }
                },
            );
        }
        self.epilogue.apply(cx, self.start(first) + filters.start, part)
    }

    /// Calls `visit(done, first, count)` for each run of `places` within one row.
    pub fn rows(
        &self,
        places: Range<usize>,
        mut visit: impl FnMut(usize, [usize; 3], usize) -> Result<()>,
    ) -> Result<()> {
        let [height, width] = self.size;
        let mut place = places.start;
        while place < places.end {
            let (line, x) = (place / width, place % width);
            let count = (width - x).min(places.end - place);
            visit(place - places.start, [line / height, line % height, x], count)?;
            place += count;
        }
        Ok(())
    }

    /// Shares out all places in ranges, each of which costs `work` for each place.
    pub fn share(
        &self,
        cx: &Context,
        work: usize,
        task: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        /// The elements of a task, with which its epilogue still finds them in the cache.
        const ELEMENTS: usize = 16 << 10;
        let places = self.batch * self.size[0] * self.size[1];
        let share = ELEMENTS.div_ceil(self.filters);
        cx.tasks(places.div_ceil(share), places.saturating_mul(work), &|index| {
            task(index * share..places.min((index + 1) * share))
        })
    }

    /// Fills the places of a convolution that has no taps.
    pub fn only_bias(&self, cx: &Context) -> Result<()> {
        let filters = &(0..self.filters);
        self.share(cx, self.filters, &|places| {
            self.rows(places, |_, first, count| {
                // SAFETY: each task has places of its own.
                let mut part = unsafe { self.part(first, count, filters) };
                (0..count).for_each(|row| part.row(row).fill(C::ZERO));
                self.finish(cx, first, filters, &mut part)
            })
        })
    }
}
