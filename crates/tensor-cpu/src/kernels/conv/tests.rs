//! Each kernel on each instruction set, against the sums that define a convolution.

use tensor_compute::MemoryBudget;

use super::*;
use crate::simd::Isa;

#[derive(Debug)]
struct Case {
    x: [usize; 4],
    weight: [usize; 4],
    params: ConvParams,
}

impl Case {
    fn new(x: [usize; 4], [filters, height, width]: [usize; 3], rest: [usize; 4]) -> Self {
        let [stride, padding, dilation, groups] = rest;
        let [stride, padding, dilation] = [stride, padding, dilation].map(|it| [it; 2]);
        let params =
            ConvParams { stride, padding, dilation, groups, precision: Precision::Highest };
        Self { x, weight: [filters, x[1] / groups, height, width], params }
    }

    fn y(&self) -> [usize; 4] {
        let size =
            self.params.output_size([self.x[2], self.x[3]], [self.weight[2], self.weight[3]]);
        let [height, width] = size.unwrap();
        [self.x[0], self.weight[0], height, width]
    }

    /// From the input, the weight and the output's gradient: the input's gradient, the weight's, and
    /// the output.
    fn exact(&self, [x, weight, given]: &[Vec<f32>; 3]) -> [Vec<f64>; 3] {
        let [mut of_x, mut of_weight, mut y] = [x, weight, given].map(|it| vec![0.0; it.len()]);
        let ([_, filters, height, width], [_, channels, down, across]) = (self.y(), self.weight);
        let axes = Axis::of(&self.params, &self.x, &self.weight, &self.y());
        for out in 0..y.len() {
            let (image, filter) =
                (out / (width * height * filters), out / (width * height) % filters);
            let first = image * self.x[1] + filter / (filters / self.params.groups) * channels;
            for tap in 0..down * across {
                let row = axes[0].pixel(out / width % height, tap / across);
                let Some((row, column)) = row.zip(axes[1].pixel(out % width, tap % across)) else {
                    continue;
                };
                for channel in 0..channels {
                    let pixel = ((first + channel) * self.x[2] + row) * self.x[3] + column;
                    let at = (filter * channels + channel) * down * across + tap;
                    y[out] += f64::from(x[pixel]) * f64::from(weight[at]);
                    of_x[pixel] += f64::from(given[out]) * f64::from(weight[at]);
                    of_weight[at] += f64::from(given[out]) * f64::from(x[pixel]);
                }
            }
        }
        [of_x, of_weight, y]
    }

    /// The same from the kernels.
    fn computed(&self, cx: &Context, values: &[Vec<f32>; 3]) -> [Vec<f32>; 3] {
        let dims = [self.x, self.weight, self.y()];
        let [x, weight, given] = [0, 1, 2].map(|i| tensor(cx, &values[i], &dims[i]));
        let (params, none) = (&self.params, Epilogue::NONE);
        let found = [
            conv_transpose2d::<f32>(cx, [&given, &weight], None, params, &x.meta(), none),
            weight_grad::<f32>(cx, &x, &given, params, &weight.meta()),
            conv2d::<f32>(cx, [&x, &weight], None, params, &given.meta(), none),
        ];
        found.map(|it| copy::contiguous(cx, &it.unwrap()).unwrap().elements().to_vec())
    }

    fn values(&self, mut value: impl FnMut() -> f32) -> [Vec<f32>; 3] {
        [self.x, self.weight, self.y()]
            .map(|dims| Vec::from_iter((0..dims.iter().product()).map(|_| value())))
    }
}

fn tensor(cx: &Context, values: &[f32], dims: &[usize]) -> CpuTensor {
    let mut buffer = cx.buffer(values.len(), DType::F32).unwrap();
    buffer.as_mut().copy_from_slice(values);
    CpuTensor::new(buffer, dims, DType::F32)
}

fn contexts() -> impl Iterator<Item = Context> {
    Isa::available().map(|isa| Context::for_tests(isa, &MemoryBudget::new(u64::MAX)))
}

/// Large enough for Winograd's algorithm in all three directions, with odd sides.
fn winograd_case() -> Case {
    Case::new([3, 97, 15, 13], [99, 3, 3], [1, 1, 1, 1])
}

