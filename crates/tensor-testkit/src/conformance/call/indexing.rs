//! Scatters, indexing, searches, bags and padding.

use anyhow::{Result, bail};
use teletensor::{BagMode, Device, EmbeddingBagOptions, PadMode, ScatterReduce, Tensor};

use super::{Args, Case, by_name};

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args) = (case.op.as_str(), Args(&case.args));
    let [x, rest @ ..] = inputs else { return Ok(None) };
    let dim = || args.get::<isize>("dim");
    let reduced = |reduce, include_self| -> Result<Tensor> {
        Ok(x.scatter_reduce(dim()?, &rest[0], &rest[1], reduce, include_self)?)
    };
    by_name!(op, [scatter index_add index_copy], |method| method(x, dim()?, &rest[0], &rest[1]));
    Ok(Some(vec![match op {
        "scatter_mul" => reduced(ScatterReduce::Prod, true)?,
        "scatter_max" => reduced(ScatterReduce::Amax, true)?,
        "scatter_min" => reduced(ScatterReduce::Amin, true)?,
        "scatter_reduce" => {
            let reduce = match &*args.get::<String>("reduce")? {
                "sum" => ScatterReduce::Sum,
                "prod" => ScatterReduce::Prod,
                "mean" => ScatterReduce::Mean,
                "amax" => ScatterReduce::Amax,
                "amin" => ScatterReduce::Amin,
                other => bail!("{other} is no reduction"),
            };
            reduced(reduce, args.get("include_self")?)?
        }
        "index_fill" => x.index_fill(dim()?, &rest[0], args.scalar("value")?)?,
        "index" => x.index(&entries(&args, rest)?)?,
        "index_put" => {
            x.index_put(&entries(&args, &rest[1..])?, &rest[0], args.get("accumulate")?)?
        }
        "masked_select" => x.masked_select(&rest[0])?,
        "masked_scatter" => x.masked_scatter(&rest[0], &rest[1])?,
        "take_along_dim" => x.take_along_dim(&rest[0], dim()?)?,
        "nonzero" => match args.get("count")? {
            Some(count) => x.nonzero_static(count)?,
            None => x.nonzero()?,
        },
        "searchsorted" => x.searchsorted(&rest[0], args.get("right")?)?,
        "unique" => {
            let unique = x.unique()?;
            return Ok(Some(vec![unique.inverse, unique.values, unique.counts]));
        }
        "bincount" => x.bincount(rest.first(), args.get("least")?)?,
        "embedding_bag" => x.embedding_bag(&rest[0], bags(&args, &rest[1..])?)?,
        "pad_with" => {
            let mode = match &*args.get::<String>("mode")? {
                "reflect" => PadMode::Reflect,
                "replicate" => PadMode::Replicate,
                "circular" => PadMode::Circular,
                other => bail!("{other} is no padding"),
            };
            x.pad_with(&args.get::<Vec<_>>("padding")?, mode)?
        }
        _ => return Ok(None),
    }]))
}

/// `indices` in the places that are `given`.
fn entries<'a>(args: &Args, indices: &'a [Tensor]) -> Result<Vec<Option<&'a Tensor>>> {
    let mut indices = indices.iter();
    let given = args.get::<Vec<bool>>("given")?;
    Ok(given.into_iter().map(|is_given| if is_given { indices.next() } else { None }).collect())
}

fn bags<'a>(args: &Args, optional: &'a [Tensor]) -> Result<EmbeddingBagOptions<'a>> {
    let mut options = EmbeddingBagOptions::default().mode(match &*args.get::<String>("mode")? {
        "sum" => BagMode::Sum,
        "mean" => BagMode::Mean,
        "max" => BagMode::Max,
        other => bail!("{other} is no mode of a bag"),
    });
    if let Some(offsets) = optional.first() {
        options = options.offsets(offsets);
    }
    if let Some(weights) = optional.get(1) {
        options = options.per_sample_weights(weights);
    }
    if let Some(padding) = args.get("padding")? {
        options = options.padding_idx(padding);
    }
    Ok(options)
}
