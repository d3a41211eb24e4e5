//! Breaks, damage, rate limits, redirects and mirrors.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::stand_in::{Answer, Commit, StandIn};
use super::{Home, MODEL, WEIGHTS, assert_runs, write};

#[test]
fn a_download_goes_on_after_each_break_and_from_an_earlier_draft() {
    let (home, commit) = (Home::new(), Commit::of("qwen2", "a"));
    let draft = home.cached(&format!("blobs/{}.incomplete", commit.etag(WEIGHTS)));
    write(&draft, &commit.files[WEIGHTS][..5000]);
    let hub = StandIn::start(move |request| commit.answer(request).cut(4000));
    assert_runs(&mut home.generate(MODEL, &hub.url), "qwen2");
    let gets = hub.requests().into_iter().filter(|request| request.gets(WEIGHTS));
    assert_eq!(Vec::from_iter(gets.take(2).map(|request| request.start)), [5000, 9000]);
}

#[test]
fn a_damaged_draft_or_blob_does_not_become_the_weights() {
    let commit = Commit::of("qwen2", "a");
    let hub = StandIn::serving(&commit);
    let whole = commit.files[WEIGHTS].len();
    let draft = ".incomplete";
    for (suffix, length) in [(draft, 32_000), (draft, whole), (draft, whole + 1), ("", whole)] {
        let mut bytes = commit.files[WEIGHTS][..8000].to_vec();
        bytes.resize(length, 0);
        let home = Home::new();
        write(&home.cached(&format!("blobs/{}{suffix}", commit.etag(WEIGHTS))), bytes);
        assert_runs(&mut home.generate(MODEL, &hub.url), "qwen2");
    }
}

#[test]
fn a_file_that_does_not_match_its_hash_is_refused_and_not_kept() {
    for name in [WEIGHTS, "chat_template.jinja"] {
        let (home, commit) = (Home::new(), Commit::of("qwen2", "a"));
        let sound = StandIn::serving(&commit);
        let damaging = StandIn::start(move |request| {
            let mut answer = commit.answer(request);
            if request.gets(name) {
                *answer.body.last_mut().unwrap() ^= 1;
            }
            answer
        });
        let line = home.refusal(MODEL, &damaging.url);
        assert!(line.contains(&format!("{name} of acme/tiny arrived damaged")), "{line}");
        assert_runs(&mut home.generate(MODEL, &sound.url), "qwen2");
    }
}

#[test]
fn a_rate_limit_and_a_servers_error_are_waited_out() {
    let commit = Commit::of("qwen2", "a");
    let mut limited_until = None;
    let mut failures = 0..3;
    let hub = StandIn::start(move |request| {
        // This outlasts every retry of a client that ignores the header.
        let end = *limited_until.get_or_insert_with(|| Instant::now() + Duration::from_secs(4));
        if Instant::now() < end {
            Answer::status(429).with("retry-after", 4)
        } else if request.gets(WEIGHTS)
            && let Some(failure) = failures.next()
        {
            Answer { body: b"busy".into(), ..Answer::status([429, 502, 429][failure]) }
        } else {
            commit.answer(request)
        }
    });
    assert_runs(&mut Home::new().generate(MODEL, &hub.url), "qwen2");
}

#[test]
fn a_download_that_stalls_goes_on_over_a_new_link() {
    let commit = Commit::of("qwen2", "a");
    let mut has_stalled = false;
    let hub = StandIn::start(move |request| {
        if request.gets(WEIGHTS) && !std::mem::replace(&mut has_stalled, true) {
            return Answer::status(0);
        }
        commit.answer(request)
    });
    assert_runs(Home::new().generate(MODEL, &hub.url).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"), "qwen2");
}

#[test]
fn a_store_behind_a_redirect_gives_the_whole_file_and_never_sees_the_token() {
    for (hash_header, store_takes_head) in [("x-linked-etag", true), ("etag", false)] {
        let commit = Commit::of("qwen2", "a");
        let files = commit.clone();
        let store = StandIn::start(move |request| match request.path.strip_prefix("/moved") {
            _ if request.is_head && !store_takes_head => Answer::status(403),
            Some(path) => Answer::redirect(path),
            None => {
                Answer { headers: [].into(), ..files.answer(request) }.with("etag", "f".repeat(64))
            }
        });
        let url = store.url.clone();
        let hub = StandIn::start(move |request| match request.file() {
            // The redirect has a length of its own, and does not tell the file's.
            name if commit.files.contains_key(name) => {
                Answer::redirect(format!("{url}/moved/{name}"))
                    .with("x-repo-commit", &commit.hash)
                    .with(hash_header, commit.etag(name))
            }
            _ => commit.answer(request),
        });
        assert_runs(Home::new().generate(MODEL, &hub.url).env("HF_TOKEN", "secret"), "qwen2");
        let tokens =
            |of: &StandIn| HashSet::from_iter(of.requests().into_iter().map(|it| it.token));
        assert_eq!(tokens(&hub), HashSet::from([Some("secret".to_owned())]));
        assert_eq!(tokens(&store), HashSet::from([None]));
    }
}

#[test]
fn a_mirror_may_have_a_path_and_redirect_to_itself_or_to_another_host() {
    let commit = Commit::of("llama3", "a");
    let upstream = StandIn::serving(&commit);
    for target in ["/mirror/cache".to_owned(), upstream.url.clone()] {
        let commit = commit.clone();
        let mirror = StandIn::start(move |request| {
            if request.path.starts_with("/mirror/cache/acme/tiny/") {
                return commit.answer(request);
            }
            let path = request.path.strip_prefix("/mirror/hf").unwrap();
            Answer::redirect(format!("{target}{path}"))
        });
        let endpoint = format!("{}/mirror/hf/", mirror.url);
        assert_runs(Home::new().generate(MODEL, &endpoint).env("HF_TOKEN", "secret"), "llama3");
    }
    let requests = upstream.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| request.token.is_none()));

    let circle = StandIn::start(|request| Answer::redirect(&request.path));
    assert!(Home::new().refusal(MODEL, &circle.url).contains("redirects in a circle"));
    assert!(Home::new().refusal(MODEL, "mirror:8080").contains("HF_ENDPOINT is no URL"));
}

#[test]
fn an_etag_that_is_no_hash_names_no_file() {
    let (home, commit) = (Home::new(), Commit::of("llama3", "a"));
    let hub = StandIn::start(move |request| commit.answer(request).with("etag", "W/\"../same\""));
    assert_runs(&mut home.generate(MODEL, &hub.url), "llama3");
    assert!(!home.cached("same").exists());
}

#[test]
fn xet_is_left_out_when_it_is_disabled_and_may_fail_when_it_is_not() {
    let commit = Commit::of("qwen2", "a");
    let hub = StandIn::start(move |request| {
        if request.path.contains("xet-read-token") {
            return Answer::status(404);
        }
        commit.answer(request).with("x-xet-hash", "e".repeat(64))
    });
    for (disabled, is_asked) in [("1", false), ("0", true)] {
        assert_runs(
            Home::new().generate(MODEL, &hub.url).env("HF_HUB_DISABLE_XET", disabled),
            "qwen2",
        );
        assert_eq!(hub.requests().iter().any(|it| it.path.contains("xet-read-token")), is_asked);
    }
}
