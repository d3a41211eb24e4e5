//! Our side of each workload. Each checks its result.

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use teletensor::models::unstable::{Checkpoint, Generation, Model, Tuning};
use teletensor::nn::{AdamW, Module, Optimizer, Parameter, Sgd, mse_loss};
use teletensor::{DType, Device, Quantization, Tensor};

use crate::hub::locate;
use crate::{Figures, gpu, median, median_seconds};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const TRAINED_MODEL: &str = "distilbert/distilgpt2";
/// A prompt, and what transformers answers with [`MODEL`].
const REFERENCE: &str = include_str!("reference.json");

pub fn measure(workload: &str, device: &Device) -> Result<Figures> {
    let figure = match workload {
        "rtt" => 1e6 * round_trip(device)?,
        "stream" | "gpu-stream" => 100.0 / stream(device, 100_000)?,
        "bulk" => return bulk(device, 64),
        "gpu-matmul" | "gpu-attention" => return gpu::kernels(workload, device),
        "gpu-decode" => return gpu::decode(device),
        "matmul" => 2.0 * 1024f64.powi(3) / 1e9 / matmul(device)?,
        "decode" => 64.0 / generate(&load(device)?, &[100], 64)?,
        "decode-2048" => decode_late(&load(device)?)?,
        "decode-q8_0" | "decode-q4_0" => {
            64.0 / generate(
                &load_quantized(device, workload["decode-".len()..].parse()?)?,
                &[100],
                64,
            )?
        }
        "prefill" => 128.0 / generate(&load(device)?, &Vec::from_iter(100..228), 1)?,
        "train" => 1e6 * train(device)?,
        "finetune" => finetune(device)?,
        _ => bail!("there is no workload {workload}"),
    };
    Ok(vec![(workload.into(), figure)])
}

fn round_trip(device: &Device) -> Result<f64> {
    let x = Tensor::ones([16], DType::F32, device)?;
    median_seconds(2000, || {
        ensure!(x.add(1.0)?.to_vec::<f32>()? == [2.0; 16]);
        Ok(())
    })
}

pub fn stream(device: &Device, ops: u32) -> Result<f64> {
    median_seconds(3, || chain(device, ops))
}

pub fn chain(device: &Device, ops: u32) -> Result<()> {
    let one = Tensor::ones([4, 4], DType::F32, device)?;
    let total = (0..ops).try_fold(one.clone(), |x, _| x.add(&one))?;
    ensure!(total.to_vec::<f32>()? == [ops as f32 + 1.0; 16]);
    Ok(())
}

pub fn bulk(device: &Device, mebibytes: u32) -> Result<Figures> {
    let values: Vec<f32> = (0..mebibytes << 18).map(|i| i as f32).collect();
    let (mut unsent, mut sent) = (vec![values.clone(); 6], Tensor::ones([1], DType::F32, device)?);
    let up = median_seconds(5, || {
        sent = Tensor::from_vec(unsent.pop().unwrap_or_default(), [values.len()], device)?;
        Ok(device.sync()?)
    })?;
    let down = median_seconds(5, || {
        ensure!(sent.to_vec::<f32>()?.last() == values.last());
        Ok(())
    })?;
    ensure!(sent.to_vec::<f32>()? == values);
    let size = f64::from(mebibytes);
    Ok(vec![("bulk-up".into(), size / up), ("bulk-down".into(), size / down)])
}

fn matmul(device: &Device) -> Result<f64> {
    let random = || Tensor::randn([1024, 1024], DType::F32, device);
    let (a, b) = (random()?, random()?);
    // The sum of a matmul is the dot product of one side's column sums and the other's row sums.
    let expected: f32 = a.sum_dim(0, false)?.mul(&b.sum_dim(1, false)?)?.sum()?.item()?;
    median_seconds(15, || {
        ensure!((a.matmul(&b)?.sum()?.item::<f32>()? - expected).abs() < 1.0);
        Ok(())
    })
}

pub fn greedy(prompt: &[u32], max_tokens: usize) -> Generation<'_> {
    Generation { prompt, max_tokens, context: usize::MAX, temperature: 0.0, stop: &[] }
}

fn load(device: &Device) -> Result<Model> {
    checked(Checkpoint::open(&locate(MODEL)?)?.with_activations(Some(DType::F32)).load(device)?)
}

