//! A client's side of TLS.

use std::io;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Duplex;

/// What to do about a proxy's or a relay's certificate that is not trusted.
pub const ADD_ITS_ROOT: &str =
    "add its root certificate to the system's, or name that in SSL_CERT_FILE";

/// Always named, since rustls has no default in a program that is built with two providers.
#[allow(deprecated, reason = "ring is what Iroh uses, and it builds quickly for every target")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Trusts what `verifier` does.
pub fn trusting(verifier: impl ServerCertVerifier + 'static) -> io::Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    Ok(config
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// Trusts the system's roots.
pub fn trusting_the_system() -> io::Result<ClientConfig> {
    trusting(rustls_platform_verifier::Verifier::new(provider()).map_err(io::Error::other)?)
}

/// Starts TLS with `host` on `stream`.
pub async fn start<S: Duplex>(
    stream: S,
    host: &str,
    config: ClientConfig,
) -> io::Result<TlsStream<S>> {
    let name = host.trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

/// The error of TLS itself, if that and not the stream under it has failed.
pub fn cause_of(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}
