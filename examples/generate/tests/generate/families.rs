//! A tiny random checkpoint of each family, against what `make_families.py` has from transformers.
//! Each prompt is longer than the model's window.

use std::path::Path;

use serde_json::{from_value, json};
use teletensor::models::unstable::{Checkpoint, Model, Trainer, Tuning};
use teletensor::models::{LanguageModel, LoadOptions, Request, Tokens};
use teletensor::nn::WeightFiles;
use teletensor::{CpuOptions, DType, Device, GpuOptions, Tensor};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, has_gpu};

use crate::{copy_of, edit_json, fixture, read_json};

const FAMILIES: [&str; 10] = [
    "families/mistral",
    "families/qwen2",
    "families/qwen3",
    "families/qwen3_moe",
    "families/qwen3_moe_mixed",
    "families/gemma2",
    "families/gemma3_text",
    "families/gemma3",
    "families/phi3",
    "families/phi3_longrope",
];
/// The tokens of these are checked in `tiny.rs`, `gpu.rs` and `split.rs`.
const WITHOUT_WINDOW: [&str; 2] = ["llama3", "gpt2"];
const TOLERANCE: f32 = 1e-4;

/// A copy of a tiny model, with the tokenizer that they all share.
pub fn with_tokenizer(name: &str) -> TempDir {
    let folder = copy_of(name);
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture("llama3").join(file), folder.path().join(file)).unwrap();
    }
    folder
}

/// The prompt, and the tokens that transformers generates after it.
fn expected_ids(name: &str) -> [Vec<u32>; 2] {
    let expected = read_json(&fixture(name).join("expected.json"));
    ["prompt_ids", "token_ids"].map(|key| from_value(expected[key].clone()).unwrap())
}

pub fn expected_values(name: &str, key: &str) -> Vec<f32> {
    let files = WeightFiles::open(fixture(name).join("expected.safetensors")).unwrap();
    files.load(key, &Device::cpu()).unwrap().to_vec().unwrap()
}

pub fn assert_close(got: &[f32], want: &[f32], what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    let errors = got.iter().zip(want).map(|(got, want)| (got - want).abs());
    let error = errors.max_by(f32::total_cmp).unwrap();
    assert!(error < TOLERANCE, "{what} is off by {error}");
}

/// Equal shares of the layers, in `f32`, with several blocks of the cache to a text.
fn options(devices: &[Device]) -> LoadOptions {
    LoadOptions::default().activations(DType::F32).block_len(8).split(vec![1.0; devices.len()])
}

fn load(folder: &Path, devices: &[Device]) -> Model {
    Checkpoint::open(folder).unwrap().load_on(devices, &options(devices)).unwrap()
}

/// Checks the logits after the last eight of `ids`: all at once, and one by one through the cache.
fn check_last_logits(model: &Model, ids: &[u32], want: &[f32], what: &str) {
    let tensor = |ids: &[u32]| Tensor::from_slice(ids, [ids.len()], model.device()).unwrap();
    let whole = model.logits(&tensor(ids).unsqueeze(0).unwrap()).unwrap();
    let last = whole.narrow(1, ids.len() - 8, 8).unwrap();
    assert_close(&last.to_vec().unwrap(), want, &format!("{what}, all at once,"));

    let (head, tail) = ids.split_at(ids.len() - 7);
    let mut state = model.start(ids.len()).unwrap();
    // With longrope, the length of the first piece decides which factors the cache is made with.
    let (first, second) = head.split_at(if head.len() > 25 { 25 } else { 9 });
    model.forward(&tensor(first), &mut state).unwrap();
    let pieces = [second].into_iter().chain(tail.chunks(1));
    let logits = Vec::from_iter(pieces.map(|it| model.forward(&tensor(it), &mut state).unwrap()));
    let cached = Tensor::cat(&logits, 0).unwrap();
    assert_close(&cached.to_vec().unwrap(), want, &format!("{what}, through the cache,"));
}

fn check_logits(devices: &[Device]) {
    for name in FAMILIES {
        let model = load(&fixture(name), devices);
        let [prompt, tokens] = expected_ids(name);
        check_last_logits(&model, &prompt, &expected_values(name, "prompt"), name);
        check_last_logits(
            &model,
            &[prompt, tokens].concat(),
            &expected_values(name, "whole"),
            name,
        );
    }
    for name in WITHOUT_WINDOW {
        let [prompt, _] = expected_ids(name);
        let want = expected_values(name, "logits");
        check_last_logits(&load(&fixture(name), devices), &prompt, &want, name);
    }
}

fn submit(model: &LanguageModel, prompt: &[u32], max_tokens: usize) -> Tokens {
    let sampling = model.generation_config(false).unwrap();
    let request =
        Request { prompt: prompt.into(), max_tokens, sampling, seed: None, logprobs: None };
    model.submit(request).unwrap()
}

fn collect(mut tokens: Tokens) -> Vec<u32> {
    std::iter::from_fn(|| tokens.wait()).map(|token| token.unwrap().id).collect()
}

