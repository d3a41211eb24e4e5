//! Loading streams, so neither side holds more than it must.
#![cfg(target_os = "linux")]

use std::process::Stdio;
use std::time::Duration;

use teletensor::nn::{WeightFiles, save_safetensors};
use teletensor::{DType, Device, Tensor};
use tensor_testkit::{Server, Transport, status_field};

use crate::{copy_of, edit_json, generate};

const MIB: u64 = 1 << 20;

#[test]
fn a_tensor_of_320_mib_loads_with_little_memory_beside_it() {
    let (folder, device, rows) = (copy_of("qwen2"), Device::cpu(), 7_000_000);
    let files = WeightFiles::open(folder.path()).unwrap();
    let grown = |name: &str| match name {
        "model.embed_tokens.weight" => Tensor::ones([1], DType::F16, &device)?.expand([rows, 24]),
        _ => files.load(name, &device),
    };
    let tensors: Vec<_> = files.iter().map(|(name, _)| (name, grown(name).unwrap())).collect();
    save_safetensors(
        folder.path().join("model.safetensors"),
        tensors.iter().map(|(name, it)| (*name, it)),
    )
    .unwrap();
    edit_json(&folder.path().join("config.json"), |config| config["vocab_size"] = rows.into());

    for (dtype, size) in [("f16", 2), ("f32", 4)] {
        let server = Server::start(Transport::Ws, &[]);
        let mut command = generate(
            folder.path(),
            &["--device", &server.spec, "--dtype", dtype, "--max-tokens", "1"],
        );
        let mut client = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut client_peak = 0;
        while client.try_wait().unwrap().is_none() {
            client_peak = status_field(client.id(), "VmHWM").unwrap_or(client_peak);
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(client.wait().unwrap().success());
        let (weights, server_peak) =
            (rows as u64 * 24 * size, status_field(server.pid(), "VmHWM").unwrap());
        println!(
            "{dtype}: client {} MiB, server {} MiB for weights of {}",
            client_peak / MIB,
            server_peak / MIB,
            weights / MIB
        );
        assert!(
            (MIB..200 * MIB).contains(&client_peak)
                && (weights..weights + 150 * MIB).contains(&server_peak)
        );
    }
}
