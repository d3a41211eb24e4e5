//! Attention and quantized weights.

use anyhow::Result;
use teletensor::{AttentionOptions, Device, Tensor};

use super::{Args, Case, by_name};

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args) = (case.op.as_str(), Args(&case.args));
    let [x, rest @ ..] = inputs else { return Ok(None) };
    by_name!(op, [attention], |method| method(
        x,
        &rest[0],
        &rest[1],
        attention(&args, &rest[2..])?
    ));
    if let Some((op, Ok(format))) = op.split_once('_').map(|(op, format)| (op, format.parse())) {
        by_name!(op, [quantize dequantize], |method| method(x, format));
        return Ok(Some(vec![x.matmul_quantized(&rest[0], format)?]));
    }
    Ok(None)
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
