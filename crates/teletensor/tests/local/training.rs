//! Modules, optimizers and checkpoints. `finetune`'s tests compare whole runs with PyTorch.

use teletensor::ErrorKind::{InvalidUse, Io};
use teletensor::nn::{
    AdamW, Checkpoint, Dropout, Embedding, Linear, Members, Module, Optimizer, Parameter, Sgd,
    WeightFiles, cross_entropy, save_safetensors,
};
use teletensor::{CpuOptions, DType, Device, Result, Tensor};

use crate::{assert_fails, cpu};

/// A model whose head is its table.
struct Tied {
    table: Embedding,
    dropout: Dropout,
    head: Linear,
}

impl Tied {
    fn new(size: usize, device: &Device) -> Result<Self> {
        let table = Embedding::new(5, size, device)?;
        Ok(Self {
            head: Linear::from_parameters(table.weight().clone(), None)?,
            table,
            dropout: Dropout::new(0.25)?,
        })
    }

    fn loss(&self, targets: [i32; 3]) -> Result<Tensor> {
        let ids =
            |ids: [i32; 3]| Tensor::from_slice(&ids, [3], &self.table.weight().value().device());
        cross_entropy(
            &self.head.forward(&self.dropout.forward(&self.table.forward(&ids([0, 1, 1])?)?)?)?,
            &ids(targets)?,
            None,
        )
    }

    fn train_for(&self, steps: usize, optimizer: &mut dyn Optimizer) -> Result<Vec<f32>> {
        (0..steps).try_for_each(|_| self.loss([1, 2, 3])?.backward().and(optimizer.step()))?;
        self.table.weight().value().to_vec()
    }
}

impl Module for Tied {
    fn members(&self) -> Members {
        Members::default()
            .module("table", &self.table)
            .module("dropout", &self.dropout)
            .module("head", &self.head)
    }
}

#[test]
fn tied_weights_stay_tied_and_are_updated_once() -> Result<()> {
    let model = Tied::new(4, &cpu())?;
    assert_eq!(
        Vec::from_iter(
            vec![Box::new(Tied::new(4, &cpu())?)].named_parameters().into_iter().map(|it| it.0)
        ),
        ["0.table.weight"]
    );
    let twice = [model.table.named_parameters(), model.head.named_parameters()].concat();
    let mut optimizer = Sgd::new(twice, 0.5, 0.0)?;
    model.loss([1, 2, 3])?.backward()?;
    let weight = model.table.weight();
    let expected = (weight.value() - weight.grad().unwrap() * 0.5)?.to_vec::<f32>()?;
    optimizer.step()?;
    assert_eq!(model.head.named_parameters()[0].1.value().to_vec::<f32>()?, expected);
    assert!(weight.grad().is_none() && weight.is_trainable());
    Ok(())
}

#[test]
fn a_step_works_in_place() -> Result<()> {
    // The weight, its gradient and its slots. If a batch ends inside it, Adam takes one more.
    for (tensors, momentum) in [(2, Some(0.0)), (5, None)] {
        let device = Device::cpu_with(&CpuOptions::default().memory_limit(tensors * 4000 + 2000));
        let ones = || Tensor::ones([1000], DType::F32, &device);
        let weight = [("weight".to_owned(), Parameter::new(&ones()?)?)];
        let mut optimizer: Box<dyn Optimizer> = match momentum {
            Some(momentum) => Box::new(Sgd::new(weight.clone(), 0.5, momentum)?),
            None => Box::new(AdamW::new(weight.clone(), 0.5)?.with_weight_decay(0.0)?),
        };
        weight[0].1.value().add_grad(ones()?)?;
        device.sync().and(optimizer.step())?;
        assert!(weight[0].1.value().to_vec::<f32>()?.iter().all(|it| (it - 0.5).abs() < 1e-6));
    }
    Ok(())
}

