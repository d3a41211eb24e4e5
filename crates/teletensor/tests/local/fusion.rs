//! Fusion on a CPU changes no bit of any result.

use teletensor::nn::{BatchNorm, Conv2d, Linear, Module, Optimizer, Sequential, Sgd};
use teletensor::{ConvOptions, CpuOptions, DType, Device, ErrorKind, PoolOptions, Result, Tensor};

/// Devices with fusion and without, on which every op counts as large.
fn both() -> [Device; 2] {
    [true, false]
        .map(|it| Device::cpu_with(&CpuOptions::default().threads(2).large_from(0).fusion(it)))
}

fn fused_ops(device: &Device) -> u64 {
    device.stats().unwrap().fused_ops
}

/// All NaNs are alike.
fn bits(x: &Tensor) -> Result<Vec<u32>> {
    let values = x.detach().to_dtype(DType::F32)?.to_vec::<f32>()?;
    Ok(values.into_iter().map(|it| if it.is_nan() { u32::MAX } else { it.to_bits() }).collect())
}

/// Runs a program of `seed`'s choice, and gives its results. If `cuts`, batches end here and there.
fn random_program(seed: u64, device: &Device, cuts: bool) -> Result<Vec<Vec<u32>>> {
    let (mut random, mut other) = (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(!seed));
    let shape = [random.usize(1..4), random.usize(1..40), random.usize(1..9), random.usize(1..9)];
    let channels = shape[1];
    device.manual_seed(seed);
    let normal = |dims: &[usize]| Tensor::randn(dims, DType::F32, device);
    let mut held = vec![normal(&shape)?, normal(&shape)?];
    let mut results = Vec::new();
    for _ in 0..40 {
        // The latest is most often taken, and given up.
        let x =
            if random.u8(..4) > 0 && held.len() > 1 { held.pop() } else { held.last().cloned() }
                .unwrap();
        let y = match random.u8(..6) {
            0 => normal(&[channels, 1, 1])?,
            1 => normal(&shape[3..])?,
            2 => x.clone(),
            _ => held[random.usize(..held.len())].clone(),
        };
        let half = [DType::F16, DType::BF16][random.usize(..2)];
        let made = match random.u8(..18) {
            0 => x.add(&y),
            1 => y.sub(&x),
            2 => x.mul(&y)?.tanh(),
            3 => 0.5 - &x,
            4 => x.relu(),
            5 => x.gelu(),
            6 => x.gt(&y)?.logical_xor(&x.le(0.1)?.logical_not()?)?.where_cond(&x, &y),
            7 => x.to_dtype(half)?.mul(&y.to_dtype(half)?)?.sin()?.to_dtype(DType::F32),
            8 => x.reshape([-1])?.atan()?.reshape(shape),
            9 => x.matmul(&normal(&[shape[3]; 2])?),
            10 => x.conv2d(
                &normal(&[channels, channels, 3, 3])?.mul(0.1)?,
                None,
                ConvOptions::default().padding([1; 2]),
            ),
            11 => x.conv2d(
                &normal(&[channels, 1, 1, 1])?,
                Some(&normal(&[channels])?),
                ConvOptions::default().groups(channels),
            ),
            12 => {
                x.batch_norm(&normal(&[channels])?, &normal(&[channels])?.abs()?, None, None, 0.1)
            }
            13 if x.numel() > channels => {
                x.batch_norm_train(None, Some(&normal(&[channels])?), 0.1).map(|it| it.0)
            }
            14 => x.div(&y)?.clamp(-3.0, 3.0),
            15 => x.pow(&y.gt(0)?.to_dtype(DType::F32)?.add(1)?),
            16 => {
                let columns = x.t()?.contiguous()?.t()?;
                normal(&[shape[2]; 2])?.matmul(&columns)?.add(&columns)
            }
            // A sum shows the order in memory.
            _ => x.sub(&x.mean_dim([0, 2], true)?),
        };
        drop((x, y));
        held.push(made?);
        if cuts && other.u8(..5) == 0 {
            device.sync()?;
        }
        if random.u8(..12) == 0 {
            results.push(bits(&held[random.usize(..held.len())])?);
        }
    }
    results.extend(held.iter().map(bits).collect::<Result<Vec<_>>>()?);
    Ok(results)
}

#[test]
fn random_programs_give_the_same_bits_fused_or_not_and_wherever_batches_end() -> Result<()> {
    let [fused, unfused] = both();
    let usual = crate::cpu();
    for seed in 0..150 {
        let want = random_program(seed, &unfused, false)?;
        assert!(random_program(seed, &fused, false)? == want, "seed {seed}");
        assert!(random_program(seed, &fused, true)? == want, "seed {seed}, with cuts");
        assert!(
            random_program(seed, &usual, true)? == random_program(seed, &usual, false)?,
            "seed {seed}"
        );
    }
    assert!(fused_ops(&fused) > 3000 && fused_ops(&unfused) == 0);
    Ok(())
}

