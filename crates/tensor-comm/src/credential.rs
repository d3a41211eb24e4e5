//! The secret that a client shows a server.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The secret that a client shows a server. It never appears in `Debug` output or a log.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credential(Vec<u8>);

impl Credential {
    /// The most bytes that a credential has.
    pub const MAX_LEN: usize = 2048;

    /// The token in the file `path`. If there is no such file, a new random one is written there,
    /// readable by its owner alone.
    #[cfg(not(target_family = "wasm"))]
    pub fn load_or_create(path: impl AsRef<std::path::Path>) -> tensor_platform::Result<Self> {
        let path = path.as_ref();
        let fresh = || Ok(format!("# teletensor tokens, format 1\n{}\n", Self::random_text()?));
        let text = tensor_platform::secret_file::load_or_create(path, fresh)?;
        match &crate::token_file::lines(path, &text)?[..] {
            [line] if line.words.len() == 1 => line.token(line.words[0]),
            _ => Err(tensor_platform::files::file_error(
                path,
                "it holds more than one token; delete it to get a new one",
            )),
        }
    }

    /// A token that nobody can guess.
    #[doc(hidden)]
    pub fn random_text() -> tensor_platform::Result<String> {
        Ok(data_encoding::HEXLOWER.encode(&tensor_platform::random_bytes::<20>()?))
    }

    /// The secret itself.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Credential {
    fn from(secret: Vec<u8>) -> Self {
        Self(secret)
    }
}

impl From<String> for Credential {
    fn from(secret: String) -> Self {
        Self(secret.into())
    }
}

impl From<&str> for Credential {
    fn from(secret: &str) -> Self {
        Self(secret.into())
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential(hidden)")
    }
}
