//! Our side of the workloads whose results are checked against PyTorch's: an encoder, vision models
//! and attention. `xtask/python/workloads.py` has the same programs.

mod bert;
mod hashed;
mod reference;
mod vision;

use anyhow::{Result, bail};
use teletensor::nn::{Module, Optimizer, Sequential, Sgd, cross_entropy};
use teletensor::{AttentionOptions, DType, Device, Tensor, no_grad};
use tensor_testkit::{Server, status_field};

use self::bert::Bert;
pub use self::bert::ENCODER;
use self::reference::time_and_check;
use crate::{Figure, Figures};

pub const WORKLOADS: [&str; 6] =
    ["encode", "resnet", "mobilenet", "resnet-train", "cnn-train", "attention"];

pub fn measure(workload: &str, server: &Server) -> Result<Figures> {
    let device = &server.connect();
    Ok(match workload {
        "encode" => vec![encode(device)?],
        "resnet" => {
            let model = vision::resnet18(device)?;
            vec![classify("resnet", &model, 1, device)?, classify("resnet-16", &model, 16, device)?]
        }
        "mobilenet" => vec![classify(workload, &vision::mobilenet_v2(device)?, 8, device)?],
        "resnet-train" => {
            let mebibytes =
                |field| status_field(server.pid(), field).map(|bytes| bytes as f64 / 1048576.0);
            let before = mebibytes("VmRSS");
            let model = vision::resnet18(device)?;
            let mut figures = vec![train(workload, &model, [8, 3, 224, 224], 1000, device)?];
            if let (Some(before), Some(peak)) = (before, mebibytes("VmHWM")) {
                figures.push(("resnet-train-memory".into(), peak - before));
            }
            figures
        }
        "cnn-train" => {
            vec![train(workload, &vision::small_cnn(device)?, [64, 3, 32, 32], 10, device)?]
        }
        "attention" => attention(device)?,
        _ => bail!("there is no workload {workload}"),
    })
}

/// 32 sentences of 8 to 64 tokens, padded to the longest.
fn encode(device: &Device) -> Result<Figure> {
    let bert = Bert::load(device)?;
    let is_token = |index: usize| index % 64 < 8 + 56 * (index / 64) / 31;
    let mask = Tensor::from_vec((0..32 * 64).map(is_token).collect::<Vec<_>>(), [32, 64], device)?;
    let ids = hashed::integers(0, &[32, 64], 29_000, device)?.add(1000)?;
    let ids = ids.mul(&mask.to_dtype(ids.dtype())?)?;
    time_and_check("encode", || no_grad(|| bert.embed(&ids, &mask))?.to_vec())
}

fn classify(row: &str, model: &Sequential, batch_size: usize, device: &Device) -> Result<Figure> {
    model.eval();
    let images = hashed::input(0, &[batch_size, 3, 224, 224], device)?;
    time_and_check(row, || no_grad(|| model.forward(&images))?.to_vec())
}

/// An SGD step with momentum, which reads its loss.
fn train(
    row: &str,
    model: &Sequential,
    shape: [usize; 4],
    classes: u32,
    device: &Device,
) -> Result<Figure> {
    let images = hashed::input(0, &shape, device)?;
    let labels = hashed::integers(1, &shape[..1], classes, device)?;
    let mut optimizer = Sgd::new(model.named_parameters(), 1e-4, 0.9)?;
    time_and_check(row, || {
        let loss = cross_entropy(&model.forward(&images)?, &labels, None)?;
        loss.backward()?;
        optimizer.step()?;
        loss.to_vec()
    })
}

/// Each call reads 8 positions of the output, from the first to the last, and of each gradient.
fn attention(device: &Device) -> Result<Figures> {
    let input = |seed| hashed::input(seed, &[1, 8, 4096, 40], device);
    let [q, k, v, gradient] = [input(0)?, input(1)?, input(2)?, input(3)?];
    let positions = Tensor::arange(0, 4096, 585, DType::I32, device)?;
    let read = |tensors: &[Tensor]| -> teletensor::Result<Vec<f32>> {
        let rows = tensors.iter().map(|tensor| tensor.index_select(2, &positions));
        let rows = rows.collect::<teletensor::Result<Vec<Tensor>>>()?;
        Tensor::cat(&rows, 0)?.to_vec()
    };
    let forward = time_and_check("attention", || {
        read(&[q.attention(&k, &v, AttentionOptions::default())?])
    })?;

    let [q, k, v] = [q.require_grad()?, k.require_grad()?, v.require_grad()?];
    let backward = time_and_check("attention-backward", || {
        let output = q.attention(&k, &v, AttentionOptions::default())?;
        output.backward_with(&gradient)?;
        let mut tensors = vec![output.detach()];
        tensors.extend([&q, &k, &v].into_iter().filter_map(Tensor::take_grad));
        read(&tensors)
    })?;
    Ok(vec![forward, backward])
}
