//! Who gets into a server that has no authorizer: the user who started it.

use std::sync::Arc;

use tensor_comm::token_drop::LeftToken;
use tensor_comm::{Credential, Peer};
use tensor_ir::Result;

use crate::{AccessRequest, Authorizer, Grant, RemoteServer};

/// How a running server lets its own user in.
#[derive(Default)]
pub struct Ownership {
    /// The token that it has made for this run.
    pub run_token: Option<Credential>,
    pub left: Arc<LeftToken>,
}

impl RemoteServer {
    /// Lets in anyone who can reach the server, unless it is also given an authorizer. They are all
    /// one user, and none is an admin.
    pub fn open_to_anyone(mut self) -> Self {
        self.is_open = true;
        self
    }

    /// Hands `token`, which the authorizer knows, to this user's clients on this machine.
    #[doc(hidden)]
    pub fn with_owner_token(mut self, token: Credential) -> Self {
        self.owner_token = Some(token);
        self
    }

    /// Decides who gets in, once the server listens on `addresses`.
    pub(crate) fn admit_owner(&mut self, addresses: &[Peer]) -> Result<Ownership> {
        if self.settings.authorizer.is_some() || self.is_open {
            let left = self.owner_token.as_ref().map(|it| LeftToken::new(it, false, addresses));
            return Ok(Ownership { run_token: None, left: Arc::new(left.unwrap_or_default()) });
        }
        let token = Credential::from(Credential::random_text()?);
        self.settings.authorizer = Some(Box::new(OwnerOnly(blake3::hash(token.expose()))));
        let left = Arc::new(LeftToken::new(&token, true, addresses));
        Ok(Ownership { run_token: Some(token), left })
    }
}

/// Lets in this process, and whoever holds the token that has this hash.
struct OwnerOnly(blake3::Hash);

impl Authorizer for OwnerOnly {
    fn authorize(&self, request: &AccessRequest) -> Option<Grant> {
        // Hashes are equal in constant time.
        let shown = request.credential.as_ref().map(|it| blake3::hash(it.expose()));
        let is_owner = request.peer == Peer::InProcess || shown == Some(self.0);
        // The token ends with the run, so the stored weights are those of the user without a name.
        is_owner.then(|| Grant { name: "owner".into(), ..Grant::new("").admin() })
    }
}
