//! Quantized weights, at sizes and in layouts that the conformance suite does not have.

use teletensor::{DType, Device, ErrorKind, GpuOptions, Quantization, Result, Tensor};

use crate::{assert_fails, core_only, cpu, gpu};

/// Random blocks for `len` values of each of `rows`. No `f16` among their bytes is above 2.
fn blocks(rows: usize, len: usize, format: Quantization) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(3);
    let row = len / format.block_len() * format.block_bytes();
    let bytes = Vec::from_iter((0..rows * row).map(|i| random.u8(..) & [255, 0xbf][i % 2]));
    Tensor::from_vec(bytes, [rows, row], &Device::cpu())
}

/// Ones of both signs, which lose nothing when they are rounded to bytes.
fn signs(dims: &[usize]) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(4);
    let sign = |_| if random.bool() { 1f32 } else { -1. };
    Tensor::from_vec(Vec::from_iter((0..dims.iter().product()).map(sign)), dims, &Device::cpu())
}

#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor) {
    let [got, want] = [got, want].map(|it| it.to_vec::<f32>().unwrap());
    let bound = 1e-5 * want.iter().fold(0f32, |largest, it| largest.max(it.abs()));
    assert!(got.len() == want.len() && bound > 0.0);
    let wrong =
        got.iter().zip(&want).find(|(got, want)| got.is_nan() || (*got - *want).abs() > bound);
    assert_eq!(wrong, None);
}

#[test]
fn quantizing_to_a_format_that_is_only_read_is_refused_by_name() -> Result<()> {
    for device in [cpu(), core_only()] {
        let x = Tensor::ones([256], DType::F32, &device)?;
        for &format in Quantization::ALL {
            if matches!(format, Quantization::Q8_0 | Quantization::Q4_0) {
                assert_near(&x.quantize(format)?.dequantize(format)?.round()?, &x);
            } else {
                let words = format!("{format} is only read");
                assert_fails(x.quantize(format), ErrorKind::Unsupported, &words);
            }
        }
    }
    Ok(())
}

#[test]
fn blocks_may_start_at_any_byte() -> Result<()> {
    for device in [cpu()].into_iter().chain(gpu(GpuOptions::default())) {
        for format in [Quantization::Q4_K, Quantization::Q6_K] {
            let (blocks, x) = (blocks(5, 256, format)?, signs(&[1, 256])?);
            let values = blocks.dequantize(format)?;
            for before in 1..4 {
                let padded = blocks.pad(&[(0, 0), (before, 4 - before)], 0)?.to_device(&device)?;
                let moved = padded.narrow(1, before, format.block_bytes())?;
                assert_eq!(moved.dequantize(format)?.to_vec::<f32>()?, values.to_vec::<f32>()?);
                let got = x.to_device(&device)?.matmul_quantized(&moved, format)?;
                assert_near(&got, &x.matmul(&values.t()?)?);
            }
        }
    }
    Ok(())
}

#[test]
fn a_gpu_cuts_long_rows_between_blocks() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    let (format, len) = (Quantization::Q6_K, 131 * 256);
    let (blocks, x) = (blocks(6, len, format)?, signs(&[1, len])?);
    let got = x.to_device(&device)?.matmul_quantized(&blocks.to_device(&device)?, format)?;
    assert_near(&got, &x.matmul(&blocks.dequantize(format)?.t()?)?);
    Ok(())
}

#[test]
fn a_gpu_multiplies_experts_where_they_lie_even_across_buffers() -> Result<()> {
    // The blocks are 130 kB in four buffers, and one expert's values would be 154 kB.
    let options = GpuOptions::default().buffer_limit(40_000).memory_limit(230_000);
    let Some(device) = gpu(options) else { return Ok(()) };
    let (format, experts) = (Quantization::Q4_K, 6);
    let blocks = blocks(experts * 150, 256, format)?.reshape([experts, 150, 144])?;
    let weights = blocks.dequantize(format)?.t()?;
    let blocks = Tensor::from_vec(blocks.to_vec::<u8>()?, blocks.shape(), &device)?;
    let mut random = fastrand::Rng::with_seed(5);
    for tokens in [2, 19] {
        // One expert has more rows than share a pass over it, and one has none.
        let chosen = (0..tokens * 3).map(|_| [0, 1, 1, 1, 3, 4, 5][random.usize(..7)]);
        let index = Tensor::from_vec(Vec::<i32>::from_iter(chosen), [tokens, 3], &Device::cpu())?;
        let x = signs(&[tokens, 1, 256])?;
        let [rows, routes] = [x.to_device(&device)?, index.to_device(&device)?];
        let before = device.stats()?.kernel_launches;
        let got = rows.expert_matmul_quantized(&blocks, &routes, format)?;
        assert_near(&got, &x.expert_matmul(&weights, &index)?);
        // A few rows take a launch for each buffer, and no other.
        assert!(tokens > 2 || device.stats()?.kernel_launches == before + 4);
    }
    Ok(())
}

#[test]
fn a_gpu_keeps_the_order_of_sorted_rows_when_the_result_is_of_its_size() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    // A row's place and its two results take eight bytes each.
    let format = Quantization::Q4_K;
    let blocks = blocks(4, 256, format)?.reshape([2, 2, 144])?;
    let index = Tensor::arange(0, 64, 1, DType::I32, &Device::cpu())?.remainder(2)?.unsqueeze(1)?;
    let x = signs(&[64, 1, 256])?;
    let [rows, weights, routes] = [&x, &blocks, &index].map(|it| it.to_device(&device));
    let got = rows?.expert_matmul_quantized(&weights?, &routes?, format)?;
    assert_near(&got, &x.expert_matmul(&blocks.dequantize(format)?.t()?, &index)?);
    Ok(())
}
