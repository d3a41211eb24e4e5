//! Resampling and Fourier transforms.

use anyhow::{Result, bail};
use teletensor::{
    Device, FftNorm, GridPadding, GridSampleOptions, InterpolateOptions, Interpolation, Tensor,
};
use tensor_ir::{Op, ResizeParams};

use super::{Args, Case, by_name};

pub fn call(case: &Case, inputs: &[Tensor], _: &Device) -> Result<Option<Vec<Tensor>>> {
    let (op, args) = (case.op.as_str(), Args(&case.args));
    let [x, rest @ ..] = inputs else { return Ok(None) };
    // Without a norm, `fft` is the row of the op table.
    if !case.args["norm"].is_null() {
        by_name!(op, [fft ifft rfft irfft], |method| {
            method(x, args.get("lens")?, args.get::<isize>("dims")?, norm(&args)?)
        });
        by_name!(op, [fftn ifftn rfftn irfftn], |method| {
            let lens = args.get::<Option<Vec<usize>>>("lens")?;
            method(x, lens.as_deref(), args.get::<Vec<isize>>("dims")?, norm(&args)?)
        });
    }
    Ok(Some(vec![match (op, x.rank()) {
        ("interpolate", 3) => x.interpolate(resizing::<1>(&args)?)?,
        ("interpolate", 4) => x.interpolate(resizing::<2>(&args)?)?,
        ("interpolate", _) => x.interpolate(resizing::<3>(&args)?)?,
        // The row has two fields named `size`, so it cannot be built from their names.
        ("resize2d_grad", _) => {
            let params = ResizeParams {
                mode: mode(&args)?,
                size: args.get("size")?,
                height_scale: args.get("height_scale")?,
                width_scale: args.get("width_scale")?,
                align_corners: args.0["align_corners"] == true,
            };
            x.apply(Op::Resize2dGrad { params, size: args.get("input_size")? }, &[])?
        }
        ("grid_sample", _) => {
            let padding = match &*args.get::<String>("padding")? {
                "zeros" => GridPadding::Zeros,
                "border" => GridPadding::Border,
                "reflection" => GridPadding::Reflection,
                other => bail!("{other} is no padding"),
            };
            let options = GridSampleOptions::default().mode(mode(&args)?).padding(padding);
            x.grid_sample(&rest[0], options.align_corners(args.get("align_corners")?))?
        }
        _ => return Ok(None),
    }]))
}

fn norm(args: &Args) -> Result<FftNorm> {
    Ok(match &*args.get::<String>("norm")? {
        "backward" => FftNorm::Backward,
        "forward" => FftNorm::Forward,
        "ortho" => FftNorm::Ortho,
        other => bail!("{other} is no norm"),
    })
}

fn mode(args: &Args) -> Result<Interpolation> {
    Ok(match &*args.get::<String>("mode")? {
        "nearest" => Interpolation::Nearest,
        "nearest-exact" => Interpolation::NearestExact,
        "linear" => Interpolation::Linear,
        "cubic" => Interpolation::Cubic,
        other => bail!("{other} is no interpolation"),
    })
}

fn resizing<const N: usize>(args: &Args) -> Result<InterpolateOptions<N>> {
    let options = match args.get::<Option<Vec<usize>>>("size")? {
        Some(size) => InterpolateOptions::size(size[..].try_into()?),
        None => {
            InterpolateOptions::scale_factor(args.get::<Vec<f64>>("scale_factor")?[..].try_into()?)
        }
    };
    Ok(options.mode(mode(args)?).align_corners(args.0["align_corners"] == true))
}
