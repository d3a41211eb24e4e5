//! Takes links, and decides from the handshake what becomes of each.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tensor_comm::{Link, Listener, Opening};
use tensor_router::platform;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::registry::Registry;
use super::session;
use crate::protocol::{HELLO_LIMIT, Hello, Purpose, Refusal, Verdict};

/// How long a peer has for its handshake, and for taking an answer that ends the link.
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// How many links may be short of a session at once. More wait in the system's own queue.
const HANDSHAKES: usize = 512;

/// Takes links for ever.
pub async fn links(listeners: Vec<Box<dyn Listener>>, registry: &Arc<Registry>) {
    let turns = Arc::new(Semaphore::new(HANDSHAKES));
    let listen = async |mut listener: Box<dyn Listener>| {
        while let Ok(turn) = turns.clone().acquire_owned().await {
            match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(opening) => drop(platform::spawn(greet(opening, registry.clone(), turn))),
                Err(cause) => {
                    // Most often there are no file descriptors left, which passes as links close.
                    tracing::warn!(%cause, "cannot take a link");
                    platform::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    join_all(listeners.into_iter().map(listen)).await;
}

async fn greet(opening: Opening, registry: Arc<Registry>, turn: OwnedSemaphorePermit) {
    let hear = async {
        let mut link = opening.await.map_err(|e| e.to_string())?;
        let frame = link.receive(HELLO_LIMIT).await.map_err(|e| e.to_string())?;
        Ok((link, Hello::decode(&frame)))
    };
    let heard = platform::within(HANDSHAKE_TIME, hear)
        .await
        .unwrap_or_else(|| Err("it took too long".to_owned()));
    let (link, hello) = match heard {
        Ok(heard) => heard,
        Err(cause) => {
            return tracing::debug!(cause = tensor_ir::printable(&cause), "a handshake failed");
        }
    };
    match hello {
        Err(refusal) => refuse(link, refusal).await,
        Ok((_, Hello { purpose: Purpose::Status, .. })) => {
            let json = serde_json::to_string(&registry.status()).unwrap_or_default();
            answer(link, Verdict::Status { json }).await;
        }
        Ok((version, Hello { purpose: Purpose::Session { device, window }, .. })) => {
            match registry.admit(device, link.peer.clone()) {
                Ok(seat) => {
                    drop(turn);
                    session::serve(link, seat, version, window).await;
                }
                Err(refusal) => refuse(link, refusal).await,
            }
        }
    }
}

async fn refuse(link: Link, refusal: Refusal) {
    tracing::info!(peer = %link.peer, ?refusal, "refused");
    answer(link, Verdict::Refused { refusal }).await;
}

/// Sends a verdict that ends the link.
async fn answer(mut link: Link, verdict: Verdict) {
    let last_words = async {
        link.send(verdict.encode()).await?;
        link.close().await?;
        link.receive(0).await
    };
    platform::within(HANDSHAKE_TIME, last_words).await;
}
