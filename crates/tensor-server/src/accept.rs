//! Takes links, and decides from the handshake what becomes of each.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tensor_comm::{Link, LinkError, Listener, Opening, Peer};
use tensor_protocol::{HELLO_LIMIT, HandshakeReply, Hello, Purpose, Refusal, SessionLimits, lost};
use tokio::sync::mpsc;

use crate::entry::{Entry, NewLink, SessionGuard};
use crate::errors::ErrorLog;
use crate::pending_connections::{PendingConnections, PendingSlot, Stage};
use crate::registry::Registry;
use crate::{AccessRequest, admin, links};

/// How long a peer has for its handshake, and for taking an answer that ends the link.
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);

/// What becomes of a link that is let in.
enum Admitted {
    Report(String),
    Session {
        guard: SessionGuard,
        new_links: mpsc::Receiver<NewLink>,
        limits: SessionLimits,
        window: u64,
    },
    Resume {
        entry: Arc<Entry>,
        attempt: u64,
        received: u64,
    },
    Transfers(SessionGuard),
}

/// Takes links for ever.
pub async fn links(listeners: Vec<Box<dyn Listener>>, registry: &Arc<Registry>) {
    let pending = PendingConnections::new(registry.settings.limits.max_handshakes);
    let listen = async |mut listener: Box<dyn Listener>| {
        loop {
            match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(opening) => {
                    let slot = pending.enter().await;
                    let registry = registry.clone();
                    drop(tensor_platform::spawn(async move {
                        slot.unless_evicted(handshake(opening, registry, &slot)).await;
                    }));
                }
                Err(cause) => {
                    tracing::warn!(%cause, "cannot take a link");
                    pending.shed().await;
                }
            }
        }
    };
    join_all(listeners.into_iter().map(listen)).await;
}

async fn handshake(opening: Opening, registry: Arc<Registry>, slot: &PendingSlot) {
    let receive_hello = async {
        let mut link = opening.await.map_err(|error| {
            if let LinkError::Origin(_) = error {
                tracing::info!(cause = %error, "refused");
                registry.errors.add(&error);
            }
            error.to_string()
        })?;
        slot.reach(Stage::Opened);
        let frame = link.receive(HELLO_LIMIT).await.map_err(|e| e.to_string())?;
        slot.reach(Stage::Requested);
        Ok((link, Hello::decode(&frame)))
    };
    let received = tensor_platform::within(HANDSHAKE_TIME, receive_hello)
        .await
        .unwrap_or_else(|| Err("it took too long".to_owned()));
    let (mut link, hello) = match received {
        Ok(received) => received,
        Err(cause) => {
            return tracing::debug!(cause = tensor_ir::printable(&cause), "a handshake failed");
        }
    };
    let peer = link.peer.clone();
    // Answers the client, and lists the `cause` for the operator.
    let refuse = async |link, refusal, errors: &ErrorLog, cause: String| {
        tracing::info!(%peer, cause = tensor_ir::printable(&cause), "refused");
        errors.add(format_args!("{} was refused: {cause}", machine_of(&peer)));
        answer(link, HandshakeReply::Refused { refusal }).await;
    };
    let hello = match hello {
        Ok(hello) => hello,
        Err(cause) => return refuse(link, cause.into(), &registry.errors, cause.to_string()).await,
    };
    let admitted = match admit(&registry, &peer, hello.clone(), slot).await {
        Ok(Admitted::Report(json)) => return answer(link, HandshakeReply::Report { json }).await,
        Ok(admitted) => admitted,
        Err(refusal) => {
            let (errors, cause) = explain(&registry, &peer, hello, &refusal);
            return refuse(link, refusal, &errors, cause).await;
        }
    };
    slot.release();
    link.source.trust();
    match admitted {
        Admitted::Report(_) => {}
        Admitted::Session { guard, new_links, limits, window } => {
            links::serve_session(link, new_links, guard, limits, window).await
        }
        // If the session has ended meanwhile, the client's next attempt learns why.
        Admitted::Resume { entry, attempt, received } => {
            drop(
                entry
                    .session
                    .as_ref()
                    .map(|it| it.new_links.try_send(NewLink { link, attempt, received })),
            );
        }
        Admitted::Transfers(guard) => links::serve_transfers(link, guard).await,
    }
}

