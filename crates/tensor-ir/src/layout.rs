//! Where a view's elements lie in its buffer.

use crate::MAX_RANK;

/// Sizes, strides and an offset, all in elements.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    rank: usize,
    dims: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    /// Where the first element lies.
    pub offset: usize,
}

/// Elements that follow each other in logical order, `stride` apart in the buffer.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Where the first lies.
    pub offset: usize,
    /// How far apart they lie.
    pub stride: usize,
    /// How many there are.
    pub len: usize,
}

impl Layout {
    /// Row-major, from the start of the buffer.
    #[inline]
    pub fn packed(dims: &[usize]) -> Self {
        let mut layout = Self { rank: dims.len(), ..Self::at(0) };
        let mut stride = 1;
        for (dim, &size) in dims.iter().enumerate().rev() {
            (layout.dims[dim], layout.strides[dim]) = (size, stride);
            stride *= size;
        }
        layout
    }

    #[inline]
    fn at(offset: usize) -> Self {
        Self { rank: 0, dims: [0; MAX_RANK], strides: [0; MAX_RANK], offset }
    }

    /// The layout with these sizes and strides.
    pub fn of(offset: usize, axes: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut layout = Self::at(offset);
        for (size, stride) in axes {
            (layout.dims[layout.rank], layout.strides[layout.rank]) = (size, stride);
            layout.rank += 1;
        }
        layout
    }

    /// The size of each dimension.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    /// How far apart each dimension's elements lie.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// Each dimension's size and stride.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator {
        self.dims().iter().copied().zip(self.strides().iter().copied())
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.dims().iter().product()
    }

    /// Whether logical order is buffer order, without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let follows = |next, (size, stride)| (size == 1 || stride == next).then_some(next * size);
        self.axes().rev().try_fold(1, follows).is_some()
    }

    /// The dimensions that `order` names, in that order.
    pub fn permute(&self, order: impl IntoIterator<Item = usize>) -> Self {
        Self::of(self.offset, order.into_iter().map(|dim| (self.dims[dim], self.strides[dim])))
    }

    /// Moves dimension `from` to place `to`, keeping the order of the others.
    pub fn move_dim(&self, from: usize, to: usize) -> Self {
        let others = (0..self.rank).filter(|&dim| dim != from);
        self.permute(others.clone().take(to).chain([from]).chain(others.skip(to)))
    }

    /// Broadcasts to `dims`.
    pub fn expand(&self, dims: &[usize]) -> Self {
        let added = dims.len() - self.rank;
        let stride = |dim: usize| match dim.checked_sub(added) {
            Some(own) if self.dims[own] == dims[dim] => self.strides[own],
            _ => 0,
        };
        Self::of(self.offset, (0..dims.len()).map(|dim| (dims[dim], stride(dim))))
    }

    /// `len` elements along `dim`, from `start`, `step` apart.
    #[inline]
    pub fn slice(mut self, dim: usize, start: usize, len: usize, step: usize) -> Self {
        self.offset += start * self.strides[dim];
        self.dims[dim] = len;
        if len > 1 {
            self.strides[dim] *= step;
        }
        self
    }

    /// The view of a tensor of rank 1 that has these sizes and strides, from element `offset`.
    pub fn as_strided(&self, dims: &[usize], strides: &[usize], offset: usize) -> Self {
        let step = self.strides[0];
        // No element bounds the stride of a dimension of size 1.
        let axis = |(&size, &stride)| (size, if size > 1 { stride * step } else { 0 });
        Self::of(self.offset + offset * step, dims.iter().zip(strides).map(axis))
    }

    /// The dimensions in `range` alone.
    pub fn only(&self, range: std::ops::Range<usize>) -> Self {
        self.permute(range)
    }

    /// The same elements in the same order, in as few dimensions as can be, and at least one.
    #[inline]
    pub fn merged(&self) -> Self {
        let mut merged = Self::of(self.offset, [(1, 1)]);
        for (size, stride) in self.axes().filter(|(size, _)| *size != 1) {
            let mut last = merged.rank - 1;
            if merged.dims[last] != 1 && merged.strides[last] != size * stride {
                (last, merged.rank) = (last + 1, last + 2);
                merged.dims[last] = 1;
            }
            (merged.dims[last], merged.strides[last]) = (merged.dims[last] * size, stride);
        }
        merged
    }

    /// The same elements as `dims`, if strides can say that. There must be at least one element.
    pub fn reshape(&self, dims: &[usize]) -> Option<Self> {
        let merged = self.merged();
        let mut source = merged.axes().rev();
        let mut out = Self { offset: self.offset, ..Self::packed(dims) };
        let (mut left, mut stride) = (1, 1);
        for (dim, &size) in dims.iter().enumerate().rev() {
            if left == 1 && size > 1 {
                (left, stride) = source.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            out.strides[dim] = stride;
            (left, stride) = (left / size, stride * size);
        }
        Some(out)
    }

    /// The buffer offset of the element at logical place `index`.
    #[inline]
    pub fn offset_of(&self, mut index: usize) -> usize {
        let mut offset = self.offset;
        for (size, stride) in self.axes().rev() {
            if index < size {
                return offset + index * stride;
            }
            offset += index % size * stride;
            index /= size;
        }
        offset
    }

    /// Calls `visit(done, run)` for the runs that make up logical places `start..start + len`,
    /// where `done` counts the places before the run.
    #[inline]
    pub fn runs(&self, start: usize, len: usize, mut visit: impl FnMut(usize, Run)) {
        if len == 0 {
            return;
        }
        let (width, stride) = self.axes().next_back().unwrap_or((1, 1));
        let (mut done, mut column) = (0, start % width);
        while done < len {
            let run = Run {
                offset: self.offset_of(start + done),
                stride,
                len: (width - column).min(len - done),
            };
            visit(done, run);
            (done, column) = (done + run.len, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(layout: &Layout) -> Vec<usize> {
        (0..layout.numel()).map(|i| layout.offset_of(i)).collect()
    }

    #[test]
    fn merging_and_reshaping_keep_every_element_in_its_place() {
        let base = Layout::packed(&[4, 1, 6, 2]);
        let views = [
            base,
            base.permute([2, 1, 0, 3]),
            base.expand(&[2, 4, 3, 6, 2]),
            base.slice(2, 1, 3, 1),
            base.slice(2, 0, 3, 2),
            base.move_dim(0, 3),
        ];
        for view in views {
            assert_eq!(offsets(&view.merged()), offsets(&view));
            let n = view.numel();
            for dims in [vec![n], vec![2, n / 2], vec![4, 1, n / 4], vec![n / 6, 3, 2, 1]] {
                if let Some(reshaped) = view.reshape(&dims) {
                    assert_eq!(offsets(&reshaped), offsets(&view), "{view:?} as {dims:?}");
                }
            }
        }
        assert!(base.slice(2, 1, 3, 1).reshape(&[2, 2, 6]).is_some());
        assert!(base.slice(2, 1, 3, 1).reshape(&[24]).is_none());
    }
}
