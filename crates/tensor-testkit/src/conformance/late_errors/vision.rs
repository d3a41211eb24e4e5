//! A max pool's gradient trusts none of its indices.

use anyhow::Result;
use teletensor::{DType, Device, ErrorKind, Tensor};
use tensor_ir::{Op, Window};

use super::super::expect_error;

pub fn check(device: &Device) -> Result<()> {
    let gradient = Tensor::ones([2, 1, 1], DType::F32, device)?;
    let op = Op::MaxPool2dGrad { window: Window::Adaptive { size: [1, 1] }, size: [2, 3] };
    // The first would name an element of the next plane.
    for bad in [6, -1, i64::MAX] {
        let indices = Tensor::from_vec(vec![bad, 0], [2, 1, 1], device)?;
        let poisoned = gradient.apply_many(op.clone(), &[&indices])?.remove(0);
        expect_error(poisoned.to_vec::<f32>(), ErrorKind::InvalidUse, "out of range")?;
        expect_error(device.sync(), ErrorKind::InvalidUse, "out of range")?;
    }
    Ok(())
}