async fn admit(
    registry: &Arc<Registry>,
    peer: &Peer,
    hello: Hello,
    slot: &PendingSlot,
) -> Result<Admitted, Refusal> {
    let (authorizer, failed) =
        (registry.settings.authorizer.as_ref(), |cause| Refusal::Failed { cause });
    let authorize = |device_index| {
        let request = AccessRequest {
            peer: peer.clone(),
            credential: hello.credential.clone(),
            device_index,
        };
        registry.authorize(&request).ok_or(Refusal::Unauthorized)
    };
    match hello.purpose {
        Purpose::Status => {
            let status = registry.status(Some(&authorize(None)?));
            Ok(Admitted::Report(serde_json::to_string(&status).unwrap_or_default()))
        }
        Purpose::Admin { command } => {
            let (grant, registry) = (authorize(None)?, registry.clone());
            if grant.admin {
                // The report may be the only copy of a new token.
                slot.release();
            }
            let done =
                tokio::task::spawn_blocking(move || admin::run(&registry, &grant, command)).await;
            let report =
                done.map_err(|e| Refusal::Other { reason: e.to_string() })?.map_err(failed)?;
            Ok(Admitted::Report(report.to_string()))
        }
        Purpose::Session { device, window, grace, label } => {
            let device = usize::try_from(device).unwrap_or(usize::MAX);
            let (guard, new_links) = registry
                .admit_session(device, &label, authorize(Some(device))?, peer.clone())
                .await?;
            // A token that was revoked just now has not seen this session.
            if authorizer.is_some_and(|it| it.tokens().is_some()) {
                authorize(Some(device))?;
            }
            let (session, token) = (guard.entry.id, &guard.entry.grant.name);
            let label = guard.entry.session.as_ref().map(|it| &it.label);
            tracing::info!(session, %peer, device, token, label, "session opened");
            Ok(Admitted::Session {
                guard,
                new_links,
                limits: registry.settings.limits.for_session(grace),
                window,
            })
        }
        Purpose::Resume { key, attempt, received } => {
            let entry = registry.find(key).map_err(failed)?;
            match authorize(entry.session.as_ref().map(|it| it.device)) {
                Ok(grant) if grant.user == entry.grant.user => {
                    Ok(Admitted::Resume { entry, attempt, received })
                }
                _ => Err(failed(lost("the server does not let this credential resume it"))),
            }
        }
        Purpose::Transfers { server, .. } if server != registry.id => {
            Err(Refusal::Other { reason: "another server is at this address".into() })
        }
        Purpose::Transfers { transfer_token, .. } => {
            let exporter = registry
                .exports
                .exporter(transfer_token)
                .await
                .map_err(|_| Refusal::Unauthorized)?;
            registry.admit_server(peer.clone(), exporter).map(Admitted::Transfers)
        }
    }
}

/// The cause of a refusal, and the log that it belongs in: its token's, if that is a good one.
fn explain(
    registry: &Registry,
    peer: &Peer,
    hello: Hello,
    refusal: &Refusal,
) -> (ErrorLog, String) {
    let request =
        AccessRequest { peer: peer.clone(), credential: hello.credential, device_index: None };
    if let Purpose::Session { device, label, .. } = &hello.purpose
        && let Some(grant) = registry.authorize(&request)
    {
        let cause = match refusal {
            Refusal::Unauthorized => format!("its token may not use device {device}"),
            other => other.to_string(),
        };
        return (registry.errors.of(&grant, None, label), cause);
    }
    (registry.errors.clone(), refusal.to_string())
}

/// A peer without its port, which is another for each link.
fn machine_of(peer: &Peer) -> String {
    match peer {
        Peer::Socket(address) => address.ip().to_string(),
        other => other.to_string(),
    }
}

/// Sends a reply that ends the link.
async fn answer(mut link: Link, reply: HandshakeReply) {
    let closing = async {
        link.send(reply.encode()).await?;
        link.close().await?;
        link.receive(0).await
    };
    tensor_platform::within(HANDSHAKE_TIME, closing).await;
}
