//! Each bad GGUF file gives one line that names its cause.

use std::path::Path;

use teletensor::models::unstable::{Gguf, Source};
use tensor_testkit::{Server, Transport, built, clean_command, error_line};

use super::{SHARDS, after, bytes_of, file, with_string};
use crate::{fixture, generate};

fn refusal(model: &Path) -> String {
    let source = Source::find(model.to_str().unwrap(), &[]);
    format!("{:#}", source.and_then(|source| source.checkpoint()).unwrap_err())
}

fn overwritten(bytes: &[u8], at: usize, new: &[u8]) -> Vec<u8> {
    [&bytes[..at], new, &bytes[at + new.len()..]].concat()
}

#[test]
fn a_malformed_or_unsupported_file_is_named() {
    let good = bytes_of("llama-q4_k_m");
    let with = |at, number: u32| overwritten(&good, at, &number.to_le_bytes());
    let huge = |at| overwritten(&good, at, &(u64::MAX / 2).to_le_bytes());
    let renamed =
        |from: &str, to: &str| overwritten(&good, after(&good, from) - to.len(), to.as_bytes());
    // After a matrix's name come its rank, two sizes, its type and its offset.
    let query = after(&good, "blk.0.attn_q.weight");
    let tokens = after(&good, "tokenizer.ggml.tokens");
    let cases = [
        (Vec::new(), "cut short, at 0 of"),
        (good[..tokens + 100].into(), "tokenizer.ggml.tokens: it is cut short"),
        (good[..good.len() - 100].into(), "cut short"),
        (b"<html>".into(), "does not start as a GGUF file"),
        (b"version https://git-lfs".into(), "git lfs pull"),
        (with(4, 1), "GGUF version 1;"),
        (with(4, 3u32.swap_bytes()), "big-endian"),
        (huge(8), "cut short"),
        (huge(16), "cut short"),
        (huge(24), "cut short"),
        (huge(tokens + 8), "tokenizer.ggml.tokens: it is cut short"),
        (with(tokens, 77), "77 is no type"),
        (with(tokens + 4, 9), "9 is no type"),
        (with(query, 5), "blk.0.attn_q.weight: it is damaged: it has 5 dimensions"),
        (with(query + 4, 100), "a row of 100 is no whole q4_k blocks"),
        (huge(query + 12), "its sizes are"),
        (with(query + 12, 128), "blk.0.attn_q.weight in"),
        (with(query + 20, 16), "blk.0.attn_q.weight: its format, IQ2_XXS, is not supported"),
        (with(query + 20, 200), "ggml's type 200, is not known"),
        (with(query + 24, 32), "blk.0.attn_q.weight cannot start at 32"),
        (renamed("blk.0.attn_q.weight", "k.weight"), "the tensor blk.0.attn_k.weight twice"),
        (renamed("blk.0.attn_q.weight", "x.weight"), "no tensor blk.0.attn_q.weight"),
        (renamed("blk.0.attn_q.weight", "\n"), "is no name"),
        (with_string(&good, "general.architecture", "mamba"), "mamba"),
        (with_string(&good, "tokenizer.ggml.model", "rwkv"), "its tokenizer, \"rwkv\", is not"),
        (with_string(&good, "tokenizer.ggml.model", "none"), "it has no tokenizer"),
        (with_string(&good, "tokenizer.ggml.pre", "bloom"), "its pre-tokenizer, \"bloom\", is not"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.gguf");
    for (bytes, cause) in cases {
        std::fs::write(&path, bytes).unwrap();
        let line = refusal(&path);
        assert!(line.contains(cause) && line.contains("bad.gguf"), "{cause}: {line}");
        assert_eq!(line.lines().count(), 1);
    }
}

#[test]
fn a_list_that_only_a_huge_file_has_room_for_is_refused_unread() {
    let good = bytes_of("llama");
    let count = after(&good, "tokenizer.ggml.token_type") + 8;
    let file = tempfile::NamedTempFile::new().unwrap();
    for claimed in [1u64 << 23, 1 << 30] {
        std::fs::write(&file, overwritten(&good, count, &claimed.to_le_bytes())).unwrap();
        file.as_file().set_len(1 << 33).unwrap();
        assert!(refusal(file.path()).contains("its header is past the limit"));
    }
}

#[test]
fn a_missing_or_misplaced_shard_and_a_folder_of_several_models_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &str| {
        std::fs::write(folder.path().join(name), bytes_of(content)).unwrap();
        folder.path().join(name)
    };
    let first = write(SHARDS[0], SHARDS[0]);
    write(SHARDS[2], SHARDS[2]);
    assert!(refusal(&first).contains(&format!("{} is missing", SHARDS[1])));
    write(SHARDS[1], SHARDS[2]);
    assert!(refusal(&first).contains("it is shard 3 of 3"));
    assert!(refusal(&write("renamed.gguf", SHARDS[0])).contains("ends in -00001-of-00003.gguf"));
    assert!(refusal(folder.path()).contains(&format!("of one: renamed.gguf, {}", SHARDS[0])));
    assert!(refusal(Path::new("models/absent.gguf")).contains("there is no file"));
}

#[test]
fn a_cut_short_file_is_refused_before_anything_is_uploaded() {
    let server = Server::start(Transport::Ws, &[]);
    let good = bytes_of("llama-q4_k_m");
    let cut = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&cut, &good[..good.len() - 100]).unwrap();
    let stored = || {
        let mut list = clean_command(built("teletensor"));
        let list = list.env("TELETENSOR_HOME", server.home()).args(["store", "list"]).output();
        String::from_utf8(list.unwrap().stdout).unwrap()
    };
    let run = |model: &Path| {
        generate(model, &["--device", &server.spec, "--max-tokens", "1"]).output().unwrap()
    };
    let empty = stored();
    assert!(error_line(&run(cut.path())).contains("cut short"));
    assert_eq!(stored(), empty);
    assert!(run(&file("llama-q4_k_m")).status.success());
    assert_ne!(stored(), empty);
}

