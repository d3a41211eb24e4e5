//! A GGUF file's tokenizer, chat template and sampling settings, as a model's folder has them.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::pre_tokenizers::PreTokenizer;
use super::vocabulary::{Algorithm, Kind, Vocabulary, strings};
use super::{Gguf, damaged};
use crate::fields::Fields;
use crate::hub::TEMPLATE;

/// What transformers calls a special token, and what GGUF does, in its own spelling.
const SPECIAL_TOKENS: [(&str, &str); 5] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
];
const SAMPLING: [(&str, &str); 6] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("suppress_tokens", "tokenizer.ggml.suppress_tokens"),
];
/// What stands for a space, or for the start of a word.
const SPACE: &str = "▁";

impl Gguf {
    /// A folder with its `tokenizer.json` and the files that go with that.
    pub fn text_files(&self) -> Result<TempDir> {
        let files = text_files(&self.metadata).with_context(|| self.name.clone())?;
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(folder)
    }
}

fn text_files(metadata: &Fields) -> Result<Vec<(&'static str, String)>> {
    let vocabulary = Vocabulary::read(metadata)?;
    let mut settings = Map::new();
    for (name, key) in SPECIAL_TOKENS {
        // A name would make a control token of a normal one, and so change the ids of a text.
        if let Some((text, Kind::Control | Kind::UserDefined)) =
            vocabulary.special(key).map(|id| vocabulary.tokens[id])
        {
            settings.insert(name.into(), text.into());
        }
    }
    if let Some(template) = metadata.raw("tokenizer.chat_template.tool_use") {
        settings.insert("chat_template".into(), json!({ "tool_use": template }));
    }
    let mut generation = json!({ "eos_token_id": vocabulary.stop_tokens() });
    for (name, key) in SAMPLING {
        generation[name] = metadata.raw(key).cloned().into();
    }
    let mut files = vec![
        ("tokenizer.json", serde_json::to_string(&TokenizerFile::new(metadata, &vocabulary)?)?),
        ("tokenizer_config.json", Value::Object(settings).to_string()),
        ("generation_config.json", generation.to_string()),
    ];
    let template = metadata.get::<String>("tokenizer.chat_template")?;
    files.extend(template.filter(|it| !it.is_empty()).map(|template| (TEMPLATE, template)));
    Ok(files)
}

/// `tokenizer.json`. It borrows the tokens and the merges, which are many.
#[derive(Default, Serialize)]
struct TokenizerFile<'a> {
    added_tokens: Vec<Value>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Model<'a>,
    /// This key is Teletensor's own: no list of merges gives SentencePiece's order among equal scores.
    scores: Option<Vec<f32>>,
}

#[derive(Default, Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    settings: Value,
    vocab: HashMap<Cow<'a, str>, usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    merges: Option<Vec<(&'a str, &'a str)>>,
}

