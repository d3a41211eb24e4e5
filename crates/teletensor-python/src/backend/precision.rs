//! Whether `f32` matmuls may use TensorFloat-32.
//!
//! PyTorch has one setting for the whole process, and gives up the GIL while a kernel reads it. So
//! ops that want the same run side by side, and a change waits for them.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use pyo3::prelude::*;
use teletensor::backend::Op;
use teletensor::{DType, Precision, Result};

use super::Host;
use super::interpreter::python;

static ALLOWS_TF32: RwLock<Option<bool>> = RwLock::new(None);

pub type Held = RwLockReadGuard<'static, Option<bool>>;

/// Makes the setting what `op` on `dtype` asks for, until the result is dropped.
#[inline]
pub fn hold(host: &Host, op: &Op, dtype: DType) -> Result<Option<Held>> {
    let precision = match op {
        _ if dtype != DType::F32 => return Ok(None),
        Op::Matmul { precision } | Op::Linear { precision } => *precision,
        Op::Conv2d { params }
        | Op::ConvTranspose2d { params, .. }
        | Op::Conv2dWeightGrad { params, .. } => params.precision,
        Op::Attention { params } | Op::AttentionGrad { params } => params.precision,
        _ => return Ok(None),
    };
    let wanted = precision != Precision::Highest;
    let current = ALLOWS_TF32.read();
    if *current == Some(wanted) {
        return Ok(Some(current));
    }
    drop(current);
    let mut current = ALLOWS_TF32.write();
    *current = None;
    python(|py| host.object.bind(py).call_method1("allow_tf32", (wanted,)).map(drop))?;
    *current = Some(wanted);
    Ok(Some(RwLockWriteGuard::downgrade(current)))
}
