//! Buffers from cubecl's memory manager, counted against the budget before it is asked.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::client::Client;
use cubecl::server::Handle;
use cubecl::{MemoryAllocationMode, MemoryScope};
use tensor_ir::{DType, Error, ErrorKind, Layout, Result};

use crate::context::Context;
use crate::gpu::Gpu;
use crate::kernels::elementwise;
use crate::pool::{ALIGNMENT, SLAB, TINY};
use crate::view::{Storage, View, too_large};

/// cubecl's pages grow to the largest buffer that is cut from them, so one of this many bytes is an
/// allocation of its own.
const LARGE: u64 = 16 << 20;
/// By how much the memory in use grows before the driver is asked again how much is free.
const CHECK_STEP: u64 = 64 << 20;

impl Context {
    /// A row-major tensor in one buffer. It may hold what another session left there, so a kernel
    /// must write all of it.
    pub fn allocate(&mut self, dims: &[usize], dtype: DType) -> Result<View> {
        let len: usize = dims.iter().product();
        let bytes = (len as u64).saturating_mul(dtype.size() as u64);
        // Past the budget too, that is the clearer cause.
        if bytes > self.gpu.features.buffer_limit && bytes <= self.budget.tightest().1 {
            return Err(too_large(format_args!("a result of {bytes} bytes")));
        }
        self.storage(dims, dtype, len)
    }

    /// The same for an upload, cut between rows into as many buffers as it needs.
    pub fn allocate_parts(&mut self, dims: &[usize], dtype: DType) -> Result<View> {
        let len: usize = dims.iter().product();
        let buffer_limit = self.gpu.features.buffer_limit;
        let limit = buffer_limit as usize / dtype.size();
        // Four rows are whole words and whole vectors, whatever their length.
        let four_rows = 4 * dims.last().unwrap_or(&1);
        let part_len = if len <= limit { len } else { limit / four_rows * four_rows };
        if part_len == 0 && len > 0 {
            let message = format!(
                "its rows are too long for this adapter's buffer limit of {buffer_limit} bytes"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.storage(dims, dtype, part_len)
    }

    /// How many rows of `row_bytes` a scratch buffer of at most `bytes` should have: a multiple of 128
    /// if it can, at least one, and few enough to leave room for several such buffers.
    pub fn fitting(&self, bytes: usize, row_bytes: usize) -> usize {
        let (used, limit) = self.budget.tightest();
        let room = (self.gpu.features.buffer_limit / 2).min(limit.saturating_sub(used) / 8);
        let rows = bytes.min(room as usize) / row_bytes;
        if rows < 128 { rows.max(1) } else { rows / 128 * 128 }
    }

    /// Fills what [`allocate_parts`](Self::allocate_parts) has made with zeros.
    pub fn clear(&mut self, view: &View) -> Result<()> {
        let len = view.storage.bytes.div_ceil(4);
        let words = view.retyped(DType::U32).with(Layout::packed(&[len]));
        for (_, piece) in words.pieces(0)? {
            elementwise::fill(self, &piece, 0.into())?;
        }
        Ok(())
    }

    fn storage(&mut self, dims: &[usize], dtype: DType, part_len: usize) -> Result<View> {
        let layout = Layout::packed(dims);
        let len = layout.numel();
        let part_len = part_len.max(1);
        let counted = self.budget.reserve((len as u64).saturating_mul(dtype.size() as u64))?;
        let part = |start: usize| self.buffer((part_len.min(len - start) * dtype.size()) as u64);
        let storage = Storage {
            parts: (0..len.max(1)).step_by(part_len).map(part).collect::<Result<_>>()?,
            part_bytes: (part_len * dtype.size()).next_multiple_of(4),
            bytes: len * dtype.size(),
            owner: Cell::new(Some((self.pool.clone(), counted))),
            is_spoilt: Cell::new(false),
            shared: OnceCell::new(),
        };
        Ok(View { storage: Rc::new(storage), layout, dtype })
    }

    /// A buffer of at least `bytes`, which the budget has counted.
    fn buffer(&mut self, bytes: u64) -> Result<Handle> {
        // Sizes that differ by less than 3% share their buffers.
        let step = if bytes < LARGE { bytes.next_power_of_two() / 64 } else { 0 };
        let size = bytes.max(1).next_multiple_of(step.max(ALIGNMENT));
        loop {
            match self.pool.take(size) {
                Some(buffer) => return Ok(buffer),
                None if size > TINY => return self.new_buffer(size),
                None => {
                    let slab = self.new_buffer(SLAB)?;
                    self.pool.put_slab(&slab, size);
                }
            }
        }
    }

    pub fn new_buffer(&mut self, size: u64) -> Result<Handle> {
        if let Ok(buffer) = self.gpu.buffer(size) {
            return Ok(buffer);
        }
        // The driver frees memory only once the commands that use it have run.
        self.gpu.spares.clear();
        self.finish()?;
        self.gpu.runtime.submit(|client| client.memory_cleanup())?;
        self.finish()?;
        self.gpu.buffer(size)
    }
}

impl Gpu {
    #[allow(unsafe_code, reason = "cubecl's safe form sets the mode of another stream")]
    fn buffer(&self, size: u64) -> Result<Handle> {
        let used = self.budget.used();
        if used >= self.checked_use.fetch_min(used, Relaxed) + CHECK_STEP {
            self.check_room(size)?;
            self.checked_use.store(used, Relaxed);
        }
        let runtime = &self.runtime;
        let allocate = |client: &Client| {
            let buffer = client.empty(size as usize);
            let is_made = client.check([&buffer]).is_ok();
            if !runtime.ran_out.swap(false, Relaxed) && is_made {
                return Ok(Some(buffer));
            }
            // An invalid page that the driver has made must go before another session gets part of it.
            drop(buffer);
            client.memory_cleanup().map(|()| None)
        };
        let allocate_apart = |client: &Client| {
            // SAFETY: no other call runs between these two, and the second restores the default.
            unsafe { client.allocation_mode(MemoryAllocationMode::Dedicated) };
            let buffer = allocate(client);
            // SAFETY: as above.
            unsafe { client.allocation_mode(MemoryAllocationMode::Auto) };
            buffer
        };
        let buffer = if size < LARGE {
            runtime.call(|client| client.exclusive(|| allocate(client))?)?
        } else {
            // A change of the mode submits the commands so far.
            runtime.submit(|client| client.exclusive(|| allocate_apart(client))?)?.0
        };
        buffer.ok_or_else(|| out_of_memory(format!("the GPU's driver refused {size} bytes")))
    }

    /// Has cubecl give up freed pages if they pass the limit, and refuses `size` more bytes if other
    /// programs have taken what the budget counted on.
    fn check_room(&self, size: u64) -> Result<()> {
        let report = |client: &Client| Ok(client.memory_report(MemoryScope::Device).usage());
        let (usage, _) = self.runtime.submit(report)?;
        let kept = usage.bytes_reserved.saturating_sub(usage.bytes_in_use);
        if self.budget.used() + kept > self.budget.limit() {
            self.runtime.submit(|client| client.memory_cleanup())?;
        }
        match (self.runtime.free_memory)() {
            Some(free) if free < size + CHECK_STEP => Err(out_of_memory(format!(
                "{size} bytes are needed, and other programs have left the GPU {free}"
            ))),
            _ => Ok(()),
        }
    }
}

fn out_of_memory(cause: String) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("out of memory: {cause}"))
}
