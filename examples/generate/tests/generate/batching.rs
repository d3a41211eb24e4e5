//! Many requests at once: each gets what it gets alone, however the engine schedules them.

use std::path::Path;

use serde_json::json;
use teletensor::models::unstable::{Checkpoint, Generation};
use teletensor::models::{
    Finish, GenerationConfig, LanguageModel, LoadOptions, Refusal, Request, Token, Tokens,
};
use teletensor::{CpuOptions, DType, Device, ErrorKind, Result, Tensor};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, has_gpu};

use crate::families::with_tokenizer;
use crate::variants::edit_tensors;
use crate::{copy_of, edit_json, fixture};

fn own_cpu() -> Device {
    Device::cpu_with(&CpuOptions::default())
}

fn load(folder: impl AsRef<Path>, devices: &[Device], options: LoadOptions) -> LanguageModel {
    LanguageModel::from_pretrained_on(folder, devices, &options.block_len(8)).unwrap()
}

/// The tiny Llama, with room for long texts.
fn long_llama() -> TempDir {
    let folder = copy_of("llama3");
    let path = folder.path().join("config.json");
    edit_json(&path, |config| config["max_position_embeddings"] = json!(32_768));
    folder
}

/// A prompt of which no other `seed` has the first token.
fn prompt(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (2 + (seed + at * (7 + 2 * seed)) % 250) as u32).collect()
}

fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut sampling = GenerationConfig::default();
    sampling.temperature = 0.0;
    Request { prompt, max_tokens, sampling, ..Request::default() }
}

fn all(mut tokens: Tokens) -> Result<Vec<Token>> {
    std::iter::from_fn(|| tokens.wait()).collect()
}

fn ids(tokens: Tokens) -> Vec<u32> {
    all(tokens).unwrap().iter().map(|token| token.id).collect()
}

/// Each request's greedy tokens, on a model that has seen no other.
fn alone(folder: &Path, requests: &[Request]) -> Vec<Vec<u32>> {
    let model = Checkpoint::open(folder).unwrap().load(&own_cpu()).unwrap();
    let run = |Request { prompt, max_tokens, .. }: &Request| {
        let max_tokens = *max_tokens;
        let generation =
            Generation { prompt, max_tokens, context: usize::MAX, temperature: 0.0, stop: &[] };
        generation.run(&model, |_| Ok(())).unwrap().tokens
    };
    requests.iter().map(run).collect()
}

fn together(model: &LanguageModel, requests: &[Request]) -> Vec<Vec<u32>> {
    let started = Vec::from_iter(requests.iter().map(|it| model.submit(it.clone()).unwrap()));
    started.into_iter().map(ids).collect()
}

/// Of mixed lengths, and some start alike.
fn mixed(count: usize) -> Vec<Request> {
    (0..count).map(|at| greedy(prompt(at % 5, 1 + at * 13 % 47), 3 + at * 11 % 30)).collect()
}

/// The engine's counters follow its tokens by a moment.
fn wait_until(model: &LanguageModel, is_so: impl Fn(teletensor::models::EngineStats) -> bool) {
    let start = std::time::Instant::now();
    while !is_so(model.stats()) {
        assert!(start.elapsed().as_secs() < 60, "{:?}", model.stats());
        std::thread::yield_now();
    }
}

#[test]
fn requests_in_a_batch_get_their_own_tokens_on_one_device_and_through_a_pipeline() {
    let servers = [(); 3].map(|()| Server::start(Transport::Ws, &[]));
    let requests = mixed(24);
    let expected = alone(&fixture("llama3"), &requests);
    let generated: usize = expected.iter().map(Vec::len).sum();
    for count in [1, 3] {
        let devices = Vec::from_iter(servers[..count].iter().map(Server::connect));
        let options = LoadOptions::default().max_batch(12).split(vec![1.0; count]);
        let model = load(fixture("llama3"), &devices, options);
        assert_eq!(together(&model, &requests), expected, "on {count} servers");
        wait_until(&model, |stats| stats.running == 0 && stats.cache_tokens_used == 0);
        assert!(2 * model.stats().steps < generated as u64, "{:?}", model.stats());
    }
}

