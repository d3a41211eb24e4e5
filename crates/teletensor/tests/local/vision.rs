//! Convolution, pools and norms: the CPU's kernels against the decompositions, at sizes and with
//! geometries that the stored cases lack.

use fastrand::Rng;
use teletensor::{ConvOptions, CpuOptions, DType, Device, ErrorKind, PoolOptions, Result, Tensor};

type Op<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// The CPU with its kernels, and with only the core ops.
fn devices() -> [Device; 2] {
    let backend = || CpuOptions::default().threads(2).build();
    [
        Device::from_backend("kernels", backend()),
        Device::from_backend("core", backend().core_only()),
    ]
}

/// The output of `op` on random inputs of these shapes, and each one's gradient.
fn results(device: &Device, dtype: DType, shapes: &[&[usize]], op: Op) -> Result<Vec<Tensor>> {
    device.manual_seed(1);
    let random = |shape: &[usize]| Tensor::randn(shape, DType::F32, device)?.to_dtype(dtype);
    let inputs = shapes.iter().map(|shape| random(shape)?.require_grad());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let y = op(&inputs)?;
    y.backward_with(&random(y.shape())?)?;
    Ok([y].into_iter().chain(inputs.iter().map(|input| input.grad().unwrap())).collect())
}

/// Compares the kernels in `f32` with the decompositions in `f64`. False if both refuse the op.
#[track_caller]
fn agree([kernels, core]: &[Device; 2], what: &str, shapes: &[&[usize]], op: Op) -> bool {
    let got = results(kernels, DType::F32, shapes, op);
    let want = results(core, DType::F64, shapes, op);
    assert_eq!(got.is_ok(), want.is_ok(), "{what} of {shapes:?}: {got:?}, {want:?}");
    let (Ok(got), Ok(want)) = (got, want) else { return false };
    for (place, (got, want)) in got.iter().zip(&want).enumerate() {
        assert_eq!(got.shape(), want.shape(), "{what} of {shapes:?}, result {place}");
        let got: Vec<f32> = got.to_vec().unwrap();
        let want: Vec<f64> = want.to_vec().unwrap();
        let bound = 1e-5 * want.iter().fold(1.0, |largest, it| it.abs().max(largest));
        let close = got.iter().zip(&want).all(|(a, b)| (f64::from(*a) - b).abs() <= bound);
        assert!(close, "{what} of {shapes:?}, result {place}");
    }
    true
}

#[test]
fn convolutions_of_any_geometry_agree() {
    let devices = devices();
    let mut random = Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..200 {
        let mut pair = |low: usize, high: usize| [(); 2].map(|()| random.usize(low..=high));
        let [batch, groups] = pair(1, 3);
        let [channels, filters] = pair(0, 6);
        let [height, width] = pair(0, 9);
        let [rows, columns] = pair(1, 4);
        let options = ConvOptions::default().groups(groups).stride(pair(1, 3));
        let options = options.padding(pair(0, 3)).dilation(pair(1, 3));
        let extra = pair(0, 1);
        let what = format!("{options:?}, {extra:?}");
        let x = [batch, groups * channels, height, width];
        let bias = [groups * filters];
        let weight = [groups * filters, channels, rows, columns];
        accepted += usize::from(agree(&devices, &what, &[&x, &weight, &bias], &|it| {
            it[0].conv2d(&it[1], Some(&it[2]), options)
        }));
        let weight = [groups * channels, filters, rows, columns];
        accepted += usize::from(agree(&devices, &what, &[&x, &weight, &bias], &|it| {
            it[0].conv_transpose2d(&it[1], Some(&it[2]), options, extra)
        }));
    }
    assert!(accepted > 200, "{accepted}");
}

#[test]
fn convolutions_of_several_blocks_agree() {
    let devices = devices();
    for (x, weight, groups) in [
        // Many places, many channels and filters, many taps, and more taps than `f32` adds well.
        ([5, 4, 23, 19], [6, 2, 3, 3], 2),
        ([2, 50, 4, 5], [135, 50, 3, 3], 1),
        ([1, 2, 33, 34], [3, 2, 20, 21], 1),
        ([1, 1, 65, 65], [2, 1, 65, 64], 1),
    ] {
        let options = ConvOptions::default().padding([1, 2]).groups(groups);
        assert!(agree(&devices, "conv2d", &[&x, &weight], &|it| {
            it[0].conv2d(&it[1], None, options)
        }));
    }
}

