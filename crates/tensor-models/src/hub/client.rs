//! Asks the hub what it has. `hf-hub`'s own lookup follows the redirect that holds the answer.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hf_hub::{HFClient, HFRepository, RepoTypeModel};
use reqwest::header::{LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Method, Response, StatusCode, Url};
use tokio::runtime::Runtime;

use super::hash::Hash;
use super::name::{ModelName, is_plain};
use super::retry::{Transient, with_backoff};
use super::settings;

const REDIRECTS: usize = 10;
/// The longest that a model in the cache waits for a silent hub.
const CACHED_TIMEOUT: Duration = Duration::from_secs(10);

/// The hub answered, and does not give out the model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub(crate) String);

/// What the hub says of a file.
pub struct RemoteFile {
    pub name: String,
    pub commit: String,
    pub hash: Option<Hash>,
    pub size: Option<u64>,
    /// Whether the hub offers it through Xet, its chunk store.
    pub is_xet: bool,
}

pub struct Hub<'a> {
    pub model: ModelName<'a>,
    runtime: Runtime,
    /// It follows no redirects.
    client: Client,
    endpoint: Url,
    token: Option<String>,
    /// Whether the cache has the model, so that a failing hub is not worth waiting for.
    has_fallback: bool,
}

/// Runs `work`, which uses a [`Hub`], on a thread of its own: tokio panics if a runtime is driven
/// or dropped on a thread of another.
pub fn outside_runtime<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn client() -> ClientBuilder {
    Client::builder().user_agent(concat!("teletensor/", env!("CARGO_PKG_VERSION")))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Hub<'a> {
    pub fn from_env(model: ModelName<'a>, has_fallback: bool) -> Result<Self> {
        Ok(Self {
            model,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            client: client().redirect(Policy::none()).build().context("cannot set up HTTPS")?,
            endpoint: settings::endpoint()?,
            token: settings::token(),
            has_fallback,
        })
    }

    /// The model's repository in `hf-hub`.
    pub fn repository(&self) -> Result<HFRepository<RepoTypeModel>> {
        // reqwest withholds the token only from a hop that changes the host, so it would give it to
        // another host that redirects to itself.
        let hub = self.endpoint.origin();
        let redirects = Policy::custom(move |hop| {
            let target = hop.url().origin();
            let stays = hop.previous().last().is_some_and(|last| last.origin() == target);
            if (stays && target != hub) || hop.previous().len() > REDIRECTS {
                hop.stop()
            } else {
                hop.follow()
            }
        });
        let mut builder = HFClient::builder()
            .client(client().redirect(redirects).build()?)
            .endpoint(self.endpoint.as_str())
            .retry_max_attempts(1);
        if let Some(token) = &self.token {
            builder = builder.token(token);
        }
        let (owner, name) = hf_hub::split_id(self.model.id);
        Ok(builder.build()?.model(owner, name))
    }

    /// The names of a revision's files; none where a mirror does not list them.
    pub fn list(&self, revision: &str) -> Vec<String> {
        let Ok(repository) = self.repository() else { return Vec::new() };
        let info = self.wait(self.lookup_timeout(), repository.info().revision(revision).send());
        let files = info.ok().and_then(|info| info.ok()?.siblings).unwrap_or_default();
        files.into_iter().map(|file| file.rfilename).collect()
    }

    /// What the hub says of a file; none if there is no such file.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>> {
        let head = || self.request(Method::HEAD, revision, name, 0, self.lookup_timeout());
        let response = if self.has_fallback { head()? } else { with_backoff(head)? };
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let header = |name| header(&response, name);
        let Some(commit) = header("x-repo-commit").filter(|commit| is_plain(commit)) else {
            bail!(
                "{} does not answer as the Hugging Face hub does; check HF_ENDPOINT and any proxy",
                self.origin()
            );
        };
        let xet_hash = header("x-xet-hash");
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        // A redirect's length is that of its own body.
        let length = header("content-length").filter(|_| response.status().is_success());
        Ok(Some(RemoteFile {
            name: name.into(),
            commit: commit.into(),
            hash: etag.filter(|etag| Some(*etag) != xet_hash).and_then(Hash::from_etag),
            size: header("x-linked-size").or(length).and_then(|size| size.parse().ok()),
            is_xet: xet_hash.is_some(),
        }))
    }

    /// Asks for a file from byte `start` on. A `HEAD` stops at a redirect that describes the file.
    pub fn request(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        start: u64,
        timeout: Duration,
    ) -> Result<Response> {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(self.model.id.split('/'));
            path.extend(["resolve", revision]).extend(name.split('/'));
        }
        for _ in 0..=REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = &self.token
                && url.origin() == self.endpoint.origin()
            {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = self.wait(timeout, async { request.send().await })?.map_err(|e| {
                // Without a network, a first lookup fails at once.
                let is_final = e.is_builder() || (e.is_connect() && method == Method::HEAD);
                self.unreachable(&url, e, is_final)
            })?;
            let location = header(&response, LOCATION.as_str()).and_then(|to| url.join(to).ok());
            let Some(next) = location.filter(|_| response.status().is_redirection()) else {
                return self.check(response);
            };
            let has = |name| header(&response, name).is_some();
            let leaves = next.origin() != url.origin();
            if method == Method::HEAD && has("x-repo-commit") && (has("x-linked-etag") || leaves) {
                return Ok(response);
            }
            url = next;
        }
        bail!("{} redirects in a circle; check HF_ENDPOINT and any proxy", self.origin())
    }

    /// Runs `future` for at most `timeout`.
    pub fn wait<T>(&self, timeout: Duration, future: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(async { tokio::time::timeout(timeout, future).await }).map_err(|_| {
            let cause = format!("{} was silent for {timeout:?}", self.origin());
            Transient { cause, retry_after: None }.into()
        })
    }

    /// The endpoint, without any password.
    pub fn origin(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    fn lookup_timeout(&self) -> Duration {
        let timeout = settings::lookup_timeout();
        if self.has_fallback { timeout.min(CACHED_TIMEOUT) } else { timeout }
    }

    fn unreachable(&self, url: &Url, error: reqwest::Error, is_final: bool) -> Error {
        let cause = format!(
            "cannot reach {} to download {}: {}",
            url.origin().ascii_serialization(),
            self.model,
            Error::new(error.without_url()).root_cause()
        );
        if is_final {
            anyhow!("{cause}; check the network, HF_ENDPOINT and any proxy")
        } else {
            Transient { cause, retry_after: None }.into()
        }
    }

    /// Passes a success, a missing file and a range past the end.
    fn check(&self, response: Response) -> Result<Response> {
        let ModelName { id, revision, .. } = self.model;
        let code = response.status().as_u16();
        ensure!(
            header(&response, "x-error-code") != Some("RevisionNotFound"),
            Refused(format!(
                "the hub has no revision {revision} of {id}; check what follows the @"
            ))
        );
        let cause = format!("{} answered HTTP {code} for {}", self.origin(), self.model);
        match code {
            200..=299 | 404 | 416 => Ok(response),
            401 | 403 => {
                let remedy = if self.token.is_some() {
                    "the token in HF_TOKEN has no access to it: accept its terms on its page, or use another token"
                } else {
                    "if it is gated or private, accept its terms on its page and put a token in HF_TOKEN"
                };
                bail!(Refused(format!(
                    "the hub refused {id} (HTTP {code}); check the name; {remedy}"
                )))
            }
            408 | 429 | 500.. => bail!(Transient { cause, retry_after: retry_after(&response) }),
            _ => bail!("{cause}; check HF_ENDPOINT and any proxy"),
        }
    }
}

/// From `Retry-After: 30`, or from the hub's `RateLimit: "resolvers";r=0;t=30`.
fn retry_after(response: &Response) -> Option<Duration> {
    let reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, "retry-after").or_else(reset)?.trim().parse().ok().map(Duration::from_secs)
}
