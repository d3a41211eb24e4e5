//! Activations in `f16` and `bf16`: when a model takes them, and how near its logits stay.

use std::path::Path;

use serde_json::{Value, json};
use teletensor::backend::{Capabilities, DTypeSet, DeviceInfo};
use teletensor::models::unstable::{Checkpoint, Generation, Model, Placement, Tuning, split};
use teletensor::models::{GenerateOptions, LanguageModel, LoadOptions};
use teletensor::{
    CpuOptions, DType, Device, DeviceKind, ErrorKind, Quantization, RemoteServer, Tensor,
};
use tensor_testkit::{Recorder, Server, Transport, error_line, has_gpu};

use crate::tiny::run;
use crate::variants::{build, edit_tensors, group};
use crate::{copy_of, edit_json, fixture, generate};

const HALVES: [DType; 2] = [DType::F16, DType::BF16];

/// The tiny models, with the dtypes that they are stored in.
const MODELS: [(&str, DType); 3] =
    [("llama3", DType::BF16), ("qwen2", DType::F16), ("gpt2", DType::F32)];

fn open(folder: &Path) -> Checkpoint {
    Checkpoint::open(folder).unwrap()
}

/// The logits after a prompt, and after each of three more tokens.
fn logits(model: &Model) -> Vec<f32> {
    let ids = Vec::from_iter((0..20u32).map(|index| 2 + index * 37 % 256));
    let (prompt, rest) = ids.split_at(17);
    let mut state = model.start(ids.len()).unwrap();
    let mut all = Vec::new();
    for chunk in [prompt].into_iter().chain(rest.chunks(1)) {
        let chunk = Tensor::from_slice(chunk, [chunk.len()], model.device()).unwrap();
        let logits = model.forward(&chunk, &mut state).unwrap();
        assert_eq!(logits.dtype(), DType::F32);
        all.extend(logits.to_vec::<f32>().unwrap());
    }
    all
}

/// Checks `model` against `reference`, whose activations are `f32`. Their logits reach 3 to 6.
fn assert_near(model: &Model, reference: &Model, case: impl std::fmt::Display) {
    assert_eq!(reference.activations(), DType::F32);
    let dtype = model.activations();
    let tolerance = match dtype {
        DType::BF16 => 0.4,
        DType::F16 => 0.06,
        _ => 1e-3,
    };
    let errors = logits(model).into_iter().zip(logits(reference)).map(|(a, b)| (a - b).abs());
    let error = errors.max_by(f32::total_cmp).unwrap();
    assert!(error < tolerance, "{case} in {dtype} is off by {error}");
    assert!(dtype == DType::F32 || error > 0.0, "{case} was not rounded to {dtype}");
}

/// The model in `folder` on the CPU, with weights of `dtype` and `f32` activations.
fn reference(folder: &Path, dtype: DType) -> Model {
    open(folder).with_dtype(Some(dtype)).load(&Device::cpu()).unwrap()
}

fn check_on_the_cpu(variant: &Value) {
    let folder = build(variant);
    for dtype in HALVES {
        let model = open(folder.path()).with_activations(Some(dtype)).load(&Device::cpu()).unwrap();
        assert_eq!(model.activations(), dtype);
        let case = format!("{} {} {}", variant["model"], variant["config"], variant["adapter"]);
        assert_near(&model, &reference(folder.path(), dtype), case);
    }
}

#[test]
fn each_family_keeps_near_its_f32_logits() {
    for (name, _) in MODELS {
        check_on_the_cpu(&json!({ "model": name }));
    }
}

#[test]
fn adapters_and_sliding_windows_keep_near_their_f32_logits() {
    let configs = group("configs");
    let windows = configs.iter().filter(|it| it["config"]["layer_types"].is_array());
    windows.chain(&group("adapters")).for_each(check_on_the_cpu);
}

