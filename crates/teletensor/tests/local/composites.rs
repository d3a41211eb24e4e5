//! Ops that are made of several, at sizes and values where a step could overflow or round.

use teletensor::nn::{cross_entropy, mse_loss};
use teletensor::{DType, Result, Tensor};

use crate::cpu;

const TERMS: usize = 10_000_000;

#[track_caller]
fn assert_near(got: &Tensor, right: f64, tolerance: f64) {
    let got: f64 = got.to_dtype(DType::F64).unwrap().item().unwrap();
    assert!((got / right - 1.0).abs() <= tolerance, "{got} is not {right}");
}

#[test]
fn a_variance_and_a_squared_error_of_f16_do_not_overflow_on_the_way() -> Result<()> {
    let device = cpu();
    let values = Vec::from_iter((0..1000).map(|i| if i == 0 { 300f32 } else { [1., -1.][i % 2] }));
    let x = Tensor::from_vec(values, [1000], &device)?.to_dtype(DType::F16)?.require_grad()?;
    let variance = x.var_dim(0, 1, false)?;
    assert_eq!(variance.dtype(), DType::F16);
    assert_near(&variance, (90_999.0 - 299.0 * 299.0 / 1000.0) / 999.0, 5e-4);
    variance.backward()?;
    assert_near(&x.take_grad().unwrap().select(0, 0)?, 2.0 * (300.0 - 0.299) / 999.0, 5e-4);
    assert_near(&mse_loss(&x, &x.zeros_like()?)?, 90.999, 5e-4);
    Ok(())
}

#[test]
fn a_variance_and_a_loss_of_ten_million_terms_are_exact_to_their_dtype() -> Result<()> {
    let device = cpu();
    let pairs = Tensor::from_vec(vec![100f32, 101.], [2], &device)?.expand([TERMS / 2, 2])?;
    let targets = Tensor::zeros([1], DType::I32, &device)?.expand([TERMS])?;
    for (dtype, tolerance) in [(DType::F16, 1e-3), (DType::F32, 1e-6), (DType::F64, 1e-12)] {
        assert_near(&pairs.to_dtype(dtype)?.var_dim([0, 1], 0, false)?, 0.25, tolerance);
        let logits = Tensor::zeros([2], dtype, &device)?.expand([TERMS, 2])?;
        assert_near(&cross_entropy(&logits, &targets, None)?, 2f64.ln(), tolerance);
    }
    Ok(())
}

#[test]
fn gradients_of_f16_do_not_overflow_on_the_way() -> Result<()> {
    let device = cpu();
    // The gradient of one of `count` equal values, when each output has the gradient `given`.
    let gradient = |count, value: f64, given: f64, op: fn(&Tensor) -> Result<Tensor>| {
        let x = Tensor::full([count], value, DType::F16, &device)?.require_grad()?;
        let y = op(&x)?;
        y.backward_with(&y.ones_like()?.mul(given)?)?;
        x.grad().unwrap().select(0, 0)
    };
    assert_near(&gradient(1, 300.0, 1.0, Tensor::gelu_tanh)?, 1.0, 0.0);
    assert_near(&gradient(1, 1.0 / 512.0, 1.0 / 64.0, Tensor::reciprocal)?, -4096.0, 0.0);
    assert_near(&gradient(1 << 17, 1.0, 1024.0, Tensor::max)?, 1.0 / 128.0, 0.0);
    assert_near(&gradient(1 << 17, 1.0, 1024.0, Tensor::mean)?, 1.0 / 128.0, 0.0);
    let balanced = gradient(1 << 17, 1.0, 1.0, |x| x.log_softmax(0))?;
    assert!(balanced.to_dtype(DType::F32)?.item::<f32>()?.abs() < 0.01);
    Ok(())
}

#[test]
fn flip_reverses_a_dimension_of_several_blocks() -> Result<()> {
    let (device, size) = (cpu(), (1i32 << 23) + 5);
    let x = Tensor::arange(0, 2 * size, 1, DType::I32, &device)?.reshape([-1, 2])?;
    let right = Vec::from_iter((0..size).rev().flat_map(|row| [2 * row, 2 * row + 1]));
    assert!(x.flip(0)?.to_vec::<i32>()? == right);
    assert!(x.t()?.flip(1)?.t()?.to_vec::<i32>()? == right);
    Ok(())
}

#[test]
fn flip_works_past_two_billion_elements() -> Result<()> {
    let (device, size) = (cpu(), (1usize << 31) + 3);
    let mut x = Tensor::zeros([size], DType::U8, &device)?;
    for (start, marks) in [(0, [1u8, 2]), (size - 4, [3, 4]), (size - 2, [5, 6])] {
        x.slice_assign_([start], &Tensor::from_slice(&marks, [2], &device)?)?;
    }
    let flipped = x.flip(0)?;
    assert_eq!(flipped.narrow(0, 0, 5)?.to_vec::<u8>()?, [6, 5, 4, 3, 0]);
    assert_eq!(flipped.narrow(0, size - 3, 3)?.to_vec::<u8>()?, [0, 2, 1]);
    Ok(())
}
