//! Convolution, pools and norms.

use anyhow::Result;
use serde::de::DeserializeOwned;
use teletensor::{ConvOptions, Device, PoolOptions, Tensor};

use super::{Args, Case, by_name};

impl Args<'_> {
    fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get::<Option<T>>(name)?.unwrap_or(default))
    }

    fn conv<const N: usize>(&self) -> Result<ConvOptions<N>>
    where
        [usize; N]: DeserializeOwned,
    {
        Ok(ConvOptions::default()
            .stride(self.or("stride", [1; N])?)
            .padding(self.or("padding", [0; N])?)
            .dilation(self.or("dilation", [1; N])?)
            .groups(self.or("groups", 1)?))
    }

    fn output_padding<const N: usize>(&self) -> Result<[usize; N]>
    where
        [usize; N]: DeserializeOwned,
    {
        self.or("output_padding", [0; N])
    }

    fn pool<const N: usize>(&self) -> Result<PoolOptions<N>>
    where
        [usize; N]: DeserializeOwned,
    {
        // What a case leaves out keeps the library's default, which is thus compared with PyTorch's.
        let mut options = PoolOptions::new(self.get("kernel")?);
        if let Some(stride) = self.get("stride")? {
            options = options.stride(stride);
        }
        if let Some(padding) = self.get("padding")? {
            options = options.padding(padding);
        }
        if let Some(dilation) = self.get("dilation")? {
            options = options.dilation(dilation);
        }
        if let Some(ceil_mode) = self.get("ceil_mode")? {
            options = options.ceil_mode(ceil_mode);
        }
        if let Some(count_include_pad) = self.get("count_include_pad")? {
            options = options.count_include_pad(count_include_pad);
        }
        Ok(options)
    }
}

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let op = case.op.as_str();
    let args = Args(&case.args);
    let [x, rest @ ..] = inputs else { return Ok(None) };
    for family in [convolution, pool, pool_with_indices, norm] {
        if let Some(outputs) = family(op, &args, x, rest)? {
            return Ok(Some(outputs));
        }
    }
    Ok(None)
}

fn convolution(op: &str, args: &Args, x: &Tensor, rest: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
    by_name!(op, [conv1d conv2d conv3d], |method| method(x, &rest[0], rest.get(1), args.conv()?));
    by_name!(op, [conv_transpose1d conv_transpose2d conv_transpose3d], |method| {
        method(x, &rest[0], rest.get(1), args.conv()?, args.output_padding()?)
    });
    by_name!(op, [im2col], |method| method(x, args.get("kernel")?, args.conv()?));
    by_name!(op, [col2im], |method| method(
        x,
        args.get("size")?,
        args.get("kernel")?,
        args.conv()?
    ));
    Ok(None)
}

fn pool(op: &str, args: &Args, x: &Tensor, _: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
    by_name!(op, [max_pool1d max_pool2d max_pool3d], |method| method(x, args.pool()?));
    by_name!(op, [avg_pool1d avg_pool2d avg_pool3d], |method| method(x, args.pool()?));
    by_name!(op, [adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d], |method| {
        method(x, args.get("size")?)
    });
    by_name!(op, [adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d], |method| {
        method(x, args.get("size")?)
    });
    Ok(None)
}

fn pool_with_indices(
    op: &str,
    args: &Args,
    x: &Tensor,
    _: &[Tensor],
) -> Result<Option<Vec<Tensor>>> {
    let (values, indices) = match op {
        "max_pool1d_with_indices" => x.max_pool1d_with_indices(args.pool()?),
        "max_pool2d_with_indices" => x.max_pool2d_with_indices(args.pool()?),
        "max_pool3d_with_indices" => x.max_pool3d_with_indices(args.pool()?),
        "adaptive_max_pool1d_with_indices" => x.adaptive_max_pool1d_with_indices(args.get("size")?),
        "adaptive_max_pool2d_with_indices" => x.adaptive_max_pool2d_with_indices(args.get("size")?),
        "adaptive_max_pool3d_with_indices" => x.adaptive_max_pool3d_with_indices(args.get("size")?),
        _ => return Ok(None),
    }?;
    Ok(Some(vec![values, indices]))
}

/// A norm's inputs end with its weight and its bias, if it has them.
fn norm(op: &str, args: &Args, x: &Tensor, rest: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
    let eps = || args.get("eps");
    by_name!(op, [layer_norm], |method| method(x, &rest[0], rest.get(1), eps()?));
    by_name!(op, [rms_norm], |method| method(x, &rest[0], eps()?));
    by_name!(op, [group_norm], |method| {
        method(x, args.get("groups")?, rest.first(), rest.get(1), eps()?)
    });
    by_name!(op, [instance_norm], |method| method(x, rest.first(), rest.get(1), eps()?));
    by_name!(op, [batch_norm], |method| {
        method(x, &rest[0], &rest[1], rest.get(2), rest.get(3), eps()?)
    });
    if op == "batch_norm_train" {
        let (y, mean, variance) = x.batch_norm_train(rest.first(), rest.get(1), eps()?)?;
        return Ok(Some(vec![y, mean, variance]));
    }
    Ok(None)
}
