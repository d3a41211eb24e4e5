//! Real models give the tokens that transformers gives.

use std::process::Command;

use serde_json::Value;
use teletensor::models::Tokenizer;
use teletensor::models::unstable::{Checkpoint, Generation, GenerationConfig};
use teletensor::{DType, Device};
use tensor_testkit::{Server, Transport, hub_model};

use crate::{fixture, generate, read_json, report};

pub const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The reference cases of `model`; none if its tests are skipped.
pub fn cases(model: &str) -> Vec<Value> {
    if hub_model(model).is_none() {
        return Vec::new();
    }
    let all = read_json(&fixture("generation.json"));
    let cases: Vec<_> = all["cases"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| case["model"] == model)
        .cloned()
        .collect();
    assert!(cases.len() >= 2);
    cases
}

/// `generate` on a model that [`cases`] has fetched. Looking it up again would take a dozen round trips.
pub fn generate_cached(model: &str, arguments: &[&str]) -> Command {
    let mut command = generate(model, arguments);
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// Runs a case with more `arguments`, checks it, and gives the report.
pub fn check(case: &Value, arguments: &[&str]) -> Value {
    let mut command = generate_cached(case["model"].as_str().unwrap(), arguments);
    command.args([
        "--prompt",
        case["prompt"].as_str().unwrap(),
        "--max-tokens",
        &case["max_tokens"].to_string(),
    ]);
    let got = report(command.args((case["raw"] == true).then_some("--raw")));
    for field in ["prompt_ids", "token_ids", "text"] {
        assert_eq!(got[field], case[field], "{field} of {command:?}");
    }
    got
}

/// A case's prompt and the tokens that follow it.
pub fn ids(case: &Value) -> [Vec<u32>; 2] {
    ["prompt_ids", "token_ids"].map(|field| serde_json::from_value(case[field].clone()).unwrap())
}

/// Loading takes longer than generating, so each loaded model runs all cases.
fn check_model(name: &str, dtypes: &[Option<DType>]) {
    let Some(folder) = hub_model(name) else { return };
    let server = Server::start(Transport::Ws, &["--no-store"]);
    let tokenizer = Tokenizer::read(&folder).unwrap();
    for (&dtype, is_served) in dtypes.iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        let device = if is_served { server.connect() } else { Device::cpu() };
        let model = Checkpoint::open(&folder).unwrap().with_dtype(dtype).load(&device).unwrap();
        let settings = GenerationConfig::read(&folder, model.config(), false).unwrap();
        for case in cases(name) {
            let question = case["prompt"].as_str().unwrap();
            let prompt = tokenizer.encode_prompt(question, case["raw"] == true).unwrap();
            let generation = Generation {
                prompt: &prompt,
                max_tokens: case["max_tokens"].as_u64().unwrap() as usize,
                context: usize::MAX,
                temperature: 0.0,
                stop: &settings.stop,
            };
            let (generated, text) =
                generation.stream(&model, &settings, &tokenizer, |_| Ok(())).unwrap();
            assert_eq!([prompt, generated.tokens], ids(&case), "as {dtype:?} on {device}");
            assert_eq!(case["text"], text, "as {dtype:?} on {device}");
        }
        let stats = device.stats().unwrap();
        if is_served {
            assert!(stats.bytes_sent > 250_000_000);
            assert!(stats.bytes_received < 20_000, "only tokens come back: {stats:?}");
        } else {
            assert_eq!(stats.bytes_sent, 0);
        }
    }
}

#[test]
fn smollm2_gives_the_reference_tokens_in_process_and_through_a_server() {
    check_model(SMOL, &[None, Some(DType::F32)]);
}

#[test]
fn distilgpt2_gives_the_reference_tokens_in_process_and_through_a_server() {
    // It is stored as f32.
    check_model("distilbert/distilgpt2", &[None]);
}

#[test]
fn without_arguments_it_streams_an_answer_from_a_server_of_its_own() {
    if let Some(case) = cases(SMOL).get(1) {
        let output =
            tensor_testkit::clean_command(env!("CARGO_BIN_EXE_generate")).output().unwrap();
        let (answer, log) =
            (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
        assert!(
            output.status.success() && answer.starts_with(case["text"].as_str().unwrap()),
            "{answer}{log}"
        );
        assert!(
            log.contains("sending the weights to ws://127.0.0.1:")
                && log.contains("tokens/s")
                && log.contains("MiB sent"),
            "{log}"
        );
    }
}
