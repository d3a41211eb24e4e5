//! Composite ops against PyTorch's values and gradients, from `fixtures/make_composites.py`.

use teletensor::ErrorKind::InvalidUse;
use teletensor::{DType, Result, Tensor};

use super::reference::Reference;
use super::{assert_fails, cpu};

const DTYPES: &[DType] = &[DType::F64, DType::F32, DType::F16];
const INF: f64 = f64::INFINITY;

type OneOutput = fn(&[Tensor]) -> Result<Tensor>;
type ManyOutputs = fn(&[Tensor]) -> Result<Vec<Tensor>>;

const ONE_OUTPUT: &[(&str, OneOutput)] = &[
    ("leaky_relu", |x| x[0].leaky_relu(0.2)),
    ("elu", |x| x[0].elu(0.7)),
    ("selu", |x| x[0].selu()),
    ("softplus", |x| x[0].softplus()),
    ("log_sigmoid", |x| x[0].log_sigmoid()),
    ("mish", |x| x[0].mish()),
    ("hardtanh", |x| x[0].hardtanh(-1.0, 2.0)),
    ("relu6", |x| x[0].relu6()),
    ("hardsigmoid", |x| x[0].hardsigmoid()),
    ("hardswish", |x| x[0].hardswish()),
    ("glu", |x| x[0].glu(1)),
    ("nan_to_num", |x| x[0].nan_to_num(1.0, Some(2.0), Some(-3.0))),
    ("lerp by a tensor", |x| x[0].lerp(&x[1], &x[2])),
    ("repeat at rank 8", |x| x[0].repeat([2, 1, 1, 1, 1, 2, 2, 2])),
    ("tile", |x| x[0].tile([2, 3])),
    ("unflatten", |x| x[0].unflatten(1, [-1, 2])),
    ("pixel_shuffle", |x| x[0].pixel_shuffle(2)),
    ("pixel_unshuffle", |x| x[0].pixel_unshuffle(2)),
    ("one_hot", |x| x[0].one_hot(4)),
    ("triu of infinities", |x| x[0].triu(1)),
    ("diag_embed", |x| x[0].diag_embed()),
    ("trace", |x| x[0].trace()),
    ("outer", |x| x[0].outer(&x[1])),
    ("dot", |x| x[0].dot(&x[1])),
    ("negative norm", |x| x[0].norm(-1.5, [0, 2], true)),
    ("logsumexp of infinities", |x| x[0].detach().logsumexp(1, false)),
    ("cosine_similarity", |x| x[0].cosine_similarity(&x[1], 1, 1e-8)),
    ("cdist to itself", |x| x[0].cdist(&x[0], 2.0)),
    ("cdist of many rows", |x| x[0].cdist(&x[1], 2.0)),
];

const MANY_OUTPUTS: &[(&str, ManyOutputs)] = &[
    ("isinf", |x| Ok(vec![x[0].isinf()?, x[0].isfinite()?, x[0].isnan()?])),
    ("isinf of integers", |x| Ok(vec![x[0].isinf()?, x[0].isfinite()?])),
    ("lerp", |x| each([0.25, 1.5], |weight| x[0].lerp(&x[1], weight))),
    ("repeat", |x| Ok(vec![x[0].repeat([2, 1, 2, 3])?, x[0].repeat([1, 0, 1])?])),
    ("repeat_interleave", |x| each([0, 1, -1], |dim| x[0].repeat_interleave(2, dim))),
    ("chunk", |x| {
        Ok([x[0].chunk(3, 1)?, x[0].chunk(6, 1)?, x[0].slice(0, ..0)?.chunk(2, 0)?].concat())
    }),
    ("unbind", |x| Ok(x[0].unbind(1)?.split_off(1))),
    ("roll", |x| each([0, 1, -1, 7], |shift| x[0].roll(shift, 1))),
    ("movedim", |x| Ok(vec![x[0].movedim(0, -1)?, x[0].movedim(2, 1)?])),
    ("tril", |x| each([isize::MIN, -1, 0, 2, isize::MAX], |it| x[0].tril(it))),
    ("triu", |x| each([isize::MIN, -1, 0, 2, isize::MAX], |it| x[0].triu(it))),
    ("diagonal", |x| each([isize::MIN, -3, -1, 0, 1, isize::MAX], |it| x[0].diagonal(it, 2, 0))),
    ("norm", |x| each([0.0, 0.5, 1.0, 2.0, 3.0, INF, -INF], |p| x[0].norm(p, 1, false))),
    ("normalize", |x| Ok(vec![x[0].normalize(2.0, 1, 0.01)?, x[0].normalize(1.0, 0, 1e-12)?])),
    ("std_dim", |x| Ok(vec![x[0].std_dim(1, 1, false)?, x[0].std_dim([0, 1], 0, true)?])),
    ("logsumexp", |x| {
        let of_nothing = x[0].slice(0, ..0)?.logsumexp(0, false)?;
        Ok(vec![x[0].logsumexp(1, false)?, x[0].logsumexp([0, 1], true)?, of_nothing])
    }),
    ("cdist", |x| each([1.0, 2.0, INF], |p| x[0].cdist(&x[1], p))),
];

