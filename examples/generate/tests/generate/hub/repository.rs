//! `Repository`, and the rule by which a test skips a model. Both read the environment, so their
//! calls are made in a process of their own.

use std::process::{Command, Output};

use teletensor::models::Repository;

use super::stand_in::{Answer, Commit, StandIn};
use super::{DOWN, Home, MODEL, WEIGHTS, assert_runs};

/// What [`child`] is to do: `weights`, `tokenizer`, `hub_model` or a file's name.
const CALLS: &str = "REPOSITORY_CALLS";

#[test]
#[ignore = "the other tests of this file run it"]
fn child() {
    let Ok(calls) = std::env::var(CALLS) else { return };
    if calls == "hub_model" {
        return println!("=> {}", tensor_testkit::hub_model(MODEL).is_some());
    }
    // As an async program would call it.
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let repository = Repository::open(MODEL);
        for call in calls.split(' ') {
            let answer = repository.clone().and_then(|repository| match call {
                "weights" => Ok(format!("{} tensors", repository.weights()?.iter().count())),
                "tokenizer" => Ok(format!("{:?}", repository.tokenizer()?.token_to_id("</s>"))),
                name => Ok(std::fs::read_to_string(repository.file(name)?).unwrap()),
            });
            println!("=> {}", answer.unwrap_or_else(|error| error.to_string()));
        }
    });
}

fn command(home: &Home, endpoint: &str, calls: &str) -> Command {
    let mut command = home.isolate(Command::new(std::env::current_exe().unwrap()), endpoint);
    command.args(["--exact", "hub::repository::child", "--ignored", "--nocapture"]);
    command.env(CALLS, calls).env_remove("REQUIRE_MODELS");
    command
}

fn answers(output: &Output) -> Vec<String> {
    let printed = String::from_utf8_lossy(&output.stdout);
    printed.lines().filter_map(|line| Some(line.split_once("=> ")?.1.to_owned())).collect()
}

fn ask(home: &Home, endpoint: &str, calls: &str) -> Vec<String> {
    let output = command(home, endpoint, calls).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    answers(&output)
}

#[test]
fn a_repository_needs_no_config_and_gives_each_file_when_it_is_asked_for_and_then_offline() {
    let mut commit = Commit::of("llama3", "a");
    commit.files.remove("config.json");
    commit.files.insert("pooling/mode.txt".into(), b"mean".into());
    commit.files.insert("unused.txt".into(), Vec::new());
    let hub = StandIn::serving(&commit);
    let home = Home::new();
    assert_eq!(ask(&home, &hub.url, "pooling/mode.txt tokenizer"), ["mean", "Some(1)"]);
    assert!(!hub.requests().iter().any(|it| !it.is_head && it.file().contains("safetensors")));
    assert!(ask(&home, DOWN, "weights")[0].contains("is not in the cache, and cannot reach"));

    for endpoint in [&hub.url, DOWN] {
        let got = ask(&home, endpoint, "weights pooling/mode.txt tokenizer");
        assert_eq!(got, ["30 tensors", "mean", "Some(1)"]);
    }
    let refused = ask(&home, &hub.url, "absent.json ../secret");
    assert_eq!(refused[0], "the hub has no absent.json for acme/tiny");
    assert!(refused[1].contains("no plain name"), "{refused:?}");
    assert!(!hub.requests().iter().any(|it| it.file() == "unused.txt"));
}

#[test]
fn a_file_of_a_newer_commit_does_not_cost_the_cached_model() {
    let home = Home::new();
    let old = StandIn::serving(&Commit::of("qwen2", "a"));
    assert!(ask(&home, &old.url, "weights")[0].ends_with(" tensors"));
    assert_runs(&mut home.generate(MODEL, &old.url), "qwen2");
    let mut next = Commit::of("gpt2", "b");
    next.files.remove(WEIGHTS);
    let got = ask(&home, &StandIn::serving(&next).url, "tokenizer weights");
    assert!(got[0] == "Some(1)" && got[1].contains("has no model.safetensors"), "{got:?}");
    assert_runs(&mut home.generate(MODEL, DOWN), "qwen2");
}

#[test]
fn where_models_are_required_only_a_refusal_skips_one() {
    let hubs =
        [401, 403, 404, 400, 200].map(|status| StandIn::start(move |_| Answer::status(status)));
    let endpoints = hubs.iter().map(|hub| hub.url.as_str()).chain([DOWN]);
    for (endpoint, is_refusal) in endpoints.zip([true, true, true, false, false, false]) {
        let home = Home::new();
        assert_eq!(ask(&home, endpoint, "hub_model"), ["false"]);
        let required = command(&home, endpoint, "hub_model").env("REQUIRE_MODELS", "1").output();
        assert_eq!(required.unwrap().status.success(), is_refusal, "{endpoint}");
    }
}