#[test]
fn a_batch_on_a_gpu_gets_the_tokens_of_the_cpu() {
    if !has_gpu() {
        return;
    }
    let options = LoadOptions::default().activations(DType::F32);
    let model = load(fixture("llama3"), &["wgpu:0".parse().unwrap()], options);
    let requests =
        [(0, 20), (1, 3), (0, 19), (2, 1)].map(|(seed, len)| greedy(prompt(seed, len), 6));
    let expected = alone(&fixture("llama3"), &requests);
    assert_eq!(together(&model, &requests), expected);
    assert_eq!(together(&model, &requests), expected, "from the prefix cache");
}

#[test]
fn requests_that_give_up_their_blocks_start_again_and_lose_nothing() {
    // Windows of both kinds, experts, learned positions, and frequencies that change with the length.
    let forgetful = copy_of("llama3");
    edit_json(&forgetful.path().join("config.json"), |config| config["sliding_window"] = json!(6));
    let families = ["gemma3_text", "qwen3_moe", "phi3_longrope"]
        .map(|name| with_tokenizer(&format!("families/{name}")));
    let requests = mixed(12);
    for folder in families.into_iter().chain([forgetful, copy_of("gpt2")]) {
        let expected = alone(folder.path(), &requests);
        for devices in [vec![own_cpu()], vec![own_cpu(), own_cpu()]] {
            let options = LoadOptions::default().cache_tokens(96).split(vec![1.0; devices.len()]);
            let model = load(folder.path(), &devices, options);
            assert_eq!(together(&model, &requests), expected);
            let stats = model.stats();
            assert!(stats.preemptions > 0 && stats.cache_tokens == 96, "{stats:?}");
            let prompts: usize = requests.iter().map(|it| it.prompt.len()).sum();
            assert_eq!(stats.prompt_tokens, prompts as u64);
        }
    }
}

#[test]
fn the_earlier_turns_of_a_chat_and_a_prefix_that_requests_share_are_computed_once() {
    let folder = long_llama();
    let model = load(folder.path(), &[own_cpu()], LoadOptions::default());
    let mut text = prompt(0, 21);
    let mut cached = 0;
    for turn in 1..4 {
        let request = [greedy(text.clone(), 10)];
        let mut tokens = model.submit(request[0].clone()).unwrap();
        let answer = Vec::from_iter(std::iter::from_fn(|| tokens.wait()).map(|it| it.unwrap().id));
        assert_eq!((&answer, tokens.cached()), (&alone(folder.path(), &request)[0], cached));
        // An answer's last token has not been through the model.
        cached = text.len() + 9;
        text.extend(answer.into_iter().chain(prompt(turn, 5)));
    }

    wait_until(&model, |stats| stats.running == 0);
    let before = model.stats();
    let shared = |at| greedy([prompt(9, 701), prompt(at, 4)].concat(), 4);
    let requests = Vec::from_iter((0..6).map(shared));
    assert_eq!(together(&model, &requests), alone(folder.path(), &requests));
    assert_eq!(model.stats().cached_prompt_tokens - before.cached_prompt_tokens, 5 * 701);
}

#[test]
fn a_short_request_ends_before_an_earlier_long_prompt_is_read() {
    let folder = long_llama();
    let model = load(folder.path(), &[own_cpu()], LoadOptions::default());
    let long = model.submit(greedy(prompt(0, 30_000), 1)).unwrap();
    wait_until(&model, |stats| stats.running == 1);
    assert_eq!(ids(model.submit(greedy(prompt(1, 40), 8)).unwrap()).len(), 8);
    wait_until(&model, |stats| stats.generated_tokens >= 8);
    assert_eq!(model.stats().generated_tokens, 8);
    drop(long);
}

#[test]
fn a_full_queue_refuses_and_a_request_that_is_dropped_frees_its_place_and_its_cache() {
    let folder = long_llama();
    let options = LoadOptions::default().max_batch(2).max_queue(1);
    let model = load(folder.path(), &[own_cpu()], options);
    let endless = |seed| model.submit(greedy(prompt(seed, 9), usize::MAX));
    let held = [0, 1, 2].map(|seed| endless(seed).unwrap());
    assert!(matches!(endless(3), Err(Refusal::QueueFull)));
    wait_until(&model, |stats| (stats.running, stats.waiting) == (2, 1));
    drop(held);
    wait_until(&model, |stats| stats.running + stats.waiting + stats.cache_tokens_used == 0);
    assert!(model.stats().generated_tokens < 30_000);
    let mut last = endless(4).unwrap();
    assert!(last.wait().unwrap().is_ok());
    drop(model);
    assert!(all(last).unwrap_err().to_string().contains("unloaded"));
}

