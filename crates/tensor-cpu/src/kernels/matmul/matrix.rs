//! Views of matrices whose bounds are checked once, when they are made.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use tensor_ir::Result;

use crate::simd::{Isa, Simd, with_simd};
use crate::tensor::CpuTensor;

/// A matrix to read. `data` starts at its first element and reaches at least its last.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    data: &'a [T],
    dims: [usize; 2],
    strides: [usize; 2],
}

impl<'a, T: Pod> Matrix<'a, T> {
    #[inline]
    pub fn new(data: &'a [T], dims: [usize; 2], strides: [usize; 2]) -> Self {
        Self::at(data, 0, dims, strides)
    }

    /// The matrix whose first element is `data[start]`.
    #[inline]
    pub fn at(data: &'a [T], start: usize, dims: [usize; 2], strides: [usize; 2]) -> Self {
        if dims.contains(&0) {
            return Self { data: &[], dims, strides: [0; 2] };
        }
        let last = (dims[0] - 1) * strides[0] + (dims[1] - 1) * strides[1];
        assert!(start + last < data.len());
        Self { data: &data[start..], dims, strides }
    }

    /// The last two dimensions of `x`, from buffer offset `start`.
    #[inline]
    pub fn of(x: &'a CpuTensor, start: usize) -> Self {
        let last_two = |list: &[usize]| [list[list.len() - 2], list[list.len() - 1]];
        Self::at(x.storage(), start, last_two(x.dims()), last_two(x.layout.strides()))
    }

    #[inline]
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    #[inline]
    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    #[inline]
    pub fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.dims, self.strides);
        Self { data: self.data, dims: [columns, rows], strides: [across, down] }
    }

    #[inline]
    pub fn rows(self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.dims[0]);
        Self::at(self.data, first * self.strides[0], [count, self.dims[1]], self.strides)
    }

    #[inline]
    pub fn columns(self, first: usize, count: usize) -> Self {
        self.transposed().rows(first, count).transposed()
    }

    /// Whether each row's elements lie side by side.
    #[inline]
    pub fn has_rows(&self) -> bool {
        self.strides[1] == 1 || self.dims[1] <= 1 || self.dims[0] == 0
    }

    /// A row of a matrix that [`has_rows`](Self::has_rows).
    #[inline]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.strides[0]..][..self.dims[1]]
    }

    #[inline]
    pub fn get(&self, row: usize, column: usize) -> T {
        self.data[row * self.strides[0] + column * self.strides[1]]
    }

    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.data.as_ptr()
    }

    /// How many elements from the first on may be read, whether they are its own or not.
    #[inline]
    pub fn reach(&self) -> usize {
        self.data.len()
    }

    /// For generic code that has found out that `T` is `U`.
    #[inline]
    pub fn cast<U: Pod>(self) -> Matrix<'a, U> {
        assert!(size_of::<T>() == size_of::<U>());
        Matrix { data: bytemuck::cast_slice(self.data), dims: self.dims, strides: self.strides }
    }

    /// Sets the first rows and columns of `out` to the transpose of this, which has contiguous rows.
    pub fn transpose_to(self, isa: Isa, out: &mut MatrixMut<T>) {
        let [rows, columns] = self.dims;
        assert!(self.has_rows() && columns <= out.dims[0] && rows <= out.dims[1]);
        let whole = if size_of::<T>() == 4 { [rows & !7, columns & !7] } else { [0; 2] };
        let (from, to) = (self.as_ptr().cast::<f32>(), out.first.cast::<f32>());
        let (down, pitch) = (self.strides[0], out.pitch);
        // SAFETY: `with_simd` gives a vector type that this CPU has. The blocks lie within both
        // matrices, whose elements have four bytes if there are any blocks.
        unsafe {
            with_simd!(isa, S => for i in (0..whole[0]).step_by(8) {
                for j in (0..whole[1]).step_by(8) {
                    S::transpose(from.add(i * down + j), down, to.add(j * pitch + i), pitch);
                }
            });
        }
        for j in 0..columns {
            let done = if j < whole[1] { whole[0] } else { 0 };
            for (i, value) in (done..rows).zip(&mut out.row(j)[done..]) {
                *value = self.get(i, j);
            }
        }
    }
}

/// A matrix to write, with contiguous rows that may have other tiles between them.
pub struct MatrixMut<'a, T> {
    first: *mut T,
    dims: [usize; 2],
    pitch: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

impl<'a, T> MatrixMut<'a, T> {
    pub fn new(data: &'a mut [T], dims: [usize; 2]) -> Self {
        assert_eq!(data.len(), dims[0] * dims[1]);
        Self { first: data.as_mut_ptr(), dims, pitch: dims[1], borrowed: PhantomData }
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.dims[0]
    }

