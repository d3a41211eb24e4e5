//! The flags that say whether a port speaks TLS, and with which certificate.

use std::path::PathBuf;

use anyhow::Result;
use teletensor::TlsCertificate;

#[derive(clap::Args)]
pub struct TlsFlags {
    /// Speak TLS on loopback too, with a self-signed certificate. Beyond loopback that is the default
    #[arg(long)]
    tls: bool,
    /// Speak no TLS beyond loopback either: tokens and data cross the network in the clear
    #[arg(long, conflicts_with_all = ["tls", "tls_cert", "tls_key"])]
    pub no_tls: bool,
    /// Speak TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl TlsFlags {
    /// The certificate that the flags ask for, or that a port needs if it `is_exposed` to other machines.
    pub fn certificate(&self, is_exposed: bool) -> Result<Option<TlsCertificate>> {
        Ok(match self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            Some((chain, key)) => Some(TlsCertificate::from_pem_files(chain, key)?),
            None if self.tls || (is_exposed && !self.no_tls) => Some(TlsCertificate::in_home()?),
            None => None,
        })
    }
}
