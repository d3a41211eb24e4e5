//! `REPO:QUANT`, and repositories that have only GGUF files.

use std::collections::BTreeSet;

use tensor_testkit::{built, clean_command, error_line};

use super::stand_in::{Answer, Commit, StandIn};
use super::{DOWN, Home, MODEL, assert_runs};
use crate::gguf::{SHARDS, bytes_of};

/// A commit in which `good` are the tiny Llama, whole or in shards, and `others` are no model.
fn commit(digit: &str, good: &[&str], others: &[&str]) -> Commit {
    let content = |name: &str| {
        let shard = SHARDS.iter().find(|shard| name.ends_with(&shard["shards".len()..]));
        // The cache would keep equal files as one.
        [&bytes_of(shard.unwrap_or(&"llama")), name.as_bytes()].concat()
    };
    let good = good.iter().map(|name| (name.to_string(), content(name)));
    let others = others.iter().map(|name| (name.to_string(), b"{}".into()));
    Commit { hash: digit.repeat(40), files: good.chain(others).collect() }
}

fn downloaded(hub: &StandIn) -> BTreeSet<String> {
    let gets = hub.requests().into_iter().filter(|it| !it.is_head && it.path.ends_with(".gguf"));
    gets.map(|request| request.file().into()).collect()
}

#[test]
fn a_quantization_is_downloaded_alone_and_then_runs_without_the_hub() {
    let shards = SHARDS.map(|name| name.replace("shards", "Q8_0/tiny-Q8_0"));
    let shards = Vec::from_iter(shards.iter().map(String::as_str));
    let cases = [
        ("acme/tiny:q4_k", vec!["tiny.Q4_K.gguf"]),
        ("acme/tiny@v1:Q8_0", shards),
        ("acme/tiny:F16", vec!["tiny_f16.gguf"]),
        ("acme/tiny:Q2_K_XL", vec!["tiny-UD-Q2_K_XL.gguf"]),
        ("acme/tiny:plain.gguf", vec!["plain.gguf"]),
        ("acme/tiny", vec!["tiny-Q4_K_M.gguf"]),
    ];
    let good = Vec::from_iter(cases.iter().flat_map(|(_, files)| files.clone()));
    let others = ["config.json", "mmproj-F16.gguf", "tiny-BF16.gguf", "tiny-UD-Q4_K_M.gguf"];
    let (hub, home) = (StandIn::serving(&commit("a", &good, &others)), Home::new());
    for (model, files) in cases {
        let offline = home.generate(model, &hub.url).env("HF_HUB_OFFLINE", "1").output().unwrap();
        assert!(error_line(&offline).contains(&format!("{model} is not in the cache")));
        assert_runs(&mut home.generate(model, &hub.url), "llama3");
        assert_eq!(Vec::from_iter(downloaded(&hub)), files, "{model}");

        assert_runs(&mut home.generate(model, &hub.url), "llama3");
        assert_runs(&mut home.generate(model, DOWN), "llama3");
        assert!(downloaded(&hub).is_empty());
        assert_runs(home.generate(model, &hub.url).env("HF_HUB_OFFLINE", "1"), "llama3");
        assert!(hub.requests().is_empty());
    }
}

#[test]
fn a_later_commit_of_one_quantization_leaves_the_others_and_the_safetensors_cached() {
    let files = ["tiny-Q4_0.gguf", "tiny-Q8_0.gguf"];
    let mut old = Commit::of("qwen2", "a");
    old.files.extend(commit("a", &files, &[]).files);
    let (hub, home) = (StandIn::serving(&old), Home::new());
    assert_runs(&mut home.generate("acme/tiny:Q4_0", &hub.url), "llama3");
    assert_runs(&mut home.generate(MODEL, &hub.url), "qwen2");
    let later = StandIn::serving(&commit("b", &files, &[]));
    for (model, endpoint, tiny) in [
        ("acme/tiny:Q8_0", &*later.url, "llama3"),
        ("acme/tiny:Q4_0", DOWN, "llama3"),
        ("acme/tiny:Q8_0", DOWN, "llama3"),
        (MODEL, DOWN, "qwen2"),
    ] {
        assert_runs(&mut home.generate(model, endpoint), tiny);
    }
}

#[test]
fn a_quantization_that_is_missing_or_ambiguous_is_refused_with_those_that_there_are() {
    let files = ["a-Q8_0.gguf", "b-Q8_0.gguf", "a-IQ4_XS.gguf", "mmproj-F16.gguf", "imatrix.gguf"];
    let hub = StandIn::serving(&commit("a", &[], &files));
    for (model, cause) in [
        (MODEL, "it has no Q4_K_M; put one of these after a colon: IQ4_XS, Q8_0"),
        ("acme/tiny:F16", "it has no F16; put one of these after a colon: IQ4_XS, Q8_0"),
        ("acme/tiny:Q8_0", "after the colon: a-Q8_0.gguf, b-Q8_0.gguf"),
        ("acme/tiny:", "is no quantization; end the name in one such as :Q4_K_M"),
    ] {
        let line = Home::new().refusal(model, &hub.url);
        assert!(line.trim_end().ends_with(cause), "{line}");
    }
    assert!(downloaded(&hub).is_empty());
    let gated = StandIn::start(|_| Answer::status(401));
    assert!(Home::new().refusal("acme/tiny:Q8_0", &gated.url).contains("put a token in HF_TOKEN"));
}

#[test]
fn a_repositorys_only_file_needs_no_name_and_is_published_under_the_repositorys() {
    let hub = StandIn::serving(&commit("a", &["tiny-q8_0.gguf"], &["mmproj-f16.gguf"]));
    let home = Home::new();
    assert_runs(&mut home.generate(MODEL, &hub.url), "llama3");
    let mut add = home.isolate(clean_command(built("teletensor")), &hub.url);
    add.env("TELETENSOR_HOME", home.path()).args(["store", "add", "acme/tiny:Q8_0"]);
    let printed = String::from_utf8(add.output().unwrap().stdout).unwrap();
    assert!(printed.starts_with("published acme/tiny:Q8_0 ("), "{printed}");
}
