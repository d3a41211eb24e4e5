use std::iter::once;
use std::sync::LazyLock;

use half::f16;
use tensor_compute::MemoryBudget;

use super::formats::GROUP;
use super::*;
use crate::kernels::matmul::MAX_TERMS;
use crate::simd::Isa;

static BUDGET: LazyLock<MemoryBudget> = LazyLock::new(|| MemoryBudget::new(u64::MAX));

/// Each instruction set with each format.
fn cases() -> impl Iterator<Item = (Context, Quantization, String)> {
    Isa::available().flat_map(|isa| {
        Quantization::ALL.iter().map(move |&format| {
            (Context::for_tests(isa, &BUDGET), format, format!("{format} on {}", isa.name()))
        })
    })
}

/// Where a block has an `f16`.
fn halves(format: Quantization) -> &'static [usize] {
    use Quantization::*;
    match format {
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
        _ => &[0],
    }
}

fn blocks(
    format: Quantization,
    values: usize,
    mut byte: impl FnMut() -> u8,
    mut half: impl FnMut() -> f32,
) -> Vec<u8> {
    let bytes = values / format.block_len() * format.block_bytes();
    let mut blocks = Vec::from_iter((0..bytes).map(|_| byte()));
    for block in blocks.chunks_mut(format.block_bytes()) {
        for &at in halves(format) {
            block[at..at + 2].copy_from_slice(&f16::from_f32(half()).to_le_bytes());
        }
    }
    blocks
}

/// Random blocks whose values are integers.
fn whole_blocks(format: Quantization, values: usize) -> Vec<u8> {
    let [mut bytes, mut halves] = [1, 2].map(fastrand::Rng::with_seed);
    blocks(format, values, || bytes.u8(..), || [1.0, -1.0, 2.0][halves.usize(..3)])
}

/// Integers that rounding keeps. Most are small, so that sums are.
fn whole_rows(values: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(3);
    let mut x = Vec::from_iter((0..values).map(|_| f32::from(random.i8(-9..=9))));
    for group in x.chunks_mut(GROUP) {
        group[random.usize(..GROUP)] = if random.bool() { 127.0 } else { -127.0 };
        let scale = if random.bool() { 1.0 } else { 2.0 };
        group.iter_mut().for_each(|x| *x *= scale);
    }
    x
}

fn product(cx: &Context, format: Quantization, x: &[f32], blocks: &[u8], k: usize) -> Vec<f32> {
    let (m, n) = (x.len() / k, blocks.len() / format.block_bytes() * format.block_len() / k);
    let mut out = vec![f32::NAN; m * n];
    multiply(cx, format, (x, blocks), [n, k], once((0, m)), &mut out).unwrap();
    out
}

/// Each result, and the sum of the magnitudes of its terms.
fn reference(format: Quantization, x: &[f32], blocks: &[u8], k: usize) -> Vec<[f64; 2]> {
    let mut weights = vec![0.0; blocks.len() / format.block_bytes() * format.block_len()];
    format.dequantize(blocks, &mut weights);
    let dot = |x: &[f32], weights: &[f32]| {
        let terms = x.iter().zip(weights).map(|(x, w)| f64::from(*x) * f64::from(*w));
        terms.fold([0.0; 2], |[sum, size], term| [sum + term, size + term.abs()])
    };
    x.chunks(k).flat_map(|x| weights.chunks(k).map(move |row| dot(x, row))).collect()
}

/// Integers are exact while `f32` holds every partial sum, and lose only to its rounding after.
fn assert_whole(got: &[f32], want: &[[f64; 2]], case: &str) {
    assert_eq!(got.len(), want.len());
    for (at, (got, [want, size])) in got.iter().zip(want).enumerate() {
        let bound = if *size < 4e6 { 0.0 } else { size * 2e-7 };
        assert!((f64::from(*got) - want).abs() <= bound, "{case}, at {at}: {got}, not {want}");
    }
}

#[test]
fn integers_give_the_product_with_the_dequantized_weight_at_any_size() {
    // Rows reach each kernel, and columns end within a panel. 800 values are more than a chunk.
    let sizes = [
        [1, 32, 1],
        [1, 96, 37],
        [2, 32, 3],
        [15, 96, 16],
        [8, 32, 5],
        [37, 800, 19],
        [131, 64, 17],
    ];
    for (cx, format, case) in cases() {
        for [m, k, n] in sizes {
            let k = usize::next_multiple_of(k, format.block_len());
            let (x, blocks) = (whole_rows(m * k), whole_blocks(format, n * k));
            let (got, want) =
                (product(&cx, format, &x, &blocks, k), reference(format, &x, &blocks, k));
            assert_whole(&got, &want, &format!("{case}, {:?}", [m, k, n]));
        }
    }
}

