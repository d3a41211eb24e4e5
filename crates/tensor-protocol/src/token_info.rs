//! What an admin is told of a token.

use serde::{Deserialize, Serialize};

/// What a token may do. It is not the token itself, which no server keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TokenInfo {
    /// The name by which the status and the log know it.
    pub name: String,
    /// Whether it sees every session, and can manage tokens and sessions.
    pub admin: bool,
    /// The indices of the devices that it is good for; none for all.
    pub devices: Option<Vec<usize>>,
}

impl TokenInfo {
    /// The most characters of a name that an admin gives a token.
    #[doc(hidden)]
    pub const NAME_LEN: usize = 64;

    /// A token for every device, which is no admin's.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

impl From<&str> for TokenInfo {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}
