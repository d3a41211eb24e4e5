//! Who gets in.

use tensor_comm::{Credential, Peer};

use crate::TokenAuthorizer;

/// Decides who gets in. It is asked before anything is allocated for a client, on the network
/// threads, so it should answer quickly.
///
/// A closure of the same signature is one.
pub trait Authorizer: Send + Sync + 'static {
    /// A grant, or none to refuse.
    fn authorize(&self, request: &AccessRequest) -> Option<Grant>;

    /// The tokens that an admin can add to and revoke, if this keeps any.
    fn tokens(&self) -> Option<&TokenAuthorizer> {
        None
    }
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
    /// The device that it wants a session on; none if it wants the status, or to manage the server.
    pub device_index: Option<usize>,
}

/// Leave to come in.
#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) name: String,
    pub(crate) admin: bool,
    /// Tells this user from any other, and is the name of a folder in the store.
    pub(crate) user: String,
}

impl Grant {
    /// Lets a client in as the user `name`. The clients of one user share a memory limit and their
    /// stored weights, and see each other's sessions.
    pub fn new(name: &str) -> Self {
        Self::for_secret(name, name.as_bytes())
    }

    /// Lets the client see every session, and manage the server.
    pub fn admin(self) -> Self {
        Self { admin: true, ..self }
    }

    /// A grant for a user who is known by `secret`, so that a later one of the same name is another.
    pub(crate) fn for_secret(name: &str, secret: &[u8]) -> Self {
        let plain: String = name.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
        let id = blake3::Hash::from(blake3::derive_key("teletensor 1 user", secret)).to_hex();
        let user = format!("{}-{id:.24}", if plain.is_empty() { "anyone" } else { &plain });
        Self { name: tensor_ir::printable(name), admin: false, user }
    }
}
