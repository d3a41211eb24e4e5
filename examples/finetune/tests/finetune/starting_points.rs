//! Training that starts from an adapter, or from a head that its configuration wrongly calls tied.

use std::path::Path;

use serde_json::Value;
use teletensor::models::unstable::Checkpoint;
use teletensor::nn::WeightFiles;
use teletensor::{Device, Tensor};
use tensor_testkit::clean_command;

use crate::{assert_follows, tiny};

fn logits(folder: &Path) -> Vec<f32> {
    let device = Device::cpu();
    let ids = Tensor::from_slice(&[5, 60, 70, 80], [1, 4], &device).unwrap();
    let model = Checkpoint::open(folder).unwrap().load(&device).unwrap();
    model.logits(&ids).unwrap().to_vec().unwrap()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A copy of the fixture `name`, in which `file` has `value` under `key`.
fn changed(name: &str, file: &str, key: &str, value: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in tiny(name).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut json = read_json(&folder.path().join(file));
    json[key] = value;
    std::fs::write(folder.path().join(file), json.to_string()).unwrap();
    folder
}

#[test]
fn the_written_model_goes_on_from_the_given_one_and_says_whether_it_is_tied() {
    let adapter = |name| {
        changed(
            name,
            "adapter_config.json",
            "base_model_name_or_path",
            tiny("qwen2").to_str().into(),
        )
    };
    let cases = [
        (changed("llama3", "config.json", "tie_word_embeddings", true.into()), false),
        (adapter("adapters/plain"), true),
        (adapter("adapters/tables"), false),
    ];
    for (model, is_tied) in &cases {
        for tuning in [&[][..], &["--lora"]] {
            let out = tempfile::tempdir().unwrap();
            let mut command = clean_command(env!("CARGO_BIN_EXE_finetune"));
            command.arg("--model").arg(model.path()).arg("--out").arg(out.path());
            command.arg("--text").arg(tiny("gettysburg.txt")).args(tuning);
            command.args([
                "--device",
                "cpu",
                "--steps",
                "1",
                "--length",
                "8",
                "--learning-rate",
                "1e-5",
            ]);
            let output = command.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

            let trained = logits(out.path());
            assert_ne!(trained, logits(model.path()));
            assert_follows(&trained, &logits(model.path()), 0.05, "after one small step");
            assert_eq!(read_json(&out.path().join("config.json"))["tie_word_embeddings"], *is_tied);
            let weights = WeightFiles::open(out.path()).unwrap();
            assert_eq!(weights.get("lm_head.weight").is_err(), *is_tied);
        }
    }
}
