//! The buffers that a session has freed. cubecl tells only later whether it could make a buffer, so
//! each new one costs a wait for its thread. A repeated step takes them all from here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use cubecl::server::Handle;
use tensor_compute::Reservation;

use crate::gpu::Gpu;

/// Every API binds a buffer at a multiple of this many bytes.
pub const ALIGNMENT: u64 = 256;
/// cubecl searches all its small buffers for each new one. So those of up to this many bytes are cut
/// from slabs, and stay with their session.
pub const TINY: u64 = 4 << 10;
pub const SLAB: u64 = 256 << 10;

pub struct Pool {
    gpu: Arc<Gpu>,
    /// By their sizes, each with what counts it if it is not tiny. Commands run in order, so the next
    /// one may use a buffer that was just freed.
    free: RefCell<HashMap<u64, Vec<Spare>>>,
}

type Spare = (Handle, Option<Reservation>);

impl Pool {
    pub fn new(gpu: Arc<Gpu>) -> Rc<Self> {
        Rc::new(Self { gpu, free: RefCell::default() })
    }

    pub fn take(&self, size: u64) -> Option<Handle> {
        self.free.borrow_mut().get_mut(&size)?.pop().map(|(buffer, _)| buffer)
    }

    /// Keeps `buffer`, if the device has room for that beside its budget.
    pub fn put(&self, buffer: Handle) {
        let size = buffer.size_in_used();
        let spare = &self.gpu.spare;
        let mut counted = None;
        if size > TINY {
            if size <= spare.limit() && spare.used() + size > spare.limit() {
                self.clear();
            }
            let Ok(reserved) = spare.reserve(size) else { return };
            counted = Some(reserved);
        }
        self.free.borrow_mut().entry(size).or_default().push((buffer, counted));
    }

    /// Keeps the pieces of `size` of a slab.
    pub fn put_slab(&self, slab: &Handle, size: u64) {
        for start in (0..SLAB / size).map(|index| index * size) {
            self.put(slab.clone().offset_start(start).offset_end(SLAB - start - size));
        }
    }

    /// Gives all but the tiny buffers back to cubecl.
    pub fn clear(&self) {
        self.free.borrow_mut().retain(|size, _| *size <= TINY);
    }
}

impl Drop for Pool {
    /// The session and all its tensors are gone, so the driver gets their memory back.
    fn drop(&mut self) {
        drop(self.free.take());
        if !std::thread::panicking() {
            let _ = self.gpu.runtime.submit(|client| client.memory_cleanup());
        }
    }
}
