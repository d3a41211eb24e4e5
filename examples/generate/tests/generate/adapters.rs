//! LoRA adapters that do not simply lie beside their model, and those that are refused.

use std::path::Path;

use serde_json::{Value, json};
use teletensor::models::unstable::Checkpoint;
use teletensor::nn::{WeightFiles, save_safetensors};
use teletensor::{DType, Device, Quantization, Tensor};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, built, clean_command, error_line};

use crate::variants::{build, edit_tensors, group, logit_error, tokens};
use crate::{copy_files, copy_of, edit_json, fixture, generate};

/// The adapter `name` in a folder of its own, naming `base` as its model.
fn alone(name: &str, base: impl AsRef<Path>) -> TempDir {
    let folder = copy_of(&format!("adapters/{name}"));
    edit_json(&folder.path().join("adapter_config.json"), |json| {
        json["base_model_name_or_path"] = json!(base.as_ref())
    });
    folder
}

fn refusal(folder: &Path, flags: &[&str]) -> String {
    error_line(&generate(folder, flags).output().unwrap())
}

#[test]
fn an_adapter_alone_runs_on_the_model_that_it_names_with_its_own_template() {
    let variant = &group("adapters")[0];
    let folder = alone("plain", fixture("qwen2"));
    assert_eq!(tokens(variant, folder.path(), &[]), variant["token_ids"]);

    std::fs::write(folder.path().join("chat_template.jinja"), "{{ eos_token }}").unwrap();
    assert_eq!(
        crate::tiny::run("qwen2", folder.path(), &["--max-tokens", "1"])["prompt_ids"],
        json!([1])
    );

    let line = refusal(alone("plain", "./gone").path(), &[]);
    assert!(line.contains("./gone, the base_model_name_or_path of the adapter"), "{line}");
}

#[test]
fn an_adapter_is_applied_in_a_split_model_and_when_published() {
    let variant = &group("adapters")[0];
    let servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let beside = build(variant);
    let split = ["--device", &servers[0].spec, "--device", &servers[1].spec, "--split", "1,2"];
    assert_eq!(tokens(variant, beside.path(), &split), variant["token_ids"]);

    let publish = |name: &str, folder: &Path| {
        let mut add = clean_command(built("teletensor"));
        add.env("TELETENSOR_HOME", servers[0].home()).args(["store", "add", "--name", name]);
        let output = add.arg(folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let local = alone("plain", "base");
    publish("base", &fixture("qwen2"));
    publish("beside", beside.path());
    publish("alone", local.path());
    for model in [Path::new("beside"), Path::new("alone"), local.path()] {
        assert_eq!(tokens(variant, model, &split[..2]), variant["token_ids"], "{model:?}");
    }

    // A server's adapter must not make its client send a model from the client's own disk.
    publish("local-base", alone("plain", fixture("qwen2")).path());
    let line = refusal(Path::new("local-base"), &split[..2]);
    assert!(line.contains("it is not published"), "{line}");
}

#[test]
fn an_adapter_is_not_rounded_with_its_model() {
    let variant = &group("adapters")[3];
    let folder = build(variant);
    let checkpoint = Checkpoint::open(folder.path()).unwrap().with_dtype(Some(DType::BF16));
    assert!(logit_error(variant, &checkpoint.load(&Device::cpu()).unwrap()) < 1e-4);

    // Only `o_proj` has rows of whole blocks. The same blocks, widened, are the reference.
    let format = Quantization::Q4_0;
    let widened = build(variant);
    edit_tensors(widened.path(), |tensors| {
        for (_, matrix) in tensors.iter_mut().filter(|(name, _)| name.contains("o_proj")) {
            let blocks = matrix.to_dtype(DType::F32).unwrap().quantize(format).unwrap();
            *matrix = blocks.dequantize(format).unwrap();
        }
    });
    let logits = |folder: &Path, format| {
        let device = Device::cpu();
        let model = Checkpoint::open(folder).unwrap().with_quantization(format).load(&device);
        let ids = Tensor::arange(0, 64, 1, DType::I32, &device).unwrap().reshape([1, 64]).unwrap();
        model.unwrap().logits(&ids).unwrap()
    };
    let got = logits(folder.path(), Some(format));
    let apart = |other: Tensor| {
        got.sub(&other).unwrap().abs().unwrap().mean().unwrap().item::<f32>().unwrap()
    };
    let (near, far) = (apart(logits(widened.path(), None)), apart(logits(folder.path(), None)));
    assert!(near < far / 5.0, "{near} from the same blocks, and {far} from the whole weights");
}

#[test]
fn an_adapter_fits_a_checkpoint_whose_names_lack_the_root() {
    let variant = &group("adapters")[4];
    let folder = build(variant);
    edit_tensors(folder.path(), |tensors| {
        let bare = |(name, tensor): (String, _)| (name.replace("transformer.", ""), tensor);
        *tensors = std::mem::take(tensors).into_iter().map(bare).collect();
    });
    assert_eq!(tokens(variant, folder.path(), &[]), variant["token_ids"]);
}

#[test]
fn an_adapter_that_cannot_be_applied_is_refused_by_name() {
    let cases: [(Value, &str); 7] = [
        (json!({ "use_dora": true }), "use_dora is not supported"),
        (json!({ "peft_type": "IA3" }), "\"IA3\" is not supported"),
        (json!({ "init_lora_weights": "pissa" }), "\"pissa\" is not supported"),
        (json!({ "trainable_token_indices": [3] }), "trainable_token_indices is not supported"),
        (json!({ "r": 4 }), "q_proj.lora_A.weight is f16 [2, 24]"),
        (json!({ "target_modules": ["fc1"] }), "it changes nothing"),
        (json!({ "rank_pattern": { "(": 1 } }), "rank_pattern"),
    ];
    for (changes, cause) in cases {
        let folder =
            build(&json!({ "model": "qwen2", "adapter": "plain", "adapter_config": changes }));
        let line = refusal(folder.path(), &[]);
        assert!(line.contains(cause) && line.contains("adapter"), "{line}");
    }

    let folder = copy_of("gpt2");
    copy_files(&fixture("adapters/plain"), folder.path());
    assert!(refusal(folder.path(), &[]).contains("the model has no place for"));

    let folder = build(&group("adapters")[0]);
    let path = folder.path().join("adapter_model.safetensors");
    let name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight";
    let half = WeightFiles::open(&path).unwrap().load(name, &Device::cpu()).unwrap();
    save_safetensors(&path, [(name, &half)]).unwrap();
    assert!(refusal(folder.path(), &[]).contains("only one of the two LoRA matrices"));
    std::fs::rename(&path, path.with_extension("bin")).unwrap();
    assert!(refusal(folder.path(), &[]).contains("no adapter_model.safetensors"));
}
