//! Requests over HTTP to a `teletensor api` process, whose device is a server.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use tensor_testkit::{DelayProxy, built, clean_command};

use super::counting::Count;
use super::{Comparison, REQUESTS, median_of_runs, server};
use crate::far::ROUND_TRIP;
use crate::rows::{NEAR, ONE_AT_A_TIME, OURS};

const KEY: &str = "the-key-of-a-benchmark-on-loopback";
const TOKENS: usize = 128;

pub fn concurrent(file: &Path) -> Result<Comparison> {
    let server = server(2);
    // A process for each side, so that neither finds the other's prompts in the prefix cache.
    let rate = |requests| Api::start(file, &server.spec)?.rate(requests);
    Ok(vec![(ONE_AT_A_TIME, rate(1)?), (OURS, rate(REQUESTS)?)])
}

pub fn far(file: &Path) -> Result<Comparison> {
    let server = server(2);
    let proxy = DelayProxy::start(server.address(), ROUND_TRIP)?;
    let rate = |spec| Api::start(file, spec)?.rate(REQUESTS);
    Ok(vec![(NEAR, rate(&server.spec)?), (OURS, rate(&format!("ws://{}", proxy.address))?)])
}

/// The process, killed on drop.
struct Api {
    child: Child,
    /// It ends with `/v1`.
    url: String,
    agent: ureq::Agent,
    _home: TempDir,
}

impl Api {
    fn start(file: &Path, device: &str) -> Result<Self> {
        let home = tempfile::tempdir()?;
        let (log, log_path) = NamedTempFile::new()?.into_parts();
        let mut command = clean_command(built("teletensor"));
        command.arg("api").arg(file).args(["--device", device, "--listen", "127.0.0.1:0"]);
        command.env("TELETENSOR_API_KEY", KEY).env("TELETENSOR_HOME", home.path());
        let child = command.stdout(Stdio::piped()).stderr(log).spawn()?;
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let mut api =
            Self { child, url: String::new(), agent: settings.build().into(), _home: home };

        let printed = BufReader::new(api.child.stdout.as_mut().context("it has no output")?);
        let url = printed.lines().map_while(Result::ok).find_map(|line| {
            line[line.find("http://")?..].split_whitespace().next().map(String::from)
        });
        api.url = url.with_context(|| {
            format!(
                "teletensor api ended: {}",
                std::fs::read_to_string(log_path).unwrap_or_default()
            )
        })?;
        Ok(api)
    }

    /// Tokens in a second, of `requests` clients at once.
    fn rate(&self, requests: usize) -> Result<f64> {
        let seconds = median_of_runs(|run| {
            std::thread::scope(|scope| {
                let counts = Count::of_run(run).into_iter().take(requests);
                let clients =
                    Vec::from_iter(counts.map(|it| scope.spawn(move || self.complete(it))));
                clients
                    .into_iter()
                    .try_for_each(|it| it.join().map_err(|_| anyhow!("a client panicked"))?)
            })
        })?;
        Ok((requests * TOKENS) as f64 / seconds)
    }

    /// Streams the answer, as a chat app does, and checks it.
    fn complete(&self, count: Count) -> Result<()> {
        let body = json!({
            "prompt": count.prompt(),
            "max_tokens": TOKENS,
            "temperature": 0,
            "stream": true,
        });
        let request = self.agent.post(format!("{}/completions", self.url));
        let request = request.header("Authorization", format!("Bearer {KEY}"));
        let mut response = request.content_type("application/json").send(body.to_string())?;
        let events = response.body_mut().read_to_string()?;
        ensure!(response.status().is_success(), "{}: {events}", response.status());
        let mut text = String::new();
        let data = events.lines().filter_map(|line| line.strip_prefix("data: "));
        for chunk in data.filter(|data| *data != "[DONE]") {
            let chunk: Value = serde_json::from_str(chunk)?;
            text += chunk["choices"][0]["text"].as_str().with_context(|| chunk.to_string())?;
        }
        count.check(&text, TOKENS)
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