    #[inline]
    pub fn columns(&self) -> usize {
        self.dims[1]
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.dims[0]);
        // SAFETY: each of this matrix's rows is borrowed by it alone.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.pitch), self.dims[1]) }
    }

    /// `count` of its columns, from `first`.
    #[inline]
    pub fn columns_mut(&mut self, first: usize, count: usize) -> MatrixMut<'_, T> {
        assert!(first + count <= self.dims[1]);
        MatrixMut {
            first: self.first.wrapping_add(first),
            dims: [self.dims[0], count],
            pitch: self.pitch,
            borrowed: PhantomData,
        }
    }

    /// `count` of its rows, from `first`.
    #[inline]
    pub fn rows_mut(&mut self, first: usize, count: usize) -> MatrixMut<'_, T> {
        assert!(first + count <= self.dims[0]);
        let Self { dims: [_, columns], pitch, .. } = *self;
        let first = self.first.wrapping_add(first * pitch);
        MatrixMut { first, dims: [count, columns], pitch, borrowed: PhantomData }
    }

    /// As [`Matrix::cast`].
    #[inline]
    pub fn cast<U: Pod>(&mut self) -> MatrixMut<'_, U>
    where
        T: Pod,
    {
        assert!(Layout::new::<T>() == Layout::new::<U>());
        let Self { first, dims, pitch, .. } = *self;
        MatrixMut { first: first.cast(), dims, pitch, borrowed: PhantomData }
    }

    /// Calls `visit(row, elements)` for each row, or once for all if they have no gaps.
    pub fn runs(&mut self, mut visit: impl FnMut(usize, &mut [T]) -> Result<()>) -> Result<()> {
        let [rows, columns] = self.dims;
        if columns != self.pitch {
            return (0..rows).try_for_each(|row| visit(row, self.row(row)));
        }
        // SAFETY: these are all of its rows.
        visit(0, unsafe { std::slice::from_raw_parts_mut(self.first, rows * columns) })
    }

    /// The first element, and the distance from one row to the next.
    #[inline]
    pub fn raw(&mut self) -> (*mut T, usize) {
        (self.first, self.pitch)
    }
}

/// A result whose tasks each write parts that are no tiles of it.
pub struct Disjoint<'a, T> {
    first: *mut T,
    len: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get at the elements only through `matrix`, whose callers keep them apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { first: data.as_mut_ptr(), len: data.len(), borrowed: PhantomData }
    }

    /// The matrix whose first element is number `start`.
    ///
    /// # Safety
    /// While it is used, nothing else uses its elements.
    #[inline]
    pub unsafe fn matrix(&self, start: usize, dims: [usize; 2], pitch: usize) -> MatrixMut<'a, T> {
        let [rows, columns] = dims;
        assert!(
            columns <= pitch && (rows == 0 || start + (rows - 1) * pitch + columns <= self.len)
        );
        MatrixMut { first: self.first.wrapping_add(start), dims, pitch, borrowed: PhantomData }
    }
}

/// Packed matrices of one size, cut into tiles that threads take one each.
pub struct Tiles<'a, T> {
    first: *mut T,
    dims: [usize; 2],
    tile: [usize; 2],
    /// Tiles down and across one matrix.
    grid: [usize; 2],
    len: usize,
    taken: AtomicUsize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get at the elements only through tiles, and each tile is given out once.
unsafe impl<T: Send> Sync for Tiles<'_, T> {}

/// A part of matrix number `matrix`, from `row` and `column`.
pub struct Tile<'a, T> {
    pub matrix: usize,
    pub row: usize,
    pub column: usize,
    pub out: MatrixMut<'a, T>,
}

impl<'a, T> Tiles<'a, T> {
    pub fn new(data: &'a mut [T], dims: [usize; 2], tile: [usize; 2]) -> Self {
        let grid = [dims[0].div_ceil(tile[0]), dims[1].div_ceil(tile[1])];
        let len = data.len() / (dims[0] * dims[1]) * grid[0] * grid[1];
        Self {
            first: data.as_mut_ptr(),
            dims,
            tile,
            grid,
            len,
            taken: AtomicUsize::new(0),
            borrowed: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A tile that nobody has had.
    pub fn next(&self) -> Option<Tile<'a, T>> {
        let index = self.taken.fetch_add(1, Ordering::Relaxed);
        let ([rows, columns], [down, across]) = (self.dims, self.grid);
        (index < self.len).then(|| {
            let matrix = index / (down * across);
            let (row, column) =
                (index / across % down * self.tile[0], index % across * self.tile[1]);
            // SAFETY: `index < len` puts the tile inside `data`.
            let first = unsafe { self.first.add((matrix * rows + row) * columns + column) };
            let dims = [self.tile[0].min(rows - row), self.tile[1].min(columns - column)];
            Tile {
                matrix,
                row,
                column,
                out: MatrixMut { first, dims, pitch: columns, borrowed: PhantomData },
            }
        })
    }
}
