//! Memory straight from the system, which goes back to it when dropped.

#[cfg(not(target_os = "linux"))]
pub use anywhere::{Mapper, Mapping};
#[cfg(target_os = "linux")]
pub use linux::{Mapper, Mapping};

#[cfg(not(target_os = "linux"))]
mod anywhere {
    pub type Mapping = memmap2::MmapMut;

    #[derive(Default)]
    pub struct Mapper(());

    impl Mapper {
        pub fn map(&mut self, len: usize, _in_use: usize) -> std::io::Result<Mapping> {
            Mapping::map_anon(len)
        }
    }
}

/// Weights stream a fifth faster from huge pages, and most are smaller than one. So mappings are
/// cut one after another from a stretch of huge pages, and each is unmapped by itself.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "no safe interface unmaps a part of a mapping")]
mod linux {
    use std::ops::{Deref, DerefMut};
    use std::{io, ptr, slice};

    const HUGE_PAGE: usize = 2 << 20;
    const STRETCH: usize = 32 << 20;
    /// The part of a huge page that is not cut off yet takes memory too, so a session has to hold
    /// this much before it gets a stretch.
    const WORTH_A_STRETCH: usize = 8 << 20;

    /// Zeroed pages, of which the first `len` bytes are in use.
    pub struct Mapping {
        start: *mut u8,
        len: usize,
    }

    // SAFETY: it owns its bytes, as a `Vec` does.
    unsafe impl Send for Mapping {}
    // SAFETY: as above.
    unsafe impl Sync for Mapping {}

    fn whole_pages(len: usize) -> usize {
        // SAFETY: it only reads a setting.
        len.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
    }

    impl Mapping {
        fn new(len: usize) -> io::Result<Self> {
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: the system picks the place, so nothing else is touched.
            match unsafe { libc::mmap(ptr::null_mut(), len, access, kind, -1, 0) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(Self { start: start.cast(), len }),
            }
        }

        /// One that begins a huge page, and asks for such pages.
        fn huge(len: usize) -> io::Result<Self> {
            let mut wider = Self::new(whole_pages(len) + HUGE_PAGE)?;
            drop(wider.cut(wider.start.align_offset(HUGE_PAGE)));
            let own = wider.cut(len);
            // SAFETY: the advice is for our own pages, and changes no byte.
            unsafe { libc::madvise(own.start.cast(), len, libc::MADV_HUGEPAGE) };
            Ok(own)
        }

        /// Takes the pages of the first `len` bytes.
        fn cut(&mut self, len: usize) -> Self {
            let (first, taken) = (Self { start: self.start, len }, whole_pages(len));
            assert!(taken <= self.len);
            (self.start, self.len) = (self.start.wrapping_add(taken), self.len - taken);
            first
        }
    }

    impl Deref for Mapping {
        type Target = [u8];

        #[inline]
        fn deref(&self) -> &[u8] {
            // SAFETY: these bytes are mapped, and no other mapping has them.
            unsafe { slice::from_raw_parts(self.start, self.len) }
        }
    }

    impl DerefMut for Mapping {
        #[inline]
        fn deref_mut(&mut self) -> &mut [u8] {
            // SAFETY: as for `deref`.
            unsafe { slice::from_raw_parts_mut(self.start, self.len) }
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: nothing else has a byte of these pages. With no bytes, the call does nothing.
            unsafe { libc::munmap(self.start.cast(), self.len) };
        }
    }

    /// Holds what is left of the latest stretch.
    #[derive(Default)]
    pub struct Mapper(Option<Mapping>);

    impl Mapper {
        /// `len` bytes of zeros, for a session whose mappings have `in_use` bytes.
        pub fn map(&mut self, len: usize, in_use: usize) -> io::Result<Mapping> {
            match &mut self.0 {
                Some(rest) if rest.len >= len => Ok(rest.cut(len)),
                _ if in_use >= WORTH_A_STRETCH && len <= STRETCH / 4 => {
                    Ok(self.0.insert(Mapping::huge(STRETCH)?).cut(len))
                }
                _ if len >= HUGE_PAGE => Mapping::huge(len),
                _ => Mapping::new(len),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_start_as_zeros_and_outlive_their_neighbours() {
        let (mut mapper, mut kept) = (Mapper::default(), Vec::new());
        for (mark, len) in
            (1..=60).zip([70_001, 4096, 3 << 20, 1_000_003, 9 << 20].into_iter().cycle())
        {
            let mut mapping = mapper.map(len, usize::from(mark) << 20).unwrap();
            assert!(mapping.len() == len && mapping.iter().all(|byte| *byte == 0));
            mapping.fill(mark);
            kept.extend((mark % 2 == 0).then_some((mark, mapping)));
        }
        drop(mapper);
        assert!(kept.iter().all(|(mark, mapping)| mapping.iter().all(|byte| byte == mark)));
    }
}
