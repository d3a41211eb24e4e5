//! Tries a request again after a failure that may pass.

use std::time::Duration;

use anyhow::Result;
use indicatif::HumanDuration;

use super::progress;

const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A failure that may pass: a broken link, a rate limit, or a server's error.
#[derive(Debug, thiserror::Error)]
#[error("{cause}; try again later")]
pub struct Transient {
    pub cause: String,
    /// How long the server has asked to be left alone.
    pub retry_after: Option<Duration>,
}

/// Calls `request` until it succeeds, fails for good, or has used up its retries.
pub fn with_backoff<T>(mut request: impl FnMut() -> Result<T>) -> Result<T> {
    for retry in 0..RETRIES {
        let error = match request() {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let Some(Transient { cause, retry_after }) = error.downcast_ref() else {
            return Err(error);
        };
        let pause = retry_after.unwrap_or_default().max(FIRST_PAUSE * (1 << retry));
        if pause > LONGEST_PAUSE {
            return Err(error);
        } else if pause > Duration::from_secs(5) {
            progress::note(format_args!("{cause}; waiting {}", HumanDuration(pause)));
        }
        std::thread::sleep(pause);
    }
    request()
}
