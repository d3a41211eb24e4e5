//! A stand-in for the hub on loopback, whose answers a test can change.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

#[derive(Clone, Debug)]
pub struct Request {
    pub is_head: bool,
    pub path: String,
    pub token: Option<String>,
    /// The first byte that is asked for.
    pub start: usize,
}

impl Request {
    fn revision_and_file(&self) -> Option<(&str, &str)> {
        self.path.split_once("/resolve/")?.1.split_once('/')
    }

    pub fn file(&self) -> &str {
        self.revision_and_file().map_or_else(|| self.path.rsplit('/').next().unwrap(), |it| it.1)
    }

    pub fn revision(&self) -> &str {
        self.revision_and_file().map_or_else(|| self.path.rsplit('/').nth(1).unwrap(), |it| it.0)
    }

    pub fn gets(&self, file: &str) -> bool {
        !self.is_head && self.file() == file
    }
}

#[derive(Default)]
pub struct Answer {
    /// With 0, the request is never answered.
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn redirect(location: impl ToString) -> Self {
        Self { body: b"Found.".into(), ..Self::status(302) }.with("location", location)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    /// The link breaks after `count` bytes of the body.
    pub fn cut(mut self, count: usize) -> Self {
        let length = self.body.len();
        self.body.truncate(count);
        self.with("content-length", length)
    }
}

/// One commit of a repository.
#[derive(Clone)]
pub struct Commit {
    pub hash: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Commit {
    /// The files of a tiny model, under a hash that repeats `digit`.
    pub fn of(model: &str, digit: &str) -> Self {
        let files = crate::fixture(model).read_dir().unwrap().map(Result::unwrap).map(|file| {
            (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap())
        });
        let files = files.filter(|(name, _)| !name.starts_with("expected"));
        Self { hash: digit.repeat(40), files: files.collect() }
    }

    /// As on the hub: SHA-256 for weights, and git's hash for small files.
    pub fn etag(&self, name: &str) -> String {
        let bytes = &self.files[name];
        let hash = if name.ends_with(".safetensors") {
            digest(&SHA256, bytes)
        } else {
            let header = format!("blob {}\0", bytes.len());
            digest(&SHA1_FOR_LEGACY_USE_ONLY, &[header.as_bytes(), bytes].concat())
        };
        hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn answer(&self, request: &Request) -> Answer {
        if request.path.starts_with("/api/models/") {
            let files = self.files.keys().map(|name| serde_json::json!({ "rfilename": name }));
            let info = serde_json::json!({ "id": "acme/tiny", "siblings": Vec::from_iter(files) });
            return Answer { body: info.to_string().into(), ..Answer::status(200) };
        }
        let answer = match self.files.get(request.file()) {
            None => Answer::status(404).with("x-error-code", "EntryNotFound"),
            Some(bytes) => Answer {
                body: bytes[request.start..].into(),
                ..Answer::status(if request.start > 0 { 206 } else { 200 })
            }
            .with("etag", format!("\"{}\"", self.etag(request.file()))),
        };
        answer.with("x-repo-commit", &self.hash)
    }
}

pub struct StandIn {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl StandIn {
    pub fn start(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = requests.clone();
        std::thread::spawn(move || {
            for link in listener.incoming().flatten() {
                let Some(request) = read(&link) else { continue };
                log.lock().unwrap().push(request.clone());
                let _ = write(link, &request, answer(&request));
            }
        });
        Self { url, requests }
    }

    pub fn serving(commit: &Commit) -> Self {
        let commit = commit.clone();
        Self::start(move |request| commit.answer(request))
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read(link: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(link).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let range = header("range: bytes=").and_then(|range| range.split('-').next()?.parse().ok());
    Some(Request {
        is_head: lines.first()?.starts_with("HEAD"),
        path: lines[0].split(' ').nth(1)?.into(),
        token: header("authorization: Bearer ").map(Into::into),
        start: range.unwrap_or(0),
    })
}

fn write(mut link: TcpStream, request: &Request, mut answer: Answer) -> std::io::Result<()> {
    if answer.status == 0 {
        return link.read_to_end(&mut Vec::new()).map(drop);
    }
    answer.headers.entry("content-length").or_insert(answer.body.len().to_string());
    let headers = answer.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
    let head = format!(
        "HTTP/1.1 {} -\r\n{}connection: close\r\n\r\n",
        answer.status,
        String::from_iter(headers)
    );
    link.write_all(&[head.as_bytes(), if request.is_head { &[] } else { &answer.body }].concat())
}
