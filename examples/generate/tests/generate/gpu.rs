//! Models on a GPU.

use serde_json::Value;
use teletensor::models::unstable::Checkpoint;
use teletensor::{Device, GpuAdapter, GpuOptions, Tensor};
use tensor_testkit::{Server, Transport, has_gpu, hub_model};

use crate::reference::{SMOL, cases, generate_cached};
use crate::tiny::{expected, run};
use crate::{fixture, report};

#[test]
fn the_reference_tokens_come_from_a_gpu_in_process_and_through_a_server() {
    if !has_gpu() {
        return;
    }
    let server = Server::start(Transport::Ws, &["--device", "wgpu:0"]);
    // A software adapter is slow, so it gets the first tokens of the shortest prompts.
    let whole =
        !GpuAdapter::all()[0].is_software() || std::env::var_os("WHOLE_REFERENCE").is_some();
    let list = |case: &Value, field: &str| case[field].as_array().unwrap().clone();
    for model in [SMOL, "distilbert/distilgpt2"] {
        let mut cases = cases(model);
        cases.sort_by_key(|case| list(case, "prompt_ids").len());
        cases.truncate(if whole { usize::MAX } else { 1 });
        for (case, device) in cases.iter().flat_map(|case| [(case, "wgpu:0"), (case, &server.spec)])
        {
            let mut want = list(case, "token_ids");
            want.truncate(if whole { usize::MAX } else { 4 });
            let mut command = generate_cached(
                model,
                &["--device", device, "--max-tokens", &want.len().to_string()],
            );
            command
                .args(["--prompt", case["prompt"].as_str().unwrap()])
                .args((case["raw"] == true).then_some("--raw"));
            assert_eq!(list(&report(&mut command), "token_ids"), want, "{command:?}");
        }
    }
}

#[test]
fn each_family_gives_the_tokens_of_transformers_also_split_with_the_cpu() {
    for name in ["llama3", "qwen2", "gpt2"].into_iter().take_while(|_| has_gpu()) {
        for devices in
            [&["--device", "wgpu:0"][..], &["--device", "cpu", "--device", "0", "--split", "1,1"]]
        {
            assert_eq!(
                run(name, &fixture(name), &[devices, &["--max-tokens", "12"]].concat())["token_ids"],
                expected(name)["token_ids"]
            );
        }
    }
}

#[test]
fn a_decode_step_takes_at_most_14_launches_a_layer_and_compiles_nothing_after_the_second() {
    for name in [SMOL, "distilbert/distilgpt2"]
        .into_iter()
        .filter(|name| has_gpu() && !cases(name).is_empty())
    {
        let device = Device::wgpu_with(0, &GpuOptions::default()).unwrap();
        let model = Checkpoint::open(&hub_model(name).unwrap()).unwrap().load(&device).unwrap();
        let (mut state, mut next) =
            (model.start(16).unwrap(), Tensor::from_vec(vec![5u32, 6], [2], &device).unwrap());
        let mut tokens = |count| {
            for _ in 0..count {
                next = model.forward(&next, &mut state).unwrap().argmax(-1, false).unwrap();
            }
            device.stats().unwrap()
        };
        let (second, last) = (tokens(2), tokens(4));
        let launches = (last.kernel_launches - second.kernel_launches) as f64
            / 4.0
            / model.config().layers as f64;
        println!(
            "{name}: {launches:.1} launches a layer, with those outside the layers; {} kernels",
            last.kernel_compilations
        );
        assert!((8.0..=14.0).contains(&launches), "{name}: {launches}");
        assert_eq!(
            (last.kernel_compilations, last.copies),
            (second.kernel_compilations, 0),
            "{name}"
        );
    }
}
