//! A real model, over a link that is cut and with a store.

use std::time::Duration;

use serde_json::Value;
use tensor_testkit::{LinkFault, Middlebox, Server, Transport, built, clean_command};

use crate::reference::{SMOL, cases, check};
use crate::{generate, report};

const MODELS: [&str; 2] = [SMOL, "distilbert/distilgpt2"];
/// Under a hundredth of either model's bytes.
const LITTLE: u64 = 2_500_000;

fn count(report: &Value, field: &str) -> u64 {
    report[field].as_u64().unwrap()
}

#[test]
fn a_link_that_is_reset_every_300_ms_gives_the_reference_tokens_and_a_second_load_sends_little() {
    let Some(case) = MODELS.into_iter().find_map(|model| cases(model).pop()) else { return };
    let mut server = Server::start(Transport::Ws, &[]);
    let proxy =
        Middlebox::start(server.address(), LinkFault::ResetEvery(Duration::from_millis(300)));
    let first = check(&case, &["--device", &proxy.before(&server.spec)]);
    assert!(
        count(&first, "reconnects") >= 2 && count(&first, "bytes_sent") > 250_000_000,
        "{first}"
    );

    let second = check(&case, &["--device", &server.spec]);
    server.restart();
    let third = check(&case, &["--device", &server.spec, "--dtype", "f32"]);
    let sent = [&first, &second, &third].map(|it| count(it, "bytes_sent"));
    println!("{} reconnects; sent {sent:?}", first["reconnects"]);
    assert!(sent[1] < LITTLE && sent[2] < LITTLE, "{sent:?}");
}

#[test]
fn a_published_model_is_neither_downloaded_nor_sent() {
    let Some(case) = MODELS.into_iter().find_map(|model| cases(model).pop()) else { return };
    let (server, model) =
        (Server::with_token(Transport::Ws, "secret", &[]), case["model"].as_str().unwrap());
    let mut add = clean_command(built("teletensor"));
    add.env("TELETENSOR_HOME", server.home()).args(["store", "add", model, "--to", "default"]);
    assert!(add.output().unwrap().status.success());

    let no_models = tempfile::tempdir().unwrap();
    let mut command =
        generate(model, &["--device", &server.spec, "--prompt", case["prompt"].as_str().unwrap()]);
    command
        .args(["--max-tokens", &case["max_tokens"].to_string()])
        .args((case["raw"] == true).then_some("--raw"));
    command
        .env("HF_HUB_CACHE", no_models.path())
        .env("HF_HUB_OFFLINE", "1")
        .env("TELETENSOR_TOKEN", "secret");
    let got = report(&mut command);
    println!("sent {}, received {}", got["bytes_sent"], got["bytes_received"]);
    assert_eq!(got["token_ids"], case["token_ids"]);
    assert!(
        count(&got, "bytes_sent") < LITTLE && count(&got, "bytes_received") < 2 * LITTLE,
        "{got}"
    );
}
