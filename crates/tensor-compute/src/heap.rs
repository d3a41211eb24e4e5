//! Makes the process's allocator give freed memory back to the system.
//!
//! glibc keeps what a thread frees in that thread's arena, where no budget sees it and no tensor can
//! use it. Other allocators give it back by themselves.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// How much may be freed between two trims, each of which walks the whole heap.
const TRIM_AFTER: u64 = 8 << 20;

static IS_MANAGED: AtomicBool = AtomicBool::new(false);
static FREED: AtomicU64 = AtomicU64::new(0);

/// Says that this process serves. The heap of one that does not is left alone.
pub fn manage() {
    IS_MANAGED.store(true, Relaxed);
}

/// Says that about `bytes` of the heap were freed, and may not be needed again.
pub fn freed(bytes: u64) {
    if IS_MANAGED.load(Relaxed) && FREED.fetch_add(bytes, Relaxed) + bytes >= TRIM_AFTER {
        FREED.store(0, Relaxed);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        trim();
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "only glibc's own calls reach its arenas")]
fn trim() {
    // `malloc_trim` leaves out the free end of a thread's arena. That goes when a large block is
    // freed there, if it is past a threshold which glibc raises by itself to as much as 64 MiB.
    // Setting one threshold fixes both, so the other gets the most that it would have risen to.
    // SAFETY: these calls take the allocator's locks, and touch no memory but the block made here.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::free(std::hint::black_box(libc::malloc(100 << 10)));
        libc::malloc_trim(0);
    }
}
