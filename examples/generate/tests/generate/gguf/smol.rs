//! SmolLM2 as GGUF files, against llama.cpp: a recorded sample, and `cargo xtask gguf-check`.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use teletensor::models::Tokenizer;
use teletensor::models::unstable::Source;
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

/// Checks the ids and the perplexity of each text. The perplexity is taken of the text at once, and
/// with `is_stepwise` a token at a time too, which takes other kernels.
fn compare(file: &Path, texts: &[PathBuf], expected: &Value, is_stepwise: bool) {
    let device = own_cpu();
    let source = Source::find(file.to_str().unwrap(), &[]).unwrap();
    let tokenizer = Tokenizer::read(source.folder()).unwrap();
    let model = source.checkpoint().unwrap().load(&device).unwrap();
    let mut misses = Vec::new();
    for (index, path) in texts.iter().enumerate() {
        let name = format!("{:?} on {:?}", file.file_name().unwrap(), path.file_name().unwrap());
        let text = std::fs::read_to_string(path).unwrap().replace('\r', "");
        let mut ids = tokenizer.encode(&text).unwrap();
        assert_eq!(json!(ids), expected[index]["ids"], "{name}");

        ids.truncate(LENGTH);
        let count = ids.len() - 1;
        let ids = Tensor::from_slice(&ids, [1, count + 1], &device).unwrap();
        let mut losses = vec![("at once", model.loss(&ids).unwrap())];
        if is_stepwise {
            let mut state = model.start(count).unwrap();
            let step = |at| model.forward(&ids.narrow(1, at, 1).unwrap(), &mut state).unwrap();
            let logits = Tensor::stack(&Vec::from_iter((0..count).map(step)), 1).unwrap();
            let loss = nn::cross_entropy(&logits, &ids.narrow(1, 1, count).unwrap(), None);
            losses.push(("stepwise", loss.unwrap()));
        }
        let want = expected[index]["perplexity"].as_f64().unwrap();
        for (how, loss) in losses {
            let got = f64::from(loss.item::<f32>().unwrap()).exp();
            let percent = 100.0 * (got / want - 1.0);
            let line = format!("{name}, {count} tokens {how}: {got:.3}, llama.cpp {want:.3}");
            println!("{line}, {percent:+.2}%");
            misses.extend((percent.is_nan() || percent.abs() >= 1.0).then_some(line));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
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
    compare(&file, &["gettysburg.txt", "mixed_script.txt"].map(fixture), &recorded, false);
}

#[test]
#[ignore = "it needs llama.cpp; run `cargo xtask gguf-check`"]
fn q4_k_m_and_q8_0_files_have_the_ids_and_the_perplexity_of_llama_cpp() {
    let python = PathBuf::from(std::env::var_os("TELETENSOR_PEER_PYTHON").unwrap());
    let folder = hub_model(SMOL).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let texts = [
        fixture("gettysburg.txt"),
        fixture("mixed_script.txt"),
        in_checkout("docs/architecture.md"),
    ];
    for form in ["q8_0", "q4_k_m"] {
        let file = scratch.path().join(format!("{form}.gguf"));
        run_script(&python, "gguf_files.py", &[&folder, &file, Path::new(form)]);
        let arguments = Vec::from_iter([&file].into_iter().chain(&texts).map(PathBuf::as_path));
        let expected = run_script(&python, "llama_reference.py", &arguments);
        compare(&file, &texts, &serde_json::from_slice(&expected).unwrap(), true);
    }
}
