//! Accepts connections, and bounds how many there are and how long each may be silent.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use teletensor::TlsCertificate;
use tensor_server::port::{self, PendingConnections, PendingSlot, Stage};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tower_service::Service;

use super::write_timeout::WriteTimeout;

/// How many connections have not shown the key yet. For one more, a silent one is evicted.
const PENDING: usize = 512;
/// How many have shown it.
pub const ADMITTED: usize = 2048;
/// For a TLS handshake, and for the rest of a refused request.
const SHORT_WAIT: Duration = Duration::from_secs(5);
/// For a request's head, also between requests, and for a client to read on.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// The most bytes of a request's head, and of what waits to be written.
const BUFFER_LIMIT: usize = 64 << 10;

/// The connection that a request has come on.
pub struct Connection {
    pub peer: SocketAddr,
    slot: PendingSlot,
    places: Arc<Semaphore>,
    place: OnceLock<OwnedSemaphorePermit>,
}

impl Connection {
    /// Keeps it from being evicted, now that it has shown the key. False if too many have.
    pub fn admit(&self) -> bool {
        if self.place.get().is_none()
            && let Ok(place) = self.places.clone().try_acquire_owned()
        {
            self.place.get_or_init(|| place);
            self.slot.release();
        }
        self.place.get().is_some()
    }
}

/// Serves `router` for ever. Once `stopping` is true, each connection ends after its request.
pub async fn accept(
    listener: TcpListener,
    certificate: Option<TlsCertificate>,
    router: Router,
    stopping: watch::Receiver<bool>,
) {
    let pending = PendingConnections::new(PENDING);
    let places = Arc::new(Semaphore::new(ADMITTED));
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            pending.shed().await;
            continue;
        };
        let slot = pending.enter().await;
        let connection =
            Arc::new(Connection { peer, slot, places: places.clone(), place: OnceLock::new() });
        let serving = serve(
            socket,
            certificate.clone(),
            connection.clone(),
            router.clone(),
            stopping.clone(),
        );
        tokio::spawn(async move { connection.slot.unless_evicted(serving).await });
    }
}

async fn serve(
    socket: TcpStream,
    certificate: Option<TlsCertificate>,
    connection: Arc<Connection>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) -> Option<()> {
    // Each token is sent as it comes.
    let _ = socket.set_nodelay(true);
    let socket = timeout(SHORT_WAIT, port::accept(socket, certificate)).await.ok()??;
    connection.slot.reach(Stage::Opened);
    let mut socket = WriteTimeout::new(socket, LONG_WAIT);
    let service = hyper::service::service_fn(move |mut request: hyper::Request<Incoming>| {
        connection.slot.reach(Stage::Requested);
        request.extensions_mut().insert(connection.clone());
        router.clone().call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(LONG_WAIT).max_buf_size(BUFFER_LIMIT);
    {
        // A client that leaves ends this, which drops its request and so cancels it.
        let mut serving = pin!(builder.serve_connection(TokioIo::new(&mut socket), service));
        tokio::select! {
            result = serving.as_mut() => result.ok()?,
            _ = stopping.changed() => {
                serving.as_mut().graceful_shutdown();
                return serving.await.ok();
            }
        }
    }
    drop(stopping);
    // Closing with a refused request's body unread would reset the connection, and lose the answer.
    let _ = socket.shutdown().await;
    timeout(SHORT_WAIT, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok().map(drop)
}
