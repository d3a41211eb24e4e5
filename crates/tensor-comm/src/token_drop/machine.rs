//! Tells apart the machines that share a home folder. Each has a `127.0.0.1:3000` of its own.

/// A short name for this machine's network stack.
pub fn id() -> String {
    format!("{:.12}", blake3::hash(&identity()).to_hex())
}

/// Containers share a kernel, and differ in their network namespace.
#[cfg(not(any(target_os = "macos", windows)))]
fn identity() -> Vec<u8> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    [&boot, network.as_os_str().as_encoded_bytes()].concat()
}

/// A Mac's host name changes with its network.
#[cfg(target_os = "macos")]
#[allow(unsafe_code, reason = "only this call gives the machine's id")]
fn identity() -> Vec<u8> {
    let mut id = [0u8; 16];
    let wait = libc::timespec { tv_sec: 1, tv_nsec: 0 };
    // SAFETY: it writes at most the 16 bytes of a UUID, and both pointers outlive the call.
    unsafe { libc::gethostuuid(id.as_mut_ptr(), &wait) };
    id.to_vec()
}

#[cfg(windows)]
fn identity() -> Vec<u8> {
    std::env::var_os("COMPUTERNAME").unwrap_or_default().into_encoded_bytes()
}
