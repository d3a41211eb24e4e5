//! What `cargo xtask gpu-check` packs: the conformance suite and the GPU benchmarks, for a machine
//! with a GPU and no network.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::json;
use teletensor::models::unstable::{Checkpoint, Model};
use teletensor::nn::save_safetensors;
use teletensor::{DType, Device, RemoteServer, Tensor};
use tensor_testkit::{Server, Transport, clean_command, conformance};

use crate::ours;

/// Checks a GPU's results, in this process and through a server, and then times it.
#[derive(Parser)]
struct Arguments {
    /// The GPU, or the device string of a server that hosts it
    #[arg(default_value = "wgpu:0")]
    device: String,
    /// Be the server
    #[arg(long, hide = true)]
    serve: bool,
}

pub fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let local: Device = arguments.device.parse()?;
    if arguments.serve {
        let server = RemoteServer::new([local]).with_websocket("127.0.0.1:0").start()?;
        println!("TELETENSOR_DEVICE={}", server.device_strings()[0]);
        server.wait();
        return Ok(());
    }
    println!("{local}: {}", local.name()?);
    if arguments.device.contains("://") {
        return check_served(&local);
    }
    println!("conformance in process: {} cases pass", conformance::run(&local)?);
    let mut command = clean_command(std::env::current_exe()?);
    let server = Server::from_command(command.args(["--serve", &arguments.device]), Transport::Ws);
    check_served(&server.connect())
}

fn check_served(served: &Device) -> Result<()> {
    println!("conformance through a server: {} cases pass", conformance::run(served)?);
    check_large_f16_matmul(served)?;

    for (workload, unit) in [("stream", "k ops/s"), ("matmul", "GFLOP/s")] {
        println!("{workload}: {:.2} {unit}", ours::measure(workload, served)?[0].1);
    }
    let folder = tempfile::tempdir()?;
    write_random_model(folder.path())?;
    let [model, reference] =
        [served, &Device::cpu()].map(|device| Checkpoint::open(folder.path())?.load(device));
    let model = model?;
    let error = logits(&model)?
        .to_device(&Device::cpu())?
        .sub(&logits(&reference?)?)?
        .abs()?
        .max()?
        .item::<f32>()?;
    ensure!(error < 1e-3, "the logits are {error} away from the CPU's");
    println!("decode: {:.2} tokens/s", 64.0 / ours::generate(&model, &[100], 64)?);
    Ok(())
}

/// The suite's matmuls are too small for a GPU's tensor cores.
fn check_large_f16_matmul(device: &Device) -> Result<()> {
    let a = Tensor::rand([300, 520], DType::F32, device)?.mul(2)?.floor()?;
    let a_f16 = a.to_dtype(DType::F16)?;
    let found = a_f16.matmul(&a_f16.t()?)?.to_dtype(DType::F32)?;
    ensure!(found.eq(&a.matmul(&a.t()?)?)?.all()?.item::<bool>()?, "a large f16 matmul is wrong");
    Ok(())
}

/// The logits after a prompt and one more token.
fn logits(model: &Model) -> Result<Tensor> {
    let (mut state, ids) =
        (model.start(32)?, Tensor::arange(100, 120, 1, DType::I32, model.device())?);
    model.forward(&ids, &mut state)?;
    Ok(model.forward(&ids.narrow(0, 0, 1)?, &mut state)?)
}

/// A checkpoint in the shapes of SmolLM2-135M.
fn write_random_model(folder: &Path) -> Result<()> {
    let (hidden, inner, keys, layers, vocabulary) = (576, 1536, 192, 30, 49_152);
    let config = json!({
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "vocab_size": vocabulary, "num_attention_heads": 9, "num_key_value_heads": 3,
        "max_position_embeddings": 8192, "tie_word_embeddings": true,
    });
    std::fs::write(folder.join("config.json"), config.to_string())?;
    let in_a_layer: [(_, &[usize]); 9] = [
        ("input_layernorm", &[hidden]),
        ("self_attn.q_proj", &[hidden, hidden]),
        ("self_attn.k_proj", &[keys, hidden]),
        ("self_attn.v_proj", &[keys, hidden]),
        ("self_attn.o_proj", &[hidden, hidden]),
        ("post_attention_layernorm", &[hidden]),
        ("mlp.gate_proj", &[inner, hidden]),
        ("mlp.up_proj", &[inner, hidden]),
        ("mlp.down_proj", &[hidden, inner]),
    ];
    let (device, table, norm) = (Device::cpu(), [vocabulary, hidden], [hidden]);
    device.manual_seed(1);
    let shapes = (0..layers).flat_map(|layer| {
        in_a_layer.map(|(name, shape)| (format!("layers.{layer}.{name}"), shape))
    });
    let random = |(name, shape): (String, &[usize])| {
        let values = Tensor::randn(shape, DType::BF16, &device)?
            .mul(0.04)?
            .add(usize::from(shape.len() == 1))?;
        Ok((format!("{name}.weight"), values))
    };
    let tensors: Vec<_> = shapes
        .chain([("embed_tokens".into(), &table[..]), ("norm".into(), &norm)])
        .map(random)
        .collect::<Result<_>>()?;
    Ok(save_safetensors(
        folder.join("model.safetensors"),
        tensors.iter().map(|(name, tensor)| (&**name, tensor)),
    )?)
}
