//! Random draws, against their distributions.

use teletensor::{DType, Device, GpuOptions, Result, Tensor};

use crate::{cpu, gpu};

const DRAWS: usize = 20_000;

fn seeded() -> Device {
    let device = cpu();
    device.manual_seed(7);
    device
}

/// Each outcome's count must lie within five standard deviations, and so be 0 for a chance of 0.
#[track_caller]
fn assert_distributed(drawn: &Tensor, chances: &[f64]) -> Result<()> {
    let counts = drawn.reshape(-1)?.bincount(None, chances.len())?.to_vec::<i64>()?;
    assert_eq!(counts.len(), chances.len());
    for (count, chance) in counts.iter().zip(chances) {
        let mean = drawn.numel() as f64 * chance;
        let deviation = (mean * (1.0 - chance)).sqrt();
        assert!((*count as f64 - mean).abs() <= 5.0 * deviation, "{counts:?} for {chances:?}");
    }
    Ok(())
}

#[test]
fn draws_with_replacement_follow_each_rows_weights_at_any_scale() -> Result<()> {
    let rows =
        vec![0f32, 1., 0., 3., 4., 0., 3e38, 0., 3e38, 0., 0., 0., 0., 0., 0., 0., 0., 1e-44];
    let drawn = Tensor::from_vec(rows, [3, 6], &seeded())?.multinomial(DRAWS, true)?;
    assert_distributed(&drawn.select(0, 0)?, &[0., 0.125, 0., 0.375, 0.5, 0.])?;
    assert_distributed(&drawn.select(0, 1)?, &[0.5, 0., 0.5, 0., 0., 0.])?;
    assert_distributed(&drawn.select(0, 2)?, &[0., 0., 0., 0., 0., 1.])
}

#[test]
fn weights_too_small_to_change_a_float_sum_are_drawn_in_proportion() -> Result<()> {
    let small = Tensor::full([100_000], 5e-8, DType::F32, &seeded())?;
    let drawn = small.pad(&[(1, 0)], 1)?.multinomial(5 * DRAWS, true)?;
    assert_distributed(&drawn.minimum(1)?, &[1.0 / 1.005, 0.005 / 1.005])
}

#[test]
fn draws_without_replacement_follow_the_weights_that_are_left() -> Result<()> {
    let chances = [0.1, 0.0, 0.3, 0.6];
    let weights = Tensor::from_slice(&chances, [4], &seeded())?.to_dtype(DType::F32)?;
    let drawn = weights.expand([DRAWS, 4])?.multinomial(3, false)?;
    let pairs = drawn.select(1, 0)?.mul(4)?.add(&drawn.select(1, 1)?)?;
    let of_pair = |pair: usize| match (pair / 4, pair % 4) {
        (first, second) if first == second => 0.0,
        (first, second) => chances[first] * chances[second] / (1.0 - chances[first]),
    };
    assert_distributed(&pairs, &Vec::from_iter((0..16).map(of_pair)))?;
    assert!(drawn.sort(1, false)?.0.to_vec::<i64>()? == [0, 2, 3].repeat(DRAWS));
    Ok(())
}

#[test]
fn integers_permutations_and_coins_are_fair() -> Result<()> {
    let device = seeded();
    assert_distributed(&Tensor::randint(-2, 3, [DRAWS], DType::I8, &device)?.add(2)?, &[0.2; 5])?;
    let wide = Tensor::randint(0, 1 << 62, [DRAWS], DType::I64, &device)?;
    for shift in [0, 23, 47, 60] {
        assert_distributed(&wide.bitwise_right_shift(shift)?.bitwise_and(3)?, &[0.25; 4])?;
    }

    let order = Tensor::randperm(DRAWS, &device)?;
    assert!(order.sort(0, false)?.0.to_vec::<i64>()? == Vec::from_iter(0..DRAWS as i64));
    assert_distributed(&order.slice(0, ..1000)?.floor_divide(DRAWS / 4)?, &[0.25; 4])?;

    for chance in [0.0, 0.25, 1.0] {
        let coins = Tensor::full([DRAWS], chance, DType::BF16, &device)?.bernoulli()?;
        assert_eq!(coins.dtype(), DType::BF16);
        assert_distributed(&coins.to_dtype(DType::I64)?, &[1.0 - chance, chance])?;
    }
    Ok(())
}

#[test]
fn a_seed_gives_the_same_draws_on_a_gpu() -> Result<()> {
    let Some(gpu) = gpu(GpuOptions::default()) else { return Ok(()) };
    let draws = |device: &Device| {
        device.manual_seed(3);
        let weights = Tensor::rand([2, 50], DType::F32, device)?.sub(0.3)?.relu()?;
        let all = [
            weights.multinomial(20, true)?,
            weights.multinomial(20, false)?,
            weights.bernoulli()?.to_dtype(DType::I64)?,
            Tensor::randint(-5, 1 << 40, [2, 20], DType::I64, device)?,
            Tensor::randperm(40, device)?.reshape([2, 20])?,
        ];
        Tensor::cat(&all, 1)?.to_vec::<i64>()
    };
    assert_eq!(draws(&gpu)?, draws(&cpu())?);
    Ok(())
}
