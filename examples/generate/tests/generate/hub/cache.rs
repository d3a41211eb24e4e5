//! What the cache keeps, and when it stands in for the hub.

use std::process::Stdio;

use tensor_testkit::error_line;

use super::stand_in::{Answer, Commit, StandIn};
use super::{DOWN, Home, MODEL, WEIGHTS, assert_runs, write};

#[test]
fn main_is_looked_up_again_and_only_what_has_changed_is_downloaded() {
    let (home, first) = (Home::new(), Commit::of("qwen2", "a"));
    assert_runs(&mut home.generate(MODEL, &StandIn::serving(&first).url), "qwen2");

    let same_files = StandIn::serving(&Commit::of("qwen2", "b"));
    assert_runs(&mut home.generate(MODEL, &same_files.url), "qwen2");
    assert!(same_files.requests().iter().all(|request| request.is_head));
    assert_eq!(std::fs::read_to_string(home.cached("refs/main")).unwrap(), "b".repeat(40));

    let next = StandIn::serving(&Commit::of("gpt2", "c"));
    assert_runs(&mut home.generate(MODEL, &next.url), "gpt2");
}

#[test]
fn all_files_come_from_one_commit_while_main_moves() {
    for mirror_knows_commits in [true, false] {
        let (old, new) = (Commit::of("qwen2", "a"), Commit::of("gpt2", "b"));
        let mut is_first = true;
        let hub = StandIn::start(move |request| {
            let asks_old = mirror_knows_commits && request.revision() == old.hash;
            if std::mem::take(&mut is_first) || asks_old { &old } else { &new }.answer(request)
        });
        let home = Home::new();
        if mirror_knows_commits {
            assert_runs(&mut home.generate(MODEL, &hub.url), "qwen2");
        } else {
            assert!(home.refusal(MODEL, &hub.url).contains("from commit bbbb"));
        }
    }
}

#[test]
fn a_404_is_not_remembered() {
    let (home, commit) = (Home::new(), Commit::of("qwen2", "a"));
    let files = commit.clone();
    let lossy = StandIn::start(move |request| match request.file() {
        "chat_template.jinja" => Answer::status(404),
        _ => files.answer(request),
    });
    crate::report(home.generate(MODEL, &lossy.url).args(["--prompt", "a"]));
    // Nor is one that something else has remembered believed.
    write(&home.cached(&format!(".no_exist/{}/chat_template.jinja", commit.hash)), "");
    assert_runs(&mut home.generate(MODEL, &StandIn::serving(&commit).url), "qwen2");
}

#[test]
fn a_model_that_python_cached_runs_whatever_is_wrong_with_the_hub() {
    let (home, commit) = (Home::new(), Commit::of("llama3", "a"));
    write(&home.cached("refs/main"), &commit.hash);
    let snapshot = home.cached("snapshots").join(&commit.hash);
    std::fs::create_dir_all(&snapshot).unwrap();
    for (name, bytes) in &commit.files {
        let blob = format!("blobs/{}", commit.etag(name));
        write(&home.cached(&blob), bytes);
        std::os::unix::fs::symlink(format!("../../{blob}"), snapshot.join(name)).unwrap();
    }

    assert_runs(&mut home.generate(MODEL, DOWN), "llama3");
    // Silence, a login page, refusals, and failures.
    for status in [0, 200, 403, 404, 429, 500, 503] {
        let hub = StandIn::start(move |_| Answer::status(status));
        let timeout = if status == 0 { "99999999999999" } else { "60" };
        assert_runs(home.generate(MODEL, &hub.url).env("HF_HUB_ETAG_TIMEOUT", timeout), "llama3");
    }
}

#[test]
fn an_update_that_fails_leaves_the_cached_model_in_use() {
    let home = Home::new();
    assert_runs(
        &mut home.generate(MODEL, &StandIn::serving(&Commit::of("qwen2", "a")).url),
        "qwen2",
    );
    let next = Commit::of("gpt2", "b");
    let hub = StandIn::start(move |request| match request.file() {
        WEIGHTS => Answer::status(503),
        _ => next.answer(request),
    });
    let output = home.generate(MODEL, &hub.url).args(["--prompt", "a"]).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("using the cached commit aaaaaaaa"), "{log}");
    assert_runs(&mut home.generate(MODEL, DOWN), "qwen2");
}

#[test]
fn offline_mode_makes_no_request() {
    let (home, hub) = (Home::new(), StandIn::serving(&Commit::of("qwen2", "a")));
    let refused = home.generate(MODEL, &hub.url).env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(error_line(&refused).contains("is not in the cache, and HF_HUB_OFFLINE is set"));
    assert!(hub.requests().is_empty());

    assert_runs(home.generate(MODEL, &hub.url).env("HF_HUB_OFFLINE", "0"), "qwen2");
    assert!(!hub.requests().is_empty());
    assert_runs(home.generate(MODEL, &hub.url).env("HF_HUB_OFFLINE", "True"), "qwen2");
    assert!(hub.requests().is_empty());
}

#[test]
fn programs_that_start_together_download_the_weights_once() {
    let (home, hub) = (Home::new(), StandIn::serving(&Commit::of("qwen2", "a")));
    let programs = [(); 3].map(|()| {
        let mut command = home.generate(MODEL, &hub.url);
        command.args(["--prompt", "a"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    });
    assert_eq!(programs.map(|mut program| program.wait().unwrap().success()), [true; 3]);
    assert_eq!(hub.requests().iter().filter(|request| request.gets(WEIGHTS)).count(), 1);
}
