//! Tiny random checkpoints that transformers made, for the families and layouts that are too
//! large to download, and for the behaviour of the loop.

use std::time::Duration;

use serde_json::{Value, json};
use teletensor::models::unstable::{self, Checkpoint, Generation, Model};
use teletensor::nn::WeightFiles;
use teletensor::{CpuOptions, Device, Tensor};
use tensor_testkit::{DelayProxy, Server, Transport};

use crate::{copy_of, edit_json, fixture, generate, read_json, report};

pub fn expected(name: &str) -> Value {
    read_json(&fixture(name).join("expected.json"))
}

/// Runs a tiny model on its expected prompt.
pub fn run(name: &str, folder: &std::path::Path, arguments: &[&str]) -> Value {
    report(
        generate(folder, arguments).args(["--prompt", expected(name)["prompt"].as_str().unwrap()]),
    )
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn load(name: &str, device: &Device) -> Model {
    Checkpoint::open(&fixture(name)).unwrap().load(device).unwrap()
}

fn own_cpu() -> Device {
    Device::cpu_with(&CpuOptions::default())
}

#[test]
fn each_family_gives_the_logits_of_transformers() {
    let server = Server::start(Transport::Ws, &[]);
    for (name, device) in ["llama3", "qwen2", "gpt2"]
        .into_iter()
        .flat_map(|name| [(name, own_cpu()), (name, server.connect())])
    {
        let (model, prompt) = (load(name, &device), ids(&expected(name)["prompt_ids"]));
        let want = WeightFiles::open(fixture(name).join("expected.safetensors"))
            .unwrap()
            .load("logits", &device)
            .unwrap();
        // The prompt goes in as two pieces, and its last seven tokens one at a time.
        let (head, tail) = prompt.split_at(prompt.len() - 7);
        let mut state = model.start(prompt.len()).unwrap();
        let mut step = |ids: &[u32]| {
            model
                .forward(&Tensor::from_slice(ids, [ids.len()], &device).unwrap(), &mut state)
                .unwrap()
        };
        let logits: Vec<_> = [&head[..9], &head[9..]]
            .into_iter()
            .chain(tail.chunks(1))
            .map(&mut step)
            .skip(1)
            .collect();
        let error =
            Tensor::cat(&logits, 0).unwrap().sub(&want).unwrap().abs().unwrap().max().unwrap();
        assert!(error.item::<f32>().unwrap() < 1e-4, "{name} on {device} is off by {error}");
        assert_eq!(device.stats().unwrap().copies, 0);
    }
}

#[test]
fn the_chat_template_and_the_tokens_are_those_of_transformers() {
    for name in ["llama3", "qwen2", "gpt2"] {
        let (got, want) = (run(name, &fixture(name), &["--max-tokens", "12"]), expected(name));
        assert_eq!(
            (&got["prompt_ids"], &got["token_ids"]),
            (&want["prompt_ids"], &want["token_ids"])
        );
        assert_eq!(
            run(name, &fixture(name), &["--raw", "--max-tokens", "1"])["prompt_ids"],
            want["raw_prompt_ids"]
        );
    }
}

#[test]
fn the_older_spelling_of_a_configuration_and_windows_text_read_the_same() {
    let folder = copy_of("llama3");
    edit_json(&folder.path().join("config.json"), |config| {
        let mut rope = config.as_object_mut().unwrap().remove("rope_parameters").unwrap();
        config["rope_theta"] = rope.as_object_mut().unwrap().remove("rope_theta").unwrap();
        config["rope_scaling"] = rope;
    });
    for file in folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().unwrap() != "safetensors" {
            let text = std::fs::read_to_string(&file).unwrap().replace('\n', "\r\n");
            std::fs::write(file, format!("\u{feff}{text}")).unwrap();
        }
    }
    assert_eq!(
        run("llama3", folder.path(), &["--max-tokens", "12"])["token_ids"],
        expected("llama3")["token_ids"]
    );
}

#[test]
fn the_text_ends_at_a_stop_token_or_with_the_context() {
    let (folder, want) = (copy_of("llama3"), expected("llama3"));
    let (tokens, prompt) = (ids(&want["token_ids"]), ids(&want["prompt_ids"]));
    edit_json(&folder.path().join("config.json"), |config| {
        config["max_position_embeddings"] = json!(prompt.len() + 5)
    });
    assert_eq!(ids(&run("llama3", folder.path(), &[])["token_ids"]), tokens[..5]);

    edit_json(&folder.path().join("generation_config.json"), |config| {
        config["eos_token_id"] = json!([1, tokens[2]])
    });
    let end = tokens.iter().position(|id| *id == tokens[2]).unwrap();
    let stopped = run("llama3", folder.path(), &[]);
    assert_eq!(ids(&stopped["token_ids"]), tokens[..=end]);
    let printed = generate(folder.path(), &["--prompt", want["prompt"].as_str().unwrap()])
        .output()
        .unwrap()
        .stdout;
    assert_eq!(
        String::from_utf8(printed).unwrap(),
        format!("{}\n", stopped["text"].as_str().unwrap())
    );
}

