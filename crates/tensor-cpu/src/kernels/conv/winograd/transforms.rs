//! The transforms of Winograd's F(2×2, 3×3), as Lavin and Gray give them. Along one axis:
//!
//! ```text
//! input    d0 - d2,  d1 + d2,             d2 - d1,             d1 - d3
//! weight   g0,       (g0 + g1 + g2) / 2,  (g0 - g1 + g2) / 2,  g2
//! output   m0 + m1 + m2,  m1 - m2 - m3
//! ```
//!
//! The weight's gradient takes the transposes of the last two.

use std::ops::Range;

use tensor_ir::{DType, Result};

use crate::context::Context;
use crate::kernels::conv::image::{Image, Output, coordinates};
use crate::kernels::matmul::{Element, MAX_TERMS, Tiles};
use crate::simd::{Scalar, Simd, with_simd};
use crate::tensor::CpuTensor;

/// A pixel of the padding.
static ZEROS: [f32; MAX_TERMS] = [0.0; MAX_TERMS];

/// For each of the four, the two inputs that it takes, and the second one's sign.
const INPUT: [(usize, usize, f32); 4] = [(0, 2, -1.0), (1, 2, 1.0), (2, 1, -1.0), (1, 3, -1.0)];
const OUTPUT: [[f32; 2]; 4] = [[1.0, 0.0], [1.0, 1.0], [1.0, -1.0], [0.0, -1.0]];

/// Runs `$body` for each vector of `$len` elements, and then for each element that is left.
macro_rules! for_lanes {
    ($vector:ident, $len:expr, |$lanes:ident, $at:ident| $body:block) => {{
        let whole = $len - $len % $vector::LANES;
        for $at in (0..whole).step_by($vector::LANES) {
            type $lanes = $vector;
            $body
        }
        for $at in whole..$len {
            type $lanes = Scalar;
            $body
        }
    }};
}

/// The tiles of all images.
pub struct Grid<'a> {
    image: Image<'a, f32>,
    size: [usize; 2],
}

impl<'a> Grid<'a> {
    pub fn new(image: Image<'a, f32>) -> Self {
        Self { image, size: image.size().map(|places| places.div_ceil(2)) }
    }

    pub fn len(&self) -> usize {
        self.image.batch * self.size[0] * self.size[1]
    }

    /// Pixel `i` of the four along `axis` that tile `place` reads, unless it is in the padding.
    #[inline(always)]
    fn pixel(&self, axis: usize, place: usize, i: usize) -> Option<usize> {
        let axis = &self.image.axes[axis];
        let at = 2 * place as i64 + axis.origin.min(axis.origin + 2 * axis.step) + i as i64;
        ((at as u64) < axis.len as u64).then_some(at as usize)
    }

    /// Sets `to`, as `[4, tiles, channels]`, to one `row` of the input's transform.
    pub fn transform_input(
        &self,
        cx: &Context,
        row: usize,
        tiles: Range<usize>,
        channels: Range<usize>,
        to: &mut [f32],
    ) {
        let (len, plane, all) = (channels.len(), tiles.len() * channels.len(), self.image.channels);
        assert!(to.len() >= 4 * plane && channels.end <= all && len <= ZEROS.len());
        let (first, second, sign) = INPUT[row];
        let (mut to, pixels) = (to.as_mut_ptr(), self.image.pixels.as_ptr());
        let [height, width] = self.image.axes.map(|axis| axis.len);
        // SAFETY: `with_simd` gives a vector type that this CPU has. `pixel` gives only pixels of the
        // image, and the assertion bounds the rest.
        unsafe {
            with_simd!(cx.isa, S => for [image, y, x] in coordinates(tiles, self.size) {
                let mut from = [[ZEROS.as_ptr(); 4]; 2];
                for (from, i) in from.iter_mut().zip([first, second]) {
                    let Some(y) = self.pixel(0, y, i) else { continue };
                    for (j, from) in from.iter_mut().enumerate() {
                        if let Some(x) = self.pixel(1, x, j) {
                            *from = pixels.add(((image * height + y) * width + x) * all + channels.start);
                        }
                    }
                }
                for_lanes!(S, len, |V, at| {
                    let mut d = [V::splat(0.0); 4];
                    for (j, d) in d.iter_mut().enumerate() {
                        let second = V::load(from[1][j].add(at));
                        *d = V::load(from[0][j].add(at)).add_product(second, V::splat(sign));
                    }
                    d[0].sub(d[2]).store(to.add(at));
                    d[1].add(d[2]).store(to.add(plane + at));
                    d[2].sub(d[1]).store(to.add(2 * plane + at));
                    d[1].sub(d[3]).store(to.add(3 * plane + at));
                });
                to = to.add(len);
            });
        }
    }

