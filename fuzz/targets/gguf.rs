//! Any bytes as a GGUF file, through every check that comes before an upload.
#![no_main]

use std::sync::LazyLock;

use tempfile::NamedTempFile;
use tensor_models::unstable::Gguf;

static FILE: LazyLock<NamedTempFile> =
    LazyLock::new(|| NamedTempFile::with_suffix(".gguf").expect("there is a temporary folder"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    std::fs::write(FILE.path(), input).expect("the file can be written");
    let Ok(Some(model)) = Gguf::open(FILE.path()) else { return };
    for tensor in model.tensors().values() {
        tensor.fingerprint().expect("a file that opens has all of its tensors' bytes");
    }
    let _ = model.checkpoint();
    if let Ok(tokenizer) = model.tokenizer()
        && let Ok(ids) = tokenizer.encode("Où est  <s> la fenêtre? 12")
    {
        let _ = tokenizer.decode(&ids);
    }
});
