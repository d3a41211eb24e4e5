//! The certificate behind `wss://` and `https://`.

use std::path::Path;

use tensor_comm::websocket::Certificate;
use tensor_ir::{Error, ErrorKind, Result};
use tensor_platform::files::{file_error, read_text};
use tensor_platform::secret_file::load_or_create;

/// A server's TLS certificate, with its private key.
#[derive(Clone, Debug)]
pub struct TlsCertificate {
    pub(crate) certificate: Certificate,
}

impl TlsCertificate {
    /// Reads a certificate chain and its key from PEM files, which may be one file.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self> {
        let (chain, key) = (chain.as_ref(), key.as_ref());
        let certificate = Certificate::from_pem(&read_text(chain)?, &read_text(key)?);
        let wrong =
            |cause| file_error(chain, format_args!("with the key {}: {cause}", key.display()));
        Ok(Self { certificate: certificate.map_err(wrong)? })
    }

    /// The self-signed certificate and key in the file `path`. If there is no such file, new ones
    /// are written there, readable by their owner alone. A damaged file is left as it is.
    pub fn load_or_create(path: impl AsRef<Path>) -> Result<Self> {
        let make = || {
            let made = rcgen::generate_simple_self_signed(["teletensor".to_owned()]);
            let made = made.map_err(|e| {
                Error::new(ErrorKind::Internal, format!("cannot make a certificate: {e}"))
            })?;
            Ok(format!(
                "# teletensor certificate, format 1\n{}{}",
                made.cert.pem(),
                made.signing_key.serialize_pem()
            ))
        };
        let text = load_or_create(path.as_ref(), make)?;
        let damaged = |cause| {
            file_error(
                path.as_ref(),
                format_args!("{cause}; restore it, or delete it to get a new pin"),
            )
        };
        Ok(Self { certificate: Certificate::from_pem(&text, &text).map_err(damaged)? })
    }

    /// The self-signed certificate in this user's home folder.
    #[doc(hidden)]
    pub fn in_home() -> Result<Self> {
        let path = tensor_platform::home::file("tls.pem")?;
        Self::load_or_create(&path).map_err(|cause| {
            if path.exists() {
                return cause;
            }
            let remedy = "TLS keeps its certificate there, so set TELETENSOR_HOME to a folder that can be written";
            Error::new(ErrorKind::Io, format!("{cause}; {remedy}"))
        })
    }

    /// The certificate's SHA-256, by which a device string pins it.
    pub fn pin(&self) -> &str {
        self.certificate.pin()
    }
}
