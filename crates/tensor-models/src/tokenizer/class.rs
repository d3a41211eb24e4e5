//! transformers' tokenizer classes. Most take only the vocabulary, the merges and the
//! post-processor from `tokenizer.json`, and build the rest of the pipeline themselves.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::python;
use super::settings::Settings;

const QWEN2_WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const END_OF_TEXT: Option<&str> = Some("<|endoftext|>");
const AS_IT_IS: &str = "to use tokenizer.json as it is, set \"tokenizer_class\" to \
    \"TokenizersBackend\" in tokenizer_config.json";

/// A tokenizer class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Class {
    /// `TokenizersBackend`, which takes `tokenizer.json` as it is.
    #[default]
    Generic,
    Llama,
    CodeLlama,
    Gemma,
    Qwen2,
    Gpt2,
    GptNeoX,
    Bert,
}

impl Class {
    /// The class that `AutoTokenizer` picks from `config.json` and `tokenizer_config.json`.
    pub fn pick(model: &python::Value, config: &python::Value, file: &Value) -> Result<Self> {
        let model_type = model.get("model_type").and_then(python::Value::as_str);
        let declared = config.get("tokenizer_class").or(model.get("tokenizer_class"));
        let declared = declared.and_then(python::Value::as_str);
        let has_own_code = config
            .get("auto_map")
            .is_some_and(|it| it.as_dict().is_none() || it.get("AutoTokenizer").is_some());
        let is_byte_level = ["normalizer", "pre_tokenizer", "post_processor", "decoder"]
            .iter()
            .any(|part| file[part].to_string().contains("\"ByteLevel\""));
        Ok(match (model_type, declared.map(|name| name.trim_end_matches("Fast"))) {
            // Too many Qwen2 models name a wrong class for transformers to believe them.
            (Some("qwen2"), name) if name.is_none() || !has_own_code => Self::Qwen2,
            // And it takes the files of these as they are.
            (Some("mistral" | "phi3"), _) if !has_own_code => Self::Generic,
            (Some("qwen3" | "qwen3_moe"), None) => Self::Qwen2,
            (Some("gemma2" | "gemma3" | "gemma3_text"), None) => Self::Gemma,
            (Some("gpt2"), None) => Self::Gpt2,
            (Some("bert"), None) => Self::Bert,
            (_, None) if has_own_code => {
                bail!("a tokenizer with Python code of its own is not supported; {AS_IT_IS}")
            }
            (_, None) => Self::Generic,
            (_, Some("LlamaTokenizer")) if is_byte_level && !has_own_code => Self::Generic,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (_, Some("CodeLlamaTokenizer")) => Self::CodeLlama,
            (_, Some("GemmaTokenizer")) => Self::Gemma,
            (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, Some("GPTNeoXTokenizer")) => Self::GptNeoX,
            (_, Some("BertTokenizer")) => Self::Bert,
            (
                _,
                Some(
                    "TokenizersBackend"
                    | "PythonBackend"
                    | "PreTrainedTokenizer"
                    | "BloomTokenizer",
                ),
            ) => Self::Generic,
            (_, Some(name)) => bail!("the tokenizer class {name:?} is not supported; {AS_IT_IS}"),
        })
    }