#[test]
fn a_request_that_cannot_run_is_refused_by_its_cause() {
    let model = load(fixture("llama3"), &[own_cpu()], LoadOptions::default().context(20));
    let mut biased = greedy(vec![5], 1);
    biased.sampling.logit_bias = vec![(258, 1.0)];
    for (request, cause) in [
        (greedy(vec![], 1), "the prompt is empty"),
        (greedy(vec![258], 1), "the token id 258"),
        (greedy(vec![5], 0), "no token is asked for"),
        (greedy(vec![5; 20], 1), "20 tokens, and the context of 20"),
        (biased, "logit_bias has the token id 258"),
    ] {
        let refusal = model.submit(request).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let tokens = all(model.submit(greedy(vec![5; 18], 9)).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(tokens.iter().map(|it| it.finish)), [None, Some(Finish::Length)]);
}

#[test]
fn yarn_extends_the_context_of_a_file_that_keeps_its_old_one() {
    let folder = copy_of("qwen2");
    edit_json(&folder.path().join("config.json"), |config| {
        config["rope_scaling"] =
            json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100 });
    });
    assert_eq!(load(folder.path(), &[own_cpu()], LoadOptions::default()).context(), 400);
}

#[test]
fn a_seeded_request_samples_the_same_tokens_in_any_batch() {
    let model = load(fixture("llama3"), &[own_cpu()], LoadOptions::default().cache_tokens(96));
    let mut requests = mixed(12);
    for (at, request) in requests.iter_mut().enumerate() {
        request.seed = Some(at as u64);
        request.sampling.temperature = [1.5, 1.5, 1.5, 0.0, 0.9][at % 5];
        request.sampling.top_k = [0, 20][at / 6];
        request.sampling.frequency_penalty = [0.0, 0.0, 0.0, 0.5][at % 4];
    }
    let one_by_one =
        Vec::from_iter(requests.iter().map(|it| ids(model.submit(it.clone()).unwrap())));
    assert_eq!(together(&model, &requests), one_by_one);
    let reseeded = Request { seed: Some(99), ..requests[2].clone() };
    assert_ne!(ids(model.submit(reseeded).unwrap()), one_by_one[2]);
}

#[test]
fn penalties_biases_and_log_probabilities_follow_from_the_logits() {
    let device = own_cpu();
    let plain = Checkpoint::open(&fixture("llama3")).unwrap().load(&device).unwrap();
    let model = load(fixture("llama3"), std::slice::from_ref(&device), LoadOptions::default());
    let mut request = Request { logprobs: Some(3), ..greedy(vec![7, 7, 9], 20) };
    request.sampling.logit_bias = vec![(7, 12.0), (9, 11.0)];
    request.sampling.presence_penalty = 1.5;
    request.sampling.frequency_penalty = 2.0;
    let beside = model.submit(Request { logprobs: Some(0), ..greedy(vec![3], 20) }).unwrap();

    let mut text = request.prompt.clone();
    for token in all(model.submit(request.clone()).unwrap()).unwrap() {
        let logits = plain.logits(&Tensor::from_slice(&text, [1, text.len()], &device).unwrap());
        let logprobs = logits.unwrap().select(1, -1).unwrap().log_softmax(-1).unwrap();
        let logprobs: Vec<f32> = logprobs.to_vec().unwrap();
        let score = |id: &u32| {
            let count = text[3..].iter().filter(|it| *it == id).count() as f32;
            let bias = request.sampling.logit_bias.iter().find(|it| it.0 == *id);
            logprobs[*id as usize] + bias.map_or(0.0, |it| it.1)
                - 1.5 * count.min(1.0)
                - 2.0 * count
        };
        assert_eq!(Some(token.id), (0..258).max_by(|a, b| score(a).total_cmp(&score(b))));
        let mut likeliest = Vec::from_iter(0..258u32);
        likeliest.sort_by(|a, b| logprobs[*b as usize].total_cmp(&logprobs[*a as usize]));
        assert_eq!(Vec::from_iter(token.alternatives.iter().map(|it| it.0)), likeliest[..3]);
        for (id, logprob) in token.alternatives.iter().chain([&(token.id, token.logprob.unwrap())])
        {
            assert!((logprob - logprobs[*id as usize]).abs() < 1e-4);
        }
        text.push(token.id);
    }
    assert!(text[3..].contains(&7) && text[3..].iter().any(|id| ![7, 9].contains(id)), "{text:?}");
    let beside = all(beside).unwrap();
    assert!(beside.iter().all(|it| it.logprob.is_some() && it.alternatives.is_empty()));
}