#[test]
fn a_split_model_keeps_near_its_f32_logits() {
    let server = Server::start(Transport::Ws, &[]);
    let placements = [
        Placement { device: Device::cpu(), layers: 0..1 },
        Placement { device: server.connect(), layers: 1..3 },
    ];
    let folder = fixture("qwen2");
    for dtype in HALVES {
        let model = open(&folder).with_activations(Some(dtype)).load_split(&placements).unwrap();
        assert_near(&model, &reference(&folder, dtype), "the split model");
    }
}

#[test]
fn a_gpu_runs_a_model_in_its_stored_dtype_if_it_has_tensor_cores_for_that() {
    if !has_gpu() {
        return;
    }
    let gpu = Device::wgpu(0).unwrap();
    for (name, stored) in [("llama3", DType::BF16), ("qwen2", DType::F16)] {
        let folder = fixture(name);
        let model = open(&folder).load(&gpu).unwrap();
        let want = if gpu.has_tensor_cores(stored).unwrap() { stored } else { DType::F32 };
        assert_eq!(model.activations(), want, "{name}");
        assert_near(&model, &reference(&folder, stored), name);
    }
}

#[test]
fn a_gpu_runs_half_precision_that_is_asked_for() {
    if !has_gpu() {
        return;
    }
    let gpu = Device::wgpu(0).unwrap();
    for (name, dtype) in [("llama3", DType::BF16), ("gpt2", DType::F16)] {
        let folder = fixture(name);
        let model = open(&folder).with_activations(Some(dtype)).load(&gpu).unwrap();
        assert_near(&model, &reference(&folder, dtype), name);
    }
}

fn with_tensor_cores(dtypes: &[DType]) -> Device {
    let info = DeviceInfo::new("recorder", DeviceKind::Other, Capabilities::all())
        .with_tensor_cores(DTypeSet::of(dtypes));
    Recorder::default().device(info)
}

#[test]
fn by_default_activations_follow_the_weights_only_on_tensor_cores_for_them() {
    let chosen =
        |checkpoint: Checkpoint, device: &Device| checkpoint.load(device).unwrap().activations();
    let both = with_tensor_cores(&HALVES);
    let only_f16 = with_tensor_cores(&[DType::F16]);
    for (name, stored) in MODELS {
        let folder = fixture(name);
        assert_eq!(chosen(open(&folder), &both), stored, "{name}");
        assert_eq!(chosen(open(&folder), &Device::cpu()), DType::F32, "{name}");
        let want = if stored == DType::F16 { stored } else { DType::F32 };
        assert_eq!(chosen(open(&folder), &only_f16), want, "{name}");
    }

    let llama = || open(&fixture("llama3"));
    assert_eq!(chosen(llama().with_dtype(Some(DType::F16)), &only_f16), DType::F16);
    for checkpoint in [
        llama().with_activations(Some(DType::F32)),
        llama().with_dtype(Some(DType::F32)),
        llama().with_quantization(Some(Quantization::Q8_0)),
        llama().with_tuning(Tuning::Lora(2)),
        llama().with_tuning(Tuning::Full),
    ] {
        assert_eq!(chosen(checkpoint, &both), DType::F32);
    }

    // A layer's matrix of another dtype counts, and the token embedding does not.
    for (name, want) in [
        ("model.layers.1.mlp.down_proj.weight", DType::F32),
        ("model.embed_tokens.weight", DType::F16),
    ] {
        let folder = copy_of("qwen2");
        edit_tensors(folder.path(), |tensors| {
            let tensor = tensors.get_mut(name).unwrap();
            *tensor = tensor.to_dtype(DType::F32).unwrap();
        });
        assert_eq!(chosen(open(folder.path()), &both), want, "{name}");
    }
}

