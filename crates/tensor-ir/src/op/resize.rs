//! Where the outputs of a resize lie in its input.

use super::{GridPadding, Interpolation, ResizeParams};

/// The resize of one dimension. Output `i` lies at `(i + shift) * step - shift` of the input. The
/// nearest modes take element `(i + shift) * step`, computed in `f32` as PyTorch does, and rounded
/// down. Past an end, the input repeats its last element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResizeAxis {
    /// The dimension.
    pub dim: usize,
    /// Its size in the output.
    pub size: usize,
    /// 0 or a half.
    pub shift: f64,
    /// How far apart the outputs lie in the input.
    pub step: f64,
}

impl ResizeParams {
    /// The dimensions of an input of `dims` that change, in the order that makes the smaller tensor
    /// in between. The op must have passed [`infer`](crate::infer).
    pub fn axes(&self, dims: &[usize]) -> impl DoubleEndedIterator<Item = ResizeAxis> + use<> {
        let first = dims.len() - 2;
        let mut axes = [0, 1].map(|axis| self.axis(axis, first + axis, dims[first + axis]));
        let growth = |axis: usize| self.size[axis] as f64 / dims[first + axis] as f64;
        if growth(1) <= growth(0) {
            axes.reverse();
        }
        axes.into_iter().flatten()
    }

    fn axis(&self, axis: usize, dim: usize, len: usize) -> Option<ResizeAxis> {
        let size = self.size[axis];
        let ratio = len as f64 / size as f64;
        // The bound keeps every place finite, and changes no value.
        let scaled = self.scales()[axis].map_or(ratio, |it| it.recip().min(2.0 * len as f64 + 8.0));
        // Where PyTorch ignores a scale factor, so does this.
        let (shift, step) = match self.mode {
            Interpolation::Nearest if size == len || size == 2 * len => (0.0, ratio),
            Interpolation::Nearest => (0.0, scaled),
            Interpolation::NearestExact => (0.5, scaled),
            Interpolation::Linear if size == len => (0.0, 1.0),
            Interpolation::Linear | Interpolation::Cubic if !self.align_corners => (0.5, scaled),
            Interpolation::Linear | Interpolation::Cubic => {
                (0.0, if size > 1 { (len - 1) as f64 / (size - 1) as f64 } else { 1.0 })
            }
        };
        (size != len || step != 1.0).then_some(ResizeAxis { dim, size, shift, step })
    }
}

impl GridPadding {
    /// A grid's coordinates are first held within this distance of 0, so that all places are finite.
    pub const FAR: f64 = 1e9;
}
