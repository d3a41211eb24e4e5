//! TLS under a WebSocket: a server's certificate, and a client's trust in it.

use std::fmt;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, InvalidMessage, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, client, server};

use super::WebSocketUrl;
use crate::LinkError;
use crate::tcp::Duplex;
use crate::tcp::tls::{cause_of, provider, start, trusting, trusting_the_system};

fn failed(cause: impl fmt::Display) -> LinkError {
    LinkError::Tls(cause.to_string())
}

fn fingerprint(certificate: &[u8]) -> ring::digest::Digest {
    ring::digest::digest(&ring::digest::SHA256, certificate)
}

/// A server's certificate chain with its private key.
#[derive(Clone)]
pub struct Certificate {
    config: Arc<ServerConfig>,
    pin: String,
}

impl Certificate {
    /// Reads both from PEM text. The error says which is wrong.
    pub fn from_pem(chain: &str, key: &str) -> Result<Self, String> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect();
        let chain = chain.map_err(|_| "the certificate's PEM text is damaged")?;
        let pin = data_encoding::HEXLOWER.encode(
            fingerprint(chain.first().ok_or("there is no certificate in PEM form")?).as_ref(),
        );
        // The parser's own message would quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| "there is no unencrypted private key in PEM form")?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|e| format!("the key and the certificate do not work together: {e}"))?;
        Ok(Self { config: Arc::new(config), pin })
    }

    /// The certificate's SHA-256 in hexadecimal, as a URL's `pin` takes it.
    pub fn pin(&self) -> &str {
        &self.pin
    }

    /// The server's side of a TLS handshake on `socket`.
    pub async fn accept(
        self,
        socket: TcpStream,
    ) -> Result<server::TlsStream<TcpStream>, LinkError> {
        TlsAcceptor::from(self.config).accept(socket).await.map_err(failed)
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Certificate").field(&self.pin).finish()
    }
}

/// Starts TLS, trusting the URL's pin if it has one, and the system's roots if not.
pub async fn connect<S: Duplex>(
    stream: S,
    url: &WebSocketUrl,
) -> Result<client::TlsStream<S>, LinkError> {
    let algorithms = provider().signature_verification_algorithms;
    let config = match url.pin {
        Some(pin) => trusting(Pinned { pin, algorithms }),
        None => trusting_the_system(),
    };
    start(stream, &url.host, config.map_err(failed)?).await.map_err(|e| match cause_of(&e) {
        // The answer is no TLS record, as an HTTP error is not.
        Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => {
            failed("what answers there does not speak TLS, and its string starts with ws://")
        }
        _ => failed(e),
    })
}

/// Trusts one certificate, whatever its names and dates. The server still has to hold its key.
#[derive(Debug)]
struct Pinned {
    pin: [u8; 32],
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match fingerprint(certificate).as_ref() == self.pin {
            true => Ok(ServerCertVerified::assertion()),
            false => {
                Err(rustls::Error::General("the server's certificate is not the pinned one".into()))
            }
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