#[test]
fn dropout_zeroes_its_share_while_training_and_nothing_after_eval() -> Result<()> {
    let (model, device) = (Tied::new(4, &cpu())?, cpu());
    device.manual_seed(1);
    let x = Tensor::full([10_000], 3, DType::F32, &device)?.require_grad()?;
    let y = model.dropout.forward(&x)?;
    y.sum()?.backward()?;
    let values = y.to_vec::<f32>()?;
    assert!(
        values.iter().all(|it| [0., 4.].contains(it))
            && (2350..2650).contains(&values.iter().filter(|it| **it == 0.).count())
    );
    assert_eq!(x.grad().unwrap().mul(3)?.to_vec::<f32>()?, values);
    model.eval();
    assert_eq!(model.dropout.forward(&x)?.min()?.item::<f32>()?, 3.0);
    model.train();
    assert_eq!(model.dropout.forward(&x)?.min()?.item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn a_bad_setting_or_target_is_named() -> Result<()> {
    let model = Tied::new(4, &cpu())?;
    let frozen = [("weight".to_owned(), Parameter::frozen(&model.table.weight().value()))];
    assert_fails(AdamW::new(frozen, 0.1), InvalidUse, "no parameter that is trained");
    assert_fails(AdamW::new(model.named_parameters(), -1.0), InvalidUse, "learning rate is -1");
    assert_fails(
        AdamW::new(model.named_parameters(), 0.1)?.with_betas(0.9, 1.0),
        InvalidUse,
        "second beta is 1",
    );
    assert_fails(Dropout::new(f64::NAN), InvalidUse, "not from 0 to 1");
    assert_fails(model.loss([1, 5, 3])?.item::<f32>(), InvalidUse, "index 5 is out of range");
    Ok(())
}

#[test]
fn a_run_with_dropout_goes_on_from_a_checkpoint_to_the_bit() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let fresh = |rate| {
        Tied::new(4, &cpu())
            .and_then(|model| Ok((AdamW::new(model.named_parameters(), rate)?, model)))
    };
    let ((mut optimizer, model), mut checkpoint) = (fresh(0.1)?, Checkpoint::new(3));
    model.train_for(3, &mut optimizer)?;
    checkpoint.notes.insert("epoch".into(), "1".into());
    checkpoint.save(&path, &model, &optimizer)?;

    let (mut other_optimizer, other) = fresh(0.7)?;
    assert_eq!(Checkpoint::load(&path, &other, &mut other_optimizer)?, checkpoint);
    assert_eq!(other.train_for(4, &mut other_optimizer)?, model.train_for(4, &mut optimizer)?);

    // A poisoned weight is not saved over a good one.
    model.loss([9, 9, 9])?.backward().and(optimizer.step())?;
    assert_fails(Checkpoint::new(8).save(&path, &model, &optimizer), InvalidUse, "out of range");
    assert_eq!((Checkpoint::read(&path)?.step, folder.path().read_dir().unwrap().count()), (3, 1));
    Ok(())
}

/// The file is in the format's first version, which must open in every later release.
#[test]
fn a_checkpoint_of_version_1_opens_and_one_that_does_not_fit_names_the_tensor() -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/local/checkpoint-1.safetensors");
    let (device, adam) = (cpu(), |model: &Tied| AdamW::new(model.named_parameters(), 0.0));
    let model = Tied::new(2, &device)?;
    let mut optimizer = adam(&model)?;
    assert_eq!(Checkpoint::load(path, &model, &mut optimizer)?.step, 7);
    assert_eq!(
        model.table.weight().value().to_vec::<f32>()?,
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9.]
    );
    assert_eq!(
        (optimizer.state().steps(), optimizer.state().learning_rate(), device.rng_state()),
        (6, 0.25, serde_json::from_str("[11, 12]").unwrap())
    );
    let folder = tempfile::tempdir().unwrap();
    let again = folder.path().join("again.safetensors");
    Checkpoint::new(7).save(&again, &model, &optimizer)?;
    for slot in ["optimizer.table.weight.sum", "optimizer.table.weight.sum_of_squares"] {
        let stored = WeightFiles::open(path)?.load(slot, &device)?.to_vec::<f32>()?;
        assert!(stored.iter().any(|&value| value != 0.0));
        assert_eq!(WeightFiles::open(&again)?.load(slot, &device)?.to_vec::<f32>()?, stored);
    }

    let wider = Tied::new(3, &device)?;
    assert_fails(
        Checkpoint::load(path, &wider, &mut adam(&wider)?),
        Io,
        "model.table.weight is f32[5, 2] there",
    );
    let sgd = |momentum| Sgd::new(model.named_parameters(), 0.1, momentum);
    assert_fails(
        Checkpoint::load(path, &model, &mut sgd(0.9)?),
        Io,
        "no tensor optimizer.table.weight.velocity",
    );
    assert_fails(
        Checkpoint::load(path, &model, &mut sgd(0.0)?),
        Io,
        "it has optimizer.table.weight.sum,",
    );
    let plain = tempfile::NamedTempFile::new().unwrap();
    save_safetensors(&plain, [("x", &model.table.weight().value())])?;
    assert_fails(Checkpoint::read(&plain), Io, "is no checkpoint");
    Ok(())
}
