//! The hub's environment variables, with the meanings that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
}

/// A unit file or a `.env` leaves `~` and `$NAME` unexpanded.
fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&variable(name)?, home, variable).as_ref().into())
}

fn seconds(name: &str, default: u64) -> Duration {
    let seconds = variable(name).and_then(|value| value.parse().ok()).filter(|value| *value > 0);
    Duration::from_secs(seconds.unwrap_or(default))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> Result<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
        .context("there is no home folder for the model cache; set HF_HOME")
}

pub fn endpoint() -> Result<Url> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    Url::parse(endpoint.trim_end_matches('/'))
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
        .context("HF_ENDPOINT is no URL such as https://huggingface.co")
}

pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        let token = tensor_core::text::read(&file, 1).ok()?.trim().to_owned();
        (!token.is_empty()).then_some(token)
    })
}

/// The variable that forbids requests, if one is set.
pub fn offline() -> Option<&'static str> {
    let names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
    names.into_iter().find(|name| variable(name).is_some()).filter(|name| is_on(name))
}

pub fn is_xet_disabled() -> bool {
    is_on("HF_HUB_DISABLE_XET")
}

/// How long the hub may take to say what it has.
pub fn lookup_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 10)
}

/// How long a download may be silent.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}
