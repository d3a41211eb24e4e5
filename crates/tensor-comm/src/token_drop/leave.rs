//! The server's side: leaving a token, and taking it back.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::{KEPT_TOKEN, RUN_TOKEN, address_name, files_in, folder, keep_if_live, machine};
use crate::{Credential, Peer};

/// The files in which a server has left its token.
#[derive(Default)]
pub struct LeftToken(Mutex<Vec<LockedFile>>);

impl LeftToken {
    /// Leaves `token` for the clients that reach any of `addresses`. A server that has no place
    /// for it still serves those that are given the token.
    pub fn new(token: &Credential, is_only_token: bool, addresses: &[Peer]) -> Self {
        let header = if is_only_token { RUN_TOKEN } else { KEPT_TOKEN };
        let text = [header.as_bytes(), b"\n", token.expose(), b"\n"].concat();
        let ipv4 = addresses.iter().filter_map(also_on_ipv4);
        let names: Vec<_> =
            addresses.iter().cloned().chain(ipv4).filter_map(|it| address_name(&it)).collect();
        let leave_in = |folder: PathBuf| -> io::Result<Vec<LockedFile>> {
            for earlier in files_in(std::slice::from_ref(&folder)) {
                keep_if_live(&earlier);
            }
            names.iter().map(|name| LockedFile::create(&folder, name, &text)).collect()
        };

        let in_homes: Vec<_> = folder::in_homes().map(leave_in).collect();
        let needs_spare = in_homes.is_empty() || in_homes.iter().any(Result::is_err);
        let mut files: Vec<_> = in_homes.into_iter().flatten().flatten().collect();
        if needs_spare {
            match folder::make_spare().map(leave_in) {
                Some(Ok(spare)) => files.extend(spare),
                _ => tracing::warn!(
                    "neither the home folder nor the temporary one can hold the token, so this user's clients need TELETENSOR_TOKEN too"
                ),
            }
        }
        Self(Mutex::new(files))
    }

    /// One of the files. It is also a client's token file.
    pub fn path(&self) -> Option<PathBuf> {
        self.0.lock().first().map(|file| file.path.clone())
    }

    /// Removes the files. That has to come before the port is free for another user.
    pub fn withdraw(&self) {
        self.0.lock().clear();
    }
}

/// Where the system's IPv6 sockets take IPv4 too, a listener on `[::]` is also one on `0.0.0.0`.
fn also_on_ipv4(listener: &Peer) -> Option<Peer> {
    let Peer::Socket(address) = listener else { return None };
    let only_v6 = || Socket::new(Domain::IPV6, Type::STREAM, None)?.only_v6();
    let takes_both = address.ip() == IpAddr::V6(Ipv6Addr::UNSPECIFIED) && !only_v6().ok()?;
    takes_both.then(|| Peer::Socket((Ipv4Addr::UNSPECIFIED, address.port()).into()))
}

/// A file that is locked for as long as it exists, and is removed on drop.
struct LockedFile {
    path: PathBuf,
    _lock: File,
}

impl LockedFile {
    fn create(folder: &Path, address: &str, text: &[u8]) -> io::Result<Self> {
        let run = u32::from_le_bytes(tensor_platform::random_bytes().map_err(io::Error::other)?);
        let name = format!("{address}_{}_{run:08x}.token", machine::id());
        let path = std::path::absolute(folder.join(name))?;
        let draft = tensor_platform::secret_file::draft(&path, text)?;
        let file = File::options().read(true).write(true).open(&draft)?;
        if cfg!(windows) { file.lock_shared() } else { file.lock() }?;
        draft.persist(&path).map_err(|e| e.error)?;
        Ok(Self { path, _lock: file })
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
