//! The GPU backend.

use teletensor::{
    DType, Device, DeviceType, ErrorKind, GpuAdapter, GpuOptions, RemoteHost, RemoteServer, Result,
    Tensor, bf16,
};
use tensor_testkit::{conformance, has_gpu};

use crate::{assert_fails, cpu, gpu};

fn values(x: Result<Tensor>) -> Result<Vec<f32>> {
    x?.to_dtype(DType::F32)?.to_vec()
}

#[test]
fn the_gpu_passes_the_conformance_suite() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    // So only cases of `f64` may be left out.
    let mut dtypes = DType::ALL.iter().filter(|&&dtype| dtype != DType::F64);
    assert!(dtypes.all(|&dtype| device.supports(dtype) == Ok(true)));
    assert_eq!(conformance::run(&device).unwrap(), conformance::count(&device).unwrap());
}

#[test]
fn a_chain_is_not_simplified_as_if_floats_were_real_numbers() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    let chains: [fn(&Tensor, &Tensor) -> Result<Tensor>; 5] = [
        |x, _| x.sub(x),
        |x, _| x.div(x),
        |x, _| x.add(&x.neg()?),
        |x, y| x.add(y)?.sub(y),
        |x, y| x.mul(y).and_then(|product| product.sub(&product)),
    ];
    for (number, chain) in chains.iter().enumerate() {
        let [got, want] = [&device, &cpu()].map(|device| {
            let x = Tensor::from_vec(vec![f32::NAN, f32::INFINITY, 0.0, 1.0], [4], device)?;
            let y = Tensor::from_vec(vec![1e9f32; 4], [4], device)?;
            values(chain(&x, &y)).map(|all| format!("{all:?}"))
        });
        assert_eq!(got?, want?, "chain {number}");
    }
    Ok(())
}

#[test]
fn every_name_of_a_gpu_resolves_or_says_how_many_there_are() {
    if !has_gpu() {
        return assert_fails(Device::wgpu(0), ErrorKind::Unsupported, "no GPU adapter");
    }
    let (first, count) = (Device::wgpu(0).unwrap(), GpuAdapter::all().len());
    for name in ["wgpu:0", "wgpu", "0"] {
        assert_eq!(name.parse::<Device>().unwrap(), first);
    }
    assert_eq!(Device::enumerate(DeviceType::Wgpu)[0], first);
    assert_fails(Device::wgpu(count), ErrorKind::InvalidUse, &format!("this machine has {count}"));
    let nvidia = GpuAdapter::all().iter().position(|adapter| adapter.cuda_index() == Some(0));
    assert_eq!("cuda:0".parse::<Device>().ok(), nvidia.map(|index| Device::wgpu(index).unwrap()));
}

#[test]
fn a_chain_of_element_wise_ops_is_one_launch_in_its_own_buffer() {
    // There is no room for a second tensor.
    let Some(device) = gpu(GpuOptions::default().memory_limit(5000)) else { return };
    let mut x = Tensor::from_vec(vec![3f32; 1000], [1000], &device).unwrap();
    for _ in 0..10 {
        x = x.neg().and_then(|x| x.abs()?.mul(2)?.sub(2)).unwrap();
    }
    assert_eq!(x.to_vec::<f32>().unwrap(), [1026.0; 1000]);
    assert_eq!(device.stats().unwrap().kernel_launches, 1);
    assert_fails(
        values(x.exp()),
        ErrorKind::OutOfMemory,
        "3.91 KiB are needed, and 1000 B of the device's 4.88 KiB",
    );
    assert_fails(device.sync(), ErrorKind::OutOfMemory, "3.91 KiB");
    drop(x);
    assert_eq!((device.sync(), device.memory().unwrap().used), (Ok(()), 0));
}

#[test]
fn new_sizes_and_scalars_compile_nothing_new() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    let step = |len: usize| {
        let x = Tensor::from_vec(vec![1f32; 4 * len], [len, 4], &device).unwrap();
        let got = values(x.mul(len).unwrap().sum_dim(0, false).unwrap().add(len));
        assert_eq!(got.unwrap(), [(len * len + len) as f32; 4]);
        device.stats().unwrap().kernel_compilations
    };
    // A long sum takes more launches, and the threads of a large chain take four elements each.
    let first = [2, 300, 1024, 5000].map(step)[3];
    assert!(first > 0 && (3..2000).step_by(7).all(|len| step(len) == first));
}

