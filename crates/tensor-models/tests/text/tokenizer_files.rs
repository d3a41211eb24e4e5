//! A folder's tokenizer files give the ids and the text that they give in transformers.

use serde_json::{Value, json};

use crate::folders::{
    Folders, MERGES, Random, added, byte_level, read, sentencepiece, with_template, word_piece,
};
use crate::reference::{Question, assert_same};

const TEXTS: [&str; 5] = [
    "a b Name a river.",
    " a  b 1212 IT'S ^.\n\ne\u{301} 日本 ",
    "<s>a</s> b <unk>a<|endoftext|> b",
    "a <x> b<y>a <z> <pad> ab<img> <|padding|>▁<EOT>",
    "a . b , a ' s n ' t ?",
];
const TEMPLATE: &str = "{{ bos_token }}Q: {{ messages[0].content }}{{ eos_token }}\nA:";
const NAMES: &str = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|\
    {{ image_token }}|{{ eot_token }}|{{ add_bos_token }}|{{ messages[0].content }}";

/// What may stand in `tokenizer_config.json`.
fn settings() -> Vec<Value> {
    let stripping =
        json!({ "content": "<x>", "lstrip": true, "rstrip": true, "__type": "AddedToken" });
    let insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    vec![
        json!({}),
        json!({ "legacy": true }),
        json!({ "legacy": null, "bos_token": null, "pad_token": null }),
        json!({ "add_prefix_space": true }),
        json!({ "add_prefix_space": false }),
        json!({ "add_bos_token": false, "add_eos_token": true, "eos_token": "</s>" }),
        json!({ "add_bos_token": true, "bos_token": "<s>" }),
        json!({ "eos_token": stripping, "pad_token": "<pad>" }),
        json!({ "image_token": "<img>", "additional_special_tokens": ["<y>", stripping] }),
        json!({ "extra_special_tokens": ["<z>"], "additional_special_tokens": ["<y>"] }),
        json!({ "extra_special_tokens": {}, "additional_special_tokens": ["<y>"] }),
        json!({ "extra_special_tokens": { "image_token": "<img>" } }),
        json!({ "split_special_tokens": true }),
        json!({ "clean_up_tokenization_spaces": true }),
        json!({ "clean_up_tokenization_spaces": true, insists: true }),
        json!({ "pad_token": "<y>", "added_tokens_decoder": {
            "1": { "content": "</s>", "rstrip": true, "special": true },
            "1000": { "content": "<x>", "lstrip": true, "special": false, "normalized": false },
            "300": { "content": "<y>" },
            "400": { "content": "ab", "single_word": true },
        } }),
    ]
}

/// The older files that may lie beside it.
fn companions() -> Vec<Value> {
    let start = json!({ "content": "<z>", "rstrip": true, "normalized": false });
    vec![
        json!({}),
        json!({ "special_tokens_map.json": { "bos_token": "<s>", "eos_token": "</s>" } }),
        json!({ "special_tokens_map.json": { "bos_token": start, "image_token": "<y>" } }),
        json!({ "special_tokens_map.json": { "extra_special_tokens": ["<img>", start] } }),
        json!({ "special_tokens_map.json": { "additional_special_tokens": ["<x>"] } }),
        json!({ "added_tokens.json": { "<y>": 301, "<x>": 302, "<pad>": 300 } }),
    ]
}

