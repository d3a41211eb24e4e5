//! Downloads, from stand-ins for the hub on loopback that serve the tiny models.

mod adapters;
mod cache;
mod gguf;
mod repository;
mod stand_in;
mod transfers;

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tensor_testkit::error_line;

use self::stand_in::{Answer, Commit, StandIn};
use crate::tiny::expected;
use crate::{generate, report};

const MODEL: &str = "acme/tiny";
const WEIGHTS: &str = "model.safetensors";
/// Nothing listens there.
const DOWN: &str = "http://127.0.0.1:1";

/// A user's home folder, with a model cache that starts empty.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// A path in the model's part of the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.path().join(".cache/huggingface/hub/models--acme--tiny").join(path)
    }

    fn isolate(&self, mut command: Command, endpoint: &str) -> Command {
        for (name, _) in std::env::vars() {
            if ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"].iter().any(|it| name.starts_with(it)) {
                command.env_remove(name);
            }
        }
        command.env("HOME", self.path()).env("HF_ENDPOINT", endpoint).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn generate(&self, model: &str, endpoint: &str) -> Command {
        self.isolate(generate(model, &["--device", "cpu", "--max-tokens", "12"]), endpoint)
    }

    fn refusal(&self, model: &str, endpoint: &str) -> String {
        error_line(&self.generate(model, endpoint).output().unwrap())
    }
}

