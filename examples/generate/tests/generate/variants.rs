//! The tiny models with their files changed as real models have them. `make_variants.py` lists the
//! changes, with what transformers computes from each.

use std::path::Path;

use serde_json::{Value, json};
use teletensor::models::unstable::{Checkpoint, Generation, GenerationConfig, Model};
use teletensor::nn::{WeightFiles, save_safetensors};
use teletensor::{Device, Tensor};
use tempfile::TempDir;
use tensor_testkit::has_gpu;

use crate::tiny::{expected, run};
use crate::{copy_files, copy_of, edit_json, fixture, read_json};

const ABSENT: &str = "(absent)";

pub fn group(name: &str) -> Vec<Value> {
    let variants = read_json(&fixture("variants.json"))[name].as_array().unwrap().clone();
    assert!(!variants.is_empty());
    variants
}

/// Replaces the weights in `folder` with what `edit` makes of them.
pub fn edit_tensors(
    folder: &Path,
    edit: impl FnOnce(&mut std::collections::BTreeMap<String, Tensor>),
) {
    let files = WeightFiles::open(folder).unwrap();
    let load = |(name, _): (&str, _)| (name.to_owned(), files.load(name, &Device::cpu()).unwrap());
    let mut tensors = files.iter().map(load).collect();
    edit(&mut tensors);
    let tensors = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor));
    save_safetensors(folder.join("model.safetensors"), tensors).unwrap();
}

pub fn build(variant: &Value) -> TempDir {
    let folder = copy_of(variant["model"].as_str().unwrap());
    if let Some(adapter) = variant["adapter"].as_str() {
        copy_files(&fixture("adapters").join(adapter), folder.path());
    }
    for name in ["config", "generation_config", "adapter_config"] {
        let path = folder.path().join(format!("{name}.json"));
        if variant[name] == ABSENT {
            std::fs::remove_file(path).unwrap();
        } else if let Some(changes) = variant[name].as_object() {
            edit_json(&path, |json| {
                let fields = json.as_object_mut().unwrap();
                fields.extend(changes.clone());
                fields.retain(|_, value| *value != ABSENT);
            });
        }
    }
    if let Some(changes) = variant["tensors"].as_object() {
        edit_tensors(folder.path(), |tensors| {
            let old = tensors.clone();
            for (name, source) in changes {
                match source.as_str().unwrap() {
                    ABSENT => tensors.remove(name),
                    source => tensors.insert(name.clone(), old[source].clone()),
                };
            }
        });
    }
    folder
}

fn prompt(variant: &Value) -> Vec<u32> {
    serde_json::from_value(expected(variant["model"].as_str().unwrap())["prompt_ids"].clone())
        .unwrap()
}

pub fn tokens(variant: &Value, folder: &Path, flags: &[&str]) -> Value {
    let flags = [flags, &["--max-tokens", "12"]].concat();
    run(variant["model"].as_str().unwrap(), folder, &flags)["token_ids"].clone()
}