#[test]
fn a_network_trains_to_the_same_bits_fused_or_not() -> Result<()> {
    let train = |fusion: bool| -> Result<_> {
        let device = &Device::cpu_with(&CpuOptions::default().threads(2).fusion(fusion));
        device.manual_seed(1);
        let same = ConvOptions::default().padding([1; 2]);
        let model = Sequential::new()
            .append(Conv2d::new(3, 64, [3; 2], same, device)?)
            .append(BatchNorm::new(64, device)?)
            .append_fn(Tensor::relu)
            .append(Conv2d::new(64, 96, [3; 2], same, device)?)
            .append_fn(|x| x.silu()?.max_pool2d(PoolOptions::new([2; 2]))?.flatten(1, -1))
            .append(Linear::new(96 * 64, 10, device)?);
        let images = Tensor::randn([4, 3, 16, 16], DType::F32, device)?;
        let mut optimizer = Sgd::new(model.named_parameters(), 0.001, 0.9)?;
        for _ in 0..3 {
            model.forward(&images)?.square()?.mean()?.backward()?;
            optimizer.step()?;
        }
        model.eval();
        Ok((bits(&teletensor::no_grad(|| model.forward(&images))?)?, fused_ops(device)))
    };
    let (fused, unfused) = (train(true)?, train(false)?);
    assert!(fused.0 == unfused.0 && fused.0.iter().all(|it| *it != u32::MAX));
    assert!(fused.1 > 0 && unfused.1 == 0);
    Ok(())
}

#[test]
fn a_norm_a_residual_and_an_activation_run_inside_the_convolution_before_them() -> Result<()> {
    let device = &crate::cpu();
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, device);
    let (x, weight, vector) = (ones(&[1, 32, 32, 32])?, ones(&[32, 32, 1, 1])?, ones(&[32])?);
    // A batch that ends by itself, in the midst of the chain, fuses less.
    let most = (0..50).map(|_| {
        let before = fused_ops(device);
        let y = x.conv2d(&weight, None, ConvOptions::default())?;
        let y = { y }.batch_norm(&vector, &vector, Some(&vector), Some(&vector), 0.0)?;
        let y = { y }.add(&x)?;
        let y = { y }.relu()?;
        assert!(y.to_vec::<f32>()?.iter().all(|it| *it == 33.0));
        Ok(fused_ops(device) - before)
    });
    assert_eq!(most.collect::<Result<Vec<_>>>()?.into_iter().max(), Some(3));
    Ok(())
}

#[test]
fn a_deferred_op_that_fails_poisons_its_results_and_is_reported_by_sync() -> Result<()> {
    let device = &Device::cpu_with(&CpuOptions::default().memory_limit(1 << 20));
    let x = Tensor::ones([1024], DType::F32, device)?;
    let large = x.unsqueeze(1)?.add(&x)?.exp()?;
    crate::assert_fails(large.sum()?.item::<f32>(), ErrorKind::OutOfMemory, "4.00 MiB");
    let _later_failure = x.index_select(0, &Tensor::from_slice(&[5000i64], [1], device)?)?;
    crate::assert_fails(device.sync(), ErrorKind::OutOfMemory, "4.00 MiB");
    assert_eq!(x.sum()?.item::<f32>()?, 1024.0);
    device.sync()
}

#[test]
fn a_transposed_input_needs_no_more_room_than_the_result() -> Result<()> {
    let device = &Device::cpu_with(&CpuOptions::default().memory_limit(10 << 20));
    let x = Tensor::ones([1024, 1024], DType::F32, device)?;
    assert_eq!(x.t()?.neg()?.max()?.item::<f32>()?, -1.0);
    Ok(())
}

#[test]
fn a_deferred_op_makes_no_update_copy() -> Result<()> {
    let device = &crate::cpu();
    let x = Tensor::ones([1024, 64], DType::F32, device)?;
    let (mut bias, two) = (x.sum_dim(0, false)?, Tensor::full([1], 2, DType::F32, device)?);
    let y = x.add(&bias)?;
    bias.slice_assign_([0], &two)?;
    assert_eq!((y.min()?.item::<f32>()?, bias.min()?.item::<f32>()?), (1025.0, 2.0));
    assert_eq!(device.stats()?.copies, 0);
    Ok(())
}

#[test]
fn a_matmul_runs_though_its_result_is_dropped() -> Result<()> {
    let device = &Device::cpu_with(&CpuOptions::default().memory_limit(1 << 20));
    let x = Tensor::ones([1024, 1], DType::F32, device)?;
    drop(x.matmul(&x.t()?)?);
    crate::assert_fails(device.sync(), ErrorKind::OutOfMemory, "matmul: out of memory");
    Ok(())
}