#[test]
fn sampled_tokens_follow_the_softmax_and_the_seed() {
    let (device, prompt, temperature) = (own_cpu(), [5, 6], 0.7);
    let model = load("qwen2", &device);
    let logits = model
        .forward(&Tensor::from_slice(&prompt, [2], &device).unwrap(), &mut model.start(2).unwrap())
        .unwrap();
    let probabilities: Vec<f32> =
        logits.div(temperature).unwrap().softmax(-1).unwrap().to_vec().unwrap();
    device.manual_seed(3);
    let mut counts = vec![0f32; probabilities.len()];
    for _ in 0..4000 {
        let sample =
            Generation { prompt: &prompt, max_tokens: 1, context: 128, temperature, stop: &[] };
        counts[sample.run(&model, |_| Ok(())).unwrap().tokens[0] as usize] += 1.0;
    }
    for (count, probability) in counts.into_iter().zip(probabilities) {
        assert!(
            (count - 4000.0 * probability).abs() < 4.5 * (4000.0 * probability).sqrt() + 2.0,
            "{count} samples at {probability}"
        );
    }

    let sampled = |arguments: &[&str]| {
        run("qwen2", &fixture("qwen2"), &[&["--temperature", "1"], arguments].concat())["token_ids"]
            .clone()
    };
    assert_eq!(sampled(&["--seed", "1"]), sampled(&["--seed", "1", "--device", "cpu"]));
    assert_ne!(sampled(&["--seed", "1"]), sampled(&["--seed", "2"]));
}

#[test]
fn the_loop_runs_ahead_on_a_long_link_and_never_past_its_limit() {
    let server = Server::start(Transport::Ws, &[]);
    let proxy = DelayProxy::start(server.address(), Duration::from_millis(100)).unwrap();
    let generation =
        Generation { prompt: &[5, 6], max_tokens: 120, context: 128, temperature: 1.0, stop: &[] };
    let ops_of = |device: &Device, emit: &mut dyn FnMut()| {
        let model = load("qwen2", device);
        let generated = generation.run(&model, |_| {
            emit();
            Ok(())
        });
        assert_eq!(generated.unwrap().tokens.len(), 120);
        device.stats().unwrap().ops as f64
    };
    let near = ops_of(&own_cpu(), &mut || ());
    // How many steps the server has received, beyond the tokens that the client has seen.
    let (mut seen, mut lead) = (0.0, 0f64);
    let far = ops_of(&format!("ws://{}", proxy.address).parse().unwrap(), &mut || {
        seen += 1.0;
        lead = lead.max(server.status().ops as f64 / near * 120.0 - seen);
    });
    assert!(lead > 4.0, "it ran only {lead} steps ahead");
    assert!((far / near - 1.0).abs() < 0.02, "{far} ops against {near}");
}

#[test]
fn the_loop_runs_ahead_by_the_farthest_of_its_servers() {
    let (near, far) = (Server::start(Transport::Ws, &[]), Server::start(Transport::Ws, &[]));
    let delays = [Duration::from_millis(100), Duration::ZERO];
    let proxy = DelayProxy::with_delays(delays, far.address()).unwrap();
    let devices = [near.connect(), format!("ws://{}", proxy.address).parse().unwrap()];
    let generation =
        Generation { prompt: &[5], max_tokens: 120, context: 128, temperature: 0.0, stop: &[] };
    let checkpoint = Checkpoint::open(&fixture("llama3")).unwrap();
    let placements = unstable::split(&checkpoint, &generation, &devices, &[1.0, 1.0]).unwrap();
    let (model, mut received) = (checkpoint.load_split(&placements).unwrap(), Vec::new());
    let count = |_| {
        received.push(near.status().ops as f64);
        Ok(())
    };
    generation.run(&model, count).unwrap();
    let lead = (1..)
        .zip(&received)
        .map(|(seen, ops)| ops / received[119] * 120.0 - f64::from(seen))
        .fold(0.0, f64::max);
    assert!(lead > 6.0, "it ran only {lead} steps ahead");
}
