//! The CPU's kernels for channels-last tensors against the row-major ones, and permuted copies.

use fastrand::Rng;
use teletensor::backend::{self, Window};
use teletensor::{CpuOptions, DType, Device, ErrorKind, PoolOptions, Result, Tensor};

type Op<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// Too few for a vector, and each width of block with and without an overlapping last one.
const CHANNELS: [usize; 8] = [3, 8, 13, 16, 24, 32, 45, 100];

/// With this CPU's vector instructions, and without.
fn cpus() -> [Device; 2] {
    [false, true].map(|it| Device::cpu_with(&CpuOptions::default().threads(2).portable(it)))
}

/// The same values with dimension 1 innermost in memory, if there is one.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    let rank = x.rank();
    if rank < 3 {
        return Ok(x.clone());
    }
    let to_last = Vec::from_iter([0].into_iter().chain(2..rank).chain([1]));
    let back = Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1));
    x.permute(to_last)?.contiguous()?.permute(back)
}

fn values(x: &Tensor) -> Vec<f64> {
    x.to_dtype(DType::F64).unwrap().to_vec().unwrap()
}

fn bits(x: &Tensor) -> Vec<u64> {
    values(x).into_iter().map(f64::to_bits).collect()
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64], tolerance: f64, what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    let bound = tolerance * want.iter().fold(1.0, |largest, it| it.abs().max(largest));
    for (place, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= bound, "{what}: {got} is not {want} at {place}");
    }
}

/// The output of `op` on random inputs, and each one's gradient. The flags say whether the inputs,
/// and the output's gradient, are channels-last.
fn results(
    device: &Device,
    dtype: DType,
    shapes: &[&[usize]],
    [inputs_last, gradient_last]: [bool; 2],
    op: Op,
) -> Result<Vec<Tensor>> {
    device.manual_seed(1);
    let random = |shape: &[usize], is_last: bool| {
        // Every float dtype holds these exactly.
        let x = Tensor::randn(shape, DType::F32, device)?.mul(32)?.round()?.div(32)?;
        if is_last { channels_last(&x.to_dtype(dtype)?) } else { x.to_dtype(dtype) }
    };
    let inputs = shapes.iter().map(|shape| random(shape, inputs_last)?.require_grad());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let y = op(&inputs)?;
    y.backward_with(&random(y.shape(), gradient_last)?)?;
    Ok([y].into_iter().chain(inputs.iter().map(|input| input.grad().unwrap())).collect())
}

/// Compares each mix of layouts in `dtype` with row-major `f64`.
#[track_caller]
fn assert_agrees(device: &Device, dtype: DType, what: &str, shapes: &[&[usize]], op: Op) {
    let tolerance = match dtype {
        DType::F64 => 1e-11,
        DType::F32 => 1e-5,
        _ => 2e-2,
    };
    let want = results(device, DType::F64, shapes, [false; 2], op).unwrap();
    for layouts in [[true, true], [true, false], [false, true]] {
        let got = results(device, dtype, shapes, layouts, op).unwrap();
        for (place, (got, want)) in got.iter().zip(&want).enumerate() {
            let what = format!("{what} of {dtype}{shapes:?}, {layouts:?}, result {place}");
            assert_eq!(got.shape(), want.shape(), "{what}");
            assert_close(&values(got), &values(want), tolerance, &what);
        }
    }
}

fn float_dtype(round: usize) -> DType {
    [DType::F32, DType::F64, DType::F32, DType::BF16, DType::F32, DType::F16, DType::F32][round % 7]
}

