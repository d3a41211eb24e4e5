//! The error of every tensor operation.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a tensor operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of failure an [`Error`] is. The numbers are its wire tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A fault in the library or a backend, or a kind that only a newer peer knows.
    Internal = 0,
    /// A shape, dtype, index, device or argument that does not fit.
    InvalidUse = 1,
    /// Valid, but the device or this build cannot do it.
    Unsupported = 2,
    /// The device's memory or one of its limits is used up.
    OutOfMemory = 3,
    /// A wait passed its timeout. The session goes on.
    TimedOut = 4,
    /// The session is gone, and its tensors with it.
    SessionLost = 5,
    /// The server's operator ended the session.
    EndedByOperator = 6,
    /// A server could not be reached, or refused the connection.
    Connect = 7,
    /// A file or a socket failed, or a file is not in its format.
    Io = 8,
}

impl ErrorKind {
    fn from_tag(tag: u8) -> Self {
        use ErrorKind::*;
        [InvalidUse, Unsupported, OutOfMemory, TimedOut, SessionLost, EndedByOperator, Connect, Io]
            .into_iter()
            .find(|kind| *kind as u8 == tag)
            .unwrap_or(Internal)
    }
}

/// A failure, as a kind and one line that names the cause. Cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// An error of the given kind. Control characters in the message are escaped.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, printable(&message.to_string()))))
    }

    /// An error of kind [`ErrorKind::InvalidUse`].
    #[cold]
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidUse, message)
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The same error, with what was being done put before its message.
    #[cold]
    pub fn context(&self, doing: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{doing}: {self}"))
    }
}

/// Makes text from a user or a peer safe for one line of a terminal or a log: control characters
/// are escaped, and what passes 2,000 bytes is cut.
pub fn printable(text: &str) -> String {
    const LIMIT: usize = 2000;
    let mut line = String::with_capacity(text.len().min(LIMIT));
    for c in text.chars() {
        if line.len() >= LIMIT {
            line.push('…');
            break;
        } else if c.is_control() {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.kind() as u8, &self.0.1).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (tag, message) = <(u8, String)>::deserialize(input)?;
        Ok(Self::new(ErrorKind::from_tag(tag), message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_peer_stays_on_one_line() {
        let bytes = postcard::to_stdvec(&(3u8, "a\nb\x1b[2J")).unwrap();
        let error: Error = postcard::from_bytes(&bytes).unwrap();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(error.to_string(), "a\\nb\\u{1b}[2J");
    }

    #[test]
    fn a_kind_from_a_newer_peer_keeps_its_message() {
        let error: Error = postcard::from_bytes(&[200, 2, b'h', b'i']).unwrap();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Internal, "hi"));
    }
}