    /// Adds what one `row` of `products`, as `[4, tiles, filters]`, gives to each tile's outputs. The
    /// rows come in order, and an output's first term replaces what it has.
    ///
    /// # Safety
    /// Nothing else uses those outputs meanwhile.
    pub unsafe fn add_to_output<C: Element>(
        &self,
        cx: &Context,
        row: usize,
        tiles: Range<usize>,
        filters: &Range<usize>,
        products: &[f32],
        out: &Output<C>,
    ) {
        let (len, plane) = (filters.len(), tiles.len() * filters.len());
        assert!(products.len() >= 4 * plane);
        let mut from = products.as_ptr();
        // SAFETY: `with_simd` gives a vector type that this CPU has, and `part` checks its bounds.
        unsafe {
            with_simd!(cx.isa, S => for [image, y, x] in coordinates(tiles, self.size) {
                let count = (out.size[1] - 2 * x).min(2);
                for (i, sign) in OUTPUT[row].into_iter().enumerate() {
                    if sign == 0.0 || 2 * y + i == out.size[0] {
                        continue;
                    }
                    let (to, pitch) = out.part([image, 2 * y + i, 2 * x], count, filters).cast::<f32>().raw();
                    for_lanes!(S, len, |V, at| {
                        let (m0, m1) = (V::load(from.add(at)), V::load(from.add(plane + at)));
                        let (m2, m3) = (V::load(from.add(2 * plane + at)), V::load(from.add(3 * plane + at)));
                        for (j, term) in [m0.add(m1).add(m2), m1.sub(m2).sub(m3)].into_iter().enumerate() {
                            if j < count {
                                let to = to.add(j * pitch + at);
                                match row == i {
                                    true => term.store(to),
                                    false => V::load(to).add_product(term, V::splat(sign)).store(to),
                                }
                            }
                        }
                    });
                }
                from = from.add(len);
            });
        }
    }

    /// Calls `visit(first, count)` for each run of the outputs of `tiles` within one row.
    pub fn output_rows(
        &self,
        tiles: Range<usize>,
        mut visit: impl FnMut([usize; 3], usize) -> Result<()>,
    ) -> Result<()> {
        let ([height, width], [down, across]) = (self.image.size(), self.size);
        let mut tile = tiles.start;
        while tile < tiles.end {
            let (line, x) = (tile / across, tile % across);
            let count = (across - x).min(tiles.end - tile);
            for y in 2 * (line % down)..height.min(2 * (line % down) + 2) {
                visit([line / down, y, 2 * x], (2 * count).min(width - 2 * x))?;
            }
            tile += count;
        }
        Ok(())
    }

    /// Sets `to`, as `[4, tiles, filters]`, to one `row` of the transform of the output's `gradient`.
    pub fn transform_gradient(
        &self,
        cx: &Context,
        row: usize,
        tiles: Range<usize>,
        gradient: &CpuTensor,
        filters: Range<usize>,
        to: &mut [f32],
    ) {
        let (len, plane, all) = (filters.len(), tiles.len() * filters.len(), gradient.dims()[3]);
        assert!(to.len() >= 4 * plane && len <= ZEROS.len());
        let (mut to, [height, width]) = (to.as_mut_ptr(), self.image.size());
        let (given, signs) = (gradient.elements::<f32>(), OUTPUT[row]);
        // SAFETY: `with_simd` gives a vector type that this CPU has, and the slices and the assertion
        // bound each access.
        unsafe {
            with_simd!(cx.isa, S => for [image, y, x] in coordinates(tiles, self.size) {
                let mut from = [[ZEROS.as_ptr(); 2]; 2];
                for (i, j) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    if signs[i] != 0.0 && 2 * y + i < height && 2 * x + j < width {
                        let place = (image * height + 2 * y + i) * width + 2 * x + j;
                        from[i][j] = given[place * all..][filters.clone()].as_ptr();
                    }
                }
                for_lanes!(S, len, |V, at| {
                    let (zero, sign) = (V::splat(0.0), V::splat(signs[1]));
                    let left = V::load(from[0][0].add(at)).add_product(V::load(from[1][0].add(at)), sign);
                    let right = V::load(from[0][1].add(at)).add_product(V::load(from[1][1].add(at)), sign);
                    left.store(to.add(at));
                    left.add(right).store(to.add(plane + at));
                    left.sub(right).store(to.add(2 * plane + at));
                    zero.sub(right).store(to.add(3 * plane + at));
                });
                to = to.add(len);
            });
        }
    }
}

