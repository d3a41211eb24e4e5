use std::sync::LazyLock;

use tensor_compute::MemoryBudget;

use super::*;
use crate::simd::Isa;

static BUDGET: LazyLock<MemoryBudget> = LazyLock::new(|| MemoryBudget::new(u64::MAX));

/// Each instruction set, with the format that it takes for large factors of `dtypes`.
fn formats(dtypes: [DType; 2]) -> impl Iterator<Item = (Context, Format)> {
    Isa::available().map(move |isa| {
        let format = Format::choose(isa, dtypes, Precision::Highest, [usize::MAX; 3]);
        println!("{dtypes:?} on {}: {format:?}", isa.name());
        (Context::for_tests(isa, &BUDGET), format)
    })
}

/// `a`, as `[m, k]`, times `b`, as `[k, n]`, which the kernel is given by its columns if `by_columns`.
fn product<W: Factor<Compute = f32>>(
    (cx, format): &(Context, Format),
    (a, b): (&[f32], &[W]),
    [m, k, n]: [usize; 3],
    by_columns: bool,
) -> Vec<f32> {
    let columns = Vec::from_iter((0..k * n).map(|at| b[at % k * n + at / k]));
    let b = match by_columns {
        true => Matrix::new(&columns, [k, n], [1, k]),
        false => Matrix::new(b, [k, n], [n, 1]),
    };
    let mut got = vec![f32::NAN; m * n];
    let a = Matrix::new(a, [m, k], [k, 1]);
    W::kernel(cx, *format, a, b, &mut MatrixMut::new(&mut got, [m, n]), false).unwrap();
    got
}

fn exact_product(a: &[f32], b: &[f32], [m, k, n]: [usize; 3]) -> Vec<f64> {
    let term = |at: usize, p: usize| f64::from(a[at / n * k + p]) * f64::from(b[p * n + at % n]);
    Vec::from_iter((0..m * n).map(|at| (0..k).map(|p| term(at, p)).sum()))
}

/// Small integers make every sum exact, in any order.
fn check_integers<W: Factor<Compute = f32>>(dtypes: [DType; 2], narrow: fn(f32) -> W) {
    let numbers = |count: usize| Vec::from_iter((0..count).map(|i| (i * 7919 % 13) as f32 - 6.0));
    let sizes = [
        [1, 1, 1],
        [1, 67, 35],
        [3, 0, 5],
        [9, 0, 5],
        [4, 130, 9],
        [5, 9, 17],
        [13, 801, 70],
        [8, 33, 600],
        [7, 20, 128],
        [50, 64, 48],
        // Keys and values of a head, for each number of rows that stays in registers.
        [1, 64, 7],
        [2, 256, 64],
        [3, 37, 128],
        [4, 16, 256],
    ];
    for with in formats(dtypes) {
        for sizes @ [m, k, n] in sizes {
            let (a, b) = (numbers(m * k), numbers(k * n));
            let stored = Vec::from_iter(b.iter().copied().map(narrow));
            let want = Vec::from_iter(exact_product(&a, &b, sizes).into_iter().map(|it| it as f32));
            for by_columns in [false, true] {
                assert_eq!(product(&with, (&a, &stored), sizes, by_columns), want, "{sizes:?}");
            }
        }
    }
}

#[test]
fn every_instruction_set_gives_the_exact_result() {
    check_integers([DType::F32; 2], |x| x);
    for left in [DType::F32, DType::F16] {
        check_integers([left, DType::F16], f16::from_f32);
    }
    for left in [DType::F32, DType::BF16] {
        check_integers([left, DType::BF16], bf16::from_f32);
    }
}

fn random(seed: u64, count: usize, least: f32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..count).map(|_| least + (1.0 - least) * random.f32()))
}

