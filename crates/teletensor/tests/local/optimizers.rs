//! What an optimizer is given is trained.

use teletensor::nn::{
    Adam, AdamW, BatchNorm, Checkpoint, Linear, Module, Optimizer, Parameter, Sgd,
};
use teletensor::{DType, Device, GpuOptions, Result, Tensor};

use crate::{cpu, gpu};

/// Layers of one weight of 1 each, made of plain tensors as loaded ones are.
fn loaded(layers: usize, dtype: DType, device: &Device) -> Result<Vec<Linear>> {
    (0..layers)
        .map(|_| Linear::from_parameters(Tensor::ones([1, 1], dtype, device)?, None))
        .collect()
}

/// Takes steps in which each weight that is trained has a gradient of 1.
fn train(model: &[Linear], optimizer: &mut dyn Optimizer, steps: usize) -> Result<()> {
    let device = model[0].named_parameters()[0].1.value().device();
    let x = Tensor::ones([1, 1], DType::F32, &device)?;
    for _ in 0..steps {
        let outputs = model.iter().map(|layer| layer.forward(&x)).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&outputs, 0)?.sum()?.backward()?;
        optimizer.step()?;
    }
    Ok(())
}

#[track_caller]
fn assert_weights(model: &impl Module, right: &[f32], tolerance: f32) {
    let read = |(_, it): (_, Parameter)| it.value().to_dtype(DType::F32)?.item::<f32>();
    let got: Vec<_> = model.named_parameters().into_iter().map(|it| read(it).unwrap()).collect();
    assert!(got.iter().zip(right).all(|(a, b)| (a - b).abs() <= tolerance), "{got:?}");
}

#[test]
fn loaded_weights_record_nothing_until_an_optimizer_is_given_them() -> Result<()> {
    let device = cpu();
    let (model, x) = (loaded(2, DType::F32, &device)?, Tensor::ones([1, 1], DType::F32, &device)?);
    assert!(!model[0].forward(&x)?.requires_grad());
    assert!(Parameter::from(x.require_grad()?).is_trainable());
    model.named_parameters()[1].1.set_trainable(false)?;
    train(&model, &mut Sgd::new(model.named_parameters(), 0.25, 0.0)?, 1)?;
    assert_weights(&model, &[0.75, 1.0], 0.0);

    let norm = BatchNorm::new(1, &device)?;
    Sgd::new(norm.named_parameters(), 0.25, 0.0)?;
    let trained = norm.named_parameters().into_iter().filter(|(_, it)| it.is_trainable());
    assert_eq!(Vec::from_iter(trained.map(|(name, _)| name)), ["weight", "bias"]);
    Ok(())
}

/// With a constant gradient, each step of Adam is its learning rate.
#[test]
fn a_weight_that_is_unfrozen_later_starts_as_a_new_one_also_across_a_checkpoint() -> Result<()> {
    let (device, file) = (cpu(), tempfile::NamedTempFile::new().unwrap());
    let start = || {
        let model = loaded(2, DType::F32, &device)?;
        model.named_parameters()[1].1.set_trainable(false)?;
        Adam::new(model.named_parameters(), 0.01).map(|optimizer| (model, optimizer))
    };
    let (model, mut optimizer) = start()?;
    train(&model, &mut optimizer, 20)?;
    model.named_parameters()[1].1.set_trainable(true)?;
    train(&model, &mut optimizer, 2)?;
    assert_weights(&model, &[0.78, 0.98], 1e-5);

    Checkpoint::new(22).save(&file, &model, &optimizer)?;
    let (model, mut optimizer) = start()?;
    Checkpoint::load(&file, &model, &mut optimizer)?;
    model.named_parameters()[1].1.set_trainable(true)?;
    train(&model, &mut optimizer, 3)?;
    assert_weights(&model, &[0.75, 0.95], 1e-5);
    Ok(())
}

#[test]
fn steps_below_the_last_bit_of_a_half_precision_weight_add_up() -> Result<()> {
    let (device, file) = (cpu(), tempfile::NamedTempFile::new().unwrap());
    for dtype in [DType::BF16, DType::F16] {
        // Each run is too short to change a bf16 weight, so only the checkpoint carries it on.
        for run in 0..25 {
            let model = loaded(1, dtype, &device)?;
            let mut optimizer = Adam::new(model.named_parameters(), 1.0 / 8192.0)?;
            if run > 0 {
                Checkpoint::load(&file, &model, &mut optimizer)?;
            }
            train(&model, &mut optimizer, 8)?;
            Checkpoint::new(run).save(&file, &model, &optimizer)?;
            assert_weights(&model, &[1.0 - (run + 1) as f32 / 1024.0], 1.0 / 500.0);
        }
    }
    Ok(())
}

/// In this file of version 1, the first layer's slots are `bf16` as its weight is, and the second
/// layer has none. It was saved after two steps.
#[test]
fn a_checkpoint_without_state_for_a_weight_opens_and_that_weight_is_trained() -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/local/checkpoint-1-partial.safetensors");
    let model = loaded(2, DType::BF16, &cpu())?;
    let mut optimizer = Adam::new(model.named_parameters(), 1.0)?;
    assert_eq!(Checkpoint::load(path, &model, &mut optimizer)?.step, 2);
    assert_weights(&model, &[0.75, 1.0], 0.0);
    train(&model, &mut optimizer, 1)?;
    assert_weights(&model, &[0.625, 0.875], 0.0);
    Ok(())
}

#[test]
fn a_step_on_a_gpu_launches_at_most_one_kernel_for_the_weight_and_one_for_each_slot() -> Result<()>
{
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    let weight = Parameter::new(&Tensor::from_vec(vec![1f32; 8], [8], &device)?)?;
    let named = || [("weight".to_owned(), weight.clone())];
    let optimizers: [(Box<dyn Optimizer>, u64); 4] = [
        (Box::new(Sgd::new(named(), 0.1, 0.0)?), 1),
        (Box::new(Sgd::new(named(), 0.1, 0.9)?), 2),
        (Box::new(Adam::new(named(), 0.1)?), 3),
        (Box::new(AdamW::new(named(), 0.1)?), 3),
    ];
    for (mut optimizer, most) in optimizers {
        weight.value().add_grad(Tensor::from_vec(vec![1f32; 8], [8], &device)?)?;
        let before = device.stats()?;
        optimizer.step()?;
        let after = device.stats()?;
        let launches = after.kernel_launches - before.kernel_launches;
        assert!((1..=most).contains(&launches), "{launches} launches, not {most}");
        assert_eq!(after.copies, 0);
    }
    // Each of those first steps is the learning rate, but for AdamW's decay.
    assert!(weight.value().to_vec::<f32>()?.iter().all(|it| (it - 0.5993).abs() < 1e-5));
    Ok(())
}