#[test]
fn a_cache_in_half_precision_takes_half_the_memory_and_keeps_near_the_logits() {
    let run = |options: LoadOptions| {
        let device = own_cpu();
        let model = load(fixture("llama3"), std::slice::from_ref(&device), options);
        let weights = device.memory().unwrap().used;
        let request = Request { logprobs: Some(0), ..greedy(prompt(0, 30), 8) };
        let tokens = all(model.submit(request).unwrap()).unwrap();
        (tokens, (device.memory().unwrap().used - weights) as f64)
    };
    let (full, full_bytes) = run(LoadOptions::default());
    let (half, half_bytes) = run(LoadOptions::default().cache(DType::F16));
    assert!((half_bytes / full_bytes - 0.5).abs() < 0.05, "{half_bytes} and {full_bytes} bytes");
    for (full, half) in full.iter().zip(&half) {
        assert!(full.id == half.id && (full.logprob.unwrap() - half.logprob.unwrap()).abs() < 0.02);
    }
}

#[test]
fn a_request_whose_logits_are_no_numbers_fails_alone_and_spoils_no_prefix() {
    let folder = copy_of("llama3");
    edit_tensors(folder.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let nan = Tensor::full([1, 1], f32::NAN, table.dtype(), &table.device()).unwrap();
        table.slice_assign_([257, 0], &nan).unwrap();
    });
    let model = load(folder.path(), &[own_cpu()], LoadOptions::default());
    let requests = [greedy(prompt(0, 44), 5), greedy(prompt(1, 3), 5)];
    let spoilt = model.submit(greedy([prompt(0, 41), vec![257, 4]].concat(), 5)).unwrap();
    assert_eq!(together(&model, &requests), alone(folder.path(), &requests));
    assert!(all(spoilt).unwrap_err().to_string().contains("NaN or infinite"));
}

#[test]
fn a_request_that_memory_cannot_hold_fails_alone() {
    let folder = long_llama();
    let device = Device::cpu_with(&CpuOptions::default().memory_limit(16 << 20));
    let model = load(folder.path(), std::slice::from_ref(&device), LoadOptions::default());
    let requests = mixed(4);
    let expected = alone(folder.path(), &requests);
    let check = |too_long: usize, cause: &str| {
        let long = model.submit(greedy(prompt(9, too_long), 2)).unwrap();
        assert_eq!(together(&model, &requests), expected);
        let error = all(long).unwrap_err();
        assert!(
            error.kind() == ErrorKind::OutOfMemory && error.to_string().contains(cause),
            "{error}"
        );
    };
    check(30_000, "needs a KV cache of 30000 tokens");
    assert!(model.stats().cache_tokens < 2000, "{:?}", model.stats());

    // It does not wait for a request that is running, or hold up those behind it.
    let endless = model.submit(greedy(prompt(8, 9), usize::MAX)).unwrap();
    check(30_000, "needs a KV cache of 30000 tokens");
    assert!(model.stats().generated_tokens < 10_000);
    drop(endless);

    // Now the cache has room for the prompt, and a step that reads it has none.
    let spare = device.memory().unwrap().available() as usize - (96 << 10);
    let _taken = Tensor::zeros([spare], DType::U8, &device).unwrap();
    device.sync().unwrap();
    check(600, "memory");
}

#[test]
fn a_lost_server_ends_every_request_and_the_model_says_so() {
    let folder = long_llama();
    let mut servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let devices = servers.each_ref().map(Server::connect);
    let model = load(folder.path(), &devices, LoadOptions::default().split(vec![1.0; 2]));
    let mut running = [0, 1].map(|seed| model.submit(greedy(prompt(seed, 9), usize::MAX)).unwrap());
    assert!(running[1].wait().unwrap().is_ok() && model.failure().is_none());
    servers[1].restart();
    assert!(running.into_iter().all(|tokens| all(tokens).is_err()));
    assert_eq!(model.failure().unwrap().kind(), ErrorKind::SessionLost);
    assert!(matches!(model.submit(greedy(vec![5], 1)), Err(Refusal::Unavailable(_))));
}
