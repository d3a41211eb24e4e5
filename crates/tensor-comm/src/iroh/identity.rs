//! The key by which an Iroh server is known.

use std::fmt;
use std::path::Path;

use data_encoding::HEXLOWER_PERMISSIVE;
use iroh::{EndpointId, SecretKey};
use tensor_platform::Result;
use tensor_platform::files::file_error;
use tensor_platform::secret_file::load_or_create;

/// The first word of a key file. The format's version and the key follow.
const FORMAT: &str = "teletensor-iroh-key";

/// The secret key by which an Iroh server is known. Keeping it keeps the server's ticket valid.
#[derive(Clone)]
pub struct IrohIdentity(SecretKey);

impl IrohIdentity {
    /// A new key, which lasts as long as this value.
    pub fn generate() -> Self {
        Self(SecretKey::generate())
    }

    /// The key in the file `path`. If there is no such file, a new key is written there, at once
    /// and readable by its owner alone. A damaged file is an error, and is left as it is.
    pub fn load_or_create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = load_or_create(path, || {
            Ok(format!(
                "{FORMAT} 1 {}\n",
                HEXLOWER_PERMISSIVE.encode(&tensor_platform::random_bytes::<32>()?)
            ))
        })?;
        let damaged = |what: &str| {
            file_error(
                path,
                format_args!("{what}; restore it, or delete it to get a new key and ticket"),
            )
        };
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [FORMAT, "1", hex] => {
                let key = HEXLOWER_PERMISSIVE
                    .decode(hex.as_bytes())
                    .ok()
                    .and_then(|bytes| bytes.try_into().ok());
                key.map(|key| Self(SecretKey::from_bytes(&key)))
                    .ok_or_else(|| damaged("its key is not 64 hexadecimal digits"))
            }
            [FORMAT, version, _, ..] if version.parse().is_ok_and(|version: u32| version > 1) => {
                Err(file_error(
                    path,
                    format_args!("its format, version {version}, needs a newer release"),
                ))
            }
            _ => Err(damaged(&format!("it is not one line of `{FORMAT} 1 KEY`"))),
        }
    }

    /// The public id that goes with the key.
    pub fn id(&self) -> EndpointId {
        self.0.public()
    }

    /// The key, for an endpoint of the application's own.
    pub fn secret_key(&self) -> SecretKey {
        self.0.clone()
    }
}

impl fmt::Debug for IrohIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IrohIdentity({})", self.id())
    }
}
