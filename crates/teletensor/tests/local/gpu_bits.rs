//! What the GPU does with bits, narrow integers and strides.

use teletensor::{DType, Device, GpuOptions, Result, Tensor};

use crate::{cpu, gpu};

/// `bits` as `float`, through each op that only moves elements, and back.
fn moved(bits: &Tensor, float: DType) -> Result<Tensor> {
    let len = bits.numel();
    let x = bits.bitwise_not()?.bitwise_not()?.bitcast(float)?;
    let x = x.reshape([2, len / 2])?.t()?.contiguous()?.t()?.reshape([len])?;
    let x = Tensor::cat(&[x.narrow(0, 0, 3)?, x.narrow(0, 3, len - 3)?], 0)?;
    let x = x.gather(0, &Tensor::arange(0, len, 1, DType::I32, &x.device())?)?;
    x.zeros_like()?.as_strided_assign([1], 0, &x)?.bitcast(bits.dtype())
}

#[test]
fn every_bit_of_a_float_survives_bit_casts_and_copies() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    let short: Vec<i16> = (i16::MIN..=i16::MAX).collect();
    let bits = Tensor::from_slice(&short, [short.len()], &device).unwrap();
    for float in [DType::F16, DType::BF16] {
        assert!(moved(&bits, float).unwrap().to_vec::<i16>().unwrap() == short, "{float}");
    }
    // Subnormal numbers, a negative zero, and signalling and quiet NaNs with payloads.
    let words = [1u32, 0x807f_ffff, 0x8000_0000, 0x7f80_0001, 0xffc1_2345, 0x7fff_ffff];
    let bits = Tensor::from_slice(&words, [6], &device).unwrap();
    assert_eq!(moved(&bits, DType::F32).unwrap().to_vec::<u32>().unwrap(), words);
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let narrowed = bits.bitcast(DType::I64).and_then(|wide| wide.bitcast(DType::U8));
    assert_eq!(narrowed.unwrap().to_vec::<u8>().unwrap(), bytes);
}

#[test]
fn a_fused_chain_wraps_narrow_integers_at_each_op() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    for dtype in [DType::I8, DType::I16] {
        let chain = |device: &Device| {
            let x = Tensor::arange(-300, 301, 1, DType::I32, device)?.mul(109)?.to_dtype(dtype)?;
            let x = x.mul(77)?.maximum(-5)?.bitwise_left_shift(3)?.bitwise_right_shift(1)?;
            x.abs()?.to_dtype(DType::I64)?.to_vec::<i64>()
        };
        assert_eq!(chain(&device).unwrap(), chain(&cpu()).unwrap(), "{dtype}");
    }
}

#[test]
fn an_update_through_strides_copies_nothing() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    let mut flat = Tensor::from_vec(vec![0f32, 1., 2., 3., 4., 5.], [6], &device).unwrap();
    let column = flat.as_strided([2], [3], 1).unwrap().mul(10).unwrap();
    flat.as_strided_assign_([3], 1, &column).unwrap();
    assert_eq!(flat.to_vec::<f32>().unwrap(), [0., 10., 2., 3., 40., 5.]);
    let stats = device.stats().unwrap();
    assert_eq!((stats.kernel_launches, stats.copies), (2, 0));
}
