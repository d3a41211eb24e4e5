//! What the conformance cases of indexing and signals leave: misuse, long inputs and async forms.

use std::f64::consts::TAU;

use teletensor::{
    CpuOptions, DType, Device, EmbeddingBagOptions, ErrorKind, FftNorm, InterpolateOptions,
    PadMode, Result, ScatterReduce, Tensor,
};
use tensor_platform::block_on;

use crate::{assert_fails, cpu};

/// A CPU that runs each op outside the core as its decomposition.
fn core_only() -> Device {
    Device::from_backend("core", CpuOptions::default().threads(2).build().core_only())
}

#[test]
fn misuse_names_the_method_and_the_cause() -> Result<()> {
    let device = cpu();
    let x = Tensor::ones([2, 3], DType::F32, &device)?;
    let index = |len: usize| Tensor::zeros([len], DType::I64, &device);
    let (two, three) = (index(2)?, index(3)?);
    let norm = FftNorm::Backward;
    let cases = [
        (x.index(&[&two, &three]), "index(f32[2, 3]): the indices [2] and [3] do not broadcast"),
        (x.index(&[&two, &two, &two]), "more indices than dimensions"),
        (x.index(&[None::<&Tensor>]), "no index tensor"),
        (x.index(&[&x]), "an index is f32"),
        (x.index(&[&three.eq(0)?]), "the mask bool[3] does not fit at dimension 0"),
        (x.index_put(&[&two], &x.t()?, true), "index_put: expand(f32[3, 2])"),
        (x.index_copy(0, &three, &x), "the source is f32[2, 3], and must be f32[3, 3]"),
        (x.index_add(0, &three, &x), "the source must be f32[3, 3]"),
        (x.scatter_reduce(0, &two, &x, ScatterReduce::Mean, false), "differ in shape"),
        (x.masked_select(&x), "the mask is f32; make it bool"),
        (x.take_along_dim(&two, 0), "does not broadcast outside dimension 0"),
        (x.bincount(None, 0), "it counts integers"),
        (two.sub(1)?.bincount(None, 0), "-1 is negative"),
        (two.add(i64::MAX)?.bincount(None, 0), "past the limit"),
        (x.multinomial(4, false), "too short to draw 4"),
        (two.multinomial(1, true), "rows of floats"),
        (Tensor::randint(3, 3, [1], DType::I64, &device), "3..3 is empty"),
        (Tensor::randint(0, 257, [1], DType::U8, &device), "that u8 does not hold"),
        (Tensor::randint(0, 300, [1], DType::BF16, &device), "that bf16 does not hold"),
        (x.embedding_bag(&two, EmbeddingBagOptions::default()), "one row with offsets"),
        (x.pad_with(&[(usize::MAX, 1)], PadMode::Reflect), "past the limit"),
        (index(0)?.pad_with(&[(1, 1)], PadMode::Circular), "dimension 0 is empty"),
        (x.interpolate(InterpolateOptions::size([1; 3])), "it has no 3 dimensions"),
        (x.interpolate(InterpolateOptions::scale_factor([-1.0])), "a scale factor is -1"),
        (x.fft(None, 0, norm), "complex numbers are a last dimension of 2"),
        (x.rfft(Some(0), 0, norm), "the length of dimension 0 is 0"),
        (x.rfft(Some(usize::MAX), 0, norm), "past the limit"),
        (x.rfftn(None, [1, -1], norm), "dimension 1 is given twice"),
    ];
    for (result, words) in cases {
        assert_fails(result, ErrorKind::InvalidUse, words);
    }
    device.sync()
}

#[test]
fn sizes_that_depend_on_data_can_be_awaited() -> Result<()> {
    let x = Tensor::from_vec(vec![7, 0, 7, -1], [4], &cpu())?;
    assert_eq!(block_on(x.nonzero_async(), None, "")??.to_vec::<i64>()?, [0, 2, 3]);
    let unique = block_on(x.unique_async(), None, "")??;
    assert_eq!(unique.values.to_vec::<i32>()?, [-1, 0, 7]);
    assert_eq!(unique.inverse.to_vec::<i64>()?, [2, 1, 2, 0]);
    assert_eq!(unique.counts.to_vec::<i64>()?, [1, 1, 2]);
    Ok(())
}

#[test]
fn padding_longer_than_its_dimension_repeats() -> Result<()> {
    let x = Tensor::from_vec(vec![1, 2, 3], [3], &cpu())?;
    let padded = |x: &Tensor, mode| x.pad_with(&[(5, 4)], mode)?.to_vec::<i32>();
    assert_eq!(padded(&x, PadMode::Reflect)?, [2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3]);
    assert_eq!(padded(&x, PadMode::Circular)?, [2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1]);
    assert_eq!(padded(&x.narrow(0, 0, 1)?, PadMode::Reflect)?, [1; 10]);
    Ok(())
}

#[test]
fn an_embeddings_gradient_is_added_in_place_with_or_without_its_kernel() -> Result<()> {
    for device in [cpu(), core_only()] {
        let table = Tensor::ones([3, 2], DType::F32, &device)?.require_grad()?;
        table
            .index_select(0, &Tensor::from_vec(vec![2, 0, 2], [3], &device)?)?
            .sum()?
            .backward()?;
        assert_eq!(table.grad().unwrap().to_vec::<f32>()?, [1., 1., 0., 0., 2., 2.]);
        assert_eq!(device.stats()?.copies, 0);
    }
    Ok(())
}

/// The largest error among some terms of the `f32` transform of noise, over their typical size.
fn fft_error(len: usize, device: &Device) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    let signal = Vec::from_iter((0..len).map(|_| random.f32() - 0.5));
    let x = Tensor::from_slice(&signal, [len], device)?;
    let terms = x.rfft(None, 0, FftNorm::Backward)?.to_vec::<f32>()?;
    let error = |term: usize| {
        let (mut real, mut imaginary) = (0.0, 0.0);
        for (place, value) in signal.iter().enumerate() {
            let (sin, cos) = (TAU * (place * term % len) as f64 / len as f64).sin_cos();
            real += f64::from(*value) * cos;
            imaginary -= f64::from(*value) * sin;
        }
        (f64::from(terms[2 * term]) - real).hypot(f64::from(terms[2 * term + 1]) - imaginary)
    };
    let checked = (0..=len / 2).step_by(1 + len * len / 4_000_000);
    let worst = checked.map(error).max_by(f64::total_cmp).unwrap();
    Ok(worst / (len as f64 / 12.0).sqrt())
}

#[test]
fn long_transforms_keep_the_digits_of_f32() -> Result<()> {
    // A matrix for the prime would take 1.6 GB.
    for len in [400, 4096, 10_007] {
        for device in [cpu(), core_only()] {
            let error = fft_error(len, &device)?;
            assert!(error < 2e-6, "{error} at length {len} on {device}");
        }
    }
    Ok(())
}

#[test]
fn a_transform_longer_than_a_slice_finds_its_tone() -> Result<()> {
    const LEN: usize = 1 << 20;
    const TONE: usize = 300_001;
    let phases = Tensor::arange(0, LEN * TONE, TONE, DType::I64, &cpu())?.remainder(LEN)?;
    let tone = phases.to_dtype(DType::F64)?.mul(TAU / LEN as f64)?.cos()?;
    let terms = tone.rfft(None, 0, FftNorm::Forward)?;
    assert_eq!(terms.abs()?.gt(1e-12)?.nonzero()?.to_vec::<i64>()?, [TONE as i64, 0]);
    Ok(())
}
