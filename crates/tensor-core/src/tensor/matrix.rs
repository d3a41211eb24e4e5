//! Composites that build matrices or take parts of them.

use crate::{DType, Device, Dim, Result, Tensor};

impl Tensor {
    /// The identity matrix of `size` rows.
    pub fn eye(size: usize, dtype: DType, device: &Device) -> Result<Self> {
        Self::ones([size], dtype, device)
            .and_then(|it| it.diag_embed())
            .map_err(|e| e.context("eye"))
    }

    /// For each of these integers, an `i64` row of `classes` that is 1 at that index and 0
    /// elsewhere. An index out of range poisons the result.
    pub fn one_hot(&self, classes: usize) -> Result<Self> {
        let steps = || {
            let index = self.unsqueeze(-1)?;
            let ones = Self::ones(index.shape(), DType::I64, &self.device())?;
            let mut rows =
                Self::zeros([self.shape(), &[classes]].concat(), DType::I64, &self.device())?;
            rows.scatter_add_(-1, &index, &ones).map(|()| rows)
        };
        steps().map_err(|e| e.context("one_hot"))
    }

    /// Zeroes what is above the given `diagonal` of the last two dimensions. The main diagonal
    /// is 0, and those above it are positive.
    pub fn tril(&self, diagonal: isize) -> Result<Self> {
        let (columns, on_diagonal) = self.diagonal_columns("tril", diagonal)?;
        self.masked_fill(&columns.gt(&on_diagonal)?, 0)
    }

    /// Zeroes what is below the given `diagonal` of the last two dimensions.
    pub fn triu(&self, diagonal: isize) -> Result<Self> {
        let (columns, on_diagonal) = self.diagonal_columns("triu", diagonal)?;
        self.masked_fill(&columns.lt(&on_diagonal)?, 0)
    }

    /// The index of each column, and as `[rows, 1]` the column where each row meets `diagonal`.
    fn diagonal_columns(&self, op: &str, diagonal: isize) -> Result<(Self, Self)> {
        let &[.., rows, columns] = self.shape() else {
            return Err(self.misuse(op, "it needs at least two dimensions"));
        };
        let range = |start: i64, len: usize| {
            Self::arange(start, start + len as i64, 1, DType::I64, &self.device())
        };
        let first = (diagonal as i64).clamp(-(rows as i64), columns as i64);
        Ok((range(0, columns)?, range(first, rows)?.unsqueeze(1)?))
    }

    /// The elements at `i` along `dim1` and `i + offset` along `dim2`, as a last dimension that
    /// replaces those two.
    pub fn diagonal(&self, offset: isize, dim1: impl Dim, dim2: impl Dim) -> Result<Self> {
        let dim1 = self.dim("diagonal", dim1)?;
        let dim2 = self.dim("diagonal", dim2)?;
        if dim1 == dim2 {
            return Err(self.misuse("diagonal", format_args!("dimension {dim1} is given twice")));
        }
        let others = (0..self.rank()).filter(|dim| ![dim1, dim2].contains(dim));
        let flat = self.permute(Vec::from_iter(others.chain([dim1, dim2])))?.flatten(-2, -1)?;
        let width = self.shape()[dim2];
        let row = offset.min(0).unsigned_abs();
        let column = offset.max(0).unsigned_abs();
        let len = self.shape()[dim1].saturating_sub(row).min(width.saturating_sub(column));
        if len == 0 {
            return flat.narrow(-1, 0, 0);
        }
        let start = row * width + column;
        flat.slice_step(-1, start..=start + (len - 1) * (width + 1), width + 1)
    }

    /// Takes `[..., size]` to matrices `[..., size, size]` with these diagonals.
    pub fn diag_embed(&self) -> Result<Self> {
        let size = self.shape()[self.dim("diag_embed", -1)?];
        let square = self.unsqueeze(-1)?.expand([self.shape(), &[size]].concat())?;
        let (columns, on_diagonal) = square.diagonal_columns("diag_embed", 0)?;
        square.masked_fill(&columns.ne(&on_diagonal)?, 0)
    }

    /// The sum of a matrix's diagonal.
    pub fn trace(&self) -> Result<Self> {
        if self.rank() != 2 {
            return Err(self.misuse("trace", "it is no matrix; sum its diagonal"));
        }
        self.diagonal(0, 0, 1)?.sum()
    }

    /// The outer product of two vectors.
    pub fn outer(&self, other: &Self) -> Result<Self> {
        self.check_vectors("outer", other)?;
        self.unsqueeze(1)?.mul(other).map_err(|e| e.context("outer"))
    }

    /// The dot product of two vectors.
    pub fn dot(&self, other: &Self) -> Result<Self> {
        self.check_vectors("dot", other)?;
        self.matmul(other).map_err(|e| e.context("dot"))
    }

    fn check_vectors(&self, op: &str, other: &Self) -> Result<()> {
        if self.rank() != 1 || other.rank() != 1 {
            return Err(self.misuse(op, format_args!("it and {} must have rank 1", other.0.meta())));
        }
        Ok(())
    }
}
