//! One session's state on a GPU.

use std::rc::Rc;
use std::sync::Arc;

use tensor_compute::fusion::Deferred;
use tensor_compute::{MemoryBudget, StopFlag};
use tensor_ir::{Error, Result};

use crate::faults::{BUFFER_BYTES, Faults, Flag};
use crate::gpu::Gpu;
use crate::kernels::token_writes::Held;
use crate::pool::Pool;
use crate::queue::Queue;

pub struct Context {
    pub gpu: Arc<Gpu>,
    pub budget: MemoryBudget,
    /// Looked at before each dispatch, and while waiting.
    pub stop: StopFlag,
    pub pool: Rc<Pool>,
    pub queue: Queue,
    pub faults: Faults,
    pub deferred: Deferred<Self>,
    pub held: Held,
    pub counts: Counts,
    /// Set when work has failed whose results were given out. Nothing can be trusted after that.
    pub broken: Option<Error>,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub launches: u64,
    pub compilations: u64,
    pub copies: u64,
    pub tensor_core_launches: u64,
}

impl Context {
    pub fn new(gpu: Arc<Gpu>, budget: MemoryBudget) -> Self {
        Self {
            pool: Pool::new(gpu.clone(), &budget),
            gpu,
            budget,
            stop: StopFlag::default(),
            queue: Queue::default(),
            faults: Faults::default(),
            deferred: Deferred::default(),
            held: Held::default(),
            counts: Counts::default(),
            broken: None,
        }
    }

    /// Whether the session can go on.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.gpu.check_alive()?;
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// A flag for the running op, with what to say of the value that raises it.
    pub fn flag(
        &mut self,
        op: impl ToString + 'static,
        describe: impl FnOnce(i64) -> String + 'static,
    ) -> Result<Flag> {
        let describe = move |value| Error::invalid(describe(value)).context(op.to_string());
        if !self.faults.has_buffer() {
            let buffer = self.new_buffer(BUFFER_BYTES as u64)?;
            self.write_buffer(&buffer, vec![0; BUFFER_BYTES])?;
            self.faults.add_buffer(buffer);
        }
        self.faults.flag(describe)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.drain();
        }
    }
}
