//! Buffers: counted against the budget before the driver is asked, and pooled.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use tensor_compute::Reservation;
use tensor_ir::Result;
use wgpu::BufferUsages;

use crate::gpu::Gpu;

pub const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);
const POOLED_BUFFERS: usize = 256;

/// One session's source of buffers. A freed one never passes to another session, and wgpu gives
/// new ones as zeros.
pub struct Allocator {
    gpu: Arc<Gpu>,
    freed: RefCell<Freed>,
}

#[derive(Default)]
struct Freed {
    /// Oldest first. Commands run in order, so the next one may use a buffer that was just freed.
    pool: VecDeque<(wgpu::Buffer, Reservation)>,
    /// Bytes that the driver frees only when the commands that are queued have run.
    retired: u64,
}

pub struct Buffer {
    pub raw: wgpu::Buffer,
    /// Whether it may hold what this session left in it.
    pub reused: bool,
    /// None for a buffer that sessions share. That is counted elsewhere, and never pooled.
    owner: Cell<Option<(Rc<Allocator>, Reservation)>>,
}

impl Allocator {
    pub fn new(gpu: Arc<Gpu>) -> Rc<Self> {
        Rc::new(Self { gpu, freed: RefCell::default() })
    }

    /// A buffer for `counted`, which is `bytes`.
    pub fn allocate(self: &Rc<Self>, bytes: u64, counted: Reservation) -> Result<Buffer> {
        let size = bytes.max(1).next_multiple_of(16);
        let pool = &mut self.freed.borrow_mut().pool;
        let fitting =
            pool.iter().rposition(|(buffer, _)| (size..=size + size / 16).contains(&buffer.size()));
        let raw = match fitting.and_then(|at| pool.remove(at)) {
            Some((buffer, _)) => buffer,
            None => self.gpu.buffer(size, STORAGE)?,
        };
        Ok(Buffer { raw, reused: fitting.is_some(), owner: Some((self.clone(), counted)).into() })
    }

    /// Whether so much memory awaits the queued commands that they should be waited for now.
    pub fn should_drain(&self) -> bool {
        let retired = &mut self.freed.borrow_mut().retired;
        *retired > self.gpu.spare.limit() / 2 && std::mem::take(retired) > 0
    }
}

impl Buffer {
    pub fn shared(raw: wgpu::Buffer) -> Self {
        Self { raw, reused: false, owner: Cell::new(None) }
    }

    /// Makes this a shared buffer, and gives what counts it.
    pub fn disown(&self) -> Option<Reservation> {
        self.owner.take().map(|(_, counted)| counted)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some((allocator, _counted)) = self.owner.take() else { return };
        let (Freed { pool, retired }, spare) =
            (&mut *allocator.freed.borrow_mut(), &allocator.gpu.spare);
        let size = self.raw.size();
        while size <= spare.limit()
            && (pool.len() == POOLED_BUFFERS || spare.used() + size > spare.limit())
            && let Some((oldest, _)) = pool.pop_front()
        {
            *retired += oldest.size();
        }
        match spare.reserve(size) {
            Ok(counted) => pool.push_back((self.raw.clone(), counted)),
            Err(_) => *retired += size,
        }
    }
}
