//! The web pages that may connect. A browser names the page's origin; other programs name none.

use std::sync::Arc;

use tokio_tungstenite::tungstenite::handshake::server::{
    Callback, ErrorResponse, Request, Response,
};

/// How many characters of a refused origin are kept.
const SHOWN: usize = 200;

/// The web origins whose pages may connect.
#[derive(Clone, Debug)]
pub struct Origins(Arc<[String]>);

impl Origins {
    /// Each is a scheme and a host, with any port.
    pub fn new(allowed: &[String]) -> Self {
        Self(allowed.iter().map(|origin| as_browsers_write(origin)).collect())
    }

    /// Whether `origin`, as a browser's header names it, is one of them.
    pub fn allows(&self, origin: &str) -> bool {
        self.0.contains(&origin.to_ascii_lowercase())
    }

    /// The check of one upgrade request. An origin that it refuses is left in `refused`.
    pub(super) fn check(self, refused: &mut Option<String>) -> impl Callback + Unpin {
        #[allow(clippy::result_large_err, reason = "the handshake library chooses the type")]
        move |request: &Request, response: Response| {
            let named = request.headers().get_all(http::header::ORIGIN).iter();
            let mut named = named.map(|origin| String::from_utf8_lossy(origin.as_bytes()));
            let Some(origin) = named.find(|it| !self.allows(it)) else {
                return Ok(response);
            };
            *refused = Some(origin.chars().take(SHOWN).collect());
            let mut refusal =
                ErrorResponse::new(Some("This server does not allow the page's origin.\n".into()));
            *refusal.status_mut() = http::StatusCode::FORBIDDEN;
            Err(refusal)
        }
    }
}

/// In lower case, with no slash at its end, and without its scheme's own port.
fn as_browsers_write(origin: &str) -> String {
    let origin = origin.trim().trim_end_matches('/').to_ascii_lowercase();
    let own_port = if origin.starts_with("https:") { ":443" } else { ":80" };
    origin.strip_suffix(own_port).unwrap_or(&origin).into()
}
