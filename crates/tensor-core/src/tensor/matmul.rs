//! Matmul, and how exact it is.

use tensor_ir::Op;

use crate::{Device, Precision, Result, Tensor};

impl Device {
    /// Lets this device round the `f32` factors of later matmuls, convolutions and attention where
    /// that is faster, as PyTorch's `set_float32_matmul_precision`. By default it may not.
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
        let as_matrices = || match (self.rank(), other.rank()) {
            (1, 1..) => {
                self.unsqueeze(0)?.matmul(other)?.squeeze(if other.rank() == 1 { -1 } else { -2 })
            }
            _ => self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
        };
        match (self.rank(), other.rank()) {
            (1, 1..) | (2.., 1) => as_matrices().map_err(|e| {
                e.context(format_args!("matmul({}, {})", self.0.meta(), other.0.meta()))
            }),
            _ => self.apply(Op::Matmul { precision: self.0.client().precision() }, &[other]),
        }
    }
}