#[test]
fn pools_of_any_geometry_agree() {
    let devices = devices();
    let mut random = Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..150 {
        let mut pair = |low: usize, high: usize| [(); 2].map(|()| random.usize(low..=high));
        let [height, width] = pair(1, 11);
        let [ceil_mode, count_include_pad] = pair(0, 1).map(|it| it == 1);
        let options = PoolOptions::new(pair(2, 5)).stride(pair(1, 4)).padding(pair(0, 1));
        let options = options.ceil_mode(ceil_mode).count_include_pad(count_include_pad);
        let dilated = options.dilation(pair(1, 3));
        let size = pair(0, 12);
        let what = format!("{dilated:?}, {size:?}");
        let pools: [Op; 4] = [
            &|it| it[0].max_pool2d(dilated),
            &|it| it[0].avg_pool2d(options),
            &|it| Ok(it[0].adaptive_max_pool2d_with_indices(size)?.0),
            &|it| it[0].adaptive_avg_pool2d(size),
        ];
        for pool in pools {
            accepted += usize::from(agree(&devices, &what, &[&[2, height, width]], pool));
        }
    }
    assert!(accepted > 400, "{accepted}");

    let options = PoolOptions::new([2, 3]).stride([1, 2]);
    let wide = [5, 7, 2100];
    assert!(agree(&devices, "max_pool2d", &[&wide], &|it| it[0].max_pool2d(options)));
    assert!(agree(&devices, "avg_pool2d", &[&wide], &|it| it[0].avg_pool2d(options)));
}

#[test]
fn norms_of_many_rows_and_of_long_ones_agree() {
    let devices = devices();
    for x in [[700, 6, 9], [3, 6, 5000], [2000, 30, 1]] {
        let shapes: [&[usize]; 3] = [&x, &x[1..2], &x[1..2]];
        assert!(agree(&devices, "group_norm", &shapes, &|it| {
            it[0].group_norm(3, Some(&it[1]), Some(&it[2]), 1e-5)
        }));
        assert!(agree(&devices, "batch_norm_train", &shapes, &|it| {
            Ok(it[0].batch_norm_train(Some(&it[1]), Some(&it[2]), 1e-5)?.0)
        }));
    }
    for x in [[2000, 37], [2, 270_000]] {
        assert!(agree(&devices, "layer_norm", &[&x, &x[1..], &x[1..]], &|it| {
            it[0].layer_norm(&it[1], Some(&it[2]), 1e-5)
        }));
    }
}

#[test]
fn sums_of_millions_of_terms_keep_their_digits() -> Result<()> {
    const TERMS: usize = 4_000_000;
    let [device, _] = devices();
    let full =
        |value: f64, shape: &[usize]| Tensor::full([], value, DType::F32, &device)?.expand(shape);
    let leaf = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device)?.require_grad();
    // One running sum in `f32` would be off by several percent.
    let assert_close = |got: &Tensor, want: f64| {
        let got = f64::from(got.reshape(-1).unwrap().to_vec::<f32>().unwrap()[0]);
        assert!((got / want - 1.0).abs() < 1e-5, "{got} is not {want}");
    };
    let total = 0.1 * TERMS as f64;
    let x = full(0.1, &[4, 1, 1000, 1000])?;

    let weight = leaf(&[1, 1, 1, 1])?;
    x.conv2d(&weight, None, ConvOptions::default())?.sum()?.backward()?;
    assert_close(&weight.grad().unwrap(), total);

    let bias = leaf(&[1])?;
    let (y, mean, _) = x.batch_norm_train(None, Some(&bias), 1e-5)?;
    y.backward_with(&x)?;
    assert_close(&mean, 0.1);
    assert_close(&bias.take_grad().unwrap(), total);
    x.group_norm(1, None, Some(&bias), 1e-5)?.backward_with(&x)?;
    assert_close(&bias.take_grad().unwrap(), total);

    let bias = leaf(&[16])?;
    let rows = full(0.1, &[TERMS / 16, 16])?;
    rows.layer_norm(&full(1.0, &[16])?, Some(&bias), 1e-5)?.backward_with(&rows)?;
    assert_close(&bias.grad().unwrap(), total / 16.0);
    Ok(())
}