#[test]
fn pools_of_any_geometry_agree_with_row_major() {
    let mut random = Rng::with_seed(1);
    for device in cpus() {
        for round in 0..24 {
            let mut pair = |low: usize, high: usize| [(); 2].map(|()| random.usize(low..=high));
            let [height, width] = pair(7, 13);
            let [ceil_mode, count_include_pad] = pair(0, 1).map(|it| it == 1);
            let options = PoolOptions::new(pair(2, 4)).stride(pair(1, 4)).padding(pair(0, 1));
            let options = options.ceil_mode(ceil_mode).count_include_pad(count_include_pad);
            let dilated = options.dilation(pair(1, 2));
            let size = pair(1, 15);
            let pools: [Op; 5] = [
                &|it| it[0].max_pool2d(dilated),
                &|it| it[0].avg_pool2d(options),
                &|it| Ok(it[0].adaptive_max_pool2d_with_indices(size)?.0),
                &|it| it[0].adaptive_avg_pool2d(size),
                &|it| it[0].adaptive_avg_pool2d([1, 1]),
            ];
            let x = [1 + round % 3, CHANNELS[round % 8], height, width];
            for (number, pool) in pools.into_iter().enumerate() {
                let what = format!("pool {number}, {dilated:?}, {size:?}");
                assert_agrees(&device, float_dtype(round), &what, &[&x], pool);
            }
        }
    }
}

#[test]
fn pools_of_large_images_and_of_volumes_agree_with_row_major() {
    let options = PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]);
    for device in cpus() {
        for x in [&[1, 40, 61, 53][..], &[3, 17, 57, 50], &[2, 9, 3, 7, 5]] {
            assert_agrees(&device, DType::F32, "max", &[x], &|it| it[0].max_pool2d(options));
            assert_agrees(&device, DType::F32, "avg", &[x], &|it| it[0].avg_pool2d(options));
        }
    }
}

#[test]
fn a_max_pool_finds_the_first_of_equal_values_and_the_last_nan() -> Result<()> {
    let mut random = Rng::with_seed(2);
    let few = [f32::NAN, 1.0, 0.0, -0.0, f32::NEG_INFINITY];
    let options = PoolOptions::new([2, 3]).stride([1, 2]).padding([1, 1]);
    for device in cpus() {
        for channels in CHANNELS {
            let shape = [2, channels, 5, 7];
            let x = Vec::from_iter((0..channels * 70).map(|_| few[random.usize(..few.len())]));
            let x = Tensor::from_vec(x, shape, &device)?;
            let (largest, indices) = x.max_pool2d_with_indices(options)?;
            let x = channels_last(&x)?;
            let got = x.max_pool2d_with_indices(options)?;
            assert_eq!(got.1.to_vec::<i64>()?, indices.to_vec::<i64>()?);
            assert_eq!(bits(&got.0), bits(&largest));
            assert_eq!(bits(&x.max_pool2d(options)?), bits(&largest));
        }
    }
    Ok(())
}

#[test]
fn a_max_pools_gradient_takes_any_index_in_its_plane_and_no_other() -> Result<()> {
    const SHAPE: [usize; 4] = [1, 24, 30, 40];
    let device = crate::cpu();
    let op =
        backend::Op::MaxPool2dGrad { window: Window::Adaptive { size: [30, 40] }, size: [60, 80] };
    let gradient = Tensor::randn(SHAPE, DType::F32, &device)?;
    let scatter =
        |indices: &Tensor| gradient.apply_many(op.clone(), &[indices])?[0].to_vec::<f32>();
    let mut random = Rng::with_seed(3);
    let mut places = Vec::from_iter((0..gradient.numel()).map(|_| random.i64(0..60 * 80)));
    let indices = Tensor::from_slice(&places, SHAPE, &device)?;
    assert!(scatter(&channels_last(&indices)?)? == scatter(&indices)?);
    for outside in [-1, 60 * 80] {
        places[777] = outside;
        let indices = channels_last(&Tensor::from_slice(&places, SHAPE, &device)?)?;
        crate::assert_fails(scatter(&indices), ErrorKind::InvalidUse, &outside.to_string());
    }
    Ok(())
}

#[test]
fn norms_agree_with_row_major() {
    let norms: [Op; 3] = [
        &|it| Ok(it[0].batch_norm_train(Some(&it[1]), Some(&it[2]), 1e-5)?.0),
        &|it| it[0].batch_norm(&it[3], &it[4].abs()?.add(1)?, Some(&it[1]), Some(&it[2]), 1e-5),
        &|it| it[0].group_norm(1, Some(&it[1]), Some(&it[2]), 1e-5),
    ];
    let mut inputs = Vec::from(CHANNELS.map(|channels| vec![3, channels, 5, 7]));
    inputs.extend([vec![1, 21, 67, 59], vec![2, 1100, 3, 3], vec![4, 19, 33], vec![2, 9, 3, 4, 5]]);
    for device in cpus() {
        for (round, x) in inputs.iter().enumerate() {
            let vector = &x[1..2];
            let shapes = [x, vector, vector, vector, vector];
            for (number, (norm, count)) in norms.into_iter().zip([3, 5, 3]).enumerate() {
                let what = format!("norm {number}");
                assert_agrees(&device, float_dtype(round), &what, &shapes[..count], norm);
            }
        }
    }
}

