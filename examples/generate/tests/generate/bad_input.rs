//! Each bad input gives one line that names its cause.

use std::path::Path;

use serde_json::{Value, json};
use tensor_testkit::{Server, Transport, error_line};

use crate::{copy_of, edit_json, fixture, generate};

fn refusal(model: impl AsRef<Path>, arguments: &[&str]) -> String {
    error_line(&generate(model, arguments).output().unwrap())
}

#[test]
fn a_bad_device_or_prompt_is_refused_before_anything_is_sent() {
    let (server, long) = (Server::start(Transport::Ws, &[]), "x".repeat(500));
    let cases = [
        (["--device", "ws://127.0.0.1:1", "--prompt", "x"], "cannot reach ws://127.0.0.1:1"),
        (["--device", "ws://127.0.0.1:x", "--prompt", "x"], "malformed"),
        (["--device", "gpu", "--prompt", "x"], "names no device"),
        (["--device", &server.spec, "--prompt", ""], "the prompt is empty"),
        (["--device", &server.spec, "--prompt", &long], "the context of 128"),
    ];
    for (arguments, cause) in cases {
        let line = refusal(fixture("llama3"), &arguments);
        assert!(line.contains(cause), "{line}");
    }
    assert_eq!(server.status().ops, 0);
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    assert!(refusal("./no/such/folder", &[]).contains("is no folder"));
    for name in [
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-00002-of-00003.safetensors",
    ] {
        let folder = copy_of("llama3");
        let path = folder.path().join(name);
        let whole = std::fs::read(&path).unwrap();
        std::fs::write(&path, &whole[..whole.len() - 9]).unwrap();
        assert!(refusal(folder.path(), &[]).contains(name));
        std::fs::remove_file(&path).unwrap();
        assert!(refusal(folder.path(), &[]).contains(name));
    }
}

#[test]
fn a_configuration_that_is_unsupported_or_does_not_fit_the_weights_says_why() {
    let cases: [(&str, Value, &str); 7] = [
        ("model_type", json!("bert"), "\"bert\" is not supported"),
        ("quantization_config", json!({}), "quantized"),
        ("rope_parameters", json!({ "rope_type": "yarn" }), "\"yarn\" is not supported"),
        ("num_attention_heads", json!(0), "one of its sizes is 0"),
        (
            "num_hidden_layers",
            json!(200_000_000),
            "no tensor model.layers.3.input_layernorm.weight",
        ),
        ("intermediate_size", json!(41), "gate_proj.weight"),
        ("vocab_size", json!("many"), "config.json"),
    ];
    for (key, value, cause) in cases {
        let folder = copy_of("llama3");
        edit_json(&folder.path().join("config.json"), |config| config[key] = value);
        let line = refusal(folder.path(), &[]);
        assert!(line.contains(cause), "{line}");
    }
}
