//! Convolution, pools and norms.

use anyhow::Result;
use serde::de::DeserializeOwned;
use teletensor::{ConvOptions, Device, PoolOptions, Tensor};

use super::{Args, Case, by_name};

impl Args<'_> {
    fn conv<const N: usize>(&self) -> Result<ConvOptions<N>>
    where
        [usize; N]: DeserializeOwned,
    {
        let or = |name, default| {
            self.get::<Option<[usize; N]>>(name).map(|given| given.unwrap_or([default; N]))
        };
        let groups = self.get::<Option<usize>>("groups")?.unwrap_or(1);
        Ok(ConvOptions::default()
            .stride(or("stride", 1)?)
            .padding(or("padding", 0)?)
            .dilation(or("dilation", 1)?)
            .groups(groups))
    }

    fn pool<const N: usize>(&self) -> Result<PoolOptions<N>>
    where
        [usize; N]: DeserializeOwned,
    {
        Ok(PoolOptions::new(self.get("kernel")?)
            .stride(self.get("stride")?)
            .padding(self.get("padding")?))
    }
}

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args) = (case.op.as_str(), Args(&case.args));
    let [x, rest @ ..] = inputs else { return Ok(None) };
    by_name!(op, [max_pool1d avg_pool1d], |method| method(x, args.pool()?));
    by_name!(op, [max_pool2d avg_pool2d], |method| method(x, args.pool()?));
    by_name!(op, [conv1d conv2d], |method| method(x, &rest[0], rest.get(1), args.conv()?));
    if let Some(pool) = op.strip_suffix("_adaptive").map(|pool| format!("adaptive_{pool}")) {
        by_name!(&*pool, [adaptive_max_pool1d adaptive_avg_pool1d], |method| method(x, args.get::<[_; 1]>("size")?[0]));
        by_name!(&*pool, [adaptive_max_pool2d adaptive_avg_pool2d], |method| method(x, args.get("size")?));
    }
    by_name!(op, [layer_norm], |method| method(x, &rest[0], rest.get(1), args.get("eps")?));
    by_name!(op, [rms_norm], |method| method(x, &rest[0], args.get("eps")?));
    Ok(None)
}
