//! Creation, element-wise ops, reductions and views.

use anyhow::{Result, bail};
use teletensor::{Device, Operand, Scalar, Tensor};

use super::{Args, Case, by_name};

pub fn call(case: &Case, inputs: &[Tensor], device: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args, dtype) = (case.op.as_str(), Args(&case.args), case.outputs[0].dtype);
    let dim = || args.get::<isize>("dim");
    let sizes = |name| args.get::<Vec<usize>>(name);
    let shape = || sizes("shape");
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
        return Ok(None);
    };

    by_name!(op, [
        neg abs sign relu floor ceil round reciprocal sqrt rsqrt exp log log1p sin cos tanh erf
        sigmoid silu gelu gelu_tanh logical_not contiguous trunc expm1 log2 log10 tan asin acos
        atan sinh cosh asinh acosh atanh signbit bitwise_not
    ], |method| method(x));
    by_name!(op, [atan2 fmod copysign], |method| method(x, &rest[0]));
    by_name!(op, [cumsum softmax log_softmax], |method| method(x, dim()?));
    by_name!(op, [argmax argmin], |method| method(x, dim()?, args.get("keepdim")?));
    by_name!(op, [gather index_select], |method| method(x, dim()?, &rest[0]));
    by_name!(&*format!("{op}_dim"), [sum_dim mean_dim prod_dim max_dim min_dim any_dim all_dim], |method| {
        method(x, args.get::<Vec<isize>>("dims")?, args.get("keepdim")?)
    });
    if case.args["reversed"] == true {
        return Ok(Some(vec![reversed(op, args.scalar("scalar")?, x)?]));
    }
    let other = || {
        rest.first()
            .map_or_else(|| args.scalar("scalar").map(Operand::from), |tensor| Ok(tensor.into()))
    };
    by_name!(op.trim_end_matches("_scalar"), [
        add sub mul div floor_divide remainder pow maximum minimum logical_and logical_or
        logical_xor eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_left_shift
        bitwise_right_shift
    ], |method| method(x, other()?));

    Ok(Some(vec![match op {
        "cast" => x.to_dtype(dtype),
        "bitcast" => x.bitcast(dtype),
        "as_strided" => x.as_strided(sizes("dims")?, sizes("strides")?, args.get("offset")?),
        "strided_assign" => x.as_strided_assign(sizes("strides")?, args.get("offset")?, &rest[0]),
        "where" => rest[1].where_cond(x, &rest[0]),
        "sort" => {
            let (values, indices) = x.topk(args.get("k")?, dim()?, args.get("descending")?)?;
            return Ok(Some(vec![values, indices]));
        }
        "matmul" => x.matmul(&rest[0]),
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
        "rope" if args.get("interleaved")? => x.rope_interleaved(&rest[0], &rest[1]),
        "rope" => x.rope(&rest[0], &rest[1]),
        _ => return Ok(None),
    }?]))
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
