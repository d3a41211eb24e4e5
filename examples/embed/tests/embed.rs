//! The program gives the embeddings that `make_embeddings.py` gets from PyTorch.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::process::Command;

use serde_json::{Value, from_str, from_value};
use tensor_testkit::{Server, Transport, clean_command, hub_model};

fn assert_gives_reference(command: &mut Command) {
    let reference: Value = from_str(include_str!("fixtures/embeddings.json")).unwrap();
    let sentences: Vec<String> = from_value(reference["sentences"].clone()).unwrap();
    let want: Vec<Vec<f32>> = from_value(reference["embeddings"].clone()).unwrap();
    let output = command.args(sentences).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    let got: Vec<Vec<f32>> = printed.lines().map(|line| from_str(line).unwrap()).collect();
    assert_eq!(Vec::from_iter(got.iter().map(Vec::len)), [384; 3]);
    let errors = got.iter().flatten().zip(want.concat()).map(|(got, want)| (got - want).abs());
    let largest = errors.max_by(f32::total_cmp).unwrap();
    println!("at most {largest:e} from PyTorch");
    assert!(largest < 1e-5, "{largest}");
}

#[test]
fn padded_sentences_are_within_1e_5_of_pytorch_and_a_server_is_sent_the_weights_once() {
    if hub_model("sentence-transformers/all-MiniLM-L6-v2").is_none() {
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