#[test]
fn a_batch_norm_of_rows_agrees_with_that_of_one_image() {
    for device in cpus() {
        for channels in CHANNELS {
            let shapes: [&[usize]; 3] = [&[777, channels], &[channels], &[channels]];
            let norm = |x: &Tensor, it: &[Tensor]| {
                x.batch_norm_train(Some(&it[1]), Some(&it[2]), 1e-5).map(|all| all.0)
            };
            let got = results(&device, DType::F32, &shapes, [false; 2], &|it| norm(&it[0], it));
            let want = results(&device, DType::F64, &shapes, [false; 2], &|it| {
                norm(&it[0].t()?.contiguous()?.unsqueeze(0)?, it)?.squeeze(0)?.t()?.contiguous()
            });
            for (got, want) in got.unwrap().iter().zip(&want.unwrap()) {
                assert_close(&values(got), &values(want), 1e-5, &format!("{channels} channels"));
            }
        }
    }
}

#[test]
fn a_batch_norms_gradient_leaves_one_that_is_still_held_as_it_was() -> Result<()> {
    let device = crate::cpu();
    let random = || channels_last(&Tensor::randn([2, 20, 9, 9], DType::F32, &device)?);
    let x = random()?.require_grad()?;
    let gradient = random()?;
    let before = bits(&gradient);
    x.batch_norm_train(None, None, 1e-5)?.0.backward_with(&gradient)?;
    assert_eq!(bits(&gradient), before);
    Ok(())
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    for device in cpus() {
        device.manual_seed(4);
        let x = Tensor::randn([3, 19, 41, 37], DType::F32, &device)?.add(1e4)?;
        let (_, mean, variance) = channels_last(&x)?.batch_norm_train(None, None, 0.0)?;
        let x = x.to_dtype(DType::F64)?;
        assert_close(&values(&mean), &values(&x.mean_dim([0, 2, 3], false)?), 1e-7, "mean");
        let want = x.var_dim([0, 2, 3], 0, false)?;
        assert_close(&values(&variance), &values(&want), 1e-6, "variance");
    }
    Ok(())
}

#[test]
fn sums_and_means_beside_the_channels_agree_with_row_major() {
    let mut inputs = Vec::from(CHANNELS.map(|channels| [5, channels, 7, 9]));
    inputs.extend([[2, 17, 71, 67], [2, 1030, 9, 5]]);
    for device in cpus() {
        for (round, x) in inputs.iter().enumerate() {
            let folds: [Op; 4] = [
                &|it| it[0].sum_dim([0, 2, 3], false),
                &|it| it[0].mean_dim([2, 3], true),
                &|it| it[0].sum_dim(2, false),
                &|it| it[0].narrow(1, 1, x[1] - 2)?.mean_dim([0, 2, 3], false),
            ];
            for (number, fold) in folds.into_iter().enumerate() {
                assert_agrees(&device, float_dtype(round), &format!("fold {number}"), &[x], fold);
            }
        }
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() -> Result<()> {
    let options = PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]);
    let block: Op = &|it| {
        let (y, ..) = it[0].batch_norm_train(Some(&it[1]), Some(&it[2]), 1e-5)?;
        y.max_pool2d(options)?.avg_pool2d(options)?.add(&it[0].mean_dim([0, 2, 3], true)?)
    };
    let [one, five] = [1, 5].map(|threads| {
        let device = Device::cpu_with(&CpuOptions::default().threads(threads));
        results(&device, DType::F32, &[&[2, 40, 61, 53], &[40], &[40]], [true; 2], block)
    });
    for (one, five) in one?.iter().zip(&five?) {
        assert!(bits(one) == bits(five));
    }
    Ok(())
}