impl<'a> TokenizerFile<'a> {
    fn new(metadata: &'a Fields, vocabulary: &Vocabulary<'a>) -> Result<Self> {
        let mut file = Self::default();
        let name = metadata.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        for (id, &(text, kind)) in vocabulary.tokens.iter().enumerate() {
            if matches!(kind, Kind::Control | Kind::UserDefined) {
                // llama.cpp knows by the model's name that Phi-3's take the spaces after them.
                let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text);
                file.added_tokens.push(json!({
                    "id": id, "content": text, "special": kind == Kind::Control, "rstrip": rstrip,
                    "lstrip": false, "single_word": false, "normalized": false,
                }));
            }
            if kind != Kind::Unused {
                file.model.vocab.insert(piece(vocabulary, id), id);
            }
        }
        let flag = |name: &str| metadata.get::<bool>(&format!("tokenizer.ggml.{name}"));
        let around = |adds_bos| {
            let first = flag("add_bos_token")?.unwrap_or(adds_bos).then_some("bos");
            anyhow::Ok([first, flag("add_eos_token")?.unwrap_or(false).then_some("eos")])
        };
        let around = match vocabulary.algorithm {
            Algorithm::Bpe => {
                let name = metadata.get::<String>("tokenizer.ggml.pre")?.unwrap_or_default();
                let words = PreTokenizer::named(&name)?;
                file.set_bpe(&words, strings(metadata, "tokenizer.ggml.merges")?);
                around(words.adds_bos)?
            }
            Algorithm::SentencePiece => {
                file.set_sentencepiece(vocabulary, flag("add_space_prefix")?.unwrap_or(true))?;
                around(true)?
            }
            Algorithm::WordPiece => {
                let lowercase = flag("normalizer.lowercase")?.unwrap_or(true);
                file.set_wordpiece(vocabulary, lowercase, flag("normalizer.strip_accents")?)?;
                [Some("bos"), Some("seperator")]
            }
        };
        file.post_processor = post_processor(vocabulary, around)?;
        Ok(file)
    }

    fn set_bpe(&mut self, words: &PreTokenizer, merges: Vec<&'a str>) {
        let byte_level = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
        });
        let split = |pattern| {
            json!({
                "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false,
            })
        };
        let steps = Vec::from_iter(words.patterns.iter().map(split).chain([byte_level.clone()]));
        self.pre_tokenizer = json!({ "type": "Sequence", "pretokenizers": steps });
        self.decoder = byte_level;
        self.model.settings = json!({ "type": "BPE", "ignore_merges": words.ignores_merges });

        // llama.cpp passes over a merge that is listed again, and loads one that makes no token.
        let mut seen = HashSet::with_capacity(merges.len());
        let has = |token: &str| self.model.vocab.contains_key(token);
        let merges = merges.into_iter().filter(|merge| seen.insert(*merge));
        let pairs = merges.filter_map(|merge| merge.split_once(' '));
        let pairs =
            pairs.filter(|&(left, right)| has(left) && has(right) && has(&[left, right].concat()));
        self.model.merges = Some(pairs.collect());
    }

    fn set_sentencepiece(&mut self, vocabulary: &Vocabulary, adds_space: bool) -> Result<()> {
        let replace =
            |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if adds_space {
            normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        self.normalizer = json!({ "type": "Sequence", "normalizers": normalizers });
        self.decoder = json!({ "type": "Sequence", "decoders": decoders });
        self.model.settings = json!({ "type": "BPE" });
        self.model.merges = Some(Vec::new());
        self.scores = Some(vocabulary.scores()?);
        Ok(())
    }

    fn set_wordpiece(
        &mut self,
        vocabulary: &Vocabulary,
        lowercase: bool,
        strip_accents: Option<bool>,
    ) -> Result<()> {
        let unknown = vocabulary.special("unknown").map(|id| piece(vocabulary, id));
        ensure!(
            unknown.as_ref().is_some_and(|token| self.model.vocab.contains_key(token)),
            damaged("it has no token for unknown words")
        );
        self.normalizer = json!({
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": lowercase, "strip_accents": strip_accents,
        });
        self.pre_tokenizer = json!({ "type": "BertPreTokenizer" });
        self.decoder = json!({ "type": "WordPiece", "prefix": "##", "cleanup": true });
        self.model.settings = json!({
            "type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        });
        Ok(())
    }
}

/// A token as `tokenizer.json` spells it. WordPiece marks what goes on with a word, and GGUF what
/// starts one.
fn piece<'a>(vocabulary: &Vocabulary<'a>, id: usize) -> Cow<'a, str> {
    let (text, kind) = vocabulary.tokens[id];
    if vocabulary.algorithm != Algorithm::WordPiece || kind != Kind::Normal {
        return text.into();
    }
    text.strip_prefix(SPACE).map_or_else(|| format!("##{text}").into(), Cow::Borrowed)
}

/// One that puts the special tokens of these names before and after a text.
fn post_processor(vocabulary: &Vocabulary, [first, last]: [Option<&str>; 2]) -> Result<Value> {
    let mut tokens = Map::new();
    for name in [first, last].into_iter().flatten() {
        let id = vocabulary.special(name);
        let id =
            id.with_context(|| damaged(format_args!("it adds a {name} token, and names none")))?;
        let token = json!({ "id": name, "ids": [id], "tokens": [piece(vocabulary, id)] });
        tokens.insert(name.into(), token);
    }
    let special = |name| json!({ "SpecialToken": { "id": name, "type_id": 0 } });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let single = [first.map(special), Some(text), last.map(special)];
    let single = Vec::from_iter(single.into_iter().flatten());
    Ok(
        json!({ "type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": tokens }),
    )
}
