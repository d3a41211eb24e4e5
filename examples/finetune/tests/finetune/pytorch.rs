//! From the same weights and batches, the losses follow those in `references.json`.

use anyhow::Result;
use serde_json::{Value, from_value};
use teletensor::models::unstable::{Checkpoint, Tuning};
use teletensor::nn::{
    Adam, AdamW, BatchNorm, Conv1d, Conv2d, LayerNorm, Linear, Members, Module, MultiheadAttention,
    Optimizer, RmsNorm, Sgd, WeightFiles, clip_grad_norm, cross_entropy,
};
use teletensor::{AttentionOptions, ConvOptions, Device, PoolOptions, Tensor};
use tensor_testkit::{Server, Transport, has_gpu, hub_model};

use crate::{assert_follows, fixture, tiny};

fn references() -> Value {
    serde_json::from_slice(&std::fs::read(fixture("references.json")).unwrap()).unwrap()
}

fn check_model(name: &str, device: &Device) -> Result<()> {
    let case = &references()["models"][name];
    let folder = if name.contains('/') { hub_model(name) } else { Some(tiny(name)) };
    let Some(folder) = folder else { return Ok(()) };
    let model = Checkpoint::open(&folder)?.with_tuning(Tuning::Full).load(device)?;
    let (mut optimizer, mut losses) =
        (AdamW::new(model.named_parameters(), from_value(case["rate"].clone())?)?, Vec::new());
    for batch in from_value::<Vec<Vec<Vec<u32>>>>(case["batches"].clone())? {
        let loss = model.loss(&Tensor::from_vec(
            batch.concat(),
            [batch.len(), batch[0].len()],
            device,
        )?)?;
        loss.backward().and(optimizer.step())?;
        losses.push(loss.item()?);
    }
    assert_follows(
        &losses,
        &from_value::<Vec<f32>>(case["losses"].clone())?,
        1e-3,
        &format!("{name} on {device}"),
    );
    Ok(())
}

#[test]
fn twenty_adamw_steps_on_distilgpt2_and_on_each_family_follow_pytorch() -> Result<()> {
    let server = Server::start(Transport::Ws, &[]);
    ["distilbert/distilgpt2", "llama3", "qwen2"]
        .into_iter()
        .try_for_each(|name| check_model(name, &server.connect()))
}

#[test]
fn training_on_a_gpu_follows_pytorch() -> Result<()> {
    if has_gpu() {
        check_model("llama3", &Device::wgpu(0)?).and(check_network("adamw", &Device::wgpu(0)?))
    } else {
        Ok(())
    }
}

struct Network {
    first: Conv2d,
    second: Conv1d,
    norms: [BatchNorm; 2],
    attention: MultiheadAttention,
    layer_norm: LayerNorm,
    rms_norm: RmsNorm,
    head: Linear,
}

impl Module for Network {
    fn members(&self) -> Members {
        Members::default()
            .module("first", &self.first)
            .module("first_norm", &self.norms[0])
            .module("second", &self.second)
            .module("second_norm", &self.norms[1])
            .module("attention", &self.attention)
            .module("layer_norm", &self.layer_norm)
            .module("rms_norm", &self.rms_norm)
            .module("head", &self.head)
    }
}

impl Network {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            first: Conv2d::new(3, 6, [3, 3], ConvOptions::default().padding([1, 1]), device)?,
            second: Conv1d::new(6, 8, [3], ConvOptions::default().stride([2]).groups(2), device)?,
            norms: [BatchNorm::new(6, device)?, BatchNorm::new(8, device)?],
            attention: MultiheadAttention::new(8, 2, device)?,
            layer_norm: LayerNorm::new(8, 1e-5, device)?,
            rms_norm: RmsNorm::new(8, 1e-5, device)?,
            head: Linear::new(8, 4, device)?,
        })
    }

    fn loss(&self, images: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let x = self.norms[0]
            .forward(&self.first.forward(images)?)?
            .relu()?
            .max_pool2d(PoolOptions::new([2, 2]))?;
        let x = self.norms[1]
            .forward(&self.second.forward(&x.flatten(2, 3)?)?)?
            .tanh()?
            .transpose(1, 2)?;
        let normed = self.layer_norm.forward(&x)?;
        let x = self.rms_norm.forward(&x.add(&self.attention.forward(
            &normed,
            &normed,
            AttentionOptions::default(),
        )?)?)?;
        Ok(cross_entropy(&self.head.forward(&x.mean_dim(1, false)?)?, labels, Some(3))?)
    }
}

fn check_network(name: &str, device: &Device) -> Result<()> {
    let (network, start) =
        (Network::new(device)?, WeightFiles::open(fixture("network.safetensors"))?);
    let parameters = network.named_parameters();
    parameters
        .iter()
        .try_for_each(|(name, parameter)| parameter.set(&start.load(name, device)?))?;
    let mut optimizer: Box<dyn Optimizer> = match name {
        "adamw" => Box::new(AdamW::new(parameters.clone(), 1e-2)?),
        "adam" => Box::new(
            Adam::new(parameters.clone(), 1e-2)?
                .with_betas(0.8, 0.9)?
                .with_eps(1e-3)?
                .with_weight_decay(0.1)?,
        ),
        _ => Box::new(Sgd::new(parameters.clone(), 0.1, 0.9)?.with_weight_decay(0.01)?),
    };
    let (images, labels) = (start.load("images", device)?, start.load("labels", device)?);
    let (loss_at, mut losses) = (
        |step: usize| network.loss(&images.select(0, step % 2)?, &labels.select(0, step % 2)?),
        Vec::new(),
    );
    for step in 0..20 {
        let loss = loss_at(step)?;
        loss.backward()?;
        if name == "sgd" {
            clip_grad_norm(&parameters, 0.5)?;
        }
        optimizer.step()?;
        losses.push(loss.item()?);
    }
    network.eval();
    losses.push(loss_at(0)?.item()?);
    // A bias before a batch norm has only rounding errors for a gradient, which AdamW makes full
    // steps of. Training cancels that bias, but the running averages lag behind it.
    let (want, compared) = (
        from_value::<Vec<f32>>(references()["network"][name].clone())?,
        if name == "adamw" { 20 } else { 21 },
    );
    assert_follows(
        &losses[..compared],
        &want[..compared],
        1e-3,
        &format!("the network with {name} on {device}"),
    );
    Ok(())
}

#[test]
fn a_convolutional_network_with_batch_norm_follows_pytorch_with_each_optimizer() -> Result<()> {
    let server = Server::start(Transport::Ws, &[]);
    ["adamw", "adam", "sgd"].into_iter().try_for_each(|name| check_network(name, &server.connect()))
}
