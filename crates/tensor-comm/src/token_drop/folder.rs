//! The folders in which servers leave their tokens.

use std::path::PathBuf;

use tensor_platform::home;

/// The folder in each home. A client's is the first.
pub fn in_homes() -> impl Iterator<Item = PathBuf> {
    home::config_folders().map(|home| home.join("run"))
}

/// Where a client looks.
pub fn for_client() -> Vec<PathBuf> {
    in_homes().take(1).chain(spare()).collect()
}

/// The folder for a user whose home cannot be written, as in many containers. Anyone may make one
/// of this name first, so it counts only if it is this user's alone.
#[cfg(unix)]
pub fn spare() -> Option<PathBuf> {
    use std::os::unix::fs::MetadataExt;

    let path = spare_path();
    let found = path.symlink_metadata().ok()?;
    (found.is_dir() && found.uid() == user_id() && found.mode() & 0o077 == 0).then_some(path)
}

/// Makes the [`spare`] folder, if there is none.
#[cfg(unix)]
pub fn make_spare() -> Option<PathBuf> {
    use std::os::unix::fs::DirBuilderExt;

    let _ = std::fs::DirBuilder::new().mode(0o700).create(spare_path());
    spare()
}

#[cfg(unix)]
fn spare_path() -> PathBuf {
    std::env::temp_dir().join(format!("teletensor-{}", user_id()))
}

#[cfg(unix)]
#[allow(unsafe_code, reason = "the standard library does not give the user's id")]
fn user_id() -> u32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

/// Each user of Windows has a temporary folder of their own.
#[cfg(not(unix))]
pub fn spare() -> Option<PathBuf> {
    Some(std::env::temp_dir().join("teletensor"))
}

#[cfg(not(unix))]
pub use spare as make_spare;
