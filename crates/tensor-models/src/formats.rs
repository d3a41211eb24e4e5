//! Names the formats of weights other than safetensors, so that a refusal blames the format.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::gguf::is_gguf;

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
    if let Some(file) = files.iter().find(|file| is_gguf(file)) {
        bail!(
            "{} is in the GGUF format, of which only a language or embedding model loads; give a \
             folder or a hub id that has the model as safetensors",
            file.display()
        );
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
    // A trainer leaves these beside the weights.
    let others = ["optimizer", "rng_state", "scaler", "scheduler", "training_args"];
    if others.iter().any(|other| name.starts_with(other)) {
        return None;
    }
    Some(match file.extension()?.to_ascii_lowercase().to_str()? {
        "bin" if name.contains("ggml") => "GGML",
        "bin" | "pt" | "pth" | "ckpt" => "PyTorch pickle",
        "onnx" => "ONNX",
        "h5" | "keras" | "tflite" => "TensorFlow",
        "msgpack" => "Flax",
        "npz" => "NumPy",
        _ => return None,
    })
}
