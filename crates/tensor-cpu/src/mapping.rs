//! Memory straight from the system, which goes back to it when dropped.

#[cfg(not(target_os = "linux"))]
pub use anywhere::{Mapper, Mapping, adjoins, join, page_size, split};
#[cfg(target_os = "linux")]
pub use linux::{Mapper, Mapping, adjoins, join, page_size, split};

#[inline]
pub fn whole_pages(len: usize) -> usize {
    len.next_multiple_of(page_size())
}

#[cfg(not(target_os = "linux"))]
mod anywhere {
    pub type Mapping = memmap2::MmapMut;

    #[inline]
    pub fn page_size() -> usize {
        if cfg!(all(target_vendor = "apple", target_arch = "aarch64")) { 16 << 10 } else { 4 << 10 }
    }

    /// Here a mapping stays whole.
    pub fn split(_: &mut Mapping, _len: usize) -> Option<Mapping> {
        None
    }

    pub fn adjoins(_: &Mapping, _: &Mapping) -> bool {
        false
    }

    pub fn join(_: Mapping, _: Mapping) -> Mapping {
        unreachable!("no mapping adjoins another")
    }

    #[derive(Default)]
    pub struct Mapper(());

    impl Mapper {
        pub fn map(&mut self, len: usize, _in_use: usize) -> std::io::Result<Mapping> {
            Mapping::map_anon(len)
        }

        pub fn resident(&self) -> usize {
            0
        }
    }
}

/// Weights stream a fifth faster from huge pages, and most are smaller than one. So mappings are
/// cut one after another from a stretch of huge pages, and each is unmapped by itself.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "no safe interface unmaps a part of a mapping")]
mod linux {
    use std::collections::BTreeMap;
    use std::ops::{Deref, DerefMut};
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
    use std::{io, ptr, slice};

    use parking_lot::Mutex;

    use super::whole_pages;

    const HUGE_PAGE: usize = 2 << 20;
    const STRETCH: usize = 32 << 20;
    /// The part of a huge page that is not cut off yet takes memory too, so a session has to hold
    /// this much before it gets a stretch.
    const WORTH_A_STRETCH: usize = 8 << 20;
    /// Smaller mappings come and go too often, and would break up the huge pages.
    const LEAST_IN_A_STRETCH: usize = 64 << 10;
    /// Linux allows a process 65,530 areas, and unmapping between two neighbours makes one more.
    /// Past this many mappings, a small one that is freed gives up its pages and keeps its place.
    const MANY: usize = 24_000;

