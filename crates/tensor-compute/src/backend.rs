//! A device that sessions can be opened on.

use std::{fmt, sync::Arc};

use tensor_ir::{Capabilities, DeviceInfo, Result, TensorId};

use crate::channel::Worker;
use crate::custom::CustomHandlers;
use crate::loader::SharedWeights;
use crate::runner::Runner;
use crate::{ComputeServer, CustomHandler, MemoryBudget, MpscComputeChannel};

/// A device that sessions can be opened on, with its [`ComputeServer`]'s type erased.
#[derive(Clone)]
pub struct Backend {
    info: Arc<DeviceInfo>,
    budget: MemoryBudget,
    pub(crate) custom: Arc<CustomHandlers>,
    pub(crate) weights: Arc<SharedWeights>,
    pub(crate) max_tensors: u32,
    health: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    run: Arc<dyn Fn(Backend, Worker) + Send + Sync>,
}

impl Backend {
    /// A device whose sessions each get a server from `open`, called on the session's own thread.
    /// A server takes its memory from the budget that `open` is given, which lies within `budget`.
    pub fn new<S: ComputeServer>(
        info: DeviceInfo,
        budget: MemoryBudget,
        open: impl Fn(MemoryBudget) -> S + Send + Sync + 'static,
    ) -> Self {
        let run = move |backend: Self, mut worker: Worker| {
            let mut server = open(backend.budget.clone());
            server.set_stop_flag(worker.stop_flag());
            // The runner is dropped before the worker, whose end says that its memory is free.
            worker.run(Runner::new(server, backend));
        };
        Self {
            info: Arc::new(info),
            budget,
            custom: Arc::default(),
            weights: Arc::default(),
            max_tensors: TensorId::LIMIT,
            health: Arc::new(|| Ok(())),
            run: Arc::new(run),
        }
    }

    /// The same device, which is unhealthy while `check` fails, as when a GPU is lost.
    ///
    /// A server calls `check` for each request to `/healthz`, so it must not block. Its error is
    /// shown there to anyone who asks.
    pub fn with_health(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { health: Arc::new(check), ..self }
    }

    /// Runs the check of [`with_health`](Self::with_health). Without one, a device is healthy.
    pub fn check_health(&self) -> Result<()> {
        (self.health)()
    }

    /// The same device, whose new sessions keep to `budget` and hold at most `max_tensors` each.
    #[doc(hidden)]
    pub fn limited(&self, budget: MemoryBudget, max_tensors: u32) -> Self {
        Self { budget, max_tensors, ..self.clone() }
    }

    /// The same device, listing only the core ops, so that clients decompose the others.
    #[doc(hidden)]
    pub fn core_only(self) -> Self {
        let core = Capabilities::core(self.info.dtypes());
        let info = DeviceInfo::new(self.info.name(), self.info.kind(), core);
        Self { info: Arc::new(info.with_tensor_cores(self.info.tensor_cores())), ..self }
    }

    /// What the device is and what it runs.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The memory that its sessions share.
    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// The same device, whose new sessions can call `handler`.
    #[doc(hidden)]
    pub fn with_handler(mut self, handler: Arc<dyn CustomHandler>) -> Self {
        Arc::make_mut(&mut self.custom).insert(handler.name().to_owned(), handler);
        self
    }

    /// Starts a session. `done` is called on its thread with the cost of each finished request.
    #[doc(hidden)]
    pub fn open(&self, done: impl FnMut(u64) + Send + 'static) -> Result<MpscComputeChannel> {
        let backend = self.clone();
        MpscComputeChannel::spawn(Box::new(done), move |worker| {
            (backend.run.clone())(backend, worker)
        })
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.info.name()).finish()
    }
}
