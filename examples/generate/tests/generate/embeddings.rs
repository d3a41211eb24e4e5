//! `EmbeddingModel`, on the tiny BERT of `make_families.py`.

use std::path::Path;

use serde_json::{Value, from_value, json};
use teletensor::models::EmbeddingModel;
use teletensor::{Device, ErrorKind};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, built, clean_command, has_gpu};

use crate::families::{assert_close, expected_values};
use crate::{copy_of, edit_json, fixture, gguf, read_json};

const BERT: &str = "families/bert";
const POOLING: &str = "1_Pooling/config.json";

/// A copy of the model, in which `file` is `content`.
fn bert_with(file: &str, content: &Value) -> TempDir {
    let folder = copy_of(BERT);
    std::fs::write(folder.path().join(file), content.to_string()).unwrap();
    folder
}

fn texts() -> Vec<String> {
    from_value(read_json(&fixture(BERT).join("expected.json"))["texts"].clone()).unwrap()
}

fn check(model: impl AsRef<Path>, device: &Device, pooling: &str) {
    let model = EmbeddingModel::from_pretrained(model, device).unwrap();
    assert_close(
        &model.embed(&texts()).unwrap().concat(),
        &expected_values(BERT, pooling),
        pooling,
    );
}

#[test]
fn each_pooling_mode_is_that_of_its_file_and_leaves_out_the_padding_on_the_cpu_and_a_gpu() {
    let devices = [Some(Device::cpu()), has_gpu().then(|| "wgpu:0".parse().unwrap())];
    for device in devices.iter().flatten() {
        for (pooling, settings) in [
            ("mean", json!({ "pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false })),
            ("mean", json!({ "pooling_mode_mean_sqrt_len_tokens": true })),
            ("cls", json!({ "pooling_mode_mean_tokens": false, "pooling_mode_cls_token": true })),
            ("max", json!({ "pooling_mode": "max" })),
            ("last", json!({ "pooling_mode": ["lasttoken"] })),
        ] {
            let folder = bert_with(POOLING, &settings);
            let model = EmbeddingModel::from_pretrained(folder.path(), device).unwrap();
            // Beside a longer input, even the longest text is padded.
            let mut inputs = vec![vec![5; 7], vec![5; 19], vec![5; 32]];
            inputs.extend(texts().iter().map(|text| model.tokenizer().encode(text).unwrap()));
            let got = model.embed_ids(&inputs).unwrap()[3..].concat();
            assert_close(&got, &expected_values(BERT, pooling), pooling);
        }
    }
}

#[test]
fn a_bare_encoder_is_pooled_by_the_mean() {
    let folder = bert_with(POOLING, &json!({ "pooling_mode": "cls" }));
    std::fs::remove_file(folder.path().join("modules.json")).unwrap();
    check(folder.path(), &Device::cpu(), "mean");
}

#[test]
fn a_gguf_file_is_pooled_as_its_metadata_says() {
    let folder = tempfile::tempdir().unwrap();
    let with_pooling = |pooling_type: u8| {
        let mut bytes = gguf::bytes_of("bert");
        // The value follows its type.
        let value = gguf::after(&bytes, "bert.pooling_type") + 4;
        bytes[value] = pooling_type;
        let path = folder.path().join(format!("{pooling_type}.gguf"));
        std::fs::write(&path, bytes).unwrap();
        path
    };
    for (pooling_type, pooling) in (0..).zip(["mean", "mean", "cls", "last"]) {
        check(with_pooling(pooling_type), &Device::cpu(), pooling);
    }
    let refusal = EmbeddingModel::from_pretrained(with_pooling(4), &Device::cpu()).unwrap_err();
    assert!(refusal.to_string().contains("bert.pooling_type is 4"), "{refusal}");
}

#[test]
fn a_published_encoder_keeps_its_pooling() {
    let folder = bert_with(POOLING, &json!({ "pooling_mode": "cls" }));
    let server = Server::start(Transport::Ws, &[]);
    let mut add = clean_command(built("teletensor"));
    add.args(["store", "add", "--name", "encoder"]).arg(folder.path());
    assert!(add.env("TELETENSOR_HOME", server.home()).output().unwrap().status.success());
    check("encoder", &server.connect(), "cls");
}

#[test]
fn inputs_of_many_batches_come_back_in_their_order() {
    let model = EmbeddingModel::from_pretrained(fixture(BERT), &Device::cpu()).unwrap();
    let many = Vec::from_iter(texts().into_iter().cycle().take(600));
    let want = expected_values(BERT, "mean").repeat(200);
    assert_close(&model.embed(&many).unwrap().concat(), &want, "600 texts");
    assert!(model.embed_ids(&[]).unwrap().is_empty());
}

#[test]
fn an_input_that_the_model_cannot_take_is_refused_with_its_number() {
    let model = EmbeddingModel::from_pretrained(fixture(BERT), &Device::cpu()).unwrap();
    assert_eq!([model.context(), model.vocabulary(), model.dimensions()], [32, 63, 32]);
    for (ids, words) in [
        (vec![], "input 1 has no tokens"),
        (vec![5; 33], "input 1 has 33 tokens, past the model's context of 32"),
        (vec![5, 63], "input 1 has the token id 63"),
    ] {
        let error = model.embed_ids(&[vec![5], ids]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidUse && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
fn what_would_change_an_embedding_and_is_not_implemented_is_refused_before_an_upload() {
    let server = Server::start(Transport::Ws, &[]);
    let refusal = |folder: &Path| {
        EmbeddingModel::from_pretrained(folder, &server.connect()).unwrap_err().to_string()
    };
    let two_modes = json!({ "pooling_mode_cls_token": true, "pooling_mode_max_tokens": true });
    for (file, content, words) in [
        (
            "modules.json",
            json!([{ "type": "sentence_transformers.models.Dense" }]),
            "Dense\" is not",
        ),
        ("modules.json", json!([{ "type": "custom.Pooling" }]), "custom.Pooling"),
        (POOLING, json!({ "pooling_mode_weightedmean_tokens": true }), "weightedmean"),
        (POOLING, two_modes, "[\"cls_token\", \"max_tokens\"]"),
        (
            "config_sentence_transformers.json",
            json!({ "default_prompt_name": "q" }),
            "default_prompt",
        ),
    ] {
        let line = refusal(bert_with(file, &content).path());
        assert!(line.contains(file) && line.contains(words), "{line}");
    }

    let folder = bert_with("sentence_bert_config.json", &json!({ "do_lower_case": true }));
    check(folder.path(), &Device::cpu(), "mean");
    edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        config["do_lower_case"] = json!(false)
    });
    assert!(refusal(folder.path()).contains("do_lower_case"));
    assert!(refusal(&fixture("llama3")).contains("is a language model"));
    assert_eq!(server.status().ops, 0);
}