/// Along one axis, the weight's transform.
#[inline(always)]
unsafe fn spread<S: Simd>([g0, g1, g2]: [S; 3]) -> [S; 4] {
    // SAFETY: the caller gives the instructions.
    unsafe {
        let half = S::splat(0.5);
        let ends = S::splat(0.0).add_product(g0.add(g2), half);
        [g0, ends.add_product(g1, half), ends.add_product(g1, S::splat(-0.5)), g2]
    }
}

/// Its transpose.
#[inline(always)]
unsafe fn gather<S: Simd>([u0, u1, u2, u3]: [S; 4]) -> [S; 3] {
    // SAFETY: the caller gives the instructions.
    unsafe {
        let (half, sum) = (S::splat(0.5), u1.add(u2));
        [
            u0.add_product(sum, half),
            S::splat(0.0).add_product(u1.sub(u2), half),
            u3.add_product(sum, half),
        ]
    }
}

/// `[16, channels, filters]` from `[1, 3, 3, channels, filters]`, whose taps run backwards along each
/// axis of `flips`.
#[allow(clippy::needless_range_loop, reason = "constant indices keep these in registers")]
pub fn weight(cx: &Context, weight: &CpuTensor, flips: [bool; 2]) -> Result<CpuTensor> {
    /// The elements of each tap in one task.
    const SHARE: usize = 2048;
    let [channels, filters] = [weight.dims()[3], weight.dims()[4]];
    let (plane, taps) = (channels * filters, weight.elements::<f32>());
    let index = |axis: usize, tap: usize| if flips[axis] { 2 - tap } else { tap };
    let mut buffer = cx.buffer(16 * plane, DType::F32)?;
    let tiles = Tiles::new(buffer.as_mut::<f32>(), [16, plane], [16, SHARE]);
    cx.tasks(tiles.len(), 16 * plane, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let len = tile.out.columns();
        let tap =
            |i, j| taps[(3 * index(0, i) + index(1, j)) * plane + tile.column..][..len].as_ptr();
        let from = [0, 1, 2].map(|i| [0, 1, 2].map(|j| tap(i, j)));
        let to = tile.out.raw().0;
        // SAFETY: `with_simd` gives a vector type that this CPU has, and each row has `len` elements.
        unsafe {
            with_simd!(cx.isa, S => for_lanes!(S, len, |V, at| {
                let mut rows = [[V::splat(0.0); 4]; 3];
                for i in 0..3 {
                    let [a, b, c] = from[i];
                    rows[i] = spread([V::load(a.add(at)), V::load(b.add(at)), V::load(c.add(at))]);
                }
                for j in 0..4 {
                    let column = spread([rows[0][j], rows[1][j], rows[2][j]]);
                    for i in 0..4 {
                        column[i].store(to.add((4 * i + j) * plane + at));
                    }
                }
            }));
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &[16, channels, filters], DType::F32))
}

/// `[filters, 3, 3, channels]` from `sums`, which are `[4, filters, blocks, 4, channels of a block]`.
#[allow(clippy::needless_range_loop, reason = "constant indices keep these in registers")]
pub fn weight_gradient(cx: &Context, sums: &CpuTensor, channels: usize) -> Result<CpuTensor> {
    let (filters, width, strides) = (sums.dims()[1], sums.dims()[4], sums.layout.strides());
    let all = sums.elements::<f32>();
    cx.rows::<f32>(&[filters, 3, 3, channels], 9 * channels, 16 * channels, &|first, rows| {
        for (filter, out) in (first..).zip(rows.chunks_mut(9 * channels)) {
            for (block, start) in (0..channels).step_by(width).enumerate() {
                let first = filter * strides[1] + block * strides[2];
                let from = [0, 1, 2, 3].map(|i| all[first + i * strides[0]..][..4 * width].as_ptr());
                let (to, len) = (out[start..].as_mut_ptr(), width.min(channels - start));
                // SAFETY: `with_simd` gives a vector type that this CPU has, and each part has `len` elements.
                unsafe {
                    with_simd!(cx.isa, S => for_lanes!(S, len, |V, at| {
                        let mut rows = [[V::splat(0.0); 3]; 4];
                        for i in 0..4 {
                            let from = from[i].add(at);
                            let (a, b) = (V::load(from), V::load(from.add(width)));
                            let (c, d) = (V::load(from.add(2 * width)), V::load(from.add(3 * width)));
                            rows[i] = gather([a, b, c, d]);
                        }
                        for j in 0..3 {
                            let column = gather([rows[0][j], rows[1][j], rows[2][j], rows[3][j]]);
                            for i in 0..3 {
                                column[i].store(to.add((3 * i + j) * channels + at));
                            }
                        }
                    }));
                }
            }
        }
        Ok(())
    })
}