/// Checks that `command` gives the tokens of one of the tiny models.
#[track_caller]
fn assert_runs(command: &mut Command, tiny: &str) {
    let want = expected(tiny);
    let got = report(command.args(["--prompt", want["prompt"].as_str().unwrap()]));
    assert_eq!(got["token_ids"], want["token_ids"]);
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

fn gated() -> StandIn {
    let commit = Commit::of("llama3", "a");
    StandIn::start(move |request| match request.token.as_deref() {
        None => Answer::status(401),
        Some("accepted") => commit.answer(request),
        Some(_) => Answer::status(403),
    })
}

#[test]
fn a_gated_model_needs_its_token_and_is_then_cached() {
    let (hub, home) = (gated(), Home::new());
    assert!(home.refusal(MODEL, DOWN).contains("cannot reach http://127.0.0.1:1"));
    assert!(home.refusal(MODEL, &hub.url).contains("put a token in HF_TOKEN"));
    let wrong = home.generate(MODEL, &hub.url).env("HF_TOKEN", "wrong-secret").output().unwrap();
    let line = error_line(&wrong);
    assert!(line.contains("HF_TOKEN has no access") && !line.contains("wrong-secret"), "{line}");

    assert_runs(home.generate(MODEL, &hub.url).env("HF_TOKEN", "accepted"), "llama3");
    assert_runs(&mut home.generate(MODEL, &hub.url), "llama3");
}

#[test]
fn the_token_and_the_cache_are_where_the_variables_say() {
    let hub = gated();
    for (variable, value, token, cache) in [
        ("HF_HOME", "~/hf", "hf/token", "hf/hub"),
        ("HF_TOKEN_PATH", "~/secret", "secret", ".cache/huggingface/hub"),
        ("HF_HUB_CACHE", "$HOME/models", ".cache/huggingface/token", "models"),
    ] {
        let home = Home::new();
        write(&home.path().join(token), "accepted\r\n");
        assert_runs(home.generate(MODEL, &hub.url).env(variable, value), "llama3");
        assert!(home.path().join(cache).join("models--acme--tiny/refs/main").exists(), "{value}");
    }
}

#[test]
fn a_revision_is_a_branch_a_tag_a_commit_or_a_pull_request() {
    let (main, other) = (Commit::of("qwen2", "a"), Commit::of("gpt2", "b"));
    let commit = other.hash.clone();
    let hub = StandIn::start(move |request| match request.revision() {
        name if name == "main" || name == main.hash => main.answer(request),
        name if ["v1.0", "refs%2Fpr%2F7", &other.hash].contains(&name) => other.answer(request),
        _ => Answer::status(404).with("x-error-code", "RevisionNotFound"),
    });
    let home = Home::new();
    for endpoint in [&hub.url, DOWN] {
        for revision in ["v1.0", "refs/pr/7", &commit] {
            assert_runs(&mut home.generate(&format!("{MODEL}@{revision}"), endpoint), "gpt2");
        }
        assert_runs(&mut home.generate("acme/tiny@main", endpoint), "qwen2");
    }
    assert_eq!(std::fs::read_to_string(home.cached("refs/refs/pr/7")).unwrap(), commit);
    assert!(home.refusal("acme/tiny@v2", &hub.url).contains("has no revision v2 of acme/tiny"));
    for model in ["acme/tiny@", "acme/tiny@../main"] {
        assert!(home.refusal(model, &hub.url).contains("is no revision"));
    }
}

#[test]
fn weights_in_another_format_are_refused_by_its_name() {
    let mut pickled = Commit::of("qwen2", "a");
    pickled.files.remove(WEIGHTS);
    pickled.files.insert("pytorch_model.bin".into(), b"PK".into());
    let gguf =
        Commit { files: [("tiny-q8_0.gguf".into(), b"GGUF".into())].into(), ..pickled.clone() };
    let line = Home::new().refusal(MODEL, &StandIn::serving(&pickled).url);
    assert!(line.contains("has its weights as PyTorch's .bin"), "{line}");

    for (commit, format) in [(pickled, "PyTorch's .bin"), (gguf, "REPO:QUANT")] {
        let unlisted = StandIn::start(move |request| {
            if request.path.starts_with("/api") {
                Answer::status(404)
            } else {
                commit.answer(request)
            }
        });
        let line = Home::new().refusal(MODEL, &unlisted.url);
        assert!(line.contains(format) && line.contains("safetensors format"), "{line}");
    }
}

#[test]
fn a_tokenizer_that_cannot_be_read_is_refused_before_the_weights_are_downloaded() {
    let mut commit = Commit::of("qwen2", "a");
    commit.files.remove("tokenizer.json");
    commit.files.insert("tokenizer.model".into(), b"pieces".into());
    let hub = StandIn::serving(&commit);
    assert!(Home::new().refusal(MODEL, &hub.url).contains("save_pretrained"));
    assert!(!hub.requests().iter().any(|it| it.gets(WEIGHTS)));
}

#[test]
fn the_files_of_the_tokenizer_and_of_an_adapter_are_fetched() {
    let optional = "tokenizer_config.json special_tokens_map.json added_tokens.json \
        chat_template.jinja chat_template.json generation_config.json \
        additional_chat_templates/default.jinja modules.json 1_Pooling/config.json \
        sentence_bert_config.json config_sentence_transformers.json";
    let model = format!("config.json {WEIGHTS}");
    let adapter = "adapter_config.json adapter_model.safetensors";
    for (wanted, unwanted) in [
        (format!("{model} {optional} {adapter} tokenizer.json"), "vocab.json merges.txt README.md"),
        (format!("{model} vocab.json merges.txt"), "pytorch_model.bin"),
        (format!("{adapter} tokenizer.json"), "README.md"),
    ] {
        let names = wanted.split_whitespace().chain(unwanted.split(' '));
        let files = names.map(|name| (name.into(), name.into())).collect();
        let hub = StandIn::serving(&Commit { hash: "a".repeat(40), files });
        // This command does not check a model, so any bytes do.
        let home = Home::new();
        let mut add = home
            .isolate(tensor_testkit::clean_command(tensor_testkit::built("teletensor")), &hub.url);
        add.args(["store", "add", "acme/tiny@v1"]).output().unwrap();

        let commit = std::fs::read_to_string(home.cached("refs/v1")).unwrap();
        let folder = home.cached("snapshots").join(commit);
        for name in wanted.split_whitespace() {
            assert_eq!(std::fs::read_to_string(folder.join(name)).unwrap(), name);
        }
        assert_eq!(folder.read_dir().unwrap().count(), wanted.split_whitespace().count());
    }
}
