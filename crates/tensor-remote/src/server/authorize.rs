//! Who gets in.

use std::fmt;
use std::path::Path;

use tensor_comm::Peer;
use tensor_ir::Result;

use crate::files::read_text;
use crate::{Credential, token_file};

/// Decides who gets in. It is asked before anything is allocated for a client, on the network
/// threads, so it should answer quickly.
///
/// A closure of the same signature is one.
pub trait Authorizer: Send + Sync + 'static {
    /// A grant, or none to refuse.
    fn authorize(&self, request: &AccessRequest) -> Option<Grant>;
}

impl<F: Fn(&AccessRequest) -> Option<Grant> + Send + Sync + 'static> Authorizer for F {
    fn authorize(&self, request: &AccessRequest) -> Option<Grant> {
        self(request)
    }
}

/// What a client asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AccessRequest {
    /// Where it is.
    pub peer: Peer,
    /// What it has shown.
    pub credential: Option<Credential>,
    /// The device that it wants a session on; none if it only wants the server's status.
    pub device_index: Option<usize>,
}

/// Leave to come in.
#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub(super) name: String,
}

impl Grant {
    /// Lets a client in, under the name by which the server's log knows it.
    pub fn new(name: &str) -> Self {
        Self { name: tensor_ir::printable(name) }
    }
}

/// Lets in those who show one of its named tokens. It keeps only their hashes, and compares them
/// in constant time.
#[derive(Clone, Default)]
pub struct TokenAuthorizer(Vec<Token>);

#[derive(Clone)]
struct Token {
    name: String,
    hash: blake3::Hash,
    devices: Option<Vec<usize>>,
}

impl TokenAuthorizer {
    /// One with a single token, named `default`, for every device. `default()` has none.
    pub fn new(token: impl Into<Credential>) -> Self {
        Self::default().with_token("default", token)
    }

    /// Adds a token for every device.
    pub fn with_token(self, name: &str, token: impl Into<Credential>) -> Self {
        self.with(name, &token.into(), None)
    }

    /// Adds a token for the devices of these indices only.
    pub fn with_token_for(
        self,
        name: &str,
        token: impl Into<Credential>,
        devices: impl IntoIterator<Item = usize>,
    ) -> Self {
        self.with(name, &token.into(), Some(devices.into_iter().collect()))
    }

    /// Reads a file that is one token, or whose lines are `NAME TOKEN` or `NAME TOKEN devices=0,2`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (text, mut all) = (read_text(path.as_ref())?, Self::default());
        let lines = token_file::lines(path.as_ref(), &text)?;
        for line in &lines {
            let form = || {
                line.error("write NAME TOKEN or NAME TOKEN devices=0,2; a token alone must be all of the file")
            };
            // Taking a name or a limit for a token would let in whoever guesses it.
            let (words, limit) =
                line.words.split_at(line.words.iter().take_while(|word| !is_limit(word)).count());
            let (name, token) = match *words {
                [token] if limit.is_empty() && line.is_bare && lines.len() == 1 => {
                    ("default", line.token(token)?)
                }
                [server, _] if server.contains(':') => return Err(line.error(
                    "it names a server, as a client's token file does; a server's has NAME TOKEN",
                )),
                [name, token] => (name, line.token(token)?),
                _ => return Err(form()),
            };
            let indices = |list: &str| {
                list.trim_start_matches('=')
                    .split([',', ' '])
                    .filter(|it| !it.is_empty())
                    .map(|index| index.parse().ok())
                    .collect()
            };
            let devices: Option<Option<Vec<usize>>> =
                (!limit.is_empty()).then(|| indices(limit.join(" ").strip_prefix("devices")?));
            let devices = devices
                .map(|list| list.filter(|list| !list.is_empty()).ok_or_else(form))
                .transpose()?;
            if all
                .0
                .iter()
                .any(|known| known.name == name || known.hash == blake3::hash(token.expose()))
            {
                return Err(line.error(
                    "an earlier line has the same name or the same token; give each its own",
                ));
            }
            all = all.with(name, &token, devices);
        }
        Ok(all)
    }

    fn with(mut self, name: &str, token: &Credential, devices: Option<Vec<usize>>) -> Self {
        self.0.push(Token { name: name.into(), hash: blake3::hash(token.expose()), devices });
        self
    }
}

fn is_limit(word: &str) -> bool {
    matches!(word.split('=').next(), Some("devices" | "device"))
}

impl Authorizer for TokenAuthorizer {
    fn authorize(&self, request: &AccessRequest) -> Option<Grant> {
        let shown = blake3::hash(
            request.credential.as_ref().map(Credential::expose).filter(|it| !it.is_empty())?,
        );
        // Hashes are equal in constant time, and every token is tried.
        let matching: Vec<_> = self.0.iter().filter(|token| token.hash == shown).collect();
        let allows = |token: &&Token| {
            token
                .devices
                .as_ref()
                .zip(request.device_index)
                .is_none_or(|(all, index)| all.contains(&index))
        };
        matching.into_iter().find(allows).map(|token| Grant::new(&token.name))
    }
}

impl fmt::Debug for TokenAuthorizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TokenAuthorizer({} tokens)", self.0.len())
    }
}
