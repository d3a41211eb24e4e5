//! What only a kernel can see to be wrong poisons its output, and nothing else.

mod indexing;
mod sequences;
mod vision;

use anyhow::{Result, ensure};
use teletensor::{AttentionOptions, DType, Device, ErrorKind, Tensor};

use super::expect_error;

pub fn check(device: &Device) -> Result<()> {
    let x = Tensor::from_vec(vec![1f32, 2., 3.], [3], device)?;
    let poisoned = |result: Tensor, words: &str| {
        let dependant = result.to_dtype(DType::F32)?.sum()?;
        expect_error(dependant.item::<f32>(), ErrorKind::InvalidUse, words)?;
        expect_error(device.sync(), ErrorKind::InvalidUse, words)
    };
    for bad in [3, -1, i32::MAX] {
        let index = Tensor::from_vec(vec![0, bad, 1], [3], device)?;
        poisoned(x.gather(0, &index)?, "out of range")?;
        poisoned(x.index_select(0, &index)?, "out of range")?;
        poisoned(x.scatter_add(0, &index, &x)?, "out of range")?;

        let (position, mut cache) = (index.narrow(0, 1, 1)?, x.clone());
        cache.slice_assign_at_(0, &position, &x.narrow(0, 0, 1)?)?;
        poisoned(cache, "position")?;
        let keys = x.reshape([1, 1, 3, 1])?;
        let options = AttentionOptions::default().causal_from(&position);
        poisoned(keys.narrow(2, 0, 1)?.attention(&keys, &keys, options)?, "position")?;
    }
    let whole = x.to_dtype(DType::I32)?;
    poisoned(whole.floor_divide(0)?, "division by zero")?;
    poisoned(whole.remainder(&whole.sub(2)?)?, "division by zero")?;
    indexing::check(device, poisoned)?;
    sequences::check(device, poisoned)?;

    vision::check(device)?;

    ensure!(x.to_vec::<f32>()? == [1., 2., 3.], "a failed op has changed its input");
    Ok(device.sync()?)
}