fn each<T, const N: usize>(args: [T; N], op: impl Fn(T) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    args.into_iter().map(op).collect()
}

#[test]
fn composites_have_pytorchs_values_and_gradients() -> Result<()> {
    let mut reference = Reference::open("composites")?;
    let device = reference.device.clone();
    for (case, op) in ONE_OUTPUT {
        reference.check(case, DTYPES, |x, _| Ok(vec![op(x)?]))?;
    }
    for (case, op) in MANY_OUTPUTS {
        reference.check(case, DTYPES, |x, _| op(x))?;
    }
    reference.check("eye", DTYPES, |_, dtype| each([3, 0], |n| Tensor::eye(n, dtype, &device)))?;
    reference.check("linspace", DTYPES, |_, dtype| {
        each([0, 1, 2, 7], |steps| Tensor::linspace(-1.0, 2.5, steps, dtype, &device))
    })?;
    for case in reference.unchecked() {
        let equation = case.strip_prefix("einsum ").expect(&case);
        reference.check(&case, DTYPES, |x, _| Ok(vec![Tensor::einsum(equation, x)?]))?;
    }
    Ok(())
}

#[test]
fn composites_are_exact_where_a_naive_formula_is_not() -> Result<()> {
    let device = cpu();
    let number = |value: f64, dtype| Tensor::full([], value, dtype, &device);
    let ramp = Tensor::linspace(0.1, 0.9, 50, DType::F64, &device)?.to_vec::<f64>()?;
    assert_eq!([ramp[0], ramp[49]], [0.1, 0.9]);
    let end = number(1.0, DType::F32)?;
    assert_eq!(number(1e9, DType::F32)?.lerp(&end, 1.0)?.item::<f32>()?, 1.0);
    assert!((number(-1e-10, DType::F32)?.elu(1.0)?.item::<f32>()? / -1e-10 - 1.0).abs() < 1e-6);
    let lowest = number(-INF, DType::F16)?.nan_to_num(0.0, None, None)?;
    assert_eq!(lowest.to_dtype(DType::F32)?.item::<f32>()?, -65504.0);
    let integers = Tensor::arange(0, 6, 1, DType::I32, &device)?.reshape([2, 3])?;
    assert_eq!(Tensor::einsum("ij,ik->k", &[&integers; 2])?.to_vec::<i32>()?, [36, 51, 66]);
    Ok(())
}

#[test]
fn a_misused_composite_names_itself_and_the_cause() -> Result<()> {
    let device = cpu();
    let x = Tensor::zeros([2, 3], DType::F32, &device)?;
    let ids = Tensor::from_vec(vec![0i64, 4], [2], &device)?;
    for (result, words) in [
        (x.repeat([2]), "too few counts"),
        (x.repeat([usize::MAX, usize::MAX]), "repeat("),
        (x.repeat_interleave(usize::MAX, 0), "repeat_interleave("),
        (x.glu(1), "odd size"),
        (x.hardtanh(1.0, 0.0), "min 1 is above max 0"),
        (x.pixel_shuffle(0), "pixel_shuffle("),
        (x.unsqueeze(0)?.pixel_unshuffle(0), "pixel_unshuffle("),
        (x.diagonal(0, 1, -1), "given twice"),
        (x.outer(&x), "must have rank 1"),
        (x.cdist(&x.narrow(1, 0, 1)?, 2.0), "rows of one size"),
        (x.lerp(&x.to_dtype(DType::F16)?, 0.5), "another dtype"),
        (x.one_hot(3), "one_hot"),
        (ids.norm(2.0, 0, false), "it takes floats"),
        (ids.tril(0), "at least two dimensions"),
        (Tensor::linspace(0.0, 1.0, 2, DType::I32, &device), "use arange"),
        (Tensor::einsum("ij,jk", &[&x]), "names 2 operands, not 1"),
        (Tensor::einsum("ij,jk", &[&x, &x]), "'j' has the sizes 3 and 2"),
        (Tensor::einsum("ii", &[x.narrow(0, 0, 1)?]), "'i' has two sizes"),
        (Tensor::einsum("ijk...", &[&x]), "does not fit the rank"),
        (Tensor::einsum("i1", &[&x]), "'1' is not a letter"),
        (Tensor::einsum("...i...", &[&x]), "one `...`"),
        (Tensor::einsum("ij->k", &[&x]), "'k' is in no operand"),
        (Tensor::einsum("ij->ii", &[&x]), "'i' twice"),
    ] {
        assert_fails(result, InvalidUse, words);
    }
    assert_fails(x.chunk(0, 0), InvalidUse, "at least one chunk");
    assert!(ids.one_hot(4)?.to_vec::<i64>().is_err());
    assert!(ids.neg()?.one_hot(5)?.to_vec::<i64>().is_err());
    Ok(())
}
