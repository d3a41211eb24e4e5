//! Calls a case's op through the public interface.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use teletensor::{AttentionOptions, ConvOptions, Device, Operand, PoolOptions, Scalar, Tensor};

use super::fixture::Case;

struct Args<'a>(&'a Value);

impl Args<'_> {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_value(self.0[name].clone()).with_context(|| format!("the argument {name}"))
    }

    fn scalar(&self, name: &str) -> Result<Scalar> {
        self.0[name]
            .as_i64()
            .map_or_else(|| self.get::<f64>(name).map(Scalar::from), |whole| Ok(whole.into()))
    }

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

/// Matches `$name` with the methods of that name, and evaluates `$call` with `$method` as the one.
macro_rules! by_name {
    ($name:expr, [$($each:ident)*], |$method:ident| $call:expr) => {
        match $name {
            $(stringify!($each) => {
                let $method = Tensor::$each;
                return Ok(vec![$call?]);
            })*
            _ => {}
        }
    };
}

pub fn call(case: &Case, inputs: &mut [Tensor], device: &Device) -> Result<Vec<Tensor>> {
    let (op, args, dtype) = (case.op.as_str(), Args(&case.args), case.outputs[0].dtype);
    let dim = || args.get::<isize>("dim");
    let format = || anyhow::Ok(args.get::<String>("format")?.parse()?);
    let shape = || args.get::<Vec<usize>>("shape");
    let Some((x, rest)) = inputs.split_first() else {
        if let Ok(seed) = args.get("seed") {
            device.manual_seed(seed);
            Tensor::rand([args.get("skip")?], dtype, device)?;
        }
        by_name!(op, [rand randn], |make| make(shape()?, dtype, device));
        by_name!(op, [full], |make| make(shape()?, args.scalar("value")?, dtype, device));
        by_name!(op, [arange], |make| make(
            args.scalar("start")?,
            args.scalar("end")?,
            args.scalar("step")?,
            dtype,
            device
        ));
        bail!("the suite cannot call {op}");
    };

    by_name!(op, [
        neg abs sign relu floor ceil round reciprocal sqrt rsqrt exp log log1p sin cos tanh erf
        sigmoid silu gelu gelu_tanh logical_not contiguous
    ], |method| method(x));
    by_name!(op, [cumsum softmax log_softmax], |method| method(x, dim()?));
    by_name!(op, [argmax argmin], |method| method(x, dim()?, args.get("keepdim")?));
    by_name!(op, [gather index_select], |method| method(x, dim()?, &rest[0]));
    by_name!(op, [max_pool1d avg_pool1d], |method| method(x, args.pool()?));
    by_name!(op, [max_pool2d avg_pool2d], |method| method(x, args.pool()?));
    by_name!(op, [conv1d conv2d], |method| method(x, &rest[0], rest.get(1), args.conv()?));
    if let Some(pool) = op.strip_suffix("_adaptive").map(|pool| format!("adaptive_{pool}")) {
        by_name!(&*pool, [adaptive_max_pool1d adaptive_avg_pool1d], |method| method(x, args.get::<[_; 1]>("size")?[0]));
        by_name!(&*pool, [adaptive_max_pool2d adaptive_avg_pool2d], |method| method(x, args.get("size")?));
    }
    by_name!(&*format!("{op}_dim"), [sum_dim mean_dim prod_dim max_dim min_dim any_dim all_dim], |method| {
        method(x, args.get::<Vec<isize>>("dims")?, args.get("keepdim")?)
    });
    if case.args["reversed"] == true {
        return Ok(vec![reversed(op, args.scalar("scalar")?, x)?]);
    }
    let other = || {
        rest.first()
            .map_or_else(|| args.scalar("scalar").map(Operand::from), |tensor| Ok(tensor.into()))
    };
    by_name!(op.trim_end_matches("_scalar"), [
        add sub mul div floor_divide remainder pow maximum minimum logical_and logical_or
        logical_xor eq ne lt le gt ge
    ], |method| method(x, other()?));

    Ok(vec![match op {
        "cast" => x.to_dtype(dtype),
        "where" => rest[1].where_cond(x, &rest[0]),
        "sort" => {
            let (values, indices) = x.topk(args.get("k")?, dim()?, args.get("descending")?)?;
            return Ok(vec![values, indices]);
        }
        "matmul" => x.matmul(&rest[0]),
        "quantize" => x.quantize(format()?),
        "dequantize" => x.dequantize(format()?),
        "matmul_quantized" => x.matmul_quantized(&rest[0], format()?),
        "reshape" => x.reshape(args.get::<Vec<isize>>("shape")?),
        "permute" => x.permute(args.get::<Vec<isize>>("order")?),
        "expand" => x.expand(shape()?),
        "slice" => {
            x.slice_step(dim()?, args.get::<usize>("start")?..args.get("end")?, args.get("step")?)
        }
        "slice_assign" => x.slice_assign(args.get::<Vec<usize>>("starts")?, &rest[0]),
        "slice_assign_at" => {
            let mut target = x.clone();
            target.slice_assign_at_(dim()?, &rest[1], &rest[0]).map(|()| target)
        }
        "concat" => Tensor::cat(inputs, dim()?),
        "pad" => x.pad(&args.get::<Vec<_>>("padding")?, args.scalar("value")?),
        "scatter_add" => x.scatter_add(dim()?, &rest[0], &rest[1]),
        "layer_norm" => x.layer_norm(&rest[0], rest.get(1), args.get("eps")?),
        "rms_norm" => x.rms_norm(&rest[0], args.get("eps")?),
        "rope" if args.get("interleaved")? => x.rope_interleaved(&rest[0], &rest[1]),
        "rope" => x.rope(&rest[0], &rest[1]),
        "attention" => x.attention(&rest[0], &rest[1], attention(&args, &rest[2..])?),
        _ => bail!("the suite cannot call {op}"),
    }?])
}

fn reversed(op: &str, scalar: Scalar, x: &Tensor) -> Result<Tensor> {
    macro_rules! with {
        ($number:expr) => {
            match op {
                "add_scalar" => $number + x,
                "sub_scalar" => $number - x,
                "mul_scalar" => $number * x,
                "div_scalar" => $number / x,
                "remainder_scalar" => $number % x,
                _ => bail!("{op} has no operator"),
            }
        };
    }
    Ok(if x.dtype().is_float() { with!(scalar.to_f64()) } else { with!(scalar.to_i64()) }?)
}

fn attention<'a>(args: &Args, extra: &'a [Tensor]) -> Result<AttentionOptions<'a>> {
    let mut options = AttentionOptions::default();
    for word in args.get::<String>("kind")?.split_whitespace() {
        options = match word {
            "mask" => options.mask(&extra[0]),
            "position" => options.causal_from(&extra[extra.len() - 1]),
            _ => options.causal(),
        };
    }
    Ok(args.get::<Option<f64>>("scale")?.map_or(options, |scale| options.scale(scale)))
}
