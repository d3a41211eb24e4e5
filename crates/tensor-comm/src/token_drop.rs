//! How a server hands its token to its own user's clients on the same machine.
//!
//! The server leaves a file `ADDRESS_MACHINE_RUN.token` that only that user can read, and holds a
//! lock on it while it listens. A client goes by the address that its link has really reached:
//! `localhost` may lead to another user's server on `[::1]`.

mod folder;
mod leave;
mod machine;

use std::fs::{File, TryLockError};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

pub use leave::LeftToken;
use tensor_platform::files::read_text;

use crate::{Connector, Credential, DialRule, Link, LinkError, Peer};

/// The first line for a server that takes no other token.
const RUN_TOKEN: &str = "# teletensor run token, format 1";
/// The first line for one that has several, of which a client may have been given another.
const KEPT_TOKEN: &str = "# teletensor kept token, format 1";

/// Opens a link, and picks what to show on it: the token that the server there has left, or `given`.
pub async fn connect(
    connector: &dyn Connector,
    given: Option<Credential>,
) -> Result<(Link, Option<Credential>), LinkError> {
    loop {
        let before = files_in(&folder::for_client());
        let link = connector.connect(DialRule::Any).await?;
        let Some(path) = file_for(&link.peer) else { return Ok((link, given)) };
        // If the server has started since the dial, the link may be to whoever had its port then.
        if before.contains(&path) {
            return Ok((link, pick(&path, given)));
        }
    }
}

fn pick(path: &Path, given: Option<Credential>) -> Option<Credential> {
    let text = read_text(path).unwrap_or_default();
    match text.trim_end().split_once('\n') {
        // `TELETENSOR_TOKEN` may be set, for a server elsewhere.
        Some((RUN_TOKEN, token)) => Some(token.into()),
        Some((KEPT_TOKEN, token)) => given.or_else(|| Some(token.into())),
        _ => given,
    }
}

/// The files in `folders` that were left on this machine.
fn files_in(folders: &[PathBuf]) -> Vec<PathBuf> {
    let machine = machine::id();
    let entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| name_part(path, 1) == Some(&machine)).collect()
}

fn name_part(path: &Path, index: usize) -> Option<&str> {
    path.file_name()?.to_str()?.split('_').nth(index)
}

/// The file of the running server that `peer` is.
fn file_for(peer: &Peer) -> Option<PathBuf> {
    let files = files_in(&folder::for_client());
    let find = |peer: &Peer| {
        let name = address_name(peer)?;
        files.iter().find(|path| name_part(path, 0) == Some(&name) && keep_if_live(path)).cloned()
    };
    find(peer).or_else(|| {
        let Peer::Socket(address) = peer else { return None };
        let everywhere = SocketAddr::new(wildcard(address.ip().to_canonical()), address.port());
        find(&Peer::Socket(everywhere)).filter(|_| is_this_machine(*address))
    })
}

/// `peer`, as part of a file's name on any system.
fn address_name(peer: &Peer) -> Option<String> {
    match peer {
        &Peer::Socket(mut address) => {
            address.set_ip(address.ip().to_canonical());
            Some(address.to_string().replace(['[', ']'], "").replace(':', "-"))
        }
        #[cfg(feature = "iroh")]
        Peer::Iroh(id) => Some(format!("iroh-{id}")),
        _ => None,
    }
}

fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// A machine reaches an address of its own from that same address. Asking sends nothing.
fn is_this_machine(address: SocketAddr) -> bool {
    let source = || {
        let socket = UdpSocket::bind((wildcard(address.ip()), 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    address.ip().to_canonical().is_loopback() || source().is_ok_and(|it| it.ip() == address.ip())
}

/// Whether a server holds the file's lock. What a crashed one has left is removed.
fn keep_if_live(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    // On Windows an exclusive lock stops reads, so there it is the server that takes the shared one.
    match if cfg!(windows) { file.try_lock() } else { file.try_lock_shared() } {
        Err(TryLockError::WouldBlock) => true,
        Err(TryLockError::Error(_)) => false,
        Ok(()) => {
            let _ = std::fs::remove_file(path);
            false
        }
    }
}
