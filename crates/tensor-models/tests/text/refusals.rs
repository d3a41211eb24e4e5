//! What is damaged, unsupported or endless is refused, with its cause.

use serde_json::{Value, json};

use crate::folders::{read, with_template, word_piece};

fn refusal(files: &Value, prompt: &str) -> String {
    let ids = read(files).and_then(|text| text.encode_prompt(prompt, false));
    format!("{:#}", ids.unwrap_err())
}

#[test]
fn a_tokenizer_that_is_damaged_or_unsupported_is_named() {
    let config = |config: Value| json!({ "tokenizer_config.json": config });
    let class = |name: &str| json!({ "tokenizer_class": name });
    let cases = [
        (config(class("T5Tokenizer")), "\"T5Tokenizer\" is not supported"),
        (config(class("BertTokenizer")), "needs a WordPiece model"),
        (config(json!({ "auto_map": { "AutoTokenizer": ["a.B", null] } })), "Python code"),
        (config(json!({ "fast_tokenizer_files": [] })), "\"fast_tokenizer_files\""),
        (config(json!({ "sanitize_control_tokens": true })), "\"sanitize_control_tokens\""),
        (config(class("CodeLlamaTokenizer")), "take <FILL_ME> out"),
        (config(json!({ "bos_token": 1 })), "\"bos_token\" is no token"),
        (
            config(json!({ "added_tokens_decoder": { "x": "y" } })),
            "tokenizer_config.json is damaged",
        ),
        (config(json!([])), "tokenizer_config.json is damaged"),
        (json!({ "special_tokens_map.json": "{" }), "special_tokens_map.json is damaged"),
        (json!({ "added_tokens.json": { "a": "b" } }), "added_tokens.json is damaged"),
        (json!({ "tokenizer.json": { "model": 1 } }), "tokenizer.json is damaged"),
        (json!({ "tokenizer.json": null }), "has no tokenizer.json"),
        (json!({ "tokenizer.json": null, "tokenizer.model": "" }), "tokenizer.model in its place"),
        (
            json!({ "tokenizer.json": word_piece(), "tokenizer_config.json": class("GPT2Tokenizer") }),
            "needs a BPE model",
        ),
        (
            json!({ "tokenizer.json": null, "vocab.json": {}, "config.json": class("GPT2Tokenizer") }),
            "merges.txt",
        ),
    ];
    for (changes, cause) in cases {
        let mut files = with_template("{{ messages[0].content }}");
        files.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let line = refusal(&files, "a</s><FILL_ME>");
        assert!(line.contains(cause), "{line}");
    }
}

#[test]
fn a_template_that_fails_says_where_and_why() {
    let cases = [
        ("a\n{{ raise_exception('No users.') }}", "line 2: No users."),
        ("\n\n{% iff %}", "line 3: unknown statement iff"),
        ("{{ 'a' | wordwrap }}", "the filter `wordwrap`: it is not supported"),
        ("{{ 'a'.casefold() }}", "the method `casefold`: it is not supported"),
        ("{{ [1] | select }}", "printing a generator is not supported"),
        ("{% include 'tokenizer.json' %}", "cannot load another template"),
        ("", "gave no text"),
    ];
    for (template, cause) in cases {
        let line = refusal(&with_template(template), "a");
        assert!(line.contains(cause) && line.ends_with("--raw"), "{line}");
    }
}

#[test]
fn a_template_cannot_hang_or_exhaust_memory() {
    let repeated = |body: &str| {
        let start =
            "{% set ns = namespace(x='ab', big='x' * 9999999) %}{% set r = range(100000) %}";
        format!("{start}{{% for i in r %}}{{% for j in r %}}{body}{{% endfor %}}{{% endfor %}}")
    };
    let (spent, large) = ("too much time or memory", "larger than 32 MiB");
    let cases = [
        (repeated(""), spent),
        (repeated("{% if 'y' in ns.big %}{% endif %}"), spent),
        (repeated("{% set ns.x = namespace(a=ns.x, b=ns.big ~ j) %}"), spent),
        (repeated("{% set ns.x = ns.x ~ ns.x %}"), large),
        (repeated("{% set ns.x = [ns.x, ns.x] %}"), large),
        (repeated("{{ ns.big }}"), large),
        (repeated("{{ ns.big.replace('x', ns.big) }}"), large),
        (repeated("{{ r | join(ns.big) }}"), large),
        (repeated("{% set ns.x = [ns.x] %}"), "nested more than 128 deep"),
        ("{{ 'a' * 10 ** 15 }}".into(), large),
        ("{{ [[1]] | tojson(indent=10 ** 12) }}".into(), large),
        ("{{ '%999999999999d' % 1 }}".into(), "width is past"),
        ("{{ 9 ** 999999999 }}".into(), "past 128 bits"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(), "recurses too deep"),
        (format!("{{{{ {}1 }}}}", "not ".repeat(49_000)), "recurses too deep"),
        (
            format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(12_000)),
            "recurses too deep",
        ),
        (format!("{{{{ {}1 }}}}", "1 + ".repeat(500_000)), "more than 50000"),
    ];
    for (template, cause) in cases {
        let line = refusal(&with_template(&template), "a");
        assert!(line.contains(cause), "{template:.200}: {line}");
    }
}
