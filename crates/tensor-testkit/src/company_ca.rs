//! A certificate authority that no system trusts, as a company's own is.

use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tempfile::{NamedTempFile, TempPath};

/// A root certificate, and a server's certificate that it has signed.
#[derive(Debug)]
pub struct CompanyCa {
    root: TempPath,
    pub(crate) server: ServerConfig,
}

impl CompanyCa {
    /// Makes both. The server's is for `host`.
    pub fn new(host: &str) -> anyhow::Result<Self> {
        let mut settings = CertificateParams::default();
        settings.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        settings.distinguished_name.push(DnType::OrganizationName, "company");
        let issuer = CertifiedIssuer::self_signed(settings, KeyPair::generate()?)?;
        let root = NamedTempFile::new()?.into_temp_path();
        std::fs::write(&root, issuer.pem())?;

        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new([host.to_owned()])?.signed_by(&key, &issuer)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        #[allow(deprecated, reason = "ring is what the library uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key.into())?;
        Ok(Self { root, server })
    }

    /// The root's PEM file, for `SSL_CERT_FILE`.
    pub fn root(&self) -> &Path {
        &self.root
    }
}
