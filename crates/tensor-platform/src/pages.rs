//! Advice to the kernel on how to page memory.

/// Asks for huge pages behind the room that `values` has left. Filling a large vector otherwise
/// takes longer in page faults than on the wire.
#[cfg_attr(target_os = "linux", allow(unsafe_code, reason = "no safe call gives this advice"))]
pub fn prefer_huge_pages<T>(values: &mut Vec<T>) {
    const HUGE_PAGE: usize = 2 << 20;
    let room = values.spare_capacity_mut();
    let (start, len) = (room.as_mut_ptr().cast::<u8>(), size_of_val(room));
    let skip = start.align_offset(HUGE_PAGE);
    let _whole = len.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if _whole > 0 {
        // SAFETY: these pages lie within the vector, and the advice changes no byte.
        unsafe { libc::madvise(start.add(skip).cast(), _whole, libc::MADV_HUGEPAGE) };
    }
}
