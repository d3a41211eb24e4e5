//! Random numbers from the host.

use std::hash::{BuildHasher, RandomState};

/// A seed that differs from run to run. It is no secret.
pub fn random_seed() -> u64 {
    // A browser's `RandomState` is the same in every run, so the time goes in too.
    RandomState::new().hash_one(web_time::SystemTime::now())
}

/// Bytes that nobody can guess.
#[cfg(feature = "secrets")]
pub fn random_bytes<const N: usize>() -> crate::Result<[u8; N]> {
    use crate::{Error, ErrorKind};

    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::new(ErrorKind::Io, format!("the system gives no random numbers: {cause}"))
    })?;
    Ok(bytes)
}
