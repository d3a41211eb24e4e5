//! Finds out what keeps an endpoint from its relays. Iroh itself retries without a word.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select;
use iroh::{Endpoint, RelayUrl};

use crate::link::unreachable;
use crate::tcp::{self, race, tls};
use crate::{DialRule, LinkError};

/// How long a connect has before the relays are checked. A direct path is open well within this.
const CHECK_AFTER: Duration = Duration::from_secs(3);

/// Awaits `connecting`, but gives up with the obstacle if that is slow and `relays` are blocked.
pub(super) async fn unless_blocked<T>(
    connecting: impl Future<Output = Result<T, LinkError>>,
    endpoint: &Endpoint,
    relays: &[RelayUrl],
) -> Result<T, LinkError> {
    let blocked = async {
        tokio::time::sleep(CHECK_AFTER).await;
        match relay_obstacle(endpoint, relays).await {
            Some(obstacle) => Err(obstacle),
            None => std::future::pending().await,
        }
    };
    select(pin!(connecting), pin!(blocked)).await.factor_first().0
}

/// The proxy's refusal or the untrusted certificate that is in the way, if none of `relays` can be
/// reached. The endpoint is one that [`bind`](super::bind) has made.
pub async fn relay_obstacle(endpoint: &Endpoint, relays: &[RelayUrl]) -> Option<LinkError> {
    let attempts = relays.iter().map(|url| reach(endpoint, url).boxed()).collect();
    let errors = race::first_success(attempts, Duration::from_millis(100)).await.err()?;
    errors.into_iter().find(|error| matches!(error, LinkError::Blocked { .. }))
}

async fn reach(endpoint: &Endpoint, url: &RelayUrl) -> Result<(), LinkError> {
    let host = url.host_str().unwrap_or_default();
    let port = url.port_or_known_default().unwrap_or_default();
    let secure = url.scheme() == "https";
    let stream = tcp::open(host, port, secure, DialRule::Any).await.map_err(|e| match e {
        LinkError::Blocked { cause, remedy } => {
            LinkError::Blocked { cause: format!("for the relay {url}, {cause}"), remedy }
        }
        other => other,
    })?;
    if !secure {
        return Ok(());
    }
    let secured = tls::start(stream.boxed(), host, endpoint.tls_config().clone()).await;
    secured.map(drop).map_err(|error| match tls::cause_of(&error) {
        Some(rustls::Error::InvalidCertificate(_)) => LinkError::Blocked {
            cause: format!("the relay {url} is not trusted ({error})"),
            remedy: tls::ADD_ITS_ROOT.into(),
        },
        _ => unreachable(error),
    })
}
