//! Models on a GPU.

use serde_json::Value;
use teletensor::models::unstable::Checkpoint;
use teletensor::{DType, Device, GpuAdapter, GpuOptions, Tensor};
use tensor_testkit::{Server, Transport, has_gpu, hub_model};

use crate::reference::{SMOL, cases, generate_cached, ids};
use crate::tiny::{expected, run};
use crate::{fixture, report};

/// The cases of a model. A software adapter is slow, so it gets the first tokens of the shortest.
fn gpu_cases(model: &str) -> Vec<Value> {
    let mut cases = cases(model);
    if GpuAdapter::all()[0].is_software() && std::env::var_os("WHOLE_REFERENCE").is_none() {
        cases.sort_by_key(|case| ids(case)[0].len());
        cases.truncate(1);
        for case in &mut cases {
            case["token_ids"].as_array_mut().unwrap().truncate(4);
        }
    }
    cases
}

#[test]
fn the_reference_tokens_come_from_a_servers_gpu() {
    if !has_gpu() {
        return;
    }
    let server = Server::start(Transport::Ws, &["--device", "wgpu:0", "--no-store"]);
    for model in [SMOL, "distilbert/distilgpt2"] {
        for case in gpu_cases(model) {
            let count = ids(&case)[1].len().to_string();
            let mut command =
                generate_cached(model, &["--device", &server.spec, "--max-tokens", &count]);
            command.args(["--activations", "f32", "--prompt", case["prompt"].as_str().unwrap()]);
            command.args((case["raw"] == true).then_some("--raw"));
            assert_eq!(report(&mut command)["token_ids"], case["token_ids"], "{command:?}");
        }
    }
}

#[test]
fn each_family_gives_the_tokens_of_transformers_also_split_with_the_cpu() {
    for name in ["llama3", "qwen2", "gpt2"].into_iter().take_while(|_| has_gpu()) {
        for devices in
            [&["--device", "wgpu:0"][..], &["--device", "cpu", "--device", "0", "--split", "1,1"]]
        {
            let flags = [devices, &["--activations", "f32", "--max-tokens", "12"]].concat();
            assert_eq!(run(name, &fixture(name), &flags)["token_ids"], expected(name)["token_ids"]);
        }
    }
}

#[test]
fn a_gpu_gives_the_reference_tokens_in_10_launches_a_layer_and_compiles_nothing_after_two_steps() {
    if !has_gpu() {
        return;
    }
    for name in [SMOL, "distilbert/distilgpt2"] {
        let Some(folder) = hub_model(name) else { continue };
        let device = Device::wgpu_with(0, &GpuOptions::default()).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap().with_activations(Some(DType::F32));
        let model = checkpoint.load(&device).unwrap();
        for case in gpu_cases(name) {
            let [prompt, want] = ids(&case);
            let mut state = model.start(prompt.len() + want.len()).unwrap();
            let mut next = Tensor::from_slice(&prompt, [prompt.len()], &device).unwrap();
            let mut chosen = Vec::new();
            let mut steps = |count| {
                for _ in 0..count {
                    next = model.forward(&next, &mut state).unwrap().argmax(-1, false).unwrap();
                    chosen.push(next.clone());
                }
                device.stats().unwrap()
            };
            let second = steps(2);
            let last = steps(want.len() - 2);
            let got = chosen.iter().map(|id| id.item::<i64>().unwrap() as u32);
            assert_eq!(Vec::from_iter(got), want, "{name}");

            // The embeddings, the angles, the head and the choice of a token take the others.
            const OUTSIDE_LAYERS: usize = 12;
            let launches =
                (last.kernel_launches - second.kernel_launches) as usize / (want.len() - 2);
            let layers = model.config().layers;
            println!("{name}: {launches} launches for {layers} layers");
            assert!(
                (8 * layers..=10 * layers + OUTSIDE_LAYERS).contains(&launches),
                "{name}: {launches}"
            );
            assert_eq!(last.kernel_compilations, second.kernel_compilations, "{name}");
            assert_eq!(last.copies, 0, "{name}");
        }
    }
}
