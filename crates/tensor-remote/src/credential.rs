//! The secret that a client shows a server.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The secret that a client shows a server. It never appears in `Debug` output or a log.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credential(Vec<u8>);

impl Credential {
    /// The most bytes that a credential has.
    pub const MAX_LEN: usize = 2048;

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
