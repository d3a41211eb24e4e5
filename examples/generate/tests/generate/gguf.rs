//! GGUF files: tiny ones from llama.cpp's converter, on their own and through a server's store.

mod bad_input;
mod smol;
mod tokenizers;

use std::path::{Path, PathBuf};

use teletensor::models::unstable::Checkpoint;
use teletensor::nn::WeightFiles;
use teletensor::{CpuOptions, DType, Device, GpuOptions, Tensor};
use tensor_testkit::{Server, Transport, built, clean_command, error_line, has_gpu};

use crate::{fixture, generate, read_json, report};

/// The shards of the model `llama`. The first has no tensors.
pub const SHARDS: [&str; 3] =
    ["shards-00001-of-00003.gguf", "shards-00002-of-00003.gguf", "shards-00003-of-00003.gguf"];

fn file(name: &str) -> PathBuf {
    fixture("gguf-models").join(format!("{name}.gguf"))
}

pub fn bytes_of(name: &str) -> Vec<u8> {
    std::fs::read(file(name.trim_end_matches(".gguf"))).unwrap()
}

/// Where what follows the only name `name` starts: a key's type, or a tensor's rank.
pub fn after(bytes: &[u8], name: &str) -> usize {
    let name = string(name);
    bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// `bytes` with another string as the value of `key`. Any tensors stay in place only if it is as long.
fn with_string(bytes: &[u8], key: &str, value: &str) -> Vec<u8> {
    let start = after(bytes, key) + 4;
    let len = u64::from_le_bytes(bytes[start..][..8].try_into().unwrap()) as usize;
    [&bytes[..start], &string(value), &bytes[start + 8 + len..]].concat()
}

fn open(path: &Path) -> Checkpoint {
    Checkpoint::open(path).unwrap().with_activations(Some(DType::F32))
}

/// How far the last four logits of `checkpoint` are from those recorded for `name`, as a
/// part of the largest. The tokens before them go in at once, and those four one at a time.
fn error_of(checkpoint: Checkpoint, name: &str, device: &Device) -> f32 {
    let recorded =
        WeightFiles::open(fixture("gguf-models/logits.safetensors")).unwrap().without_store();
    let ids = recorded.load_as("ids", DType::U32, device).unwrap();
    let want = recorded.load(name, device).unwrap();
    let model = checkpoint.load(device).unwrap();
    let count = ids.numel();
    let mut state = model.start(count).unwrap();
    model.forward(&ids.narrow(0, 0, count - 4).unwrap(), &mut state).unwrap();
    let step = |at| model.forward(&ids.narrow(0, at, 1).unwrap(), &mut state).unwrap();
    let got = Tensor::cat(&Vec::from_iter((count - 4..count).map(step)), 0).unwrap();
    relative_error(&got, &want)
}

fn relative_error(got: &Tensor, want: &Tensor) -> f32 {
    let largest = |x: &Tensor| x.abs().unwrap().max().unwrap().item::<f32>().unwrap();
    largest(&got.sub(want).unwrap()) / largest(want)
}

fn own_cpu() -> Device {
    Device::cpu_with(&CpuOptions::default())
}

#[test]
fn each_family_gives_the_logits_of_transformers() {
    let names = "llama mistral qwen2 qwen3 qwen3moe gemma2 gemma3 phi3 phi3-longrope gpt2";
    let errors = names.split(' ').map(|name| (name, error_of(open(&file(name)), name, &own_cpu())));
    let errors = Vec::from_iter(errors);
    assert!(errors.iter().all(|(_, error)| *error < 1e-4), "{errors:?}");
}

#[test]
fn bert_gives_the_hidden_states_of_transformers() {
    let device = own_cpu();
    let expected = read_json(&fixture("families/bert/expected.json"));
    let ids: Vec<Vec<u32>> = serde_json::from_value(expected["ids"].clone()).unwrap();
    let ids = Tensor::from_vec(ids.concat(), [ids.len(), ids[0].len()], &device).unwrap();
    let model = Checkpoint::open(&file("bert")).unwrap().load(&device).unwrap();
    let got = model.encode(&ids, &ids.ne(0).unwrap()).unwrap();
    let want = WeightFiles::open(fixture("families/bert/expected.safetensors")).unwrap();
    assert!(relative_error(&got, &want.load("hidden", &device).unwrap()) < 1e-4);
}

fn check_quantized_files(device: &Device) {
    for name in ["llama-q4_k_m", "qwen3moe-q8_0", "phi3-q5_1"] {
        let widened = error_of(open(&file(name)).with_dtype(Some(DType::F32)), name, device);
        // Kernels for blocks may round the activations to eight bits. llama.cpp's are then off by
        // up to 0.046.
        let kept = error_of(open(&file(name)), name, device);
        assert!(widened < 1e-4 && kept < 0.1, "{name} on {device} is off by {widened} and {kept}");
    }
}

#[test]
fn quantized_files_give_the_logits_of_llama_cpp() {
    check_quantized_files(&own_cpu());
    check_quantized_files(&Server::start(Transport::Ws, &[]).connect());
}

#[test]
fn quantized_files_give_the_logits_of_llama_cpp_on_the_gpu() {
    if has_gpu() {
        check_quantized_files(&Device::wgpu_with(0, &GpuOptions::default()).unwrap());
    }
}

#[test]
fn a_model_is_found_by_any_shard_by_its_folder_and_by_its_magic() {
    let folder = tempfile::tempdir().unwrap();
    for name in SHARDS {
        std::fs::write(folder.path().join(name), bytes_of(name)).unwrap();
    }
    std::fs::write(folder.path().join("mmproj-f16.gguf"), "GGUF").unwrap();
    let blobs = tempfile::tempdir().unwrap();
    let blob = blobs.path().join("sha256-0123");
    std::fs::write(&blob, bytes_of("llama")).unwrap();
    // Version 2 differs only in having no big-endian files.
    let mut old = bytes_of("llama");
    old[4] = 2;
    std::fs::write(blobs.path().join("old.GGUF"), old).unwrap();

    let shards = SHARDS.map(|name| folder.path().join(name));
    for path in
        shards.into_iter().chain([folder.path().into(), blob, blobs.path().join("old.GGUF")])
    {
        assert!(error_of(open(&path), "llama", &own_cpu()) < 1e-4, "{path:?}");
    }
}

#[test]
fn generate_follows_the_files_chat_template_to_the_tokens_of_transformers() {
    let got = crate::tiny::run("llama3", &file("llama"), &["--max-tokens", "12"]);
    let want = crate::tiny::expected("llama3");
    assert_eq!((&got["prompt_ids"], &got["token_ids"]), (&want["prompt_ids"], &want["token_ids"]));
}

#[test]
fn blocks_cross_the_wire_once_and_those_of_a_published_file_never() {
    let server = Server::start(Transport::Ws, &[]);
    let add = |path: PathBuf| {
        let mut add = clean_command(built("teletensor"));
        add.env("TELETENSOR_HOME", server.home()).args(["store", "add"]).arg(path).output().unwrap()
    };
    let run = |model: &Path, device: &str| {
        let got = report(&mut generate(model, &["--max-tokens", "4", "--device", device]));
        (got["token_ids"].clone(), got["bytes_sent"].as_u64().unwrap_or(0))
    };
    assert!(add(file("llama-q4_k_m")).status.success());
    assert!(add(fixture("gguf-models").join(SHARDS[1])).status.success());
    assert!(error_line(&add(file("vocabulary-bpe"))).contains("vocabulary-bpe.gguf"));

    let size = bytes_of("llama-q4_k_m").len() as u64;
    let published = run(Path::new("llama-q4_k_m"), &server.spec);
    let [first, again] = [(); 2].map(|()| run(&file("llama-q4_k_m"), &server.spec));
    assert_eq!((&published.0, &again.0), (&first.0, &first.0));
    let sent = [published.1, first.1, again.1];
    assert!(sent[0].max(sent[2]) < size / 4, "{sent:?} of {size}");
    assert!((size * 9 / 10..=size).contains(&(sent[1] - sent[2])), "{sent:?} of {size}");
    assert_eq!(run(Path::new("shards"), &server.spec).0, run(&file("llama"), "cpu").0);
}
