//! One session's state on a GPU.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use tensor_compute::{MemoryBudget, StopFlag};
use tensor_ir::{DType, Error, Layout, Result};

use crate::faults::{Faults, Flag};
use crate::fusion::Deferred;
use crate::gpu::Gpu;
use crate::memory::Allocator;
use crate::stream::Stream;
use crate::view::{Storage, View, too_large};

pub struct Context {
    pub gpu: Arc<Gpu>,
    pub budget: MemoryBudget,
    /// Looked at before each launch.
    pub stop: StopFlag,
    pub stream: Stream,
    pub faults: Faults,
    pub deferred: Deferred,
    pub counts: Counts,
    /// What reads go through.
    pub staging: Option<wgpu::Buffer>,
    allocator: Rc<Allocator>,
}

#[derive(Default)]
pub struct Counts {
    pub launches: u64,
    pub compilations: u64,
    pub copies: u64,
    /// Matmuls that cubek has computed.
    pub cooperative: u64,
    /// Those of them that ran on tensor cores.
    pub tensor_core_launches: u64,
}

impl Context {
    pub fn new(gpu: Arc<Gpu>, budget: MemoryBudget) -> Self {
        let (stream, allocator) = (Stream::new(gpu.clone()), Allocator::new(gpu.clone()));
        Self {
            budget,
            gpu,
            stop: StopFlag::default(),
            stream,
            allocator,
            faults: Faults::default(),
            deferred: Deferred::default(),
            counts: Counts::default(),
            staging: None,
        }
    }

    /// A row-major tensor in one buffer, for a kernel to fill.
    pub fn allocate(&mut self, dims: &[usize], dtype: DType) -> Result<View> {
        let len: usize = dims.iter().product();
        let bytes = (len as u64).saturating_mul(dtype.size() as u64);
        // Past the budget too, that is the clearer cause.
        if bytes > self.gpu.buffer_limit && bytes <= self.budget.tightest().1 {
            return Err(too_large(format_args!("a result of {bytes} bytes")));
        }
        self.storage(dims, dtype, len)
    }

    /// A tensor of zeros, cut between rows into as many buffers as it needs.
    pub fn zeros(&mut self, dims: &[usize], dtype: DType) -> Result<View> {
        let (len, limit) =
            (dims.iter().product::<usize>(), self.gpu.buffer_limit as usize / dtype.size());
        // Four rows are whole words and whole vectors, whatever their length.
        let four_rows = 4 * dims.last().unwrap_or(&1);
        let part_len = if len <= limit { len } else { limit / four_rows * four_rows };
        if part_len == 0 && len > 0 {
            return Err(Error::new(
                tensor_ir::ErrorKind::Unsupported,
                format!(
                    "its rows are too long for this adapter's buffer limit of {} bytes",
                    self.gpu.buffer_limit
                ),
            ));
        }
        let view = self.storage(dims, dtype, part_len)?;
        view.storage
            .parts
            .iter()
            .filter(|part| part.reused)
            .for_each(|part| self.stream.clear(&part.raw));
        Ok(view)
    }

    fn storage(&mut self, dims: &[usize], dtype: DType, part_len: usize) -> Result<View> {
        let (layout, part_len) = (Layout::packed(dims), part_len.max(1));
        let (len, size) = (layout.numel(), dtype.size() as u64);
        let mut counted = self.budget.reserve((len as u64).saturating_mul(size))?;
        if self.allocator.should_drain() {
            self.stream.finish()?;
        }
        let part = |start: usize| {
            let bytes = part_len.min(len - start) as u64 * size;
            self.allocator.allocate(bytes, counted.split_off(bytes))
        };
        let parts = (0..len.max(1)).step_by(part_len).map(part).collect::<Result<_>>()?;
        let storage = Storage {
            parts,
            part_bytes: part_len * dtype.size(),
            bytes: len * dtype.size(),
            shared: OnceCell::new(),
        };
        Ok(View { storage: Rc::new(storage), layout, dtype })
    }

    /// A flag for the running op, with what to say of the value that raises it.
    pub fn flag(
        &mut self,
        op: impl ToString + 'static,
        describe: impl FnOnce(i64) -> String + 'static,
    ) -> Result<Flag> {
        self.faults
            .flag(&self.gpu, move |value| Error::invalid(describe(value)).context(op.to_string()))
    }
}

impl Drop for Context {
    /// The driver frees the session's buffers only when it is next asked what has run.
    fn drop(&mut self) {
        if self.gpu.check_alive().is_ok() && !std::thread::panicking() {
            let _ = self.stream.finish();
            self.gpu
                .cooperative
                .iter()
                .filter(|_| self.counts.cooperative > 0)
                .for_each(|it| it.release());
        }
    }
}