#[test]
fn no_instruction_set_rounds_more_than_plain_f32() {
    let sizes @ [m, k, n] = [40, 700, 50];
    // Terms of one sign would show a bias.
    for least in [-1.0, 0.0] {
        let (a, b) = (random(1, m * k, least), random(2, k * n, least));
        let exact = exact_product(&a, &b, sizes);
        let error = |with: (Context, Format)| {
            let got = product(&with, (&a, &b), sizes, false);
            got.iter()
                .zip(&exact)
                .map(|(got, it)| (f64::from(*got) - it).powi(2))
                .sum::<f64>()
                .sqrt()
        };
        let errors = Vec::from_iter(formats([DType::F32; 2]).map(error));
        println!("{errors:?}");
        assert!(errors[0] > 0.0 && errors.iter().all(|it| *it < 1.1 * errors[0]), "{errors:?}");
    }
}

#[test]
fn the_identity_keeps_every_bit_of_any_value() {
    const N: usize = 40;
    let identity = Vec::from_iter((0..N * N).map(|at| f32::from(at / N == at % N)));
    for with in formats([DType::F32; 2]) {
        for scale in [1.0, 1e-33, 1e-40, f32::MAX] {
            let mut values = random(3, N * N, 0.5);
            // One row and one column have that scale.
            values[5 * N..6 * N].iter_mut().for_each(|value| *value *= scale);
            assert_eq!(product(&with, (&values, &identity), [N; 3], false), values);
            let mut values = random(3, N * N, 0.5);
            values.iter_mut().skip(21).step_by(N).for_each(|value| *value *= scale);
            for by_columns in [false, true] {
                assert_eq!(product(&with, (&identity, &values), [N; 3], by_columns), values);
            }
        }
    }
}

#[test]
fn products_near_the_least_normal_number_keep_their_digits() {
    let sizes @ [m, k, n] = [20, 64, 48];
    for scales in [[1e-18, 1e-18], [1e-25, 1e-11], [1e-17, 1e-11]] {
        let scaled =
            |count, scale: f32| Vec::from_iter(random(4, count, 0.5).iter().map(|it| it * scale));
        let (a, b) = (scaled(m * k, scales[0]), scaled(k * n, scales[1]));
        for with in formats([DType::F32; 2]) {
            for (got, want) in
                product(&with, (&a, &b), sizes, false).into_iter().zip(exact_product(&a, &b, sizes))
            {
                assert!((f64::from(got) / want - 1.0).abs() < 1e-6, "{got:e}, not {want:e}");
            }
        }
    }
}

#[test]
fn infinities_and_nans_reach_only_their_own_rows_and_columns() {
    let sizes @ [m, k, n] = [20, 64, 48];
    let check = |got: Vec<f32>, a: &[f32], b: &[f32]| {
        for (got, want) in got.into_iter().zip(exact_product(a, b, sizes)) {
            let got = f64::from(got);
            assert!(got == want || (got.is_nan() && want.is_nan()), "{got}, not {want}");
        }
    };
    for special in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::from_bits(u32::MAX)] {
        for (place, by_columns) in [(0, false), (1, false), (1, true)] {
            let mut sides = [vec![3.0; m * k], vec![2.0; k * n]];
            sides[place][7 * k + 3] = special;
            let [a, b] = &sides;
            let narrow = Vec::from_iter(b.iter().copied().map(bf16::from_f32));
            formats([DType::F32; 2])
                .for_each(|it| check(product(&it, (a, b), sizes, by_columns), a, b));
            for with in formats([DType::F32, DType::BF16]).chain(formats([DType::BF16; 2])) {
                check(product(&with, (a, &narrow), sizes, by_columns), a, b);
            }
        }
    }
}

#[test]
fn a_session_counts_its_packed_block_once_it_has_one() {
    let budget = MemoryBudget::new(1 << 20);
    let cx = Context::for_tests(Isa::best(), &budget);
    let spare = budget.spare_overhead();
    let room = blocked::room_bytes(cx.isa);
    for (m, counted) in [(1, 0), (8, room), (8, room)] {
        let a = Matrix::new(&[1f32; 8], [m, 1], [1, 1]);
        let mut out = vec![0.0; m * m];
        gemm(&cx, Format::Floats, a, a.transposed(), &mut MatrixMut::new(&mut out, [m, m]))
            .unwrap();
        assert_eq!(spare - budget.spare_overhead(), counted);
    }
    drop(cx);
    assert_eq!(budget.spare_overhead(), spare);
}
