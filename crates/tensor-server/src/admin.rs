//! Carries out an admin's commands.

use serde_json::{Value, json};
use tensor_ir::{Error, ErrorKind, Result};
use tensor_protocol::{Command, TokenInfo};

use crate::Grant;
use crate::registry::Registry;

fn revoked() -> Error {
    Error::new(ErrorKind::EndedByOperator, "the session was ended: an admin has revoked its token")
}

/// Does what `command` says, and gives the report. It may wait for the disk.
pub fn run(registry: &Registry, grant: &Grant, command: Command) -> Result<Value> {
    let Some(authorizer) = &registry.settings.authorizer else {
        return Err(Error::invalid(
            "this server lets anyone in, so it has no admin; start it without --open",
        ));
    };
    if !grant.admin {
        return Err(Error::invalid(format!(
            "only an admin may do that, and the token {:?} is no admin's",
            grant.name
        )));
    }
    let tokens = || {
        authorizer.tokens().ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "this server keeps no tokens of its own; start it with --saved-tokens FILE, or give it a TokenAuthorizer",
            )
        })
    };
    match command {
        Command::ListTokens => Ok(json!(tokens()?.list())),
        Command::AddToken { name, admin, devices } => {
            let count = registry.devices.len();
            if devices
                .as_ref()
                .is_some_and(|all| all.len() > count || all.iter().any(|index| *index >= count))
            {
                return Err(Error::invalid(format!(
                    "the server has {count} devices, counted from 0"
                )));
            }
            let mut info = TokenInfo::new(&name);
            info.admin = admin;
            info.devices = devices;
            let secret = tokens()?.add(info)?;
            tracing::info!(by = grant.name, token = name, "token added");
            Ok(json!(secret))
        }
        Command::RevokeToken { name } => {
            let (grants, saved) = tokens()?.revoke(&name)?;
            tracing::info!(by = grant.name, token = name, "token revoked");
            let sessions = registry
                .end(&revoked(), |entry| grants.iter().any(|it| it.user == entry.grant.user));
            saved.map(|()| json!(sessions))
        }
        Command::Kill { session } => {
            let cause = Error::new(ErrorKind::EndedByOperator, "the session was ended by an admin");
            match registry.end(&cause, |entry| entry.id == session && entry.session.is_some()) {
                0 => Err(Error::invalid(format!(
                    "there is no session {session}; `teletensor status` shows them"
                ))),
                _ => Ok(Value::Null),
            }
        }
    }
}
