//! Weights in the form that a kernel reads, kept between ops.
//!
//! A packing belongs to its weight's buffer, and goes when that is written or freed. It counts
//! against no budget, and makes way when the device needs the room.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tensor_ir::{DType, Dims};

use super::Buffer;
use crate::kernels::matmul::Format;
use crate::mapping::{Mapper, Mapping, whole_pages};
use crate::tensor::CpuTensor;

/// The most views and forms that one buffer remembers. A strided gradient has one for each phase.
const MAX_ENTRIES: usize = 16;
/// A smaller packing is made again in less time than a mapping of its own would save.
const LEAST_BYTES: usize = 16 << 10;

/// Which view of a buffer was packed, and how.
#[derive(Clone, PartialEq)]
pub struct PackingKey {
    dims: Dims,
    strides: Dims,
    offset: usize,
    dtype: DType,
    form: (Format, u8),
}

impl PackingKey {
    pub fn new(weight: &CpuTensor, form: (Format, u8)) -> Self {
        let (layout, dtype) = (&weight.layout, weight.dtype);
        let (dims, strides) = (layout.dims().into(), layout.strides().into());
        Self { dims, strides, offset: layout.offset, dtype, form }
    }
}

/// One buffer's packings. Those without bytes have been asked for, and are not kept.
#[derive(Default)]
pub struct Entries(Mutex<Vec<(PackingKey, Option<Kept>)>>);

/// The bytes of a packing.
#[derive(Clone)]
pub struct Kept(Arc<Counted>);

struct Counted {
    map: Mapping,
    total: Arc<AtomicU64>,
}

impl Kept {
    pub fn bytes(&self) -> &[u8] {
        &self.0.map
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.map.len() as u64, Relaxed);
    }
}

pub enum Lookup {
    Found(Kept),
    SeenBefore,
    New,
}

/// What all sessions of a device keep.
#[derive(Debug)]
pub struct Packings {
    limit: u64,
    /// What the device's tensors and scratch space last left free.
    room: AtomicU64,
    bytes: Arc<AtomicU64>,
    /// The first to make way is first.
    owners: Mutex<VecDeque<Weak<Entries>>>,
}

impl Packings {
    /// Packings of at most `limit` bytes together.
    pub fn new(limit: u64) -> Arc<Self> {
        let (bytes, owners) = Default::default();
        Arc::new(Self { limit, room: AtomicU64::new(limit), bytes, owners })
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Looks for a packing of `buffer`, and notes that it was wanted.
    pub fn find(&self, buffer: &Buffer, key: &PackingKey) -> Lookup {
        let mut entries = buffer.packings.get_or_init(Arc::default).0.lock();
        match entries.iter().find(|(known, _)| known == key) {
            Some((_, Some(kept))) => Lookup::Found(kept.clone()),
            Some((_, None)) => Lookup::SeenBefore,
            None => {
                if entries.len() < MAX_ENTRIES {
                    entries.push((key.clone(), None));
                }
                Lookup::New
            }
        }
    }

    /// Keeps a copy of `bytes` for a key that was [seen before](Lookup::SeenBefore), if there is room.
    /// None makes way for it, or a model that does not fit would keep nothing for long enough.
    pub fn keep(&self, buffer: &Buffer, key: &PackingKey, bytes: &[u8]) {
        let len = whole_pages(bytes.len());
        let most = self.limit.min(self.room.load(Relaxed));
        let fits = |total: u64| Some(total + len as u64).filter(|total| *total <= most);
        let Some(entries) = buffer.packings.get() else { return };
        if len < LEAST_BYTES || self.bytes.fetch_update(Relaxed, Relaxed, fits).is_err() {
            return;
        }
        let Ok(mut map) = Mapper::default().map(len, 0) else {
            self.bytes.fetch_sub(len as u64, Relaxed);
            return;
        };
        map[..bytes.len()].copy_from_slice(bytes);
        let kept = Kept(Arc::new(Counted { map, total: self.bytes.clone() }));
        let mut owners = self.owners.lock();
        if owners.len() == owners.capacity() {
            owners.retain(|owner| owner.strong_count() > 0);
        }
        owners.push_back(Arc::downgrade(entries));
        if let Some((_, place)) = entries.0.lock().iter_mut().find(|(known, _)| known == key) {
            *place = Some(kept);
        }
    }

    /// Frees what it keeps past `bytes`.
    #[inline]
    pub fn shrink_to(&self, bytes: u64) {
        // This is called for each buffer, so it writes only when the limit is in sight.
        if self.room.load(Relaxed) != bytes.min(self.limit) {
            self.room.store(bytes.min(self.limit), Relaxed);
        }
        while self.bytes() > bytes {
            let Some(owner) = self.owners.lock().pop_front() else { return };
            if let Some(entries) = owner.upgrade() {
                entries.0.lock().clear();
            }
        }
    }
}