fn check_tokens(devices: &[Device]) {
    for name in FAMILIES {
        let folder = with_tokenizer(name);
        let model =
            LanguageModel::from_pretrained_on(folder.path(), devices, &options(devices)).unwrap();
        assert_eq!(model.placements().len(), devices.len());
        let [prompt, want] = expected_ids(name);
        assert_eq!(collect(submit(&model, &prompt, want.len())), want, "{name}");

        // These share a batch and a cached prefix. With longrope they start on either side of the
        // length at which its factors change.
        let requests = [8, 0, 2].map(|given| {
            let prompt = [&prompt, &want[..given]].concat();
            (given, submit(&model, &prompt, want.len() - given))
        });
        for (given, tokens) in requests {
            assert_eq!(collect(tokens), want[given..], "{name}, after {given} of its tokens");
        }
    }
}

fn check_encoder(devices: &[Device]) {
    let name = "families/bert";
    let expected = read_json(&fixture(name).join("expected.json"));
    let ids: Vec<Vec<u32>> = from_value(expected["ids"].clone()).unwrap();
    let model = load(&fixture(name), devices);
    let ids = Tensor::from_vec(ids.concat(), [ids.len(), ids[0].len()], model.device()).unwrap();
    let hidden = model.encode(&ids, &ids.ne(0).unwrap()).unwrap();
    assert_close(&hidden.to_vec().unwrap(), &expected_values(name, "hidden"), name);
}

fn own_cpu() -> [Device; 1] {
    [Device::cpu_with(&CpuOptions::default())]
}

#[test]
fn each_family_gives_the_logits_and_tokens_of_transformers_on_the_cpu() {
    let devices = own_cpu();
    check_logits(&devices);
    check_tokens(&devices);
    check_encoder(&devices);
}

#[test]
fn each_family_gives_the_logits_and_tokens_of_transformers_split_over_two_servers() {
    let servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let devices = servers.each_ref().map(Server::connect);
    check_logits(&devices);
    check_tokens(&devices);
    check_encoder(&devices);
    assert!(servers.iter().all(|server| server.status().ops > 1000));
}

#[test]
fn each_family_gives_the_logits_and_tokens_of_transformers_on_a_gpu() {
    if !has_gpu() {
        return;
    }
    let devices = [Device::wgpu_with(0, &GpuOptions::default()).unwrap()];
    check_logits(&devices);
    check_tokens(&devices);
    check_encoder(&devices);
}

#[test]
fn a_configuration_as_transformers_saves_it_means_what_the_hubs_does() {
    for name in FAMILIES {
        let folder = copy_of(name);
        let [saved, config] = ["saved_config.json", "config.json"].map(|it| folder.path().join(it));
        std::fs::rename(saved, config).unwrap();
        let (model, ids) = (load(folder.path(), &own_cpu()), expected_ids(name).concat());
        check_last_logits(&model, &ids, &expected_values(name, "whole"), name);
    }
}

#[test]
fn a_setting_that_would_change_the_result_and_is_not_implemented_is_refused_by_name() {
    let one_window = json!(["sliding_attention", "full_attention"]);
    for (name, key, value) in [
        ("phi3", "layer_types", one_window),
        ("phi3", "rope_scaling", json!({ "type": "linear", "factor": 2.0 })),
        ("qwen3_moe_mixed", "layer_types", json!(vec!["full_attention"; 4])),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("bert", "position_embedding_type", json!("relative_key")),
        ("bert", "is_decoder", json!(true)),
    ] {
        let folder = copy_of(&format!("families/{name}"));
        edit_json(&folder.path().join("config.json"), |config| config[key] = value);
        let refusal = format!("{:#}", Checkpoint::open(folder.path()).unwrap_err());
        assert!(refusal.contains(key) && refusal.contains("not supported"), "{refusal}");
    }
}

#[test]
fn each_family_trains_and_is_saved_as_it_was_trained() {
    let device = Device::cpu_with(&CpuOptions::default());
    for name in FAMILIES {
        for tuning in [Tuning::Full, Tuning::Lora(2)] {
            let folder = copy_of(name);
            let loaded = Checkpoint::open(folder.path()).unwrap().with_tuning(tuning).load(&device);
            if name == "families/gemma3" {
                assert!(loaded.unwrap_err().to_string().contains("with a vision tower"));
                continue;
            }
            let [text, _] = expected_ids(name);
            let mut trainer = Trainer::new(vec![loaded.unwrap()], 1e-3).unwrap();
            let before = trainer.evaluate(&[&text]).unwrap();
            for _ in 0..4 {
                trainer.step(&[&text]).unwrap().wait().unwrap();
            }
            let after = trainer.evaluate(&[&text]).unwrap();
            assert!(after < before - 0.01, "{name}, {tuning:?}: from {before} to {after}");

            trainer.model().save(&folder.path().join("model.safetensors")).unwrap();
            let saved = load(folder.path(), std::slice::from_ref(&device));
            let ids = Tensor::from_slice(&text, [1, text.len()], &device).unwrap();
            assert_close(&saved.loss(&ids).unwrap().to_vec().unwrap(), &[after], name);
        }
    }
}
