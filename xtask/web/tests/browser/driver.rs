//! Headless Chromium, driven through WebDriver.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Browser {
    driver: Child,
    session: String,
    /// Holds the profile, which a driver that is killed does not remove.
    _scratch: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let (mut command, scratch) = (Command::new("chromedriver"), TempDir::new().unwrap());
        command.env("TMPDIR", scratch.path());
        let mut driver =
            command.arg("--port=0").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let port = BufReader::new(driver.stdout.as_mut().unwrap()).lines().find_map(|line| {
            Some(line.ok()?.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        });
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-first-run",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1100,900",
        ];
        // Chromium's sandbox does not start as root.
        if Command::new("id").arg("-u").output().is_ok_and(|it| it.stdout == b"0\n") {
            flags.push("--no-sandbox");
        }
        let wanted =
            json!({ "goog:chromeOptions": { "args": flags }, "timeouts": { "script": 180_000 } });
        let session = format!("http://127.0.0.1:{}/session", port.unwrap());
        let mut browser = Self { driver, session, _scratch: scratch };
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } })).unwrap();
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": url })).unwrap();
        browser
    }

    fn agent() -> ureq::Agent {
        ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
    }

    /// Sends a WebDriver command.
    pub fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        let mut answer =
            Self::agent().post(format!("{}{path}", self.session)).send(body.to_string()).unwrap();
        let mut body: Value = serde_json::from_reader(answer.body_mut().as_reader()).unwrap();
        if answer.status().is_success() {
            Ok(body["value"].take())
        } else {
            Err(body["value"]["message"].to_string())
        }
    }

    /// Runs the body of an async function, which has `arguments`. What it throws is the error.
    pub fn try_run(&self, body: &str, arguments: &[&str]) -> Result<Value, String> {
        let script = format!("return (async () => {{ {body} }})()");
        self.post("/execute/sync", json!({ "script": script, "args": arguments }))
    }

    #[track_caller]
    pub fn run(&self, body: &str) -> Value {
        self.try_run(body, &[]).unwrap()
    }

    /// The text of the first element that `selector` finds.
    pub fn text(&self, selector: &str) -> String {
        let text =
            self.try_run("return document.querySelector(arguments[0]).innerText", &[selector]);
        text.unwrap().as_str().unwrap().into()
    }

    /// That text, once it has `words`.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, words: &str) -> String {
        let start = Instant::now();
        loop {
            let text = self.text(selector);
            if text.contains(words) {
                return text;
            }
            assert!(start.elapsed().as_secs() < 120, "{words:?} is not in {:?}", self.text("body"));
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Gives the page this size, which may be less than a window's least.
    pub fn resize(&self, width: u32, height: u32) {
        let size =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
        self.post("/goog/cdp/execute", command).unwrap();
    }

    /// Keeps a picture of the page as `NAME.png` in the target folder's `tmp`.
    pub fn screenshot(&self, name: &str) {
        let shot = json!({ "cmd": "Page.captureScreenshot", "params": {} });
        let shot = self.post("/goog/cdp/execute", shot).unwrap();
        let bytes =
            data_encoding::BASE64.decode(shot["data"].as_str().unwrap().as_bytes()).unwrap();
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png"));
        std::fs::write(path, bytes).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = Self::agent().delete(&self.session).call();
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
