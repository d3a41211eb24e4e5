//! The program and `EmbeddingModel` give the embeddings that `make_embeddings.py` gets from PyTorch.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::process::Command;

use serde_json::{Value, from_str, from_value};
use teletensor::Device;
use teletensor::models::EmbeddingModel;
use tensor_testkit::{Server, Transport, clean_command, hub_model};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

fn reference(key: &str) -> Value {
    from_str::<Value>(include_str!("fixtures/embeddings.json")).unwrap()[key].take()
}

fn sentences() -> Vec<String> {
    from_value(reference("sentences")).unwrap()
}

fn assert_gives_reference(command: &mut Command) {
    let output = command.args(sentences()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_is_reference(&Vec::from_iter(printed.lines().map(|line| from_str(line).unwrap())));
}

fn assert_is_reference(got: &[Vec<f32>]) {
    let want: Vec<Vec<f32>> = from_value(reference("embeddings")).unwrap();
    assert_eq!(Vec::from_iter(got.iter().map(Vec::len)), [384; 3]);
    let errors = got.iter().flatten().zip(want.concat()).map(|(got, want)| (got - want).abs());
    let largest = errors.max_by(f32::total_cmp).unwrap();
    println!("at most {largest:e} from PyTorch");
    assert!(largest < 1e-5, "{largest}");
}

#[test]
fn padded_sentences_are_within_1e_5_of_pytorch_and_a_server_is_sent_the_weights_once() {
    if hub_model(MODEL).is_none() {
        return;
    }
    let embed = || clean_command(env!("CARGO_BIN_EXE_embed"));
    assert_gives_reference(&mut embed());

    let server = Server::start(Transport::Ws, &[]);
    let [first, both] = [(); 2].map(|()| {
        assert_gives_reference(
            embed().env("TELETENSOR_DEVICE", &server.spec).env("HF_HUB_OFFLINE", "1"),
        );
        server.status().bytes_received
    });
    assert!(first > 90_000_000 && both - first < 1_000_000, "{first} bytes, and then {both}");
}

#[test]
fn an_embedding_model_from_the_hub_is_within_1e_5_of_pytorch_and_truncates_no_text() {
    let Some(folder) = hub_model(MODEL) else { return };
    assert!(folder.join("1_Pooling/config.json").exists());
    let model = EmbeddingModel::from_pretrained(MODEL, &Device::cpu()).unwrap();
    assert_is_reference(&model.embed(&sentences()).unwrap());

    // sentence-transformers would cut both at this model's max_seq_length, 256.
    let texts = ["cat", "dog"].map(|word| "the ".repeat(509) + word);
    let embeddings = model.embed(&texts).unwrap();
    assert_ne!(embeddings[0], embeddings[1]);
    let error = model.embed(&["the ".repeat(511)]).unwrap_err().to_string();
    assert!(error.contains("513 tokens, past the model's context of 512"), "{error}");
}