    /// Whether it can do with `vocab.json` and `merges.txt`.
    pub fn reads_vocab_file(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Gpt2 | Self::GptNeoX)
    }

    /// The special tokens that it has where the settings say nothing.
    pub fn default_tokens(self) -> Vec<(&'static str, Option<&'static str>)> {
        let named =
            |bos, eos, unk| vec![("bos_token", bos), ("eos_token", eos), ("unk_token", unk)];
        let llama = named(Some("<s>"), Some("</s>"), Some("<unk>"));
        let gpt2 = named(END_OF_TEXT, END_OF_TEXT, END_OF_TEXT);
        match self {
            Self::Generic => Vec::new(),
            Self::Llama => llama,
            Self::CodeLlama => {
                let infilling = vec![
                    ("prefix_token", Some("▁<PRE>")),
                    ("middle_token", Some("▁<MID>")),
                    ("suffix_token", Some("▁<SUF>")),
                    ("eot_token", Some("▁<EOT>")),
                    ("fill_token", Some("<FILL_ME>")),
                ];
                [llama, infilling].concat()
            }
            Self::Gemma => {
                let others = vec![("pad_token", Some("<pad>")), ("mask_token", Some("<mask>"))];
                [named(Some("<bos>"), Some("<eos>"), Some("<unk>")), others].concat()
            }
            Self::Qwen2 => {
                [named(None, END_OF_TEXT, END_OF_TEXT), vec![("pad_token", END_OF_TEXT)]].concat()
            }
            Self::Gpt2 => [gpt2, vec![("pad_token", None)]].concat(),
            Self::GptNeoX => [gpt2, vec![("pad_token", Some("<|padding|>"))]].concat(),
            Self::Bert => vec![
                ("unk_token", Some("[UNK]")),
                ("sep_token", Some("[SEP]")),
                ("pad_token", Some("[PAD]")),
                ("cls_token", Some("[CLS]")),
                ("mask_token", Some("[MASK]")),
            ],
        }
    }

    /// Replaces what the class builds itself in `file`, which has the form of `tokenizer.json`.
    pub fn rebuild(self, file: &mut Value, settings: &Settings) -> Result<()> {
        let is_llama = matches!(self, Self::Llama | Self::CodeLlama);
        let prefix_space =
            settings.get("add_prefix_space").map_or(is_llama, python::Value::is_true);
        let byte_level = |use_regex: bool| {
            json!({
                "type": "ByteLevel",
                "add_prefix_space": prefix_space,
                "trim_offsets": true,
                "use_regex": use_regex,
            })
        };
        let nfc = json!({ "type": "NFC" });
        let [normalizer, pre_tokenizer, decoder] = match self {
            Self::Generic => return Ok(()),
            Self::Bert => return rebuild_bert(file, settings),
            Self::Llama | Self::CodeLlama => self.sentencepiece(prefix_space, settings),
            Self::Gemma => {
                let [_, _, decoder] = self.sentencepiece(false, settings);
                let spaces =
                    json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
                [spaces, Value::Null, decoder]
            }
            Self::Qwen2 => {
                let words = json!({
                    "type": "Split",
                    "pattern": { "Regex": QWEN2_WORD },
                    "behavior": "Isolated",
                    "invert": false,
                });
                let steps =
                    json!({ "type": "Sequence", "pretokenizers": [words, byte_level(false)] });
                [nfc, steps, byte_level(true)]
            }
            Self::Gpt2 => [Value::Null, byte_level(true), byte_level(true)],
            Self::GptNeoX => [nfc, byte_level(true), byte_level(true)],
        };
        file["normalizer"] = normalizer;
        file["pre_tokenizer"] = pre_tokenizer;
        file["decoder"] = decoder;

        let model = &mut file["model"];
        ensure!(
            model["merges"].is_array(),
            "the {self:?} tokenizer class needs a BPE model with merges; {AS_IT_IS}"
        );
        let mut bpe = json!({
            "type": "BPE",
            "unk_token": settings.token("unk_token").filter(|_| matches!(self, Self::CodeLlama | Self::Gemma)),
            "fuse_unk": is_llama || self == Self::Gemma,
            "byte_fallback": is_llama || self == Self::Gemma,
        });
        bpe["vocab"] = model["vocab"].take();
        bpe["merges"] = model["merges"].take();
        *model = bpe;
        Ok(())
    }

    /// The normalizer, pre-tokenizer and decoder of Llama's kind.
    fn sentencepiece(self, prefix_space: bool, settings: &Settings) -> [Value; 3] {
        let scheme = match prefix_space {
            // After each special token too.
            true if self == Self::Llama && settings.is_on("legacy") => "always",
            true => "first",
            false => "never",
        };
        let mut decoders = vec![
            json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
            json!({ "type": "ByteFallback" }),
            json!({ "type": "Fuse" }),
        ];
        if prefix_space || self == Self::CodeLlama {
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        [
            Value::Null,
            json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false }),
            json!({ "type": "Sequence", "decoders": decoders }),
        ]
    }
}

fn rebuild_bert(file: &mut Value, settings: &Settings) -> Result<()> {
    ensure!(
        file["model"]["vocab"].is_object() && file["model"]["merges"].is_null(),
        "the Bert tokenizer class needs a WordPiece model; {AS_IT_IS}"
    );
    let flag = |name| settings.get(name).map(python::Value::is_true);
    file["normalizer"] = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": flag("tokenize_chinese_chars").unwrap_or(true),
        "strip_accents": flag("strip_accents"),
        "lowercase": flag("do_lower_case").unwrap_or(true),
    });
    file["pre_tokenizer"] = json!({ "type": "BertPreTokenizer" });
    file["decoder"] = json!({ "type": "WordPiece", "prefix": "##", "cleanup": true });
    let mut word_piece = json!({
        "type": "WordPiece",
        "unk_token": settings.token("unk_token"),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    });
    word_piece["vocab"] = file["model"]["vocab"].take();
    file["model"] = word_piece;
    Ok(())
}