#[test]
fn finetune_and_an_adapter_refuse_a_gguf_model() {
    let folder = crate::copy_of("adapters/plain");
    crate::edit_json(&folder.path().join("adapter_config.json"), |json| {
        json["base_model_name_or_path"] = file("llama").to_str().into();
    });
    assert!(refusal(folder.path()).contains("it is GGUF, on which no adapter goes"));

    let mut finetune = clean_command(built("finetune"));
    finetune.arg("--model").arg(file("llama")).arg("--text").arg(fixture("gettysburg.txt"));
    let output = finetune.arg("--out").arg(folder.path().join("out")).output().unwrap();
    assert!(error_line(&output).contains("is GGUF, which cannot be trained"));
}

#[test]
fn no_change_to_a_header_makes_the_reader_panic() {
    let mut random = fastrand::Rng::with_seed(19);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("changed.gguf");
    let mut outcomes = [0; 2];
    for name in ["llama", "qwen3moe-q8_0", "gemma3", "phi3-longrope", "bert", "vocabulary-llama"] {
        let good = bytes_of(name);
        let header = Gguf::open(&file(name)).unwrap().unwrap().headers().len();
        for round in 0..300 {
            let mut bytes = good.clone();
            for _ in 0..random.usize(1..3) {
                // The tokens take most of a header, and the settings come before them.
                let end = if random.bool() { header.min(1200) } else { header };
                let word = [0, 1, 3, 255, 1 << 31, u32::MAX, random.u32(..)][random.usize(..7)];
                let len = [1, 4][random.usize(..2)];
                bytes[random.usize(4..end - len)..][..len]
                    .copy_from_slice(&word.to_le_bytes()[..len]);
            }
            std::fs::write(&path, bytes).unwrap();
            let model = Gguf::open(&path).map(Option::unwrap);
            if let Ok(model) = &model
                && round % 4 == 0
                && let Ok(tokenizer) = model.tokenizer()
            {
                let _ = tokenizer.encode("Où est <s>?").map(|ids| tokenizer.decode(&ids));
            }
            let outcome = model.and_then(|model| model.checkpoint());
            if let Err(error) = &outcome {
                assert!(!format!("{error:#}").contains(char::is_control), "{error:#?}");
            }
            outcomes[usize::from(outcome.is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|count| *count > 100), "refused and read: {outcomes:?}");
}
