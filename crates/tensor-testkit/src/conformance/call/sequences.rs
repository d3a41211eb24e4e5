//! Attention, its cache, experts and quantized weights.

use anyhow::Result;
use teletensor::{AttentionOptions, Device, Tensor};

use super::{Args, Case, by_name};

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args) = (case.op.as_str(), Args(&case.args));
    let [x, rest @ ..] = inputs else { return Ok(None) };
    if let Some(format) = args.get::<Option<String>>("format")? {
        let op = op.trim_end_matches(&format).trim_end_matches('_');
        let format = format.parse()?;
        by_name!(op, [quantize dequantize], |method| method(x, format));
        return Ok(Some(vec![match op {
            "expert_matmul" => x.expert_matmul_quantized(&rest[0], &rest[1], format)?,
            _ => x.matmul_quantized(&rest[0], format)?,
        }]));
    }
    Ok(Some(vec![match op {
        "attention" => x.attention(&rest[0], &rest[1], attention_options(&args, &rest[2..])?)?,
        "cache_write" => {
            let mut cache = x.clone();
            cache.cache_write_(&rest[1], &rest[0], rest.get(2))?;
            cache
        }
        "expert_matmul" => x.expert_matmul(&rest[0], &rest[1])?,
        _ => return Ok(None),
    }]))
}

/// The arguments are named as the op's fields.
fn attention_options<'a>(args: &Args, optional: &'a [Tensor]) -> Result<AttentionOptions<'a>> {
    let is_set = |name: &str| args.0[name] == true;
    let mut options = AttentionOptions::default();
    if is_set("masked") {
        options = options.mask(&optional[0]);
    }
    if is_set("paged") {
        options = options.block_table(&optional[optional.len() - 1]);
    }
    if is_set("positioned") {
        options = options.causal_from(&optional[usize::from(is_set("masked"))]);
    }
    if let Some(len) = args.get("window")? {
        options = options.window(len);
    } else if is_set("causal") {
        options = options.causal();
    }
    if let Some(scale) = args.get("scale")? {
        options = options.scale(scale);
    }
    if let Some(cap) = args.get("softcap")? {
        options = options.softcap(cap);
    }
    Ok(options)
}
