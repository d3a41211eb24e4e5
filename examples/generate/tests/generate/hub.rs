//! Downloads, from a hub on loopback that serves the tiny sharded model behind a gate.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use tensor_testkit::error_line;

use crate::tiny::expected;
use crate::{fixture, generate, report};

/// Answers one request. It breaks off each download after 8,000 bytes.
fn answer(mut link: TcpStream) -> std::io::Result<()> {
    let lines = BufReader::new(&link).lines().map_while(Result::ok);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| request.iter().find_map(|line| line.strip_prefix(start));
    let name = request[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
    let (status, bytes) =
        match (header("authorization: Bearer "), std::fs::read(fixture("llama3").join(name))) {
            (None, _) => (401, Vec::new()),
            (Some("accepted"), Ok(bytes)) => {
                (if header("range").is_some() { 206 } else { 200 }, bytes)
            }
            (Some("accepted"), Err(_)) => (404, Vec::new()),
            (Some(_), _) => (403, Vec::new()),
        };
    let rest = &bytes
        [header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap())..];
    let fields = format!(
        "x-repo-commit: c0ffee\r\netag: \"e-{name}\"\r\ncontent-length: {}\r\nconnection: close",
        rest.len()
    );
    write!(link, "HTTP/1.1 {status} -\r\n{fields}\r\n\r\n")?;
    link.write_all(if request[0].starts_with("GET") { &rest[..rest.len().min(8000)] } else { &[] })
}

#[test]
fn a_gated_model_needs_its_token_survives_breaks_and_is_then_cached() {
    let (listener, home) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(|link| drop(link.and_then(answer))));
    let want = expected("llama3");
    let command = |endpoint: &str, token: &str| {
        let mut command = generate(
            "acme/gated",
            &["--max-tokens", "12", "--prompt", want["prompt"].as_str().unwrap()],
        );
        command
            .env("HF_HOME", home.path())
            .env("HF_ENDPOINT", endpoint)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE");
        command
    };
    let refusal = |endpoint, token| error_line(&command(endpoint, token).output().unwrap());
    let down = "http://127.0.0.1:1";

    assert!(refusal(down, "").contains("cannot reach http://127.0.0.1:1"));
    assert!(refusal(&endpoint, "").contains(
        "if it is gated or private, accept its terms on its page and put a token in HF_TOKEN"
    ));
    let line = refusal(&endpoint, "wrong-secret");
    assert!(line.contains("HF_TOKEN has no access") && !line.contains("wrong-secret"), "{line}");

    assert_eq!(report(&mut command(&endpoint, "accepted"))["token_ids"], want["token_ids"]);
    assert!(home.path().join("hub/models--acme--gated/snapshots/c0ffee/config.json").exists());
    assert_eq!(report(&mut command(down, ""))["token_ids"], want["token_ids"]);
}
