//! Real models give the tokens that transformers gives.

use std::process::Command;

use serde_json::Value;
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

fn check_model(model: &str, dtypes: &[&[&str]]) {
    let server = Server::start(Transport::Ws, &["--no-store"]);
    for case in cases(model) {
        for &dtype in dtypes {
            assert_eq!(check(&case, &[&["--device", "cpu"], dtype].concat())["bytes_sent"], 0);
            let served = check(&case, &[&["--device", &server.spec], dtype].concat());
            assert!(served["bytes_sent"].as_u64().unwrap() > 250_000_000);
            assert!(served["bytes_received"].as_u64().unwrap() < 20_000, "only tokens come back");
        }
    }
}

#[test]
fn smollm2_gives_the_reference_tokens_in_process_and_through_a_server() {
    check_model(SMOL, &[&[], &["--dtype", "f32"]]);
}

#[test]
fn distilgpt2_gives_the_reference_tokens_in_process_and_through_a_server() {
    // It is stored as f32.
    check_model("distilbert/distilgpt2", &[&[]]);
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
