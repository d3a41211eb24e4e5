//! The operator's HTTP port: health, metrics and the live page.

mod metrics;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use data_encoding::BASE64;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tensor_comm::{Credential, Peer};
use tokio::net::{TcpListener, TcpStream};

use crate::pending_connections::{PendingConnections, PendingSlot, Stage};
use crate::registry::Registry;
use crate::{AccessRequest, TlsCertificate, https};

type Response = hyper::Response<Full<Bytes>>;

/// How many connections are served at once, and how long each has for its one request.
const CONNECTIONS: usize = 256;
const TIME: Duration = Duration::from_secs(5);
/// The most bytes of a request's head.
const HEAD_LIMIT: usize = 16 << 10;
const TEXT: &str = "text/plain; charset=utf-8";
/// The page runs its own script, asks only this server, and is shown in no other page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                      connect-src 'self'; img-src data:; form-action 'none'; \
                      frame-ancestors 'none'";

/// Answers requests for ever, over TLS if there is a certificate.
pub async fn serve(listener: TcpListener, tls: Option<TlsCertificate>, registry: &Arc<Registry>) {
    let pending = PendingConnections::new(CONNECTIONS);
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            pending.shed().await;
            continue;
        };
        let slot = pending.enter().await;
        let registry = registry.clone();
        let tls = tls.clone();
        drop(tensor_platform::spawn(async move {
            tensor_platform::within(
                TIME,
                slot.unless_evicted(serve_connection(socket, tls, peer, &registry, &slot)),
            )
            .await;
        }));
    }
}

async fn serve_connection(
    socket: TcpStream,
    tls: Option<TlsCertificate>,
    peer: SocketAddr,
    registry: &Registry,
    slot: &PendingSlot,
) {
    let on_loopback = socket.local_addr().is_ok_and(|it| it.ip().to_canonical().is_loopback());
    let Some(socket) = https::accept(socket, tls).await else { return };
    let service = hyper::service::service_fn(|request| {
        slot.reach(Stage::Requested);
        std::future::ready(Ok::<_, Infallible>(answer(&request, peer, on_loopback, registry)))
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).max_buf_size(HEAD_LIMIT);
    let _ = builder.serve_connection(TokioIo::new(socket), service).await;
}

fn answer(
    request: &Request<Incoming>,
    peer: SocketAddr,
    on_loopback: bool,
    registry: &Registry,
) -> Response {
    let path = request.uri().path();
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "Only GET is served.\n");
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    } else if path == "/healthz" {
        return health(registry);
    }
    // A web site could point a name of its own at this machine, and so read an open server.
    if on_loopback && registry.settings.authorizer.is_none() && !names_an_address(request) {
        let why = "This server has no token, so ask for it as localhost or by its address.\n";
        return respond(StatusCode::FORBIDDEN, TEXT, why);
    }
    // The page itself holds nothing of the server's, and asks its reader for a token.
    let (kind, text) = match path {
        "/" => ("text/html; charset=utf-8", include_str!("http/page.html")),
        "/page.css" => ("text/css; charset=utf-8", include_str!("http/page.css")),
        "/page.js" => ("text/javascript; charset=utf-8", include_str!("http/page.js")),
        "/status.json" | "/metrics" => return report(request, peer, registry),
        _ => return respond(StatusCode::NOT_FOUND, TEXT, "There are /, /metrics and /healthz.\n"),
    };
    respond(StatusCode::OK, kind, text)
}

/// `ok`, or a line for each reason to send the server no new sessions.
fn health(registry: &Registry) -> Response {
    let mut reasons = String::new();
    if registry.is_draining() {
        reasons += "draining\n";
    }
    for (label, backend) in &registry.devices {
        if let Err(cause) = backend.check_health() {
            reasons += &format!("{label}: {cause}\n");
        }
    }
    match reasons.is_empty() {
        true => respond(StatusCode::OK, TEXT, "ok\n"),
        false => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, reasons),
    }
}

/// What the server says of itself to the holder of the request's token.
fn report(request: &Request<Incoming>, peer: SocketAddr, registry: &Registry) -> Response {
    let header = request.headers().get(header::AUTHORIZATION);
    let header = header.and_then(|it| str::from_utf8(it.as_bytes()).ok()).unwrap_or_default();
    let (scheme, value) = header.split_once(' ').unwrap_or((header, ""));
    let credential = credential(scheme, value.trim());
    let has_tried = credential.is_some();
    let access = AccessRequest { peer: Peer::Socket(peer), credential, device_index: None };
    let Some(grant) = registry.authorize(&access) else {
        if has_tried {
            tracing::info!(%peer, cause = "its token is wrong", "refused a request over HTTP");
            registry.errors.add(format_args!("{} has sent a wrong token over HTTP", peer.ip()));
        }
        let why = "Give a token: as the password, with any name, or as a bearer token.\n";
        let mut response = respond(StatusCode::UNAUTHORIZED, TEXT, why);
        // A browser answers `Basic` with a box of its own, which would cover the page's form.
        let challenge = HeaderValue::from_static(match scheme.eq_ignore_ascii_case("bearer") {
            true => "Bearer realm=\"Teletensor\"",
            false => "Basic realm=\"Teletensor\", charset=\"UTF-8\"",
        });
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        return response;
    };
    let status = registry.status(Some(&grant));
    if request.uri().path() == "/metrics" {
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        return respond(StatusCode::OK, kind, metrics::text(&status));
    }
    let mut json = serde_json::json!(status);
    json["viewer"] = serde_json::json!({ "name": grant.name, "admin": grant.admin });
    respond(StatusCode::OK, "application/json", json.to_string())
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// A bearer token, or the password that a browser has asked its user for.
fn credential(scheme: &str, value: &str) -> Option<Credential> {
    if scheme.eq_ignore_ascii_case("bearer") {
        return (!value.is_empty()).then(|| value.into());
    }
    let pair = BASE64.decode(value.as_bytes()).ok()?;
    let password = pair.splitn(2, |byte| *byte == b':').nth(1)?;
    scheme.eq_ignore_ascii_case("basic").then(|| password.trim_ascii().to_vec().into())
}

fn names_an_address(request: &Request<Incoming>) -> bool {
    request.headers().get(header::HOST).is_none_or(|host| {
        hyper::http::uri::Authority::try_from(host.as_bytes()).is_ok_and(|it| {
            it.host().eq_ignore_ascii_case("localhost")
                || it.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        })
    })
}
