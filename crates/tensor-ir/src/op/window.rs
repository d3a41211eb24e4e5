//! What each output of a pool takes from its input.

use super::{Field, FieldSource};
use crate::wire_enum;

wire_enum! {
    /// The window of a pool over two dimensions. Each pair is `[height, width]`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Window {
        /// It has `kernel` taps, `dilation` apart, and moves by `stride` over the input with
        /// `padding` at both ends. With `ceil_mode` the last may reach past that. An average
        /// counts the padding as zeros if `count_padding`.
        Sliding {
            kernel: [usize; 2],
            stride: [usize; 2],
            padding: [usize; 2],
            dilation: [usize; 2],
            ceil_mode: bool,
            count_padding: bool,
        } = 0,
        /// It cuts the input into `size` parts, which overlap where that does not come out even.
        Adaptive { size: [usize; 2] } = 1,
    }
}

/// The elements of the input that one output of a pool takes, along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taps {
    /// The first.
    pub start: usize,
    /// How far apart they lie.
    pub step: usize,
    /// How many there are: at least one.
    pub count: usize,
    /// This dimension's factor of an average's divisor.
    pub divisor: usize,
}

impl Window {
    /// The taps of output `place` along `axis`, where the input has `len` elements. The window
    /// must have passed [`infer`](crate::infer).
    #[inline]
    pub fn taps(&self, axis: usize, len: usize, place: usize) -> Taps {
        match *self {
            Self::Adaptive { size } => {
                let edge = |place: usize| place as u128 * len as u128;
                let start = (edge(place) / size[axis] as u128) as usize;
                let count = edge(place + 1).div_ceil(size[axis] as u128) as usize - start;
                Taps { start, step: 1, count, divisor: count }
            }
            Self::Sliding { kernel, stride, padding, dilation, count_padding, .. } => {
                let [kernel, padding, step] = [kernel, padding, dilation].map(|pair| pair[axis]);
                // Places count from the start of the padding.
                let origin = place * stride[axis];
                let before = |end: usize| end.saturating_sub(origin).div_ceil(step).min(kernel);
                let skipped = before(padding);
                let count = before(padding + len) - skipped;
                let divisor = if count_padding { before(len + 2 * padding) } else { count };
                Taps { start: origin + skipped * step - padding, step, count, divisor }
            }
        }
    }
}

impl Field for Window {
    fn take(source: &mut dyn FieldSource, _: &str) -> Self {
        if source.flag("adaptive") {
            return Self::Adaptive { size: Field::take(source, "adaptive") };
        }
        Self::Sliding {
            kernel: Field::take(source, "kernel"),
            stride: Field::take(source, "stride"),
            padding: Field::take(source, "padding"),
            dilation: Field::take(source, "dilation"),
            ceil_mode: source.flag("ceil_mode"),
            count_padding: source.flag("count_padding"),
        }
    }
}
