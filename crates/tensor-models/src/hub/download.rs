//! Fills a draft with a file's bytes, and checks them.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use anyhow::{Context, Error, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use hf_hub::repository::download::HFByteStream;
use indicatif::ProgressBar;
use reqwest::{Method, StatusCode};

use super::client::{Hub, RemoteFile};
use super::retry::{Transient, with_backoff};
use super::{progress, settings};

/// Whether `copy` is the file, as far as the hub's hash or size tells.
pub fn is_whole(file: &RemoteFile, copy: &mut File) -> Result<bool> {
    let length = copy.metadata()?.len();
    match &file.hash {
        Some(hash) => Ok(hash.matches(copy)?),
        None => Ok(file.size.is_none_or(|size| size == length)),
    }
}

/// Completes `draft`, which holds what an earlier run or another tool got.
pub fn download(hub: &Hub, file: &RemoteFile, draft: &mut File) -> Result<()> {
    let bar = progress::bar(&format!("downloading {}", file.name), file.size.unwrap_or(0));
    let mut transfer = Transfer { hub, file, draft, bar };
    // Only a hash can vouch for bytes that were there before.
    if file.hash.is_none() {
        transfer.draft.set_len(0)?;
    }
    for _ in 0..2 {
        transfer.complete()?;
        if is_whole(file, transfer.draft)? {
            return transfer.draft.sync_all().with_context(|| format!("cannot save {}", file.name));
        }
        transfer.draft.set_len(0)?;
    }
    bail!(
        "{} of {} arrived damaged twice: it does not match the hub's hash or size; check HF_ENDPOINT and any proxy",
        file.name,
        hub.model
    )
}

struct Transfer<'a> {
    hub: &'a Hub<'a>,
    file: &'a RemoteFile,
    draft: &'a mut File,
    bar: ProgressBar,
}

impl Transfer<'_> {
    /// `hf-hub` can neither go on after a break nor leave Xet out, so a range request does those.
    fn complete(&mut self) -> Result<()> {
        let may_stream = !(self.file.is_xet && settings::is_xet_disabled());
        if self.length()? == 0 && may_stream && self.stream().is_ok() {
            return Ok(());
        }
        let mut most = self.length()?;
        loop {
            // A break that follows progress uses up no retry.
            let is_done = with_backoff(|| match self.resume() {
                Ok(()) => Ok(true),
                Err(error) if error.is::<Transient>() && self.length()? > most => Ok(false),
                Err(error) => Err(error),
            });
            most = self.length()?;
            let name = &self.file.name;
            if is_done.with_context(|| format!("the download of {name} stopped at byte {most}"))? {
                return Ok(());
            }
        }
    }

    fn stream(&mut self) -> Result<()> {
        let repository = self.hub.repository()?;
        let request =
            repository.download_file_stream().filename(&self.file.name).revision(&self.file.commit);
        let (_, body) = self.hub.wait(settings::download_timeout(), request.send())??;
        self.write(0, body)
    }

    fn resume(&mut self) -> Result<()> {
        let RemoteFile { name, commit, size, .. } = self.file;
        let have = self.length()?;
        if size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        let timeout = settings::download_timeout();
        let response = self.hub.request(Method::GET, commit, name, have, timeout)?;
        let start = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT => have,
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            status => bail!("{} answered HTTP {status}; try again later", self.hub.origin()),
        };
        // The URL of a store is signed, and so is kept out of errors.
        let body = response.bytes_stream().map_err(|error| error.without_url().into());
        self.write(start, Box::new(Box::pin(body)))
    }

    fn write(&mut self, start: u64, mut body: HFByteStream) -> Result<()> {
        let broken = |cause: String| Transient { cause, retry_after: None };
        let timeout = settings::download_timeout();
        self.draft.set_len(start)?;
        self.draft.seek(SeekFrom::Start(start))?;
        self.bar.set_position(start);
        while let Some(bytes) = self.hub.wait(timeout, body.next())? {
            let bytes = bytes.map_err(|e| broken(Error::new(e).root_cause().to_string()))?;
            self.draft.write_all(&bytes).context("cannot write to the model cache")?;
            self.bar.inc(bytes.len() as u64);
            if self.file.size.is_some_and(|size| self.bar.position() > size) {
                break;
            }
        }
        ensure!(
            self.bar.position() >= self.file.size.unwrap_or(0),
            broken("the answer ended early".into())
        );
        Ok(())
    }

    fn length(&self) -> Result<u64> {
        Ok(self.draft.metadata()?.len())
    }
}
