//! Matmul, and how exact it is.

use tensor_ir::Op;

use crate::{Device, Precision, Result, Tensor};

impl Device {
    /// Lets this device round the `f32` factors of later matmuls, convolutions and attention where
    /// that is faster, as PyTorch's `set_float32_matmul_precision`. By default it may not.
    ///
    /// The setting is this session's, and each op carries it. An op's gradient has the precision
    /// that the op had.
    pub fn set_matmul_precision(&self, precision: Precision) {
        self.0.set_precision(precision);
    }

    /// What [`set_matmul_precision`](Self::set_matmul_precision) has set.
    pub fn matmul_precision(&self) -> Precision {
        self.0.precision()
    }
}

impl Tensor {
    /// The matmul, with leading dimensions broadcast, as NumPy's `matmul`.
    ///
    /// `other` may be `f16` or `bf16` where `self` is `f32`. It is then read as it is stored, and
    /// the sums and the result are `f32`.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.matmul_with(other, self.0.client().precision())
    }

    /// [`matmul`](Self::matmul) for a decomposition or a gradient, which has its op's `precision`.
    #[inline]
    pub(crate) fn matmul_with(&self, other: &Self, precision: Precision) -> Result<Self> {
        match (self.rank(), other.rank()) {
            (1, 1..) | (2.., 1) => self.vector_matmul(other, precision).map_err(|cause| {
                cause.context(format_args!("matmul({}, {})", self.0.meta(), other.0.meta()))
            }),
            _ => self.apply(Op::Matmul { precision }, &[other]),
        }
    }

    /// A vector on the left is a matrix of one row, and on the right of one column.
    fn vector_matmul(&self, other: &Self, precision: Precision) -> Result<Self> {
        if self.rank() == 1 {
            let row_dim = if other.rank() == 1 { -1 } else { -2 };
            self.unsqueeze(0)?.matmul_with(other, precision)?.squeeze(row_dim)
        } else {
            self.matmul_with(&other.unsqueeze(1)?, precision)?.squeeze(-1)
        }
    }
}
