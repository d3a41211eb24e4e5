//! Small tokenizers of each kind, and folders that hold them.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tensor_models::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// A scratch folder of model folders.
pub struct Folders(TempDir);

impl Folders {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A model of Llama's type with these files, as [`write`] takes them.
    pub fn add(&self, files: &Value) -> PathBuf {
        let folder = tempfile::tempdir_in(&self.0).unwrap().keep();
        write(&folder, &json!({ "config.json": { "model_type": "llama" } }));
        write(&folder, files);
        folder
    }
}

/// Writes each file of an object. A string is its text, `null` no file, and all else its JSON.
fn write(folder: &Path, files: &Value) {
    for (name, content) in files.as_object().unwrap().iter().filter(|(_, it)| !it.is_null()) {
        let path = folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content.as_str().map_or(content.to_string(), Into::into)).unwrap();
    }
}

/// Reads a folder with these files.
pub fn read(files: &Value) -> anyhow::Result<Tokenizer> {
    Tokenizer::read(&Folders::new().add(files))
}

/// The files of a byte-level tokenizer with this template.
pub fn with_template(template: &str) -> Value {
    json!({
        "tokenizer.json": byte_level(),
        "tokenizer_config.json": { "bos_token": "<s>", "eos_token": "</s>" },
        "chat_template.jinja": template,
    })
}

/// An entry of `added_tokens`.
pub fn added(id: u32, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special, "normalized": !special,
        "single_word": false, "lstrip": false, "rstrip": false,
    })
}

fn vocab(pieces: impl Iterator<Item = String>) -> Map<String, Value> {
    pieces.zip(0..).map(|(piece, id)| (piece, json!(id))).collect()
}

/// A `tokenizer.json` that has `<s>` as 0 and `</s>` as 1, and starts a text with the former.
fn tokenizer(model: Value, normalizer: Value, pre_tokenizer: Value, decoder: Value) -> Value {
    let start = json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } });
    let [a, b] = ["A", "B"].map(|id| json!({ "Sequence": { "id": id, "type_id": 0 } }));
    json!({
        "version": "1.0",
        "added_tokens": [added(0, "<s>", true), added(1, "</s>", true)],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, a],
            "pair": [start, a, b],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "decoder": decoder,
        "model": model,
    })
}

/// The merges of [`byte_level`]. Some cross where one class cuts words, and another does not.
pub const MERGES: [&str; 6] = ["Ġ a", "Ġ b", "1 2", "Ġ Ġ", ". Ċ", "' S"];

/// Of GPT-2's kind, with a normalizer that no class has.
pub fn byte_level() -> Value {
    let mut letters: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    letters.sort();
    let merged = MERGES.iter().map(|pair| pair.replace(' ', ""));
    let vocab = vocab(["<s>", "</s>"].map(String::from).into_iter().chain(letters).chain(merged));
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": MERGES });
    let normalizer = json!({ "type": "Replace", "pattern": { "String": "^" }, "content": "v" });
    tokenizer(model, normalizer, bytes.clone(), bytes)
}

/// Of Llama 2's kind. Byte B has the id B + 2, and the pieces start at 250.
pub fn sentencepiece() -> Value {
    let bytes = (0..247).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["<unk>", "▁", "▁a", "a", "b", "▁b", "Q", ":", "A"].map(String::from);
    let vocab = vocab(["<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(pieces));
    let replace =
        |old, new| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let model = json!({
        "type": "BPE", "vocab": vocab, "merges": [["▁", "a"], ["▁", "b"]],
        "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true,
    });
    let normalizers = json!([{ "type": "Prepend", "prepend": "▁" }, replace(" ", "▁")]);
    let strip = json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 });
    let decoders =
        json!([replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }, strip]);
    tokenizer(
        model,
        json!({ "type": "Sequence", "normalizers": normalizers }),
        Value::Null,
        json!({ "type": "Sequence", "decoders": decoders }),
    )
}

/// Of BERT's kind, whose decoder puts a space before punctuation.
pub fn word_piece() -> Value {
    let pieces =
        ["<s>", "</s>", "<unk>", "a", "b", "##b", ".", ",", "?", "'", "s", "n", "t", "'ve"];
    let model = json!({
        "type": "WordPiece", "vocab": vocab(pieces.map(String::from).into_iter()),
        "unk_token": "<unk>", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    });
    let decoder = json!({ "type": "WordPiece", "prefix": "##", "cleanup": false });
    tokenizer(model, Value::Null, json!({ "type": "Whitespace" }), decoder)
}

/// The same numbers at every run.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % end
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}
