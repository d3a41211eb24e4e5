//! Pooling, with a thread for each output.

use cubecl::prelude::*;
use tensor_ir::{Layout, MAX_RANK, Meta, PoolOp, ReduceOp, Result, Window};

use super::reduce::reduce;
use crate::context::Context;
use crate::cube::bits;
use crate::cube::float::{self, infinity, zero};
use crate::cube::operand::Operand;
use crate::launch::{ELEMENT, Grid, MAX_PLACES, arguments, launch};
use crate::view::View;

/// A larger window is a reduction where it can be, which many threads share.
const MOST_TAPS: usize = 1024;

arguments! {
    /// How a window slides along one dimension.
    AxisArguments as Axis, AxisExpand {
        size: usize => u32,
        stride: usize => u32,
        padding: usize => u32,
        dilation: usize => u32,
    }
}

/// What one output takes along one dimension, as `Window::taps` has it.
#[derive(CubeType, CubeTypeMut)]
struct Taps {
    start: u32,
    apart: u32,
    count: u32,
    divisor: u32,
}

/// Part `index` of `parts`.
#[cube]
fn adaptive(index: u32, parts: u32, len: u32) -> Taps {
    let start = bits::floor_divide(bits::mul_wide(index, len), bits::unsigned(parts)).low;
    let raised = bits::add(bits::mul_wide(index + 1, len), bits::unsigned(parts - 1));
    let count = bits::floor_divide(raised, bits::unsigned(parts)).low - start;
    Taps { start, apart: 1u32, count, divisor: count }
}

#[cube]
impl Axis {
    /// How many taps of the window at `origin` lie before `end`. Both count from the padding's start.
    fn taps_before(&self, origin: u32, end: u32) -> u32 {
        min((max(end, origin) - origin).div_ceil(self.dilation), self.size)
    }

    fn taps(&self, index: u32, len: u32, counts_padding: u32) -> Taps {
        let origin = index * self.stride;
        let skipped = self.taps_before(origin, self.padding);
        let count = self.taps_before(origin, self.padding + len) - skipped;
        let padded = self.taps_before(origin, 2 * self.padding + len);
        let start = origin + skipped * self.dilation - self.padding;
        Taps {
            start,
            apart: self.dilation,
            count,
            divisor: select(counts_padding == 1, padded, count),
        }
    }
}

/// Without `axes` the pool is adaptive.
#[cube]
fn taps(
    x: &Operand,
    out: &Operand,
    axes: &Sequence<Axis>,
    counts_padding: u32,
    index: u32,
    #[comptime] dim: usize,
) -> Taps {
    let given = axes.len();
    if comptime!(given == 0) {
        adaptive(index, out.size(dim), x.size(dim))
    } else {
        axes[dim].taps(index, x.size(dim), counts_padding)
    }
}

#[cube]
fn pool_window<F: Float>(
    id: u32,
    x: Operand,
    out: Operand,
    axes: Sequence<Axis>,
    counts_padding: u32,
    #[comptime] is_maximum: bool,
) {
    let line = id / out.size(1usize);
    let rows = taps(&x, &out, &axes, counts_padding, line % out.size(0usize), 0usize);
    let columns = taps(&x, &out, &axes, counts_padding, id % out.size(1usize), 1usize);
    let plane = x.place(line / out.size(0usize));
    let mut top = -infinity::<F>();
    let mut sum = zero::<F>();
    let mut excess = zero::<F>();
    for row in 0..rows.count {
        let start = plane + (rows.start + row * rows.apart) * x.stride(0usize);
        for column in 0..columns.count {
            let value =
                x.real::<F>(start + (columns.start + column * columns.apart) * x.stride(1usize));
            top = float::maximum::<F>(top, value);
            let (next, next_excess) = float::add_compensated::<F>(sum, excess, value);
            sum = next;
            excess = next_excess;
        }
    }
    if is_maximum {
        out.set_real::<F>(id, top);
    } else {
        out.set_real::<F>(id, sum / (F::cast_from(rows.divisor) * F::cast_from(columns.divisor)));
    }
}

/// Pools the last two dimensions.
pub fn pool2d(cx: &mut Context, op: PoolOp, x: &View, window: &Window, out: &Meta) -> Result<View> {
    let fold = match op {
        PoolOp::Max => ReduceOp::Max,
        PoolOp::Avg => ReduceOp::Mean,
    };
    let rows = x.dims().len() - 2;
    let from = &x.dims()[rows..];
    let (span, axes, counts_padding) = match *window {
        Window::Adaptive { size: [1, 1] } => return reduce(cx, fold, x, 3 << rows, out),
        Window::Adaptive { size } if (0..2).all(|at| from[at].is_multiple_of(size[at])) => {
            let kernel = [0, 1].map(|at| from[at] / size[at]);
            let (padding, dilation) = ([0; 2], [1; 2]);
            let even = Window::Sliding {
                kernel,
                stride: kernel,
                padding,
                dilation,
                ceil_mode: false,
                count_padding: false,
            };
            return pool2d(cx, op, x, &even, out);
        }
        Window::Adaptive { size } => {
            ([0, 1].map(|axis| from[axis].div_ceil(size[axis]) + 1), Vec::new(), false)
        }
        // The output's shape says all that `ceil_mode` does.
        Window::Sliding { kernel, stride, padding, dilation, ceil_mode: _, count_padding } => {
            let ends_inside = |at: usize| {
                (out.shape[rows + at] - 1) * stride[at] + (kernel[at] - 1) * dilation[at] < from[at]
            };
            if kernel[0] * kernel[1] > MOST_TAPS
                && padding == [0, 0]
                && ends_inside(0)
                && ends_inside(1)
                && rows + 4 <= MAX_RANK
            {
                let apart = &x.layout.strides()[rows..];
                let windows = [0, 1].map(|at| (out.shape[rows + at], stride[at] * apart[at]));
                let taps = [0, 1].map(|at| (kernel[at], dilation[at] * apart[at]));
                let layout = Layout::of(
                    x.layout.offset,
                    x.layout.axes().take(rows).chain(windows).chain(taps),
                );
                if layout.numel() <= MAX_PLACES {
                    return reduce(cx, fold, &x.with(layout), 3 << (rows + 2), out);
                }
            }
            let axis = |at: usize| AxisArguments {
                size: kernel[at],
                stride: stride[at],
                padding: padding[at],
                dilation: dilation[at],
            };
            ([0, 1].map(|at| kernel[at].min(from[at])), vec![axis(0), axis(1)], count_padding)
        }
    };
    let out = cx.allocate(&out.shape, out.dtype)?;
    let grid = Grid::threads(out.numel()).looping(span[0] * (span[1] + 2), ELEMENT);
    launch!(cx, grid, pool_window[x.dtype](x.input(2)?, out.output(2)?, axes, counts_padding; fold == ReduceOp::Max))?;
    Ok(out)
}