#[test]
fn every_device_of_a_split_needs_the_tensor_cores_and_a_server_tells_of_its_own() {
    let server = RemoteServer::new([with_tensor_cores(&[DType::F16])])
        .open_to_anyone()
        .with_websocket("127.0.0.1:0")
        .start()
        .unwrap();
    let remote: Device = server.device_strings()[0].parse().unwrap();
    assert_eq!(HALVES.map(|dtype| remote.has_tensor_cores(dtype).unwrap()), [true, false]);
    for (first, want) in [(with_tensor_cores(&HALVES), DType::F16), (Device::cpu(), DType::F32)] {
        let placements = [
            Placement { device: first, layers: 0..1 },
            Placement { device: remote.clone(), layers: 1..3 },
        ];
        assert_eq!(open(&fixture("qwen2")).load_split(&placements).unwrap().activations(), want);
    }
}

#[test]
fn a_cache_in_half_precision_fits_where_one_in_f32_does_not() {
    // Each token takes 768 bytes of cache in `f32`.
    let context = 100_000;
    let folder = copy_of("llama3");
    edit_json(&folder.path().join("config.json"), |config| {
        config["max_position_embeddings"] = json!(context)
    });
    let devices = [Device::cpu_with(&CpuOptions::default().memory_limit(60_000_000))];
    let generation =
        Generation { prompt: &[5], max_tokens: context, context, temperature: 0.0, stop: &[] };
    let checkpoint = |dtype| open(folder.path()).with_activations(Some(dtype));

    let refusal = split(&checkpoint(DType::F32), &generation, &devices, &[]).unwrap_err();
    assert!(refusal.to_string().contains("does not fit"), "{refusal}");
    let placements = split(&checkpoint(DType::BF16), &generation, &devices, &[]).unwrap();
    let model = checkpoint(DType::BF16).load_split(&placements).unwrap();
    let _state = model.start(context).unwrap();
    devices[0].sync().unwrap();
}

#[test]
fn the_flag_chooses_the_activations_and_weights_that_they_cannot_take_are_refused() {
    let folder = fixture("llama3");
    assert_eq!(run("llama3", &folder, &["--max-tokens", "2"])["activations"], "f32");
    for dtype in ["f32", "f16", "bf16"] {
        let report = run("llama3", &folder, &["--max-tokens", "2", "--activations", dtype]);
        assert_eq!(report["activations"], dtype);
    }
    for weights in ["f32", "bf16", "q8_0"] {
        let flags = ["--prompt", "x", "--activations", "f16", "--dtype", weights];
        let line = error_line(&generate(&folder, &flags).output().unwrap());
        assert!(line.contains(&format!("cannot be f16 with {weights} weights")), "{line}");
    }

    let trained = open(&folder).with_tuning(Tuning::Lora(2)).with_activations(Some(DType::BF16));
    let refusal = trained.load(&Device::cpu()).unwrap_err();
    assert!(refusal.to_string().contains("cannot be bf16 in training"), "{refusal}");
    let options = LoadOptions::default().activations(DType::I32);
    let refusal = LanguageModel::from_pretrained_with(&folder, &Device::cpu(), &options);
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidUse);
}

#[test]
fn an_overflow_of_f16_is_an_error_that_names_its_remedy() {
    let folder = copy_of("qwen2");
    edit_tensors(folder.path(), |tensors| {
        for name in ["model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"] {
            let tensor = tensors.get_mut(name).unwrap();
            *tensor = tensor.mul(2000.0).unwrap();
        }
    });
    let flags = ["--prompt", "x", "--activations", "f16"];
    let line = error_line(&generate(folder.path(), &flags).output().unwrap());
    assert!(line.contains("logits are NaN") && line.contains("--activations f32"), "{line}");

    let text = |dtype| {
        let options = LoadOptions::default().activations(dtype);
        let model = LanguageModel::from_pretrained_with(folder.path(), &Device::cpu(), &options)?;
        model.generate("x", &GenerateOptions::default().max_tokens(2))
    };
    assert!(text(DType::F16).is_err());
    text(DType::F32).unwrap();
}
