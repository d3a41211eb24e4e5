//! Runs on the device that `TELETENSOR_DEVICE` names, or else on the best one that is built in.

use teletensor::{Device, Result, Tensor};

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let x = Tensor::from_vec(vec![1f32, 2., 3., 4.], [2, 2], &device)?;
    let y = (x.matmul(&x)? + &x * 0.5)?;
    device.sync()?;
    println!("{y}");
    Ok(())
}
