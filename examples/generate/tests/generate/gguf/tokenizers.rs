//! The tokenizers inside GGUF files, against llama.cpp's recorded ids.

use serde_json::{Value, json};
use teletensor::models::Tokenizer;
use teletensor::models::unstable::Gguf;

use super::{bytes_of, file, with_string};
use crate::{fixture, read_json};

fn open(bytes: &[u8]) -> Gguf {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(file.path()).unwrap().unwrap()
}

/// The vocabulary whose ids are recorded as `name`: one of SentencePiece, or a BPE pre-tokenizer.
fn vocabulary(name: &str) -> Gguf {
    match name {
        "llama" | "phi3" => open(&bytes_of(&format!("vocabulary-{name}"))),
        _ => open(&with_string(&bytes_of("vocabulary-bpe"), "tokenizer.ggml.pre", name)),
    }
}

pub fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap().replace('\r', "")
}

#[test]
fn a_mixed_script_text_gets_the_ids_of_llama_cpp_and_an_answer_its_stop_tokens() {
    let expected = read_json(&fixture("gguf-models/ids.json"));
    for (name, want) in expected.as_object().unwrap() {
        let folder = vocabulary(name).text_files().unwrap();
        let ids = Tokenizer::read(folder.path()).unwrap().encode(&text("mixed_script.txt"));
        assert_eq!(json!(ids.unwrap()), want["ids"], "{name}");

        let mut stop =
            read_json(&folder.path().join("generation_config.json"))["eos_token_id"].take();
        stop.as_array_mut().unwrap().sort_by_key(Value::as_u64);
        assert_eq!(stop, want["stop"], "{name}");
    }
}

#[test]
fn decoding_gives_the_text_back_with_user_defined_tokens_and_without_control_tokens() {
    let text = text("mixed_script.txt");
    let plain = text.split("<|im_start|>").next().unwrap();
    for name in ["llama", "phi3", "qwen2"] {
        let tokenizer = vocabulary(name).tokenizer().unwrap();
        let ids = tokenizer.encode(&format!("{plain}<tool_call><|im_end|>")).unwrap();
        assert_eq!(tokenizer.decode(&ids).unwrap(), format!("{plain}<tool_call>"), "{name}");
    }
}

#[test]
fn wordpiece_gives_the_ids_of_transformers() {
    let tokenizer = Gguf::open(&file("bert")).unwrap().unwrap().tokenizer().unwrap();
    let original = Tokenizer::read(&fixture("families/bert")).unwrap();
    for text in [text("mixed_script.txt"), "The skies [MASK] blue?".into()] {
        assert_eq!(tokenizer.encode(&text).unwrap(), original.encode(&text).unwrap());
    }
}
