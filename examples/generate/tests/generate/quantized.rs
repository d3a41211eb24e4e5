//! Quantized models: how good they are, and what they cost on the wire.

use teletensor::models::Tokenizer;
use teletensor::models::unstable::{Checkpoint, Generation, GenerationConfig};
use teletensor::{CpuOptions, Device, Quantization, Tensor, nn};
use tensor_testkit::{Server, Transport, built, clean_command, hub_model};

use crate::reference::{SMOL, cases, generate_cached};
use crate::{fixture, read_json, report};

/// The perplexity of the text at once, and a token at a time, which takes other kernels.
fn perplexities(model: &str, format: Quantization) -> [f64; 2] {
    let (folder, device) = (hub_model(model).unwrap(), Device::cpu_with(&CpuOptions::default()));
    let text = std::fs::read_to_string(fixture("gettysburg.txt")).unwrap().replace('\r', "");
    let ids = Tokenizer::read(&folder).unwrap().encode_plain(&text).unwrap();
    let model =
        Checkpoint::open(&folder).unwrap().with_quantization(Some(format)).load(&device).unwrap();
    let (ids, mut state) = (
        Tensor::from_slice(&ids, [1, ids.len()], &device).unwrap(),
        model.start(ids.len()).unwrap(),
    );
    let count = ids.numel() - 1;
    let steps: Vec<_> = (0..count)
        .map(|at| model.forward(&ids.narrow(1, at, 1).unwrap(), &mut state).unwrap())
        .collect();
    let stepwise = nn::cross_entropy(
        &Tensor::stack(&steps, 1).unwrap(),
        &ids.narrow(1, 1, count).unwrap(),
        None,
    );
    [model.loss(&ids), stepwise].map(|loss| f64::from(loss.unwrap().item::<f32>().unwrap()).exp())
}

/// PyTorch does not round activations. That moves so short a text's perplexity by about 1% either way.
#[test]
fn perplexity_is_near_that_of_pytorch_with_the_same_blocks() {
    for model in
        [SMOL, "distilbert/distilgpt2"].into_iter().filter(|model| !cases(model).is_empty())
    {
        let expected = &read_json(&fixture("perplexity.json"))[model];
        for format in [Quantization::Q8_0, Quantization::Q4_0] {
            let (got, want) =
                (perplexities(model, format), expected[format.name()].as_f64().unwrap());
            println!("{model} as {format}: {got:?}, against {want}");
            assert!(
                got.iter().all(|got| (got / want - 1.0).abs() < 0.02),
                "{model} as {format}: {got:?}, not {want}"
            );
        }
    }
}

#[test]
fn only_the_blocks_cross_the_wire_and_a_published_model_is_quantized_by_its_server() {
    let (server, folder) = (Server::start(Transport::Ws, &[]), || hub_model(SMOL).unwrap());
    if cases(SMOL).is_empty() {
        return;
    }
    let mut add = clean_command(built("teletensor"));
    add.env("TELETENSOR_HOME", server.home())
        .args(["store", "add", "--name", "smol"])
        .arg(folder());
    assert!(add.output().unwrap().status.success());
    let flags = ["--dtype", "q4_0", "--max-tokens", "8", "--device", &server.spec];
    let [first, again, published] =
        [SMOL, SMOL, "smol"].map(|model| report(&mut generate_cached(model, &flags)));
    let sent = [&first, &again, &published].map(|it| it["bytes_sent"].as_u64().unwrap());
    assert!(
        (89_000_000..91_000_000).contains(&sent[0]) && sent[1].max(sent[2]) < 500_000,
        "{sent:?}"
    );
    assert!(
        first["token_ids"] == again["token_ids"] && first["token_ids"] == published["token_ids"]
    );
}

#[test]
fn a_decode_step_sends_under_512_bytes_greedy_or_sampled() {
    let Some(folder) = hub_model(SMOL).or_else(|| hub_model("distilbert/distilgpt2")) else {
        return;
    };
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let model = checkpoint.with_quantization(Some(Quantization::Q4_0)).load(&device).unwrap();
    let mut filtered = GenerationConfig::default();
    filtered.top_k = 20;
    filtered.top_p = 0.8;
    filtered.repetition_penalty = 1.1;
    for (temperature, settings) in
        [(0.0, Default::default()), (0.8, Default::default()), (0.8, filtered)]
    {
        let sent = |max_tokens| {
            let before = device.stats().unwrap().bytes_sent;
            let generation =
                Generation { prompt: &[100], max_tokens, context: 100, temperature, stop: &[] };
            generation.run_with(&model, &settings, |_| Ok(())).unwrap();
            device.stats().unwrap().bytes_sent - before
        };
        let [_, short, long] = [8, 8, 40].map(sent);
        println!("{} bytes a step", long.saturating_sub(short) / 32);
        assert!(long < short + 32 * 512, "{short} bytes for 8 steps, and {long} for 40");
    }
}