#[test]
fn small_integers_give_exact_results_in_every_kernel() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cases = vec![
        winograd_case(),
        Case::new([2, 33, 12, 16], [40, 3, 3], [1, 0, 1, 1]),
        Case::new([1, 140, 13, 14], [33, 3, 3], [1, 2, 1, 1]),
        Case::new([2, 3, 20, 21], [70, 7, 7], [2, 3, 1, 1]),
        Case::new([2, 100, 9, 8], [130, 1, 1], [1, 0, 1, 1]),
        Case::new([2, 100, 13, 12], [66, 3, 3], [2, 1, 1, 1]),
        Case::new([2, 115, 9, 11], [115, 3, 3], [1, 1, 1, 115]),
        Case::new([1, 24, 14, 3], [24, 5, 3], [2, 2, 1, 24]),
        Case::new([1, 500, 3, 4], [3, 3, 3], [1, 1, 1, 1]),
        Case::new([2, 3, 5, 50], [3, 3, 5], [1, 2, 2, 3]),
        Case::new([1, 1, 4, 300], [1, 3, 3], [1, 1, 1, 1]),
        Case::new([3, 1, 128, 128], [2, 5, 5], [1, 2, 1, 1]),
        Case::new([3, 20, 4, 4], [30, 4, 4], [1, 0, 1, 1]),
    ];
    while cases.len() < 120 {
        let groups = random.usize(1..4);
        let [channels, filters] = [1, 1].map(|_| groups * [1, 1, 2, 9, 17][random.usize(..5)]);
        let x = [random.usize(1..3), channels, random.usize(1..10), random.usize(1..10)];
        let mut case =
            Case::new(x, [filters, random.usize(1..5), random.usize(1..5)], [1, 0, 1, groups]);
        let ConvParams { stride, padding, dilation, .. } = &mut case.params;
        for (pair, range) in [(stride, 1..5), (padding, 0..5), (dilation, 1..4)] {
            *pair = [random.usize(range.clone()), random.usize(range)];
        }
        if case.params.output_size([x[2], x[3]], [case.weight[2], case.weight[3]]).is_ok() {
            cases.push(case);
        }
    }
    for case in cases {
        let values = case.values(|| random.i8(-4..5).into());
        let want = case.exact(&values).map(|it| Vec::from_iter(it.into_iter().map(|it| it as f32)));
        for cx in contexts() {
            for (which, got) in case.computed(&cx, &values).into_iter().enumerate() {
                assert!(got == want[which], "result {which} of {case:?} on {}", cx.isa.name());
            }
        }
    }
}

#[test]
fn winograd_keeps_to_the_conformance_suites_tolerance() {
    let (case, mut random) = (winograd_case(), fastrand::Rng::with_seed(2));
    let values = case.values(|| random.f32() - 0.5);
    let exact = case.exact(&values);
    for cx in contexts() {
        for (got, want) in case.computed(&cx, &values).into_iter().zip(&exact) {
            let typical = (want.iter().map(|it| it * it).sum::<f64>() / want.len() as f64).sqrt();
            let errors = got.iter().zip(want).map(|(got, want)| (f64::from(*got) - want).abs());
            let error = errors.fold(0.0, f64::max) / typical;
            println!("{}: {error:e}", cx.isa.name());
            assert!(error < 8e-6, "{error:e} on {}", cx.isa.name());
        }
    }
}

#[test]
fn an_infinite_value_gives_infinite_sums_and_no_nan() {
    let case = winograd_case();
    let mut values = case.values(|| 1.0);
    for which in [0, 2] {
        values[which][4 * 13 + 5] = f32::INFINITY;
    }
    let want = case.exact(&values).map(|it| Vec::from_iter(it.into_iter().map(|it| it as f32)));
    for cx in contexts() {
        assert!(case.computed(&cx, &values) == want, "on {}", cx.isa.name());
    }
}

#[test]
fn a_weight_is_kept_packed_from_its_second_use_until_it_changes_or_room_is_needed() {
    let cx = Context::for_tests(Isa::best(), &MemoryBudget::new(u64::MAX));
    let case = Case::new([1, 64, 3, 3], [64, 3, 3], [1, 0, 1, 1]);
    let [x, weight, y] = case.values(|| 1.0);
    let (x, mut weight) = (tensor(&cx, &x, &case.x), tensor(&cx, &weight, &case.weight));
    let out = tensor(&cx, &y, &case.y()).meta();
    let run = |weight: &CpuTensor| {
        let y = conv2d::<f32>(&cx, [&x, weight], None, &case.params, &out, Epilogue::NONE).unwrap();
        (y.storage::<f32>()[0], cx.packings.bytes() > 0)
    };
    assert_eq!([(); 3].map(|()| run(&weight)), [(576.0, false), (576.0, true), (576.0, true)]);
    bytemuck::cast_slice_mut(weight.exclusive().unwrap()).fill(2.0f32);
    assert_eq!([(); 2].map(|()| run(&weight)), [(1152.0, false), (1152.0, true)]);
    cx.packings.shrink_to(1000);
    assert_eq!([(); 3].map(|()| run(&weight)), [(1152.0, false); 3]);
    cx.packings.shrink_to(u64::MAX);
    assert_eq!(run(&weight), (1152.0, true));
    drop(weight);
    assert_eq!(cx.packings.bytes(), 0);
}