#[test]
fn a_weight_past_the_buffer_limit_is_uploaded_read_looked_up_and_multiplied() {
    let Some(device) = gpu(GpuOptions::default().buffer_limit(40_000)) else { return };
    for (rows, columns) in [(2001, 36), (2003, 35)] {
        let table: Vec<_> =
            (0..rows * columns).map(|i| bf16::from_f32((i * 7 % 23) as f32)).collect();
        let results = |device: &Device| -> Result<_> {
            let weight = Tensor::from_slice(&table, [rows, columns], device)?;
            let mut bytes = Vec::new();
            weight.to_writer(&mut bytes)?;
            assert!(weight.to_vec::<bf16>()? == table);
            let counting = |rows, len: usize| {
                Tensor::arange(0, rows * len, 1, DType::F32, device)?
                    .remainder(5)?
                    .reshape([rows, len])
            };
            let ids = Tensor::from_vec(vec![2000, 0, 555, 556, 1111, 1112], [2, 3], device)?;
            Ok((
                bytes,
                [
                    values(weight.index_select(0, &ids))?,
                    values(counting(1, columns)?.matmul(&weight.t()?)?.add(&counting(1, rows)?))?,
                    values(counting(4, rows)?.matmul(&weight)?.add(&counting(1, columns)?))?,
                ],
            ))
        };
        assert!(results(&device).unwrap() == results(&cpu()).unwrap());

        let weight = Tensor::from_slice(&table, [rows, columns], &device).unwrap();
        for refused in
            [weight.exp(), weight.sum(), weight.softmax(1), weight.t().unwrap().contiguous()]
        {
            assert_fails(
                refused.unwrap().to_vec::<bf16>(),
                ErrorKind::Unsupported,
                "past this adapter's buffer limit",
            );
        }
        let mut filled = Tensor::zeros([rows, columns], DType::BF16, &device).unwrap();
        for (start, slab) in (0..).step_by(500).zip(table.chunks(500 * columns)) {
            filled
                .slice_assign_(
                    [start, 0],
                    &Tensor::from_slice(slab, [slab.len() / columns, columns], &device).unwrap(),
                )
                .unwrap();
        }
        assert!(filled.to_vec::<bf16>().unwrap() == table);
        let outside = Tensor::from_vec(vec![rows as i32], [1], &device).unwrap();
        assert_fails(
            values(weight.index_select(0, &outside)),
            ErrorKind::InvalidUse,
            "out of range",
        );
    }
}

#[test]
fn a_bad_index_poisons_only_what_depends_on_it_and_names_itself() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    let x = Tensor::from_vec(vec![1f32, 2., 3.], [3], &device).unwrap();
    let index = |values: [i64; 3]| Tensor::from_slice(&values, [3], &device).unwrap();
    let good = x.gather(0, &index([2, 1, 0])).unwrap();
    let bad = x.scatter_add(0, &index([0, 1 << 32, 1]), &x).unwrap();
    let (mixed, later) = (good.add(&bad).unwrap(), x.gather(0, &index([0, -5, 1])).unwrap());
    assert_eq!(good.to_vec::<f32>().unwrap(), [3., 2., 1.]);
    let cause = "scatter_add: index 4294967296 is out of range for dimension 0, of size 3";
    for poisoned in [mixed.clone(), mixed.add(&later).unwrap(), mixed.to_device(&cpu()).unwrap()] {
        assert_eq!(poisoned.to_vec::<f32>().unwrap_err().to_string(), cause);
    }
    assert_fails(later.to_vec::<f32>(), ErrorKind::InvalidUse, "index -5");
    assert_fails(device.sync(), ErrorKind::InvalidUse, cause);
    assert_eq!(values(x.gather(0, &index([0, 0, 0]))).unwrap(), [1.; 3]);
    device.sync().unwrap();
}

#[test]
fn a_lost_device_says_so_and_the_other_devices_of_its_server_go_on() {
    if !has_gpu() {
        return;
    }
    let (backend, lose) = GpuOptions::default().build_losable(0).unwrap();
    let hosted =
        [Device::from_backend("wgpu:0", backend), cpu(), gpu(GpuOptions::default()).unwrap()];
    let server = RemoteServer::new(hosted).with_websocket("127.0.0.1:0").start().unwrap();
    let devices = RemoteHost::websocket(&server.device_strings()[0]).devices().unwrap();
    let tensors: Vec<_> =
        devices.iter().map(|device| Tensor::from_vec(vec![1f32], [1], device).unwrap()).collect();
    devices.iter().for_each(|device| device.sync().unwrap());
    lose();
    assert_fails(tensors[0].to_vec::<f32>(), ErrorKind::SessionLost, "was lost");
    assert_fails(
        values(Tensor::ones([1], DType::F32, &devices[0])),
        ErrorKind::SessionLost,
        "was lost",
    );
    tensors[1..].iter().for_each(|x| assert_eq!(values(x.add(1)).unwrap(), [2.]));
}

#[test]
fn functions_keep_their_precision_far_from_zero() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    type Pair = (fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);
    let pairs: [Pair; 6] = [
        (Tensor::sin, f64::sin),
        (Tensor::cos, f64::cos),
        (Tensor::exp, f64::exp),
        (Tensor::log, f64::ln),
        (Tensor::log1p, f64::ln_1p),
        (Tensor::tanh, f64::tanh),
    ];
    let inputs: Vec<f32> =
        (0..=u32::MAX).step_by(40_009).map(f32::from_bits).filter(|x| !x.is_subnormal()).collect();
    let x = Tensor::from_slice(&inputs, [inputs.len()], &device).unwrap();
    for (number, (function, exact)) in pairs.into_iter().enumerate() {
        for (input, got) in inputs.iter().zip(values(function(&x)).unwrap()) {
            let want = exact(f64::from(*input)) as f32;
            let close = want.is_finite()
                && (got - want).abs() <= 1e-6 * want.abs() + if number < 2 { 1e-10 } else { 2e-38 };
            assert!(
                close || got == want || (got.is_nan() && want.is_nan()),
                "function {number} of {input:e} is {got:e}, not {want:e}"
            );
        }
    }
}