/// The model, once it has given a reference text.
pub fn checked(model: Model) -> Result<Model> {
    let case = serde_json::from_str::<Value>(REFERENCE)?;
    let ids = |field: &str| serde_json::from_value::<Vec<u32>>(case[field].clone());
    let (prompt, expected) = (ids("prompt_ids")?, ids("token_ids")?);
    ensure!(greedy(&prompt, expected.len()).run(&model, |_| Ok(()))?.tokens == expected);
    Ok(model)
}

/// The quantized model, once it finds a reference text likely.
fn load_quantized(device: &Device, format: Quantization) -> Result<Model> {
    let model = Checkpoint::open(&locate(MODEL)?)?.with_quantization(Some(format)).load(device)?;
    let case = serde_json::from_str::<Value>(REFERENCE)?;
    let ids = |field: &str| serde_json::from_value::<Vec<u32>>(case[field].clone());
    let text = [ids("prompt_ids")?, ids("token_ids")?].concat();
    // A token at a time, which takes the kernels that are timed.
    let (mut state, mut loss) = (model.start(text.len())?, 0.0);
    for pair in text.windows(2) {
        let logits = model.forward(&Tensor::from_slice(&pair[..1], [1], device)?, &mut state)?;
        let likelihoods = logits.log_softmax(-1)?.to_vec::<f32>()?;
        loss -= likelihoods[pair[1] as usize] / (text.len() - 1) as f32;
    }
    ensure!(loss < 4.0, "as {format}, the model's loss on its own text is {loss}");
    Ok(model)
}

pub fn generate(model: &Model, prompt: &[u32], count: usize) -> Result<f64> {
    let mut first = None;
    median_seconds(5, || {
        let tokens = greedy(prompt, count).run(model, |_| Ok(()))?.tokens;
        ensure!(tokens.len() == count && tokens == *first.get_or_insert_with(|| tokens.clone()));
        Ok(())
    })
}

/// Tokens in a second over the last 64 of a context of 2,048.
fn decode_late(model: &Model) -> Result<f64> {
    let prompt = Vec::from_iter(100..100 + 2048 - 64);
    let run = || greedy(&prompt, 65).run(model, |_| Ok(()));
    let first = run()?;
    let rate = |_| {
        let later = run()?;
        ensure!(later.tokens.len() == 65 && later.tokens == first.tokens);
        Ok(64.0 / later.decode.as_secs_f64())
    };
    (0..3).map(rate).collect::<Result<_>>().map(median)
}

/// The seconds of a step that reads its loss, which has to fall over the `runs`.
fn steps(
    runs: usize,
    mut optimizer: impl Optimizer,
    loss: impl Fn() -> teletensor::Result<Tensor>,
) -> Result<f64> {
    let mut losses = Vec::<f32>::new();
    let seconds = median_seconds(runs, || {
        let loss = loss()?;
        loss.backward().and(optimizer.step())?;
        losses.push(loss.item()?);
        Ok(())
    })?;
    ensure!(losses[runs] < losses[0], "the loss went from {} to {}", losses[0], losses[runs]);
    Ok(seconds)
}

fn train(device: &Device) -> Result<f64> {
    let (optimizer, loss) = small_network(device)?;
    steps(300, optimizer, loss)
}

pub fn small_network(device: &Device) -> Result<(Sgd, impl Fn() -> teletensor::Result<Tensor>)> {
    let random = |rows| Tensor::randn([rows, 64], DType::F32, device);
    let (input, wanted) = (random(32)?, random(32)?);
    let layer = |number: u8| Ok((number.to_string(), Parameter::new(&random(64)?.mul(0.1)?)?));
    let layers = (0..8).map(layer).collect::<Result<Vec<_>>>()?;
    Ok((Sgd::new(layers.clone(), 0.01, 0.0)?, move || {
        mse_loss(
            &layers
                .iter()
                .try_fold(input.clone(), |x, (_, weight)| x.matmul(&weight.value())?.relu())?,
            &wanted,
        )
    }))
}

/// The model takes 128 tokens of each row, as the peer's does, and the last is a target only.
fn finetune(device: &Device) -> Result<f64> {
    let model =
        Checkpoint::open(&locate(TRAINED_MODEL)?)?.with_tuning(Tuning::Full).load(device)?;
    let ids = Tensor::rand([4, 129], DType::F32, device)?.mul(50_000)?.to_dtype(DType::I32)?;
    steps(3, AdamW::new(model.named_parameters(), 1e-4)?, || model.loss(&ids))
}
