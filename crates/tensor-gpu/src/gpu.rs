//! A device that sessions share: its budget, its compiled kernels and its tuning.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cubecl::prelude::KernelId;
use parking_lot::RwLock;
use tensor_compute::MemoryBudget;
use tensor_ir::Result;

use crate::GpuOptions;
use crate::features::{Features, Speed};
use crate::pool::{ALIGNMENT, Spares};
use crate::runtime::Runtime;
use crate::tune::Tunings;

/// cubecl keeps each kernel that it has compiled. Past this many, only those of a fixed set are added.
const KERNEL_LIMIT: usize = 4096;

pub struct Gpu {
    pub runtime: Arc<Runtime>,
    pub features: Features,
    pub budget: MemoryBudget,
    pub spares: Spares,
    /// How many commands its sessions have queued.
    pub commands: AtomicU64,
    /// What the budget held when the driver was last asked how much is free.
    pub checked_use: AtomicU64,
    pub tunings: Tunings,
    pub only_routine: Option<usize>,
    kernels: RwLock<HashSet<KernelId>>,
    kernel_limit: usize,
}

impl Gpu {
    /// A device on `runtime`, whose adapter has `memory` bytes.
    pub fn new(runtime: Arc<Runtime>, memory: u64, options: &GpuOptions) -> Self {
        let mut features = runtime.features.clone();
        let buffer_limit = features.buffer_limit.min(options.buffer_limit.unwrap_or(u64::MAX));
        features.buffer_limit = buffer_limit.max(ALIGNMENT) / ALIGNMENT * ALIGNMENT;
        let free = (runtime.free_memory)().unwrap_or(memory).min(memory);
        let limit = options.memory_limit.unwrap_or(free / 10 * 9);
        Self {
            budget: MemoryBudget::new(limit),
            spares: Spares::new(limit / 16),
            commands: AtomicU64::new(0),
            checked_use: AtomicU64::new(0),
            tunings: Tunings::open(options.tuning_folder.clone(), &runtime.identity),
            only_routine: options.only_routine,
            kernels: RwLock::default(),
            kernel_limit: options.kernel_limit.unwrap_or(KERNEL_LIMIT),
            runtime,
            features,
        }
    }

    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.runtime.loss.check()
    }

    /// Whether routines compete that take a software driver from 5 seconds to a minute to compile.
    pub fn tunes_widely(&self) -> bool {
        self.features.speed != Speed::Software || self.only_routine.is_some()
    }

    pub fn has_kernel(&self, id: &KernelId) -> bool {
        self.kernels.read().contains(id)
    }

    pub fn has_room_for_kernels(&self) -> bool {
        self.kernels.read().len() < self.kernel_limit
    }

    pub fn add_kernel(&self, id: KernelId) {
        self.kernels.write().insert(id);
    }
}
