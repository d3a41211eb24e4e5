//! Sums of ten million terms on the CPU, against exact values and PyTorch's own error.

use teletensor::{
    AttentionOptions, ConvOptions, CpuOptions, DType, Device, GpuOptions, PoolOptions,
    Quantization, Result, Tensor,
};

const TERMS: usize = 10_000_000;

/// With this CPU's vector instructions, and without.
fn cpus() -> [Device; 2] {
    [false, true].map(|it| Device::cpu_with(&CpuOptions::default().threads(2).portable(it)))
}

/// A number in [0, 1), as `make_long_sums.py` makes it.
fn uniform(place: usize) -> f32 {
    let mix = |bits: u32| (bits ^ (bits >> 15)).wrapping_mul(0x2c1b_3c6d);
    (mix(mix(mix(place as u32))) >> 8) as f32 / (1 << 24) as f32
}

/// The case of `make_long_sums.py` with this name.
fn run(op: &str, x: &Tensor, wide: &Tensor) -> Result<Tensor> {
    let thin = wide.narrow(1, 0, 4)?;
    let rows = || thin.t()?.contiguous();
    let terms = x.numel();
    let image = x.reshape([1, 1, terms / 4000, 4000])?;
    let attention = |queries: usize| {
        let q = Tensor::ones([1, 1, queries, 1], DType::F32, &x.device())?;
        let keys = x.div(64)?.reshape([1, 1, terms, 1])?;
        let values = wide.narrow(1, 0, 2)?.reshape([1, 1, terms, 2])?;
        q.attention(&keys, &values, AttentionOptions::default())
    };
    match op {
        "matmul by rows" => thin.t()?.matmul(&thin),
        "matmul by columns" => rows()?.matmul(&rows()?.t()?),
        "matmul blocked" => wide.t()?.matmul(wide),
        "matmul dot" => x.unsqueeze(0)?.matmul(&x.unsqueeze(1)?),
        "matmul f16" => rows()?.matmul(&thin.to_dtype(DType::F16)?),
        "matmul bf16" => rows()?.matmul(&rows()?.to_dtype(DType::BF16)?.t()?),
        "sum" => x.sum(),
        "sum of columns" => wide.sum_dim(0, false),
        "sum of strided columns" => thin.sum_dim(0, false),
        "mean" => x.mean(),
        "cumsum" => x.cumsum(0),
        "softmax" => x.softmax(0),
        "log_softmax" => x.log_softmax(0),
        "layer_norm" => x.layer_norm(&x.ones_like()?, Some(&x.ones_like()?), 1e-2),
        "rms_norm" => x.rms_norm(&x.ones_like()?, 1e-5),
        "attention of one query" => attention(1),
        "attention of five queries" => attention(5),
        "conv2d" => image.conv2d(&image.narrow(3, 0, 3999)?, None, ConvOptions::default()),
        "avg_pool2d" => image.avg_pool2d(PoolOptions::new([terms / 4000, 4000])),
        "adaptive_avg_pool2d" => image.adaptive_avg_pool2d([1, 1]),
        "scatter_add" => {
            x.narrow(0, 0, 1)?.scatter_add(0, &Tensor::zeros([terms], DType::I64, &x.device())?, x)
        }
        _ => panic!("no case {op}"),
    }
}

/// How far the last values of `got` are from `exact`, relative to the largest of those.
fn error(got: &Tensor, exact: &[f64]) -> Result<f64> {
    let last = got.reshape(-1)?.narrow(0, got.numel() - exact.len(), exact.len())?;
    let last: Vec<f64> = last.to_dtype(DType::F64)?.to_vec()?;
    let largest = |values: Vec<f64>| values.into_iter().map(f64::abs).max_by(f64::total_cmp);
    let errors = last.iter().zip(exact).map(|(got, exact)| got - exact).collect();
    Ok(largest(errors).unwrap() / largest(exact.to_vec()).unwrap())
}

