//! Files of tokens: a client's, for its servers, and the lines that a server's shares with it.

use std::fmt::Display;
use std::path::Path;

use tensor_platform::files::{file_error, read_text};
use tensor_platform::{Error, Result};

use crate::{Address, Credential};

/// A line that says something. No error repeats its words, since any may be a token.
pub struct Line<'a> {
    /// What stands before any comment.
    pub words: Vec<&'a str>,
    /// Whether they are all that it has, without a comment or an equals sign.
    pub is_bare: bool,
    number: usize,
    path: &'a Path,
}

impl Line<'_> {
    /// An error that names the file and this line.
    pub fn error(&self, what: impl Display) -> Error {
        file_error(self.path, format_args!("line {}: {what}", self.number))
    }

    /// One of its words, as a token.
    pub fn token(&self, word: &str) -> Result<Credential> {
        match word.len() {
            ..=Credential::MAX_LEN => Ok(word.into()),
            _ => Err(self.error(format_args!("a token has at most {} bytes", Credential::MAX_LEN))),
        }
    }
}

/// The lines of a token file that are neither blank nor comments. There must be one.
pub fn lines<'a>(path: &'a Path, text: &'a str) -> Result<Vec<Line<'a>>> {
    let line = |(number, line): (usize, &'a str)| {
        // A token may start with `#`, so after other words only one by itself starts a comment.
        let said = line
            .split_whitespace()
            .take_while(|word| *word != "#" && !line.trim_start().starts_with('#'));
        let words: Vec<_> = said.filter(|word| *word != "=").collect();
        Line { is_bare: words.len() == line.split_whitespace().count(), words, number, path }
    };
    let lines: Vec<_> =
        (1..).zip(text.lines()).map(line).filter(|line| !line.words.is_empty()).collect();
    if lines.is_empty() { Err(file_error(path, "it holds no token")) } else { Ok(lines) }
}

/// A client's tokens. Each line of the file is `SERVER TOKEN`, or a token alone for every other
/// server. `SERVER` is a device string, or `host:port`.
#[derive(Clone, Debug, Default)]
pub struct TokenFile {
    by_server: Vec<(Address, Credential)>,
    fallback: Option<Credential>,
}

impl TokenFile {
    /// Reads the file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (text, mut file) = (read_text(path.as_ref())?, Self::default());
        for line in lines(path.as_ref(), &text)? {
            match line.words[..] {
                [only] if only.contains("://") => {
                    return Err(line.error("a server has no token after it"));
                }
                [_] if file.fallback.is_some() => {
                    return Err(line.error("this is a second token without a server"));
                }
                [token] => file.fallback = Some(line.token(token)?),
                [server, token] if server.contains(':') => {
                    let server = if server.contains("://") {
                        server.into()
                    } else {
                        format!("ws://{server}")
                    };
                    let address = match Address::parse_device(&server) {
                        Ok((address, _)) => address,
                        // The same file serves programs that were built without some transport.
                        Err(error) if error.kind() == tensor_platform::ErrorKind::Unsupported => {
                            continue;
                        }
                        Err(_) => {
                            return Err(line.error("its first word is no valid device string"));
                        }
                    };
                    if file.by_server.iter().any(|(known, _)| known.same_server(&address)) {
                        return Err(line.error("this server has a token already"));
                    }
                    file.by_server.push((address, line.token(token)?));
                }
                _ => return Err(line.error(
                    "write a token alone, or a server such as ws://HOST:PORT and then its token",
                )),
            }
        }
        Ok(file)
    }

    /// The token for a server.
    #[doc(hidden)]
    pub fn token_for(&self, address: &Address) -> Option<&Credential> {
        let listed = self.by_server.iter().find(|(known, _)| known.same_server(address));
        listed.map(|(_, token)| token).or(self.fallback.as_ref())
    }
}
