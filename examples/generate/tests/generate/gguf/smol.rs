//! SmolLM2 as GGUF files, against llama.cpp: a recorded sample, and `cargo xtask gguf-check`.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use teletensor::models::Tokenizer;
use teletensor::models::unstable::{Model, Source};
use teletensor::{Tensor, nn};
use tensor_testkit::{built, hub_model, skips};

use super::own_cpu;
use crate::reference::SMOL;
use crate::{fixture, read_json};

/// The most tokens of a text whose perplexity is taken, as in `llama_reference.py`.
const LENGTH: usize = 1024;

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// What a script of the peers prints.
fn run_script(python: &Path, name: &str, arguments: &[&Path]) -> Vec<u8> {
    let mut command = Command::new(python);
    let output =
        command.arg(in_checkout("xtask/peers").join(name)).args(arguments).output().unwrap();
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The mean loss of `ids`. A token at a time takes other kernels than all at once.
fn loss(model: &Model, ids: &[u32], is_stepwise: bool) -> f64 {
    let count = ids.len() - 1;
    let ids = Tensor::from_slice(ids, [1, count + 1], model.device()).unwrap();
    let loss = if is_stepwise {
        let mut state = model.start(count).unwrap();
        let step = |at| model.forward(&ids.narrow(1, at, 1).unwrap(), &mut state).unwrap();
        let logits = Tensor::stack(&Vec::from_iter((0..count).map(step)), 1).unwrap();
        nn::cross_entropy(&logits, &ids.narrow(1, 1, count).unwrap(), None)
    } else {
        model.loss(&ids)
    };
    loss.unwrap().item::<f32>().unwrap().into()
}

/// Checks the ids of each text, and gives by what part the perplexity of them all is off. That of one
/// short text says little: llama.cpp's 8-bit activations alone move it by more than 1%.
fn compare(file: &Path, texts: &[PathBuf], expected: &Value, is_stepwise: bool) -> f64 {
    let source = Source::find(file.to_str().unwrap(), &[]).unwrap();
    let tokenizer = Tokenizer::read(source.folder()).unwrap();
    let model = source.checkpoint().unwrap().load(&own_cpu()).unwrap();
    let show = |name: &str, count: f64, got: f64, want: f64| {
        let part = (got - want).exp() - 1.0;
        let [got, want] = [got, want].map(f64::exp);
        println!("  {name}, {count} tokens: {got:.3}, llama.cpp {want:.3}, {:+.2}%", 100.0 * part);
        part
    };
    let how = if is_stepwise { "a token at a time" } else { "each text at once" };
    println!("{}, {how}:", file.file_name().unwrap().display());
    let [mut tokens, mut ours, mut theirs] = [0.0; 3];
    for (index, path) in texts.iter().enumerate() {
        let name = path.file_name().unwrap().to_str().unwrap();
        let text = std::fs::read_to_string(path).unwrap().replace('\r', "");
        let mut ids = tokenizer.encode(&text).unwrap();
        assert_eq!(json!(ids), expected[index]["ids"], "{name}");

        ids.truncate(LENGTH);
        let count = (ids.len() - 1) as f64;
        let got = loss(&model, &ids, is_stepwise);
        let want = expected[index]["perplexity"].as_f64().unwrap().ln();
        show(name, count, got, want);
        tokens += count;
        ours += count * got;
        theirs += count * want;
    }
    show("all", tokens, ours / tokens, theirs / tokens).abs()
}

#[test]
fn a_q8_0_file_has_the_recorded_ids_and_perplexity_of_llama_cpp() {
    // It has the gguf package. `cargo xtask test` installs it.
    let python = built("teletensor").with_file_name("../python/bin/python");
    if !python.exists() && skips("REQUIRE_TOOLS", "the tests' Python is not installed") {
        return;
    }
    let Some(folder) = hub_model(SMOL) else { return };
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("q8_0.gguf");
    run_script(&python, "gguf_files.py", &[&folder, &file, Path::new("q8_0")]);
    // This is what `llama_reference.py` prints for the same file and texts.
    let recorded = read_json(&fixture("smol_q8_0.json"));
    let texts = ["gettysburg.txt", "mixed_script.txt"].map(fixture);
    assert!(compare(&file, &texts, &recorded, false) < 0.01);
}

#[test]
#[ignore = "it needs llama.cpp; run `cargo xtask gguf-check`"]
fn q4_k_m_and_q8_0_files_have_the_ids_and_the_perplexity_of_llama_cpp() {
    let python = PathBuf::from(std::env::var_os("TELETENSOR_PEER_PYTHON").unwrap());
    let folder = hub_model(SMOL).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let texts = [fixture("gettysburg.txt"), fixture("mixed_script.txt"), fixture("technical.txt")];
    let mut errors = Vec::new();
    for form in ["q8_0", "q4_k_m"] {
        let file = scratch.path().join(format!("{form}.gguf"));
        run_script(&python, "gguf_files.py", &[&folder, &file, Path::new(form)]);
        let arguments = Vec::from_iter([&file].into_iter().chain(&texts).map(PathBuf::as_path));
        let expected = run_script(&python, "llama_reference.py", &arguments);
        let expected = serde_json::from_slice(&expected).unwrap();
        errors.extend(
            [false, true].map(|is_stepwise| compare(&file, &texts, &expected, is_stepwise)),
        );
    }
    assert!(errors.iter().all(|error| *error < 0.01), "{errors:?}");
}