/// Each way to save a tokenizer, with the classes that can read it.
fn tokenizers() -> Vec<(Value, Vec<Option<&'static str>>)> {
    let mut bare = byte_level();
    bare["post_processor"] = Value::Null;
    bare["added_tokens"].as_array_mut().unwrap().push(added(264, "<x>", false));
    bare["truncation"] =
        json!({ "direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0 });
    bare["padding"] = json!({
        "strategy": { "Fixed": 99 }, "direction": "Right", "pad_to_multiple_of": null,
        "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>",
    });
    let older = json!({
        "vocab.json": byte_level()["model"]["vocab"],
        "merges.txt": format!("#version: 0.2\n{}\n", MERGES.join("\n")),
    });
    let bytes = ["GPT2Tokenizer", "Qwen2TokenizerFast", "GPTNeoXTokenizer"].map(Some);
    let any = [None, Some("PreTrainedTokenizerFast"), Some("LlamaTokenizerFast")];
    let llama =
        ["LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "TokenizersBackend"].map(Some);
    vec![
        (json!({ "tokenizer.json": byte_level() }), [bytes, any].concat()),
        (json!({ "tokenizer.json": bare }), [bytes, any].concat()),
        (older, bytes.into()),
        (json!({ "tokenizer.json": sentencepiece() }), llama.into()),
        (json!({ "tokenizer.json": word_piece() }), vec![Some("TokenizersBackend")]),
    ]
}

fn merge(into: &mut Value, from: &Value) {
    into.as_object_mut().unwrap().extend(from.as_object().unwrap().clone());
}

#[test]
fn each_class_with_each_setting_tokenizes_as_in_transformers() {
    let (folders, mut random) = (Folders::new(), Random(1));
    let mut questions = Vec::new();
    for (kind, (tokenizer, classes)) in tokenizers().iter().enumerate() {
        let is_bpe = tokenizer["tokenizer.json"]["model"]["type"] != "WordPiece";
        for (class, mut config) in
            classes.iter().flat_map(|it| settings().into_iter().map(move |config| (it, config)))
        {
            let model_type =
                *random.pick(&["llama", "gpt2", if is_bpe { "qwen2" } else { "llama" }]);
            let mut files = random.pick(&companions()).clone();
            files["config.json"] = json!({ "model_type": model_type });
            match class {
                Some(class) if random.below(4) == 0 => {
                    files["config.json"]["tokenizer_class"] = json!(class)
                }
                Some(class) => config["tokenizer_class"] = json!(class),
                None => {}
            }
            files["tokenizer_config.json"] = config;
            let label = format!("tokenizer {kind} with {files}");
            merge(&mut files, tokenizer);
            files["chat_template.jinja"] = json!(NAMES);
            let vocab_size = if is_bpe { 275 } else { 18 };
            let mut ids = vec![(0..vocab_size as u32).rev().collect(), vec![251, 222, 15, 0, 251]];
            ids.push((0..40).map(|_| random.below(vocab_size) as u32).collect());
            questions.push(Question {
                label,
                folder: folders.add(&files),
                texts: TEXTS.into(),
                ids,
                chats: vec![(r#"[{"role": "user", "content": "a b"}]"#, false)],
            });
        }
    }
    let answers = assert_same(&questions);
    assert!(answers.iter().all(|answer| answer.chats[0].is_some()));
}

#[test]
fn each_family_gets_the_class_that_transformers_picks_for_it() {
    let folders = Folders::new();
    let mut questions = Vec::new();
    for model_type in ["mistral", "phi3", "qwen3", "qwen3_moe", "gemma2", "gemma3", "gemma3_text"] {
        for (file, class) in [
            (sentencepiece(), None),
            (sentencepiece(), Some("LlamaTokenizer")),
            (sentencepiece(), Some("GemmaTokenizerFast")),
            (byte_level(), Some("GPT2Tokenizer")),
            (byte_level(), Some("Qwen2Tokenizer")),
            (byte_level(), Some("PreTrainedTokenizerFast")),
        ] {
            let config = class.map_or(json!({}), |class| json!({ "tokenizer_class": class }));
            questions.push(Question {
                label: format!("{model_type} with {class:?}"),
                folder: folders.add(&json!({
                    "config.json": { "model_type": model_type },
                    "tokenizer.json": file,
                    "tokenizer_config.json": config,
                })),
                texts: TEXTS.into(),
                ids: vec![(0..260).rev().collect()],
                ..Question::default()
            });
        }
    }
    assert_same(&questions);
}

#[test]
fn berts_class_tokenizes_as_in_transformers() {
    let mut file = word_piece();
    let vocab = file["model"]["vocab"].as_object_mut().unwrap();
    for token in ["[UNK]", "[CLS]", "[SEP]", "A", "e", "é", "日", "##本"] {
        vocab.insert(token.into(), json!(vocab.len()));
    }
    let configs = [
        json!({}),
        json!({ "tokenizer_class": "BertTokenizerFast", "do_lower_case": false }),
        json!({ "tokenizer_class": "BertTokenizer", "strip_accents": false }),
        json!({ "tokenize_chinese_chars": false, "clean_up_tokenization_spaces": true }),
        json!({ "cls_token": "<s>", "sep_token": "<new>", "unk_token": "<unk>" }),
    ];
    let folders = Folders::new();
    let question = |config: Value| Question {
        label: config.to_string(),
        folder: folders.add(&json!({
            "config.json": { "model_type": "bert" },
            "tokenizer.json": file,
            "tokenizer_config.json": config,
        })),
        texts: [&TEXTS[..], &["A abb é 日本 [MASK][PAD]", ""]].concat(),
        ids: vec![(0..26).collect(), (0..26).rev().collect()],
        ..Question::default()
    };
    assert_same(&configs.map(question));
}

#[test]
fn only_a_legacy_llama_tokenizer_puts_a_space_after_a_special_token() {
    let prompt =
        [255, 256, 251, 254, 250, 80, 252, 111, 103, 251, 250, 116, 107, 120, 103, 116, 48];
    for (legacy, space) in [(true, &[250][..]), (false, &[])] {
        let text = read(&json!({
            "tokenizer.json": sentencepiece(),
            "tokenizer_config.json": { "tokenizer_class": "LlamaTokenizer", "legacy": legacy },
            "chat_template.jinja": TEMPLATE,
        }));
        let want = [&[0], space, &prompt, &[1], space, &[12, 257, 256]].concat();
        assert_eq!(text.unwrap().encode_prompt(TEXTS[0], false).unwrap(), want);
    }
}

#[test]
fn a_template_gets_the_tokens_of_the_special_tokens_map() {
    let mut files = with_template("{{ bos_token }}a{{ eos_token }}");
    files["special_tokens_map.json"] = files["tokenizer_config.json"].take();
    assert_eq!(read(&files).unwrap().encode_prompt("b", false).unwrap(), [0, 66, 1]);
}

#[test]
fn pythons_infinity_and_nan_are_read_and_stay_words_in_a_string() {
    let mut files = with_template("");
    files["chat_template.jinja"] = Value::Null;
    files["config.json"] = json!(r#"{"model_type": "llama", "limits": [-Infinity, NaN]}"#);
    files["tokenizer_config.json"] = json!(
        r#"{"path": "C:\\", "model_max_length": Infinity, "chat_template": "\"NaN\" Infinity"}"#
    );
    let text = read(&files).unwrap();
    assert_eq!(text.decode(&text.encode_prompt("a", false).unwrap()).unwrap(), "\"NaN\" Infinity");
}
