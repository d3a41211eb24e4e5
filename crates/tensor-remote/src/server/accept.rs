//! Takes links, and decides from the handshake what becomes of each.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tensor_comm::{Link, Listener, Opening, Peer};
use tensor_router::platform;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::registry::{Registry, Seat};
use super::{AccessRequest, Grant, session};
use crate::Credential;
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
    let (mut link, hello) = match heard {
        Ok(heard) => heard,
        Err(cause) => {
            return tracing::debug!(cause = tensor_ir::printable(&cause), "a handshake failed");
        }
    };
    let peer = link.peer.clone();
    let admitted = async {
        let (version, Hello { credential, purpose, .. }) = hello?;
        admit(&registry, &peer, credential, &purpose).await.map(|seat| (version, purpose, seat))
    };
    match admitted.await {
        Err(refusal) => {
            tracing::info!(%peer, ?refusal, "refused");
            answer(link, Verdict::Refused { refusal }).await;
        }
        Ok((_, _, None)) => {
            let json = serde_json::to_string(&registry.status()).unwrap_or_default();
            answer(link, Verdict::Status { json }).await;
        }
        Ok((version, purpose, Some(seat))) => {
            drop(turn);
            link.source.trust();
            match purpose {
                Purpose::Session { window, .. } => {
                    session::serve(link, seat, version, window).await
                }
                _ => session::serve_transfers(link, seat, version).await,
            }
        }
    }
}

/// The seat for a link that is let in; a question for the status needs none.
async fn admit(
    registry: &Arc<Registry>,
    peer: &Peer,
    credential: Option<Credential>,
    purpose: &Purpose,
) -> Result<Option<Seat>, Refusal> {
    let device_index = match *purpose {
        Purpose::Session { device, .. } => Some(usize::try_from(device).unwrap_or(usize::MAX)),
        Purpose::Status => None,
        Purpose::Transfers { server, .. } if server != registry.id => {
            return Err(Refusal::Other { reason: "another server is at this address".into() });
        }
        Purpose::Transfers { capability, .. } => {
            registry.exports.for_bearer(capability).await.map_err(|_| Refusal::Unauthorized)?;
            return registry.admit(None, peer.clone()).map(Some);
        }
    };
    let request = AccessRequest { peer: peer.clone(), credential, device_index };
    let grant = registry
        .settings
        .authorizer
        .as_ref()
        .map_or(Some(Grant::default()), |it| it.authorize(&request));
    let Grant { name } = grant.ok_or(Refusal::Unauthorized)?;
    let Some(device) = device_index else { return Ok(None) };
    let seat = registry.admit(device_index, peer.clone())?;
    tracing::info!(session = seat.entry.id, %peer, device, user = name, "session opened");
    Ok(Some(seat))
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
