use serde_json::Value;
use teletensor::{DType, Result, Tensor};

use crate::cpu;

fn values(tensor: Result<Tensor>) -> Vec<f32> {
    tensor.unwrap().to_dtype(DType::F32).unwrap().to_vec().unwrap()
}

#[test]
fn tensors_print_as_numpy_prints_them() {
    let device = cpu();
    for case in
        serde_json::from_str::<Vec<Value>>(include_str!("../fixtures/printed.json")).unwrap()
    {
        let text = |key: &str| case[key].as_str().unwrap();
        let numbers: Vec<f64> =
            text("values").split_whitespace().map(|word| word.parse().unwrap()).collect();
        let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
        let tensor = Tensor::from_vec(numbers, shape, &device)
            .unwrap()
            .to_dtype(text("dtype").parse().unwrap())
            .unwrap();
        assert_eq!(tensor.to_string(), text("printed"), "{tensor:?}");
    }
    let thirds = Tensor::from_vec(vec![1.0 / 3.0, 2.5], [2], &device).unwrap();
    assert_eq!(format!("{thirds:.3}"), "[0.333 2.5  ]");
}

#[test]
fn operators_take_tensors_results_and_numbers_on_either_side() {
    let x = Tensor::from_vec(vec![1f32, 2.], [2], &cpu()).unwrap();
    assert_eq!(values(&x * &x + &x), [2., 6.]);
    assert_eq!(values(&x - 2.0 / &x), [-1., 1.]);
    assert_eq!(values(10 - x.clone()), [9., 8.]);
    assert_eq!(values(x.clone() % 2 + (-x).unwrap()), [0., -2.]);
}

#[test]
fn composite_ops_give_the_values_worked_out_by_hand() {
    let device = cpu();
    let x = Tensor::arange(0, 6, 1, DType::F32, &device).unwrap().reshape([2, 3]).unwrap();
    assert_eq!(values(x.flip(-1)), [2., 1., 0., 5., 4., 3.]);
    assert_eq!(values(x.select(1, -1)), [2., 5.]);
    assert_eq!(values(x.clamp(1, 4.5)), [1., 1., 2., 3., 4., 4.5]);
    assert_eq!(values(x.masked_fill(&x.gt(3).unwrap(), -1)), [0., 1., 2., 3., -1., -1.]);
    assert_eq!(values(x.var_dim(0, 1, false)), [4.5; 3]);
    assert_eq!(values(x.div(&x).unwrap().isnan()), [1., 0., 0., 0., 0., 0.]);
    assert_eq!(values(x.split(&[1, 2], 1).map(|mut parts| parts.remove(1))), [1., 2., 4., 5.]);
    assert_eq!(values(x.sort(1, true).map(|(_, order)| order)), [2., 1., 0., 2., 1., 0.]);
    let stacked = Tensor::stack(&[&x, &x], -1).unwrap();
    assert_eq!(
        (stacked.shape(), stacked.flatten(1, -1).unwrap().shape()),
        (&[2, 3, 2][..], &[2, 6][..])
    );
    let many: Vec<_> =
        (0..700).map(|i| Tensor::full([1], i, DType::I32, &device).unwrap()).collect();
    assert_eq!(
        Tensor::cat(&many, 0).unwrap().to_vec::<i32>().unwrap(),
        (0..700).collect::<Vec<_>>()
    );
}

#[test]
fn an_update_in_place_is_never_seen_through_a_clone_a_view_or_an_earlier_read() {
    let device = cpu();
    let one = Tensor::ones([1], DType::F32, &device).unwrap();
    let mut x = Tensor::zeros([4], DType::F32, &device).unwrap();
    let clone = x.clone();
    x.slice_assign_([0], &one).unwrap();
    let (view, read) = (x.narrow(0, 0, 2).unwrap(), x.to_vec_async::<f32>());
    x.slice_assign_([1], &one).unwrap();
    assert_eq!(device.stats().unwrap().copies, 2);
    x.slice_assign_([2], &one).unwrap();
    x.mul_(3).unwrap();
    assert_eq!(device.stats().unwrap().copies, 2);
    assert_eq!(
        [values(Ok(clone)), values(Ok(view)), read.wait().unwrap()],
        [&[0.; 4][..], &[1., 0.], &[1., 0., 0., 0.]]
    );
    assert_eq!(values(Ok(x)), [3., 3., 3., 0.]);
}

#[test]
fn a_chain_of_ops_reuses_one_buffer() {
    let device =
        teletensor::Device::cpu_with(&teletensor::CpuOptions::default().memory_limit(5000));
    let mut x = Tensor::zeros([1000], DType::F32, &device).unwrap();
    for _ in 0..5000 {
        x.add_(1).unwrap();
    }
    assert_eq!(x.to_vec::<f32>().unwrap(), [5000.0; 1000]);
}

#[test]
fn random_numbers_follow_the_seed_and_their_distribution() {
    let device = cpu();
    let draw = || Tensor::randn([100_000], DType::F32, &device).unwrap();
    device.manual_seed(7);
    let (first, second) = (draw(), draw());
    device.manual_seed(7);
    assert_eq!(values(Ok(draw())), values(Ok(first.clone())));
    let mean = |x: Result<Tensor>| x.unwrap().mean().unwrap().item::<f32>().unwrap();
    assert!(mean(first.add(0)).abs() < 0.01 && (mean(first.square()) - 1.0).abs() < 0.02);
    assert!(mean(first.mul(&second)).abs() < 0.01);
}

#[test]
fn a_tensor_moves_whole_between_devices_with_its_poison() {
    let (here, there) = (cpu(), cpu());
    let x = Tensor::arange(0, 6_000_000, 1, DType::I32, &here)
        .unwrap()
        .reshape([2000, 3000])
        .unwrap()
        .t()
        .unwrap();
    let moved = x.to_device(&there).unwrap();
    assert_eq!((moved.device(), moved.shape()), (there.clone(), x.shape()));
    assert!(moved.to_vec::<i32>().unwrap() == x.to_vec::<i32>().unwrap());
    assert_eq!(
        x.narrow(0, 0, 0).unwrap().to_device(&there).unwrap().to_vec::<i32>().unwrap(),
        [0; 0]
    );
    let poisoned =
        x.floor_divide(0).unwrap().to_device(&there).and_then(|moved| moved.to_vec::<i32>());
    assert!(poisoned.unwrap_err().to_string().contains("division by zero"));
}
