//! Who gets in: the key, and the web origins.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use teletensor::{Credential, TokenAuthorizer};
use tensor_comm::websocket::Origins;
use tensor_platform::printable;

use super::connections::{ADMITTED, Connection};
use super::error::{ApiError, Result};
use super::routes::Endpoint;

pub struct Guard {
    key: TokenAuthorizer,
    origins: Origins,
}

impl Guard {
    pub fn new(key: Credential, origins: &[String]) -> Self {
        Self { key: TokenAuthorizer::new(key), origins: Origins::new(origins) }
    }

    /// The request's origin, if it is a browser's.
    fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        for origin in headers.get_all(header::ORIGIN) {
            if !origin.to_str().is_ok_and(|origin| self.origins.allows(origin)) {
                let message = "the page's origin is not allowed; name it with --allow-origin";
                return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
            }
        }
        Ok(headers.get(header::ORIGIN).cloned())
    }

    fn check_key(&self, headers: &HeaderMap, connection: &Connection) -> Result<()> {
        let given = headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        let message = match given.and_then(|it| it.split_once(' ')) {
            Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => {
                if !self.key.knows(&key.trim().into()) {
                    "the API key is wrong; give TELETENSOR_API_KEY, or the key that was printed"
                } else if connection.admit() {
                    return Ok(());
                } else {
                    return Err(ApiError::busy(format_args!("{ADMITTED} connections are open")));
                }
            }
            _ => "there is no API key; give it in the header `Authorization: Bearer KEY`",
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}

/// Every request passes through here, and is counted and logged.
pub async fn check(
    State(endpoint): State<Arc<Endpoint>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    // The query is left out, since a client may have put its key there.
    let what = format!("{} {:.100}", request.method(), request.uri().path());
    let is_health_check = request.uri().path() == "/healthz";
    let origin = endpoint.guard.check_origin(request.headers());
    let mut response = match origin {
        Err(refusal) => refusal.into_response(),
        Ok(Some(origin)) if request.method() == Method::OPTIONS => {
            for_origin(preflight(request.headers()), Some(origin))
        }
        Ok(origin) if is_health_check => for_origin(next.run(request).await, origin),
        Ok(origin) => match endpoint.guard.check_key(request.headers(), &connection) {
            Ok(()) => for_origin(next.run(request).await, origin),
            Err(refusal) => for_origin(refusal.into_response(), origin),
        },
    };
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    let status = response.status().as_u16();
    endpoint.responses.count(status);
    let peer = connection.peer;
    if status < 400 || is_health_check {
        tracing::debug!(%peer, status, request = printable(&what), "took a request");
    } else {
        tracing::info!(%peer, status, request = printable(&what), "refused a request");
    }
    response
}

/// The answer to a browser that asks whether its page may send a request. It has no key yet.
fn preflight(request: &HeaderMap) -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let mut response = (StatusCode::NO_CONTENT, allowed).into_response();
    if let Some(names) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

/// Lets a page of `origin` read the response.
fn for_origin(mut response: Response, origin: Option<HeaderValue>) -> Response {
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
        headers.insert(header::VARY, header::ORIGIN.into());
    }
    response
}
