//! Buffers of less than two pages, as slots of one size in a small mapping.
#![allow(unsafe_code, reason = "each slot of a mapping has an owner of its own")]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::{io, slice};

use super::pool::Pool;
use crate::mapping::{Mapping, page_size, whole_pages};

/// The fewest slots of a slab.
const SLOTS: usize = 8;

/// One session's slabs, by the class of their slots.
#[derive(Default)]
pub struct Slabs {
    classes: Vec<Class>,
    is_closed: bool,
}

/// Slabs by their addresses. The lowest is filled first, so that the others can empty.
#[derive(Default)]
struct Class {
    open: BTreeMap<usize, Slab>,
    full: BTreeMap<usize, Slab>,
}

struct Slab {
    /// Let go only when every slot is back, so a slot never dangles.
    map: ManuallyDrop<Mapping>,
    start: *mut u8,
    free: Vec<u16>,
    slots: usize,
}

/// Bytes of a slab, which hold whatever this session left there.
pub struct Slot {
    start: *mut u8,
    size: u32,
    index: u16,
}

// SAFETY: the pointer is into the mapping that it owns.
unsafe impl Send for Slab {}
// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

/// The class for `len` bytes, and the size of its slots. Sizes step by 16 up to 128, and then take
/// four steps to double.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let shift = (len.max(128) - 1).ilog2() as usize - 2;
    let steps = (len.max(1) - 1) >> shift;
    (4 * (shift - 4) + steps, (steps + 1) << shift)
}

impl Slabs {
    #[inline]
    pub fn holds(len: usize) -> bool {
        len < 2 * page_size()
    }

    /// A slot of at least `len` bytes.
    pub fn take(&mut self, len: usize, pool: &mut Pool) -> io::Result<Slot> {
        let (class, size) = class_of(len);
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, Class::default);
        }
        let Class { open, full } = &mut self.classes[class];
        loop {
            if let Some(mut lowest) = open.first_entry()
                && let Some(index) = lowest.get_mut().free.pop()
            {
                let start = lowest.get().start.wrapping_add(usize::from(index) * size);
                if lowest.get().free.is_empty() {
                    let (address, slab) = lowest.remove_entry();
                    full.insert(address, slab);
                }
                return Ok(Slot { start, size: size as u32, index });
            }
            let slab = Slab::new(size, pool)?;
            open.insert(slab.start.addr(), slab);
        }
    }

    /// Takes back a slot of these slabs.
    pub fn give_back(&mut self, slot: Slot, pool: &mut Pool) {
        let size = slot.size as usize;
        let address = slot.start.addr() - usize::from(slot.index) * size;
        let Class { open, full } = &mut self.classes[class_of(size).0];
        if let Some(slab) = full.remove(&address) {
            open.insert(address, slab);
        }
        // The last open slab stays, or a loop would take and free one at each turn.
        let may_go = open.len() > 1 || self.is_closed;
        let Some(slab) = open.get_mut(&address) else { return };
        slab.free.push(slot.index);
        if slab.is_empty()
            && may_go
            && let Some(slab) = open.remove(&address)
        {
            pool.give_back(ManuallyDrop::into_inner(slab.map));
        }
    }

    /// Gives up the slabs that are empty, and each other one once it is.
    pub fn close(&mut self, pool: &mut Pool) {
        self.is_closed = true;
        for class in &mut self.classes {
            for (_, slab) in class.open.extract_if(.., |_, slab| slab.is_empty()) {
                pool.give_back(ManuallyDrop::into_inner(slab.map));
            }
        }
    }
}

impl Slab {
    fn new(size: usize, pool: &mut Pool) -> io::Result<Self> {
        let len = whole_pages(SLOTS * size).max(2 * page_size());
        let freed = pool.take_freed(len);
        let mut map = pool.reuse_or_map(freed, len)?;
        let (start, slots) = (map.as_mut_ptr(), map.len() / size);
        let free = (0..slots as u16).rev().collect();
        Ok(Self { map: ManuallyDrop::new(map), start, free, slots })
    }

    fn is_empty(&self) -> bool {
        self.free.len() == self.slots
    }
}

impl Deref for Slot {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: its slab stays mapped while this is out, and no other slot has these bytes.
        unsafe { slice::from_raw_parts(self.start, self.size as usize) }
    }
}

impl DerefMut for Slot {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.start, self.size as usize) }
    }
}
