//! A device that sessions can be opened on.

use std::{fmt, sync::Arc};

use tensor_ir::{DeviceInfo, Result};

use crate::channel::Worker;
use crate::runner::Runner;
use crate::{ComputeServer, MemoryBudget, MpscComputeChannel};

/// A device that sessions can be opened on, with its [`ComputeServer`]'s type erased.
#[derive(Clone)]
pub struct Backend {
    info: Arc<DeviceInfo>,
    budget: MemoryBudget,
    run: Arc<dyn Fn(Worker) + Send + Sync>,
}

impl Backend {
    /// A device whose sessions each get a server from `open`, called on the session's own thread.
    /// The servers take their memory from `budget`.
    pub fn new<S: ComputeServer>(
        info: DeviceInfo,
        budget: MemoryBudget,
        open: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        let info = Arc::new(info);
        let shared = (info.clone(), budget.clone());
        let run = move |worker: Worker| {
            let mut runner = Runner::new(open(), shared.0.clone(), shared.1.clone());
            worker.run(|request, stopped| runner.handle(request, stopped));
        };
        Self { info, budget, run: Arc::new(run) }
    }

    /// What the device is and what it runs.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The memory that its sessions share.
    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// Starts a session. `done` is called on its thread with the cost of each finished request.
    pub fn open(&self, done: impl FnMut(u64) + Send + 'static) -> Result<MpscComputeChannel> {
        let run = self.run.clone();
        MpscComputeChannel::spawn(Box::new(done), move |worker| run(worker))
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.info.name()).finish()
    }
}
