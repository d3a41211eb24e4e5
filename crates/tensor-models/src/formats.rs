//! Names the formats of weights that are not read, so that a refusal blames the format.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// Refuses a file or a folder whose weights are only in another format than safetensors.
pub(crate) fn check(path: &Path) -> Result<()> {
    let mut files: Vec<PathBuf> = match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![path.into()],
    };
    files.retain(|file| file.is_file());
    files.sort();
    if files.iter().any(|file| file.extension().is_some_and(|it| it == "safetensors")) {
        return Ok(());
    }
    match files.iter().find_map(|file| Some((file, format_of(file)?))) {
        Some((file, format)) => bail!(
            "{} is in the {format} format, which is not supported; give a folder or a hub id \
             that has the model as safetensors",
            file.display()
        ),
        None => Ok(()),
    }
}

fn format_of(file: &Path) -> Option<&'static str> {
    let name = file.file_name()?.to_string_lossy();
    // Ollama's files have no extension.
    let mut magic = [0; 4];
    if File::open(file).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && &magic == b"GGUF"
    {
        return Some("GGUF");
    }
    // A trainer leaves these beside the weights.
    let others = ["optimizer", "rng_state", "scaler", "scheduler", "training_args"];
    if others.iter().any(|other| name.starts_with(other)) {
        return None;
    }
    Some(match file.extension()?.to_ascii_lowercase().to_str()? {
        "gguf" => "GGUF",
        "bin" if name.contains("ggml") => "GGML",
        "bin" | "pt" | "pth" | "ckpt" => "PyTorch pickle",
        "onnx" => "ONNX",
        "h5" | "keras" | "tflite" => "TensorFlow",
        "msgpack" => "Flax",
        "npz" => "NumPy",
        _ => return None,
    })
}