#[test]
fn every_kernel_that_sums_is_as_exact_as_pytorchs() -> Result<()> {
    let cases: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../fixtures/long_sums.json")).unwrap();
    let random = Vec::from_iter((0..TERMS).map(|place| uniform(place) + 100.0));
    let mut misses = Vec::new();
    for device in cpus() {
        for (input, values) in [("random", &random), ("constant", &vec![0.1; TERMS])] {
            let x = Tensor::from_slice(values, [TERMS], &device)?;
            let wide = x.unsqueeze(1)?.add(&Tensor::arange(0, 8, 1, DType::F32, &device)?)?;
            for case in cases.iter().filter(|case| case["input"] == input) {
                let op = case["op"].as_str().unwrap();
                let exact: Vec<f64> = serde_json::from_value(case["exact"].clone()).unwrap();
                let error = error(&run(op, &x, &wide)?, &exact)?;
                // Chance decides the last two bits. And where PyTorch is far off, we must not be.
                let allowed =
                    case["pytorch_error"].as_f64().unwrap() + 2.0 * f64::from(f32::EPSILON);
                if !(0.0..=allowed.min(1e-5)).contains(&error) {
                    misses.push(format!("{op}, {input}, {}: {error:e}", device.name()?));
                }
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
    Ok(())
}

#[test]
fn a_gpu_sums_as_exactly_as_the_cpu() -> Result<()> {
    // Eight columns of more would not fit one of lavapipe's buffers.
    const TERMS: usize = 4_000_000;
    let Some(gpu) = crate::gpu(GpuOptions::default()) else { return Ok(()) };
    let cases: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../fixtures/long_sums.json")).unwrap();
    let random = Vec::from_iter((0..TERMS).map(|place| uniform(place) + 100.0));
    let mut misses = Vec::new();
    for (input, values) in [("random", &random), ("constant", &vec![0.1; TERMS])] {
        let [ours, reference] = [&gpu, &crate::cpu()].map(|device| {
            let x = Tensor::from_slice(values, [TERMS], device).unwrap();
            let columns = Tensor::arange(0, 8, 1, DType::F32, device).unwrap();
            [x.unsqueeze(1).unwrap().add(&columns).unwrap(), x]
        });
        for case in cases.iter().filter(|case| case["input"] == input) {
            let op = case["op"].as_str().unwrap();
            let want = run(op, &reference[1], &reference[0])?.reshape(-1)?;
            let len = case["exact"].as_array().unwrap().len();
            let want = want.narrow(0, want.numel() - len, len)?.to_dtype(DType::F64)?.to_vec()?;
            let error = error(&run(op, &ours[1], &ours[0])?, &want)?;
            // The CPU is held to the same bound above.
            if !(0.0..=1e-5).contains(&error) {
                misses.push(format!("{op}, {input}: {error:e}"));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");

    let ones = |rows, columns| Tensor::ones([1], DType::F32, &gpu)?.expand([rows, columns]);
    assert_eq!(ones(1, 20_000_000)?.matmul(&ones(20_000_000, 2)?)?.to_vec::<f32>()?, [2e7; 2]);
    Ok(())
}

#[test]
fn a_matmul_counts_past_the_last_whole_number_of_its_dtype() -> Result<()> {
    let device = crate::cpu();
    for dtype in [DType::F32, DType::BF16, DType::I64] {
        let row = Tensor::ones([1, 2 * TERMS], dtype, &device)?;
        let got = row.matmul(&Tensor::ones([2 * TERMS, 2], dtype, &device)?)?;
        let want = Tensor::full([1, 2], 20_000_000, dtype, &device)?;
        assert!(got.eq(&want)?.all()?.item::<bool>()?, "{got}");
    }
    Ok(())
}

#[test]
fn a_long_matmul_in_f64_keeps_its_digits() -> Result<()> {
    let device = crate::cpu();
    let tenths = Tensor::full([1, TERMS], 0.1, DType::F64, &device)?;
    let ones = Tensor::ones([2 * TERMS], DType::F64, &device)?;
    for right in [ones.reshape([TERMS, 2])?, ones.reshape([2, TERMS])?.t()?] {
        // One running sum would be off by 1.6e-10.
        assert!(error(&tenths.matmul(&right)?, &[1e6; 2])? < 1e-12);
    }
    Ok(())
}

#[test]
fn a_long_quantized_matmul_is_exact_where_its_factors_are() -> Result<()> {
    for device in cpus() {
        for format in [Quantization::Q8_0, Quantization::Q4_0] {
            // A block of equal activations loses nothing when it is rounded to bytes.
            let steps = Vec::from_iter((0..TERMS).map(|i| 0.1 + (i / 32 % 3) as f32));
            let x = Tensor::from_slice(&steps, [1, TERMS], &device)?;
            let blocks = Tensor::cat(&[x.mul(3)?, x.add(1)?], 0)?.quantize(format)?;
            let weights: Vec<f32> = blocks.dequantize(format)?.to_vec()?;
            let dot = |row: &[f32]| {
                row.iter().zip(&steps).map(|(w, x)| f64::from(*w) * f64::from(*x)).sum::<f64>()
            };
            let exact = Vec::from_iter(weights.chunks(TERMS).map(dot));
            // One row has a kernel of its own.
            for rows in [1, 13] {
                let got = x.expand([rows, TERMS])?.matmul_quantized(&blocks, format)?;
                let error = error(&got, &exact)?;
                assert!(error < 5e-6, "{format}, {rows} rows, {}: {error:e}", device.name()?);
            }
        }
    }
    Ok(())
}