#[test]
fn a_wide_padding_takes_no_memory() -> Result<()> {
    const WIDE: usize = 1 << 24;
    for device in devices() {
        let x = Tensor::full([1, 1, 1, 1], 3, DType::F32, &device)?.require_grad()?;
        let options = ConvOptions::default().padding([WIDE; 2]).stride([WIDE; 2]);
        let y = x.conv2d(&x, None, options)?;
        assert_eq!(y.to_vec::<f32>()?, [0., 0., 0., 0., 9., 0., 0., 0., 0.]);
        let pooled = x.max_pool2d(PoolOptions::new([WIDE; 2]).padding([WIDE / 2; 2]))?;
        (y.sum()? + pooled.sum()?)?.backward()?;
        assert_eq!(x.grad().unwrap().to_vec::<f32>()?, [7.]);
    }
    Ok(())
}

#[test]
fn misuse_names_the_method_and_the_cause() {
    let [device, _] = devices();
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device).unwrap();
    let (row, image, volume) = (ones(&[1, 2, 4]), ones(&[1, 2, 4, 4]), ones(&[2, 2, 2, 4, 4]));
    let half = volume.to_dtype(DType::F16).unwrap();
    let filters = ones(&[2, 1, 3]);
    let plain = ConvOptions::default();
    let transposed = |options, extra| row.conv_transpose1d(&filters, None, options, [extra]);
    let cases = [
        (image.conv3d(&volume, None, plain), "conv3d(f32[1, 2, 4, 4]): it and the weight"),
        (
            volume.conv3d(&volume, None, plain.groups(2)),
            "it has 2 channels, and the weight takes 2",
        ),
        (volume.conv3d(&volume, None, plain.dilation([2, 1, 1])), "conv3d: the window spans 3"),
        (volume.conv3d(&volume, None, plain.stride([0, 1, 1])), "stride 0"),
        (half.conv_transpose3d(&volume, None, plain, [0; 3]), "dtypes f16 and f32 differ"),
        (volume.conv_transpose3d(&volume, Some(&ones(&[1])), plain, [0; 3]), "bias must be [2]"),
        (transposed(ConvOptions::default(), 1), "output padding 1 must be below stride 1"),
        (transposed(ConvOptions::default().padding([3]), 0), "padding 3 leaves nothing"),
        (transposed(ConvOptions::default().stride([0]), 0), "stride 0"),
        (transposed(ConvOptions::default().stride([usize::MAX]), 0), "past the limit"),
        (row.im2col([3, 3], ConvOptions::default()), "im2col(f32[1, 2, 4]): the window spans 3"),
        (row.col2im([3, 3], [2, 2], ConvOptions::default()), "it is not [..., channels * 4, 4]"),
        (row.avg_pool1d(PoolOptions::new([2]).dilation([2])), "an average has no dilation"),
        (ones(&[4, 4]).max_pool3d(PoolOptions::new([1; 3])), "its rank must be at least 3"),
        (image.group_norm(3, None, None, 0.0), "3 groups do not divide 2 channels"),
        (ones(&[4]).instance_norm(None, None, 0.0), "it is not [batch, channels, ...]"),
        (image.batch_norm(&row, &row, None, None, 0.0), "must be [2]"),
        (ones(&[1, 2]).batch_norm_train(None, None, 0.0).map(|it| it.0), "several values"),
    ];
    for (result, words) in cases {
        let error = result.unwrap_err();
        let is_named = error.to_string().contains(words);
        assert!(error.kind() == ErrorKind::InvalidUse && is_named, "{words}: {error:?}");
    }
    device.sync().unwrap();
}
