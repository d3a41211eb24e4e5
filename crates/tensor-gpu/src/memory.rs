//! Buffers from cubecl's memory manager, counted against the budget before it is asked.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::server::Handle;
use cubecl::{MemoryAllocationMode, MemoryScope};
use tensor_ir::{DType, Error, ErrorKind, Layout, Result};

use crate::context::Context;
use crate::gpu::Gpu;
use crate::kernels::elementwise;
use crate::view::{Storage, View, too_large};

/// cubecl's pages grow to the largest buffer that is cut from them. So a weight of this many bytes
/// is an allocation of its own, and so is a result of sixteen times as many.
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
        self.storage(dims, dtype, len, 16 * LARGE)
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
        self.storage(dims, dtype, part_len, LARGE)
    }

    /// Fills what [`allocate_parts`](Self::allocate_parts) has made with zeros.
    pub fn clear(&mut self, view: &View) -> Result<()> {
        let len = view.storage.bytes.next_multiple_of(4) / 4;
        let words = view.retyped(DType::U32).with(Layout::packed(&[len]));
        for (_, piece) in words.pieces(0)? {
            elementwise::fill(self, &piece, 0.into())?;
        }
        Ok(())
    }

    fn storage(
        &mut self,
        dims: &[usize],
        dtype: DType,
        part_len: usize,
        apart: u64,
    ) -> Result<View> {
        let layout = Layout::packed(dims);
        let len = layout.numel();
        let part_len = part_len.max(1);
        let counted = self.budget.reserve((len as u64).saturating_mul(dtype.size() as u64))?;
        let part = |start: usize| {
            let bytes = (part_len.min(len - start) * dtype.size()).max(1).next_multiple_of(16);
            self.gpu.buffer(bytes as u64, bytes as u64 >= apart)
        };
        let storage = Storage {
            parts: (0..len.max(1)).step_by(part_len).map(part).collect::<Result<_>>()?,
            part_bytes: (part_len * dtype.size()).next_multiple_of(4),
            bytes: len * dtype.size(),
            counted: Cell::new(Some(counted)),
            shared: OnceCell::new(),
        };
        Ok(View { storage: Rc::new(storage), layout, dtype })
    }
}

impl Gpu {
    /// A buffer that the budget has counted.
    #[allow(unsafe_code, reason = "cubecl's safe form sets the mode of another stream")]
    fn buffer(&self, bytes: u64, is_apart: bool) -> Result<Handle> {
        let used = self.budget.used();
        let has_grown = used >= self.checked_use.fetch_min(used, Relaxed) + CHECK_STEP;
        if bytes < LARGE && !has_grown {
            return self.runtime.call(|client| Ok(client.empty(bytes as usize)));
        } else if has_grown {
            self.make_room(bytes)?;
            self.checked_use.store(used, Relaxed);
        }
        let allocate = |client: &cubecl::client::Client| {
            let mode =
                if is_apart { MemoryAllocationMode::Dedicated } else { MemoryAllocationMode::Auto };
            // SAFETY: no other call runs between these two, and the second restores the default.
            unsafe { client.allocation_mode(mode) };
            let handle = client.empty(bytes as usize);
            // SAFETY: as above.
            unsafe { client.allocation_mode(MemoryAllocationMode::Auto) };
            client.check([&handle]).is_ok().then_some(handle)
        };
        let handle = self.runtime.call(|client| client.exclusive(|| allocate(client)))?;
        handle.ok_or_else(|| out_of_memory(format!("the GPU's driver refused {bytes} bytes")))
    }

    /// Has cubecl give up freed memory if that is in the way of `bytes` more, and refuses them if
    /// other programs have taken what the budget counted on.
    fn make_room(&self, bytes: u64) -> Result<()> {
        let kept = || {
            let usage = self
                .runtime
                .call(|client| Ok(client.memory_report(MemoryScope::Device).usage()))?;
            Ok::<_, Error>(usage.bytes_reserved.saturating_sub(usage.bytes_in_use))
        };
        let free = || (self.runtime.free_memory)().unwrap_or(u64::MAX);
        let limit = self.budget.limit();
        let needed = bytes + CHECK_STEP;
        if self.budget.used() + kept()? > limit.saturating_add(limit / 16) || free() < needed {
            self.runtime.call(|client| client.memory_cleanup())?;
            let free = free();
            if free < needed {
                return Err(out_of_memory(format!(
                    "{bytes} bytes are needed, and other programs have left the GPU {free}"
                )));
            }
        }
        Ok(())
    }
}

fn out_of_memory(cause: String) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("out of memory: {cause}"))
}
