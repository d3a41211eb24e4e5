//! Staggered attempts at one thing.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

/// The first attempt to succeed, or else every error. Each starts `delay` after the one before it,
/// or as soon as one fails.
pub async fn first_success<T, E>(
    attempts: Vec<impl Future<Output = Result<T, E>>>,
    delay: Duration,
) -> Result<T, Vec<E>> {
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut errors = Vec::new();
    loop {
        running.extend(waiting.next());
        match tokio::time::timeout(delay, running.next()).await {
            Ok(Some(Ok(success))) => return Ok(success),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) => return Err(errors),
            Err(_elapsed) => {}
        }
    }
}
