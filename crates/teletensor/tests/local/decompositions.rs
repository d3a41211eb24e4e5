//! What a device does with an op for which it has no kernel.

use teletensor::backend::{Capabilities, DTypeSet, DeviceInfo};
use teletensor::{DType, DeviceKind, ErrorKind, GpuOptions, Result, Tensor};
use tensor_testkit::Recorder;

use crate::{assert_fails, core_only, cpu, gpu};

/// The conformance suite's bound is absolute below 1, and would not see these lose their digits.
#[test]
fn functions_keep_their_digits_near_zero_and_do_not_overflow_early() {
    type Pair = (fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64, f32);
    let functions: [Pair; 8] = [
        (Tensor::expm1, f64::exp_m1, 88.5),
        (Tensor::tan, f64::tan, 1.5),
        (Tensor::asin, f64::asin, 0.99999),
        (Tensor::atan, f64::atan, 1e30),
        (Tensor::sinh, f64::sinh, -89.0),
        (Tensor::cosh, f64::cosh, 89.0),
        (Tensor::asinh, f64::asinh, -3e38),
        (Tensor::atanh, f64::atanh, 0.99999),
    ];
    for device in [cpu(), core_only()].into_iter().chain(gpu(GpuOptions::default())) {
        for (place, (ours, exact, far)) in functions.into_iter().enumerate() {
            let values = [1e-20, -1e-7, 3e-5, -1e-3, 0.02, far];
            let got = ours(&Tensor::from_slice(&values, [6], &device).unwrap()).unwrap();
            for (got, x) in got.to_vec::<f32>().unwrap().into_iter().zip(values) {
                let error = (f64::from(got) / exact(x.into()) - 1.0).abs();
                assert!(error < 2e-6, "function {place} of {x} on {device} is {got}");
            }
        }
    }
}

#[test]
fn a_backend_with_less_than_the_core_runs_what_follows_from_that_and_refuses_the_rest() {
    let only_f32 = DTypeSet::of(&[DType::F32]);
    let capabilities = Capabilities::new(only_f32, |op| match &*op.to_string() {
        "full" | "add" => only_f32,
        _ => DTypeSet::NONE,
    });
    let info = DeviceInfo::new("hollow", DeviceKind::Other, capabilities);
    let device = Recorder::default().device(info);
    let x = Tensor::ones([3], DType::F32, &device).unwrap();
    x.add(2).unwrap();
    device.sync().unwrap();

    for (result, message) in [
        (x.exp(), "exp on f32 is not supported by hollow"),
        (x.softmax(0), "softmax: max on f32 is not supported by hollow"),
        (x.argmax(0, false), "argmax on i64 is not supported by hollow"),
        (Tensor::ones([1], DType::F64, &device), "full on f64 is not supported by hollow"),
        (Tensor::from_vec(vec![1u8], [1], &device), "upload on u8 is not supported by hollow"),
    ] {
        assert_fails(result, ErrorKind::Unsupported, message);
    }
}

#[test]
fn a_strided_view_that_has_been_used_forces_no_copy_of_its_storage() {
    for device in [cpu()].into_iter().chain(gpu(GpuOptions::default())) {
        let mut storage = Tensor::from_vec(vec![0f32, 1., 2., 3., 4., 5.], [6], &device).unwrap();
        for _ in 0..2 {
            let doubled = storage.as_strided([2], [3], 1).unwrap().mul(2).unwrap();
            storage.as_strided_assign_([3], 1, &doubled).unwrap();
        }
        assert_eq!(storage.to_vec::<f32>().unwrap(), [0., 4., 2., 3., 16., 5.]);
        assert_eq!(device.stats().unwrap().copies, 0, "{device}");
    }
}
