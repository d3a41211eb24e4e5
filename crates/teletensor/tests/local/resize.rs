//! Resizing and its gradient: the CPU's kernels against the decompositions, on row-major and
//! channels-last tensors.

use fastrand::Rng;
use teletensor::{CpuOptions, DType, Device, InterpolateOptions, Interpolation, Result, Tensor};

use crate::{core_only, cpu};

const MODES: [Interpolation; 4] = [
    Interpolation::Nearest,
    Interpolation::NearestExact,
    Interpolation::Linear,
    Interpolation::Cubic,
];

#[derive(Clone, Copy, Debug)]
enum Layout {
    RowMajor,
    ChannelsLast,
}

const LAYOUTS: [Layout; 2] = [Layout::RowMajor, Layout::ChannelsLast];

fn arranged(x: Tensor, layout: Layout) -> Result<Tensor> {
    match (layout, x.rank()) {
        (Layout::RowMajor, _) => Ok(x),
        (Layout::ChannelsLast, 3) => x.t()?.contiguous()?.t(),
        (Layout::ChannelsLast, _) => x.permute([0, 2, 3, 1])?.contiguous()?.permute([0, 3, 1, 2]),
    }
}

/// The output for a seeded input of `shape`, and that input's gradient.
fn results(
    device: &Device,
    dtype: DType,
    layout: Layout,
    shape: &[usize],
    options: InterpolateOptions<2>,
) -> Result<[Vec<f64>; 2]> {
    let mut random = Rng::with_seed(1);
    // Every float dtype holds these values exactly.
    let mut sample = |shape: &[usize]| {
        let count: usize = shape.iter().product();
        let values = Vec::from_iter((0..count).map(|_| f32::from(random.i8(..)) / 64.0));
        arranged(Tensor::from_vec(values, shape, device)?.to_dtype(dtype)?, layout)
    };
    let x = sample(shape)?.require_grad()?;
    let y = x.interpolate(options)?;
    y.backward_with(&sample(y.shape())?)?;
    let read = |it: &Tensor| it.to_dtype(DType::F64)?.to_vec::<f64>();
    Ok([read(&y)?, read(&x.grad().unwrap())?])
}

/// Compares the kernels in `dtype`, on each layout, with the decompositions in `f64`.
fn assert_agree(
    [kernels, core]: &[Device; 2],
    dtype: DType,
    shape: &[usize],
    options: InterpolateOptions<2>,
) -> Result<()> {
    let tolerance = match dtype {
        DType::F64 => 1e-11,
        DType::F32 => 1e-5,
        _ => 1e-2,
    };
    let want = results(core, DType::F64, Layout::RowMajor, shape, options)?;
    for layout in LAYOUTS {
        let got = results(kernels, dtype, layout, shape, options)?;
        for (what, (got, want)) in ["output", "gradient"].iter().zip(got.iter().zip(&want)) {
            let bound = tolerance * want.iter().fold(1f64, |most, it| most.max(it.abs()));
            let close = got.iter().zip(want).all(|(a, b)| (a - b).abs() <= bound);
            assert!(
                close && got.len() == want.len(),
                "the {what} of {options:?} on {layout:?} {dtype}{shape:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn resizes_of_any_geometry_agree() -> Result<()> {
    let devices = [cpu(), core_only()];
    let mut random = Rng::with_seed(1);
    for _ in 0..40 {
        // Fewer channels than a vector has, whole vectors, and vectors with a tail.
        let channels = random.choice([1, 3, 8, 13, 32, 41]).unwrap();
        let shape = [random.usize(1..=2), channels, random.usize(1..=9), random.usize(1..=12)];
        let shape = &shape[usize::from(random.u8(..4) == 0)..];
        let target = if random.bool() {
            InterpolateOptions::size([(); 2].map(|()| random.usize(1..=14)))
        } else {
            InterpolateOptions::scale_factor([(); 2].map(|()| 0.3 + 2.5 * random.f64()))
        };
        let target = target.align_corners(random.bool());
        let dtype = random.choice([DType::F32, DType::F32, DType::F64, DType::BF16]).unwrap();
        for mode in MODES {
            assert_agree(&devices, dtype, shape, target.mode(mode))?;
        }
    }
    Ok(())
}

#[test]
fn resizes_of_several_shares_and_by_large_factors_agree() -> Result<()> {
    let devices = [cpu(), core_only()];
    for (shape, size) in [
        ([2, 37, 19, 23], [38, 46]),
        ([2, 37, 38, 46], [17, 23]),
        ([1, 35, 2, 1], [75, 40]),
        ([1, 2, 3, 9000], [2, 11_000]),
    ] {
        for mode in MODES {
            assert_agree(&devices, DType::F32, &shape, InterpolateOptions::size(size).mode(mode))?;
        }
    }
    Ok(())
}

#[test]
fn results_are_the_same_to_the_bit_on_any_threads_and_layout() -> Result<()> {
    let shape = [2, 37, 29, 31];
    let options = InterpolateOptions::size([47, 70]).mode(Interpolation::Cubic);
    let want = results(&cpu(), DType::F32, Layout::RowMajor, &shape, options)?;
    for threads in [1, 3] {
        let device = Device::cpu_with(&CpuOptions::default().threads(threads));
        for layout in LAYOUTS {
            let got = results(&device, DType::F32, layout, &shape, options)?;
            assert!(got == want, "{layout:?} on {threads} threads");
        }
    }
    Ok(())
}

#[test]
fn a_gradient_of_a_million_terms_keeps_its_digits() -> Result<()> {
    const TERMS: usize = 1_000_000;
    let device = cpu();
    for size in [[TERMS / 2, 2], [1, TERMS]] {
        for mode in [Interpolation::Nearest, Interpolation::Linear] {
            let x = Tensor::ones([1, 1], DType::F32, &device)?.require_grad()?;
            let y = x.interpolate(InterpolateOptions::size(size).mode(mode))?;
            y.backward_with(&Tensor::full(size, 0.1, DType::F32, &device)?)?;
            // One running sum in `f32` would be off by up to a percent.
            let got = f64::from(x.grad().unwrap().to_vec::<f32>()?[0]);
            assert!((got / (0.1 * TERMS as f64) - 1.0).abs() < 1e-5, "{mode:?} to {size:?}: {got}");
        }
    }
    Ok(())
}
