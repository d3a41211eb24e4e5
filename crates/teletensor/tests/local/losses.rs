//! Losses against PyTorch's values and gradients, from `fixtures/make_nn.py`.

use teletensor::ErrorKind::InvalidUse;
use teletensor::nn::{
    CrossEntropyOptions, Reduction, binary_cross_entropy, binary_cross_entropy_with_logits,
    cross_entropy, cross_entropy_with, huber_loss, kl_div, l1_loss, mse_loss, nll_loss,
    smooth_l1_loss,
};
use teletensor::{DType, Result, Tensor};

use super::reference::Reference;
use super::{assert_fails, cpu};

const DTYPES: &[DType] = &[DType::F64, DType::F32, DType::F16];

type Losses = fn(&Tensor, &Tensor) -> Result<Vec<Tensor>>;

const CASES: &[(&str, Losses)] = &[
    ("label smoothing", |x, y| smoothed(x, y, CrossEntropyOptions::default().ignore_index(-100))),
    ("soft targets", |x, y| smoothed(x, y, CrossEntropyOptions::default())),
    ("nll_loss", |x, y| {
        let options = CrossEntropyOptions::default().ignore_index(-100);
        each_reduction(|it| nll_loss(x, y, options.reduction(it)))
    }),
    ("masked logits", |x, y| {
        let options = CrossEntropyOptions::default();
        Ok(vec![cross_entropy(x, y, None)?, cross_entropy_with(x, y, options)?])
    }),
    ("mse_loss", |x, y| Ok(vec![mse_loss(x, y)?])),
    ("l1_loss", |x, y| Ok(vec![l1_loss(x, y, Reduction::Sum)?])),
    ("huber_loss", |x, y| Ok(vec![huber_loss(x, y, 2.0, Reduction::None)?])),
    ("smooth_l1_loss", |x, y| {
        [0.5, 0.0].into_iter().map(|beta| smooth_l1_loss(x, y, beta, Reduction::Mean)).collect()
    }),
    ("kl_div", |x, y| Ok(vec![kl_div(x, y, Reduction::Sum)?])),
    ("binary_cross_entropy", |x, y| {
        let weight = like(x, &[2.0, 0.5])?.unsqueeze(1)?;
        Ok(vec![binary_cross_entropy(x, y, Some(&weight), Reduction::Mean)?])
    }),
    ("binary_cross_entropy_with_logits", |x, y| {
        let weight = like(x, &[2.0, 0.5])?.unsqueeze(1)?;
        let positive = like(x, &[1.0, 3.0, 0.5])?;
        Ok(vec![
            binary_cross_entropy_with_logits(x, y, None, None, Reduction::Mean)?,
            binary_cross_entropy_with_logits(
                x,
                y,
                Some(&weight),
                Some(&positive),
                Reduction::None,
            )?,
        ])
    }),
];

fn like(x: &Tensor, values: &[f64]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()], &x.device())?.to_dtype(x.dtype())
}

fn each_reduction(loss: impl Fn(Reduction) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    [Reduction::Mean, Reduction::Sum, Reduction::None].into_iter().map(loss).collect()
}

fn smoothed(x: &Tensor, y: &Tensor, options: CrossEntropyOptions) -> Result<Vec<Tensor>> {
    let weight = like(x, &[0.5, 2.0, 1.0, 0.25])?;
    let options = options.weight(&weight).label_smoothing(0.2);
    each_reduction(|it| cross_entropy_with(x, y, options.reduction(it)))
}

#[test]
fn losses_have_pytorchs_values_and_gradients() -> Result<()> {
    let mut reference = Reference::open("losses")?;
    for (case, losses) in CASES {
        reference.check(case, DTYPES, |x, _| losses(&x[0], &x[1]))?;
    }
    // Its gradients are past the range of f16.
    reference.check("binary_cross_entropy at 0 and 1", &[DType::F32], |x, _| {
        Ok(vec![binary_cross_entropy(&x[0], &x[1], None, Reduction::None)?])
    })?;
    assert_eq!(reference.unchecked(), [""; 0]);
    Ok(())
}

#[test]
fn a_loss_refuses_what_would_give_a_plausible_wrong_number() -> Result<()> {
    let device = cpu();
    let row = Tensor::zeros([3], DType::F32, &device)?;
    let column = row.unsqueeze(1)?;
    let class = Tensor::zeros([], DType::I64, &device)?;
    let options = CrossEntropyOptions::default();
    for (result, words) in [
        (binary_cross_entropy_with_logits(&column, &row, None, None, Reduction::Mean), "in shape"),
        (binary_cross_entropy(&row, &row, Some(&column), Reduction::Mean), "does not broadcast"),
        (huber_loss(&row, &row, 0.0, Reduction::Mean), "is not positive"),
        (l1_loss(&class, &class, Reduction::Sum), "use to_dtype"),
        (cross_entropy_with(&row, &class, options.label_smoothing(1.5)), "not from 0 to 1"),
        (cross_entropy_with(&row, &class, options.weight(&column)), "is not [3]"),
        (cross_entropy_with(&row, &row, options.ignore_index(0)), "no ignore_index"),
        (nll_loss(&column, &class, options), "one integer for each row"),
    ] {
        assert_fails(result, InvalidUse, words);
    }
    assert!(cross_entropy_with(&row, &class.add(3)?, options)?.item::<f32>().is_err());
    Ok(())
}