#[test]
fn the_largest_products_do_not_overflow() {
    for (cx, format, case) in cases() {
        let k = format.block_len();
        let rows = [0x00, 0x7f, 0x80, 0xff].map(|byte| blocks(format, k, || byte, || 1.0)).concat();
        for m in [1, 29] {
            for value in [127.0, -127.0] {
                let x = vec![value; m * k];
                assert_whole(
                    &product(&cx, format, &x, &rows, k),
                    &reference(format, &x, &rows, k),
                    &case,
                );
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_among_any_others_and_loses_only_to_its_rounding() {
    let [m, k, n] = [29, 512, 18];
    for (cx, format, case) in cases() {
        let [mut bytes, mut random] = [4, 5].map(fastrand::Rng::with_seed);
        let blocks = blocks(format, n * k, || bytes.u8(..), || random.f32() - 0.5);
        let x = Vec::from_iter((0..m * k).map(|_| random.f32() - 0.5));
        let together = product(&cx, format, &x, &blocks, k);
        let alone = Vec::from_iter(x.chunks(k).flat_map(|x| product(&cx, format, x, &blocks, k)));
        assert_eq!(together, alone, "{case}");
        for (got, [want, size]) in together.iter().zip(reference(format, &x, &blocks, k)) {
            assert!((f64::from(*got) - want).abs() < size * 2e-3, "{case}: {got}, not {want}");
        }
    }
}

#[test]
fn a_nan_reaches_the_results_of_its_own_row_or_column_and_no_others() {
    let [k, n] = [256, 17];
    for (cx, format, case) in cases() {
        for (m, row) in [(1, 0), (21, 3), (21, 20)] {
            let (mut x, mut blocks) = (whole_rows(m * k), whole_blocks(format, n * k));
            let nans = |x: &[f32], blocks: &[u8]| {
                Vec::from_iter(product(&cx, format, x, blocks, k).iter().map(|y| y.is_nan()))
            };
            let scale = blocks.len() / n * 5 + halves(format)[0];
            blocks[scale..scale + 2].copy_from_slice(&f16::NAN.to_le_bytes());
            assert_eq!(
                nans(&x, &blocks),
                Vec::from_iter((0..m * n).map(|at| at % n == 5)),
                "{case}"
            );
            x[row * k + 77] = f32::NAN;
            let want = Vec::from_iter((0..m * n).map(|at| at % n == 5 || at / n == row));
            assert_eq!(nans(&x, &blocks), want, "{case}");
        }
    }
}

#[test]
fn each_span_of_rows_takes_its_own_matrix() {
    let (format, [k, n]) = (Quantization::Q4_K, [256, 150]);
    let spans = [(2, 1), (0, 19), (3, 2), (1, 1)];
    let (x, blocks) = (whole_rows(23 * k), whole_blocks(format, 4 * n * k));
    let (matrices, mut rest) = (Vec::from_iter(blocks.chunks(blocks.len() / 4)), &x[..]);
    let want = Vec::from_iter(spans.iter().flat_map(|&(matrix, rows)| {
        reference(format, rest.split_off(..rows * k).unwrap(), matrices[matrix], k)
    }));
    for isa in Isa::available() {
        let (cx, mut got) = (Context::for_tests(isa, &BUDGET), vec![f32::NAN; want.len()]);
        multiply(&cx, format, (&x, &blocks), [n, k], spans.into_iter(), &mut got).unwrap();
        assert_whole(&got, &want, isa.name());
    }
}

#[test]
fn rows_too_long_for_sums_in_f32_are_summed_in_slices() {
    let (k, cx) = (MAX_TERMS * GROUP + 768, Context::for_tests(Isa::best(), &BUDGET));
    for format in [Quantization::Q5_0, Quantization::Q6_K] {
        let (x, blocks) = (whole_rows(9 * k), whole_blocks(format, 2 * k));
        let want = reference(format, &x, &blocks, k);
        assert_whole(&product(&cx, format, &x, &blocks, k), &want, format.name());
    }
}