#[test]
fn parts_in_either_layout_are_joined_along_any_dimension() -> Result<()> {
    for device in cpus() {
        for shape in [[2, 3, 4, 5], [2, 21, 43, 41]] {
            let a = Tensor::randn(shape, DType::F32, &device)?;
            for dim in 0..4 {
                let b = a.narrow(dim, 1, shape[dim] - 1)?.neg()?;
                let none = a.narrow(dim, 0, 0)?;
                let got = Tensor::cat(&[&b, &channels_last(&a)?, &none, &a], dim)?;
                let mut start = 0;
                for part in [&b, &a, &a] {
                    let len = part.shape()[dim];
                    assert!(bits(&got.narrow(dim, start, len)?) == bits(part), "{shape:?}, {dim}");
                    start += len;
                }
            }
        }
    }
    Ok(())
}

/// Checks the copy of a tensor of `shape` that is sliced by `steps` and permuted by `order`.
fn assert_copies(
    device: &Device,
    dtype: DType,
    [shape, steps, order]: [&[usize]; 3],
) -> Result<()> {
    let modulus = match dtype.size() {
        1 => 251,
        2 => 32749,
        _ => i64::MAX,
    };
    let all = Vec::from_iter((0..shape.iter().product::<usize>() as i64).map(|it| it % modulus));
    let mut x = Tensor::from_slice(&all, shape, device)?.to_dtype(dtype)?;
    for (dim, &step) in steps.iter().enumerate() {
        x = x.slice_step(dim, 0.., step)?;
    }
    let mut places = vec![0];
    for &dim in order {
        let stride = steps[dim] * shape[dim + 1..].iter().product::<usize>();
        let size = x.shape()[dim];
        places = places.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect();
    }
    let got: Vec<i64> = x.permute(order)?.contiguous()?.to_dtype(DType::I64)?.to_vec()?;
    let is_right = got.into_iter().eq(places.iter().map(|&at| all[at]));
    assert!(is_right, "{dtype}{shape:?} by {steps:?} in the order {order:?}");
    Ok(())
}

#[test]
fn permuted_copies_put_each_element_in_its_place() -> Result<()> {
    let mut random = Rng::with_seed(5);
    for device in cpus() {
        for case in [
            [&[2, 3, 131, 97][..], &[1; 4], &[0, 2, 3, 1]],
            [&[3, 7, 7, 515], &[1; 4], &[0, 3, 1, 2]],
            [&[389, 263], &[1; 2], &[1, 0]],
            [&[75, 131, 3, 3], &[1; 4], &[2, 3, 1, 0]],
            [&[75, 131, 3, 3], &[1, 1, 2, 2], &[2, 3, 0, 1]],
            [&[2, 5, 150, 64], &[1; 4], &[0, 2, 1, 3]],
            [&[3; 8], &[1; 8], &[7, 6, 5, 4, 3, 2, 1, 0]],
        ] {
            assert_copies(&device, DType::I32, case)?;
        }
        for round in 0..100 {
            let rank = random.usize(2..=5);
            let longest = [300, 50, 20, 11][rank - 2];
            let shape = Vec::from_iter((0..rank).map(|_| random.usize(1..=longest)));
            let steps = Vec::from_iter((0..rank).map(|_| 1 + random.usize(..6) / 5));
            let mut order = Vec::from_iter(0..rank);
            random.shuffle(&mut order);
            let dtype = [DType::U8, DType::I16, DType::I32, DType::F32, DType::I64][round % 5];
            assert_copies(&device, dtype, [&shape, &steps, &order])?;
        }
    }
    Ok(())
}

#[test]
fn a_transposition_keeps_every_bit_of_a_nan() -> Result<()> {
    let signalling = Vec::from_iter((1..=40 * 40).map(|it| 0x7f80_0000u32 + it));
    for device in cpus() {
        let x = Tensor::from_slice(&signalling, [40, 40], &device)?.bitcast(DType::F32)?;
        let back = x.t()?.contiguous()?.t()?.contiguous()?;
        assert_eq!(back.bitcast(DType::U32)?.to_vec::<u32>()?, signalling);
    }
    Ok(())
}
