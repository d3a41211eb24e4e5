//! Each bad input gives one line that names its cause.

use std::path::Path;

use serde_json::{Value, json};
use tensor_testkit::{Server, Transport, error_line};

use crate::variants::{build, edit_tensors};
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
    let cases: [(&str, Value, &str); 12] = [
        ("model_type", json!("t5"), "\"t5\" is not supported"),
        ("quantization_config", json!({}), "quantized"),
        ("rope_parameters", json!({ "rope_type": "longrope" }), "\"longrope\" is not supported"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor is not supported"),
        ("hidden_act", json!("xielu"), "\"xielu\" is not supported"),
        ("is_causal", json!(false), "is_causal: false is not supported"),
        ("layer_types", json!(["chunked_attention"]), "\"chunked_attention\" is not supported"),
        (
            "num_hidden_layers",
            json!(2),
            "has weights for 3 layers, and its config.json calls for 2",
        ),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        (
            "num_hidden_layers",
            json!(200_000_000),
            "no tensor model.layers.3.input_layernorm.weight",
        ),
        ("intermediate_size", json!(41), "gate_proj.weight"),
        ("vocab_size", json!("many"), "config.json: vocab_size"),
    ];
    for (key, value, cause) in cases {
        let folder = copy_of("llama3");
        edit_json(&folder.path().join("config.json"), |config| config[key] = value);
        let line = refusal(folder.path(), &[]);
        assert!(line.contains(cause), "{line}");
    }
}

#[test]
fn a_generation_setting_that_is_not_implemented_is_refused_by_name() {
    let cases: [(&str, Value, &[&str]); 7] = [
        ("num_beams", json!(4), &[]),
        ("penalty_alpha", json!(0.6), &[]),
        ("sequence_bias", json!([[[5], -1.0]]), &[]),
        ("stop_strings", json!(["User:"]), &[]),
        ("forced_eos_token_id", json!(0), &[]),
        ("typical_p", json!(0.5), &["--sample"]),
        ("repetition_penalty", json!(0), &[]),
    ];
    for (key, value, flags) in cases {
        let folder = build(&json!({ "model": "qwen2", "generation_config": { key: value } }));
        let line = refusal(folder.path(), flags);
        assert!(line.contains(&format!("generation_config.json: {key}")), "{line}");
    }
}

#[test]
fn logits_that_are_no_numbers_are_an_error_however_tokens_are_chosen() {
    // The first spoils every logit, and the second only one.
    for (name, at) in [("model.norm.weight", &[0][..]), ("lm_head.weight", &[77, 0])] {
        let folder = copy_of("llama3");
        edit_tensors(folder.path(), |tensors| {
            let tensor = tensors.get_mut(name).unwrap();
            let one = vec![1; at.len()];
            let nan = teletensor::Tensor::full(one, f32::NAN, tensor.dtype(), &tensor.device());
            tensor.slice_assign_(at, &nan.unwrap()).unwrap();
        });
        for flags in [&[][..], &["--top-p", "0.9", "--min-p", "0.1", "--repetition-penalty", "1.2"]]
        {
            let line = refusal(folder.path(), &[flags, &["--prompt", "x"]].concat());
            assert!(line.contains("logits are NaN"), "{line}");
        }
    }
}

#[test]
fn weights_in_another_format_are_refused_by_its_name() {
    let cases = [("pytorch_model.bin", "PK", "PyTorch pickle"), ("model.onnx", "", "ONNX")];
    for (name, start, format) in cases {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), start).unwrap();
        std::fs::write(folder.path().join("optimizer.pt"), "").unwrap();
        for model in [folder.path(), &folder.path().join(name)] {
            let line = refusal(model, &[]);
            assert!(line.contains(&format!("{name} is in the {format} format")), "{line}");
        }
    }
}