/// How far the logits that follow the prompt are from transformers', computed as in training.
pub fn logit_error(variant: &Value, model: &Model) -> f32 {
    let prompt = prompt(variant);
    let ids = Tensor::from_slice(&prompt, [1, prompt.len()], model.device()).unwrap();
    let got: Vec<f32> = model.logits(&ids).unwrap().select(1, -1).unwrap().to_vec().unwrap();
    let want: Vec<f32> = serde_json::from_value(variant["logits"].clone()).unwrap();
    got.iter().zip(want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn load(folder: &Path) -> Model {
    Checkpoint::open(folder).unwrap().load(&Device::cpu()).unwrap()
}

fn check_group(name: &str) {
    let mut faults = Vec::new();
    for variant in group(name) {
        let folder = build(&variant);
        let got = tokens(&variant, folder.path(), &["--device", "cpu"]);
        let error = logit_error(&variant, &load(folder.path()));
        if got != variant["token_ids"] || error.is_nan() || error > 1e-4 {
            faults.push(format!("{variant}: got {got}, with logits off by {error}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_head_is_tied_as_in_transformers() {
    check_group("tying");
}

#[test]
fn a_configuration_means_what_it_does_in_transformers() {
    check_group("configs");
}

#[test]
fn generation_settings_give_the_tokens_of_transformers() {
    check_group("generation");
}

#[test]
fn an_adapter_beside_its_model_gives_the_tokens_of_transformers() {
    check_group("adapters");
}

#[test]
fn a_saved_model_is_the_one_that_ran_and_has_a_head_only_if_that_is_its_own() {
    let tying = group("tying");
    let is_tied = Vec::from_iter(tying.iter().map(|it| load(build(it).path()).is_tied()));
    assert_eq!(is_tied, [false, true, true, true]);
    for variant in [tying, group("adapters")].concat() {
        let folder = build(&variant);
        let model = load(folder.path());
        let saved = tempfile::tempdir().unwrap();
        model.save(&saved.path().join("model.safetensors")).unwrap();
        std::fs::copy(folder.path().join("config.json"), saved.path().join("config.json")).unwrap();
        let has_head = WeightFiles::open(saved.path()).unwrap().get("lm_head.weight").is_ok();
        assert_eq!(has_head, !model.is_tied(), "{variant}");
        assert!(logit_error(&variant, &load(saved.path())) < 1e-4, "{variant}");
    }
}

#[test]
fn windows_penalties_bans_and_cut_offs_hold_on_a_gpu_and_in_a_split_model() {
    let configs = group("configs");
    let windows = configs.iter().filter(|it| it["config"]["layer_types"].is_array());
    let generation = group("generation");
    let rules = [0, 7, generation.len() - 1].map(|index| &generation[index]);
    let second = if has_gpu() { "wgpu:0" } else { "cpu" };
    let server = tensor_testkit::Server::start(tensor_testkit::Transport::Ws, &[]);
    let devices = ["--device", second, "--device", &server.spec, "--split", "1,2"];
    for variant in windows.chain(rules) {
        // A sample from one token is the greedy choice.
        let flags = [&devices[..], &["--top-k", "2", "--top-p", "0.1"]].concat();
        assert_eq!(
            tokens(variant, build(variant).path(), &flags),
            variant["token_ids"],
            "{variant}"
        );
    }
}

#[test]
fn samples_have_the_probabilities_that_transformers_gives_them() {
    const SAMPLES: f64 = 1000.0;
    for variant in group("sampling") {
        let folder = build(&variant);
        let device = Device::cpu_with(&Default::default());
        let model = Checkpoint::open(folder.path()).unwrap().load(&device).unwrap();
        let settings = GenerationConfig::read(folder.path(), model.config(), true).unwrap();
        let sample = Generation {
            prompt: &prompt(&variant)[..4],
            max_tokens: 1,
            context: 128,
            temperature: variant["temperature"].as_f64().unwrap(),
            stop: &[],
        };
        device.manual_seed(5);
        let mut counts = vec![0.0; model.config().vocabulary];
        for _ in 0..SAMPLES as usize {
            counts[sample.run_with(&model, &settings, |_| Ok(())).unwrap().tokens[0] as usize] +=
                1.0;
        }
        for (id, count) in counts.into_iter().enumerate() {
            let mean = SAMPLES * variant["chances"][id.to_string()].as_f64().unwrap_or(0.0);
            assert!(
                (count - mean).abs() <= 4.0 * mean.sqrt(),
                "{count} samples of {id}: {variant}"
            );
        }
    }
}

#[test]
fn flags_overrule_the_model_and_only_flags_turn_sampling_on() {
    let with = |settings: Value, flags: &[&str]| {
        let variant = json!({ "model": "qwen2", "generation_config": settings });
        tokens(
            &variant,
            build(&variant).path(),
            &[flags, &["--seed", "1", "--device", "cpu"]].concat(),
        )
    };
    let greedy = &expected("qwen2")["token_ids"];
    let penalized = &group("generation")[0]["token_ids"];
    assert_ne!(greedy, penalized);
    assert_eq!(&with(json!({}), &["--repetition-penalty", "1.5"]), penalized);
    assert_eq!(&with(json!({ "repetition_penalty": 1.5 }), &["--repetition-penalty", "1"]), greedy);

    let hot = with(json!({}), &["--temperature", "3"]);
    assert_ne!(&hot, greedy);
    let sampled = json!({ "do_sample": true, "temperature": 3.0 });
    assert_eq!(&with(sampled.clone(), &[]), greedy);
    assert_eq!(with(sampled.clone(), &["--sample"]), hot);
    assert_eq!(with(sampled.clone(), &["--top-k", "50"]), hot);
    assert_eq!(&with(sampled, &["--sample", "--temperature", "0"]), greedy);
    for (key, flag, narrow, wide) in [
        ("top_k", "--top-k", "1", "50"),
        ("top_p", "--top-p", "0", "1"),
        ("min_p", "--min-p", "1", "0"),
    ] {
        let own = json!({ key: narrow.parse::<Value>().unwrap() });
        assert_eq!(&with(own.clone(), &["--temperature", "3"]), greedy, "{key}");
        assert_eq!(with(own, &["--temperature", "3", flag, wide]), hot, "{key}");
        assert_eq!(&with(json!({}), &["--temperature", "3", flag, narrow]), greedy, "{key}");
    }
}
