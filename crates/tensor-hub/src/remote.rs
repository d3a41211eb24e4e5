//! Requests to the hub.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{cache, is_plain, variable};
use crate::progress;

/// How long the hub may be silent. A download that has made progress by then goes on.
const PATIENCE: Duration = Duration::from_secs(60);

/// The hub answered, and does not give out the model.
#[derive(Debug)]
pub struct Refused(pub(super) String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

pub struct RemoteFile {
    pub commit: String,
    pub etag: String,
    size: u64,
    url: String,
}

pub struct Hub {
    agent: Agent,
    endpoint: String,
    model: String,
    token: Option<String>,
}

impl Hub {
    pub fn from_env(model: &str) -> Option<Self> {
        if variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
        {
            return None;
        }
        #[allow(deprecated, reason = "ring builds in a fraction of the time, and for every target")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_recv_body(Some(PATIENCE));
        let saved_token =
            || Some(std::fs::read_to_string(cache::home()?.join("token")).ok()?.trim().to_owned());
        Some(Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            model: model.into(),
            token: variable("HF_TOKEN").or_else(saved_token),
        })
    }

    fn call(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (model, endpoint) = (&self.model, &self.endpoint);
        let response = request
            .call()
            .map_err(|e| anyhow!("cannot reach {endpoint} to download {model}: {e}"))?;
        let remedy = match self.token {
            Some(_) => {
                "the token in HF_TOKEN has no access to it: accept its terms on its page, or use another token"
            }
            None => {
                "if it is gated or private, accept its terms on its page and put a token in HF_TOKEN"
            }
        };
        match response.status().as_u16() {
            code @ (401 | 403) => Err(Refused(format!(
                "the hub refused {model} (HTTP {code}); check the name; {remedy}"
            ))
            .into()),
            ..=399 | 404 => Ok(response),
            code => bail!("{endpoint} answered HTTP {code} for {model}; try again later"),
        }
    }

    /// What the hub says of a file; none if there is no such file.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>> {
        let mut url = format!("{}/{}/resolve/{revision}/{name}", self.endpoint, self.model);
        // The hub's own answer has the facts, and not that of the store to which it redirects.
        for _ in 0..5 {
            let response = self.call(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if response.status() == 404 {
                return Ok(None);
            } else if let Some(path) =
                header("location").filter(|location| location.starts_with('/'))
            {
                url = format!("{}{path}", self.endpoint);
                continue;
            }
            let plain = |text: Option<&str>| text.filter(|text| is_plain(text)).map(str::to_owned);
            let etag = header("x-linked-etag")
                .or(header("etag"))
                .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size")
                .or(header("content-length"))
                .and_then(|size| size.parse().ok());
            if let (Some(commit), Some(etag), Some(size)) =
                (plain(header("x-repo-commit")), plain(etag), size)
            {
                return Ok(Some(RemoteFile { commit, etag, size, url }));
            }
            break;
        }
        bail!(
            "{} does not answer as the Hugging Face hub does; check HF_ENDPOINT and any proxy",
            self.endpoint
        )
    }

    /// Completes `draft`, going on from its end after each break.
    pub fn download(&self, file: &RemoteFile, name: &str, draft: &mut File) -> Result<()> {
        let bar = progress::bar(&format!("downloading {name}"), file.size);
        let mut have = draft.seek(SeekFrom::End(0))?;
        while have != file.size {
            let from = if have < file.size { have } else { 0 };
            let mut response =
                self.call(self.agent.get(&file.url).header("range", format!("bytes={from}-")))?;
            let start = match response.status().as_u16() {
                206 => from,
                200 => 0,
                code => bail!("the hub answered HTTP {code} for {name} of {}", self.model),
            };
            draft.set_len(start).and_then(|()| draft.seek(SeekFrom::Start(start)))?;
            bar.set_position(start);
            let copied = std::io::copy(
                &mut bar.wrap_read(response.body_mut().as_reader().take(file.size - start)),
                draft,
            );
            have = draft.stream_position()?;
            if have <= from {
                let cause = copied.err().unwrap_or(std::io::ErrorKind::UnexpectedEof.into());
                bail!(
                    "the download of {name} stopped at {have} of {} bytes: {cause}; run again to go on",
                    file.size
                );
            }
        }
        draft.sync_all().with_context(|| format!("cannot save {name}"))
    }
}
