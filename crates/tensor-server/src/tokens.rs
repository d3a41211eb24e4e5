//! Named tokens, which a server keeps as hashes.

mod file;
mod saved;

use std::fmt;
use std::path::PathBuf;

use parking_lot::RwLock;
use tensor_comm::Credential;
use tensor_ir::{Error, Result};
use tensor_protocol::TokenInfo;

use self::saved::Saved;
use crate::{AccessRequest, Authorizer, Grant};

/// The most tokens that a server takes from its admins.
const MAX_TOKENS: usize = 2000;

/// Lets in those who show one of its named tokens. It keeps only their hashes, and compares them
/// in constant time. An admin can add and revoke tokens while the server runs.
#[derive(Default)]
pub struct TokenAuthorizer {
    tokens: RwLock<Vec<Token>>,
    /// Held during a change, which waits for the disk.
    saved_in: parking_lot::Mutex<Option<PathBuf>>,
}

#[derive(Clone)]
struct Token {
    info: TokenInfo,
    hash: blake3::Hash,
}

impl Token {
    fn grant(&self) -> Grant {
        Grant { admin: self.info.admin, ..Grant::for_secret(&self.info.name, self.hash.as_bytes()) }
    }
}

impl TokenAuthorizer {
    /// One with a single token, an admin's, which is named `default`. `default()` has none.
    pub fn new(token: impl Into<Credential>) -> Self {
        let mut info = TokenInfo::new("default");
        info.admin = true;
        Self::default().with_token(info, token)
    }

    /// Adds a token that may do what `info` says. A name stands for [`TokenInfo::new`].
    pub fn with_token(mut self, info: impl Into<TokenInfo>, token: impl Into<Credential>) -> Self {
        let hash = blake3::hash(token.into().expose());
        self.tokens.get_mut().push(Token { info: info.into(), hash });
        self
    }

    /// Keeps what admins add and revoke in the file `path`, and takes in what that holds already.
    /// Call it after the tokens are given. Without it, such changes end with the server.
    pub fn saved_in(mut self, path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        Saved::read(&path)?.apply(self.tokens.get_mut(), &path)?;
        *self.saved_in.get_mut() = Some(path);
        Ok(self)
    }

    /// Whether `token` is one of these.
    #[doc(hidden)]
    pub fn knows(&self, token: &Credential) -> bool {
        let hash = blake3::hash(token.expose());
        self.tokens.read().iter().filter(|known| known.hash == hash).count() > 0
    }

    pub(crate) fn list(&self) -> Vec<TokenInfo> {
        self.tokens.read().iter().map(|token| token.info.clone()).collect()
    }

    /// Makes a token.
    pub(crate) fn add(&self, info: TokenInfo) -> Result<String> {
        let (path, known, name) = (self.saved_in.lock(), self.list(), &info.name);
        let is_plain = |c: char| c.is_alphanumeric() || "-_.@".contains(c);
        if !(1..=TokenInfo::NAME_LEN).contains(&name.chars().count()) || !name.chars().all(is_plain)
        {
            let most = TokenInfo::NAME_LEN;
            return Err(Error::invalid(format!(
                "a token's name is 1 to {most} letters, digits or -_.@, and not {name:?}"
            )));
        } else if known.iter().any(|it| it.name == *name) {
            return Err(Error::invalid(format!(
                "there is a token {name:?} already; revoke it, or give another name"
            )));
        } else if known.len() >= MAX_TOKENS {
            return Err(Error::invalid(format!(
                "the server has {MAX_TOKENS} tokens already; revoke some"
            )));
        }
        let secret = Credential::random_text()?;
        let token = Token { info, hash: blake3::hash(secret.as_bytes()) };
        path.iter().try_for_each(|path| Saved::change(path, |saved| saved.add(&token)))?;
        self.tokens.write().push(token);
        Ok(secret)
    }

    /// Ends the tokens called `name`, and gives the grants that they had. They end even if
    /// that cannot be saved, which the second result says.
    pub(crate) fn revoke(&self, name: &str) -> Result<(Vec<Grant>, Result<()>)> {
        let path = self.saved_in.lock();
        let (ended, kept): (Vec<_>, Vec<_>) =
            self.tokens.read().iter().cloned().partition(|it| it.info.name == name);
        if ended.is_empty() {
            return Err(Error::invalid(format!(
                "there is no token {name:?}; `teletensor token list` shows them"
            )));
        } else if ended.iter().any(|it| it.info.admin) && !kept.iter().any(|it| it.info.admin) {
            return Err(Error::invalid(format!(
                "{name:?} is the last admin's token; add another with --admin first"
            )));
        }
        let revoke = |saved: &mut Saved| ended.iter().for_each(|token| saved.revoke(token));
        *self.tokens.write() = kept;
        let saved = path.iter().try_for_each(|path| Saved::change(path, revoke));
        let saved = saved.map_err(|cause| {
            cause.context(format_args!("{name:?} is revoked only until the server restarts"))
        });
        Ok((ended.iter().map(Token::grant).collect(), saved))
    }
}

impl Authorizer for TokenAuthorizer {
    fn authorize(&self, request: &AccessRequest) -> Option<Grant> {
        let shown = blake3::hash(
            request.credential.as_ref().map(Credential::expose).filter(|it| !it.is_empty())?,
        );
        // Hashes are equal in constant time, and every token is tried.
        let tokens = self.tokens.read();
        let matching: Vec<_> = tokens.iter().filter(|token| token.hash == shown).collect();
        let allows = |token: &&Token| {
            token
                .info
                .devices
                .as_ref()
                .zip(request.device_index)
                .is_none_or(|(all, index)| all.contains(&index))
        };
        matching.into_iter().find(allows).map(Token::grant)
    }

    fn tokens(&self) -> Option<&Self> {
        Some(self)
    }
}

impl fmt::Debug for TokenAuthorizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TokenAuthorizer({} tokens)", self.tokens.read().len())
    }
}
