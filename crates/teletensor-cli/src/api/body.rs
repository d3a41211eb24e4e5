//! Reads a request's body within its limits, and parses it away from the thread that streams answers.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::error::{ApiError, Result};
use super::fields::Fields;

const MAX_BYTES: usize = 8 << 20;
/// For all bodies that are not parsed yet.
const BUDGET_BYTES: usize = 256 << 20;
const READ_TIME: Duration = Duration::from_secs(60);
/// Larger bodies are parsed one at a time, and smaller ones do not wait for them.
const SMALL_BYTES: usize = 64 << 10;
const SMALL_AT_ONCE: usize = 2;

pub struct Bodies {
    budget: Arc<Semaphore>,
    small_turns: Arc<Semaphore>,
    large_turns: Arc<Semaphore>,
}

impl Default for Bodies {
    fn default() -> Self {
        let [budget, small_turns, large_turns] =
            [BUDGET_BYTES, SMALL_AT_ONCE, 1].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { budget, small_turns, large_turns }
    }
}

impl Bodies {
    /// Reads `body`, and gives its fields and its bytes to `prepare`, which may block.
    pub async fn parse<T: Send + 'static>(
        &self,
        body: Body,
        prepare: impl FnOnce(Fields, &[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let late = |_| {
            let message = format!("the request's body has not come within {READ_TIME:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        };
        let (bytes, share) =
            tokio::time::timeout(READ_TIME, self.read(body)).await.map_err(late)??;
        let turns = if bytes.len() <= SMALL_BYTES { &self.small_turns } else { &self.large_turns };
        let turn = turns.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let (sender, prepared) = oneshot::channel();
        // A tokenizer caches 10,000 words for each thread that it has run on, so this one is not kept.
        let thread = std::thread::Builder::new().spawn(move || {
            // The work goes on if the client leaves, so it holds these itself.
            let _held = (share, turn);
            let _ = sender.send(Fields::parse(&bytes).and_then(|fields| prepare(fields, &bytes)));
        });
        thread.map_err(ApiError::busy)?;
        prepared.await.map_err(|_| ApiError::internal("preparing the request has failed"))?
    }

    async fn read(&self, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let take = |bytes: usize| {
            let share = self.budget.clone().try_acquire_many_owned(bytes as u32);
            share.map_err(|_| ApiError::busy("too many large requests are being read"))
        };
        check_size(body.size_hint().lower())?;
        let mut bytes = Vec::new();
        let mut share = take(0)?;
        let mut pieces = body.into_data_stream();
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|cause| {
                let message = format!("the request's body is cut short or malformed: {cause}");
                ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", message)
            })?;
            check_size((bytes.len() + piece.len()) as u64)?;
            share.merge(take(piece.len())?);
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes, share))
    }
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_BYTES as u64 {
        return Ok(());
    }
    let message = format!("the request's body is larger than {} MiB; send less", MAX_BYTES >> 20);
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

/// Runs `work` on a thread that may block. A panic there fails only its request.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}