    static LIVE: AtomicUsize = AtomicUsize::new(0);
    /// The addresses of those that have kept their places, by their lengths.
    static VACANT: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());
    /// Until this is set, that lock is left alone, so that a fork does not find it held.
    static HAS_VACANT: AtomicBool = AtomicBool::new(false);

    /// Zeroed pages, of which the first `len` bytes are in use.
    pub struct Mapping {
        start: *mut u8,
        len: usize,
    }

    // SAFETY: it owns its bytes, as a `Vec` does.
    unsafe impl Send for Mapping {}
    // SAFETY: as above.
    unsafe impl Sync for Mapping {}

    #[inline]
    pub fn page_size() -> usize {
        static SIZE: LazyLock<usize> =
            // SAFETY: it only reads a setting.
            LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
        *SIZE
    }

    impl Mapping {
        fn at(start: *mut u8, len: usize) -> Self {
            LIVE.fetch_add(1, Relaxed);
            Self { start, len }
        }

        /// One in the place of a freed one of `len` bytes, if there is such.
        fn in_vacant_place(len: usize) -> Option<Self> {
            let address = HAS_VACANT.load(Relaxed).then(|| VACANT.lock())?.get_mut(&len)?.pop()?;
            Some(Self::at(ptr::with_exposed_provenance_mut(address), len))
        }

        fn new(len: usize) -> io::Result<Self> {
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: the system picks the place, so nothing else is touched.
            match unsafe { libc::mmap(ptr::null_mut(), len, access, kind, -1, 0) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(Self::at(start.cast(), len)),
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
            let (first, taken) = (Self::at(self.start, len), whole_pages(len));
            assert!(taken <= self.len);
            (self.start, self.len) = (self.start.wrapping_add(taken), self.len - taken);
            first
        }
    }

    /// Takes the pages of the first `len` bytes of `mapping`, where the system allows that.
    pub fn split(mapping: &mut Mapping, len: usize) -> Option<Mapping> {
        Some(mapping.cut(len))
    }

    /// Whether one ends where the other begins.
    #[inline]
    pub fn adjoins(a: &Mapping, b: &Mapping) -> bool {
        a.start.wrapping_add(a.len) == b.start || b.start.wrapping_add(b.len) == a.start
    }

    /// One mapping with the pages of two that [adjoin](adjoins).
    pub fn join(mut a: Mapping, mut b: Mapping) -> Mapping {
        assert!(adjoins(&a, &b));
        (a.start, a.len) = (a.start.min(b.start), a.len + std::mem::take(&mut b.len));
        a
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
            let live = LIVE.fetch_sub(1, Relaxed) - 1;
            let mut vacant = BTreeMap::new();
            if live < MANY / 2 && HAS_VACANT.swap(false, Relaxed) {
                vacant = std::mem::take(&mut *VACANT.lock());
            }
            let (address, len) = (self.start.expose_provenance(), self.len);
            if live > MANY
                && (1..HUGE_PAGE).contains(&len)
                // SAFETY: nothing else has a byte of these pages. They read as zeros afterwards.
                && unsafe { libc::madvise(self.start.cast(), len, libc::MADV_DONTNEED) } == 0
            {
                VACANT.lock().entry(len).or_default().push(address);
                return HAS_VACANT.store(true, Relaxed);
            }
            unmap(address, len);
            let all =
                vacant.into_iter().flat_map(|(len, it)| it.into_iter().map(move |at| (at, len)));
            // In order, neighbours leave one gap and not one each.
            for (address, len) in BTreeMap::from_iter(all) {
                unmap(address, len);
            }
        }
    }

    fn unmap(address: usize, len: usize) {
        // SAFETY: nothing has a byte of these pages any more. With no bytes, the call does nothing.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(address), len) };
    }

    /// Holds what is left of the latest stretch.
    #[derive(Default)]
    pub struct Mapper(Option<Mapping>);

    impl Mapper {
        /// `len` bytes of zeros, for a session whose mappings have `in_use` bytes.
        pub fn map(&mut self, len: usize, in_use: usize) -> io::Result<Mapping> {
            if let Some(mapping) = Mapping::in_vacant_place(len) {
                return Ok(mapping);
            }
            match &mut self.0 {
                _ if len < LEAST_IN_A_STRETCH => Mapping::new(len),
                Some(rest) if rest.len >= len => Ok(rest.cut(len)),
                _ if in_use >= WORTH_A_STRETCH && len <= STRETCH / 4 => {
                    Ok(self.0.insert(Mapping::huge(STRETCH)?).cut(len))
                }
                _ if len >= HUGE_PAGE => Mapping::huge(len),
                _ => Mapping::new(len),
            }
        }

        /// The bytes that it holds in a huge page whose start was cut off.
        #[inline]
        pub fn resident(&self) -> usize {
            self.0.as_ref().map_or(0, |rest| rest.len % HUGE_PAGE)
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

    #[test]
    #[cfg(target_os = "linux")]
    fn freeing_every_other_one_of_very_many_leaves_the_process_areas_to_map() {
        let mut mapper = Mapper::default();
        let mut map = || mapper.map(page_size(), 0).unwrap();
        let mut pairs = Vec::from_iter((0..70_000).map(|_| (map(), map())));
        pairs.iter_mut().rev().take(100).for_each(|(_, freed)| freed.fill(7));
        let _kept = Vec::from_iter(pairs.into_iter().map(|(kept, _)| kept));
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().lines().count() < 30_000);
        let again = Vec::from_iter((0..100).map(|_| map()));
        assert!(again.iter().all(|mapping| mapping.iter().all(|byte| *byte == 0)));
    }
}
