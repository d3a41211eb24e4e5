//! Makes the CPU backend.

use std::sync::Arc;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tensor_compute::{Backend, MemoryBudget};
use tensor_ir::{Capabilities, DeviceInfo, DeviceKind};

use crate::buffer::Allocator;
use crate::context::Context;
use crate::simd::Isa;
use crate::threads::ThreadPool;

/// The settings of a CPU backend.
#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    threads: Option<usize>,
    memory_limit: Option<u64>,
    portable: bool,
}

impl CpuOptions {
    /// The most threads that one backend takes.
    pub const MAX_THREADS: usize = 1024;

    /// How many threads run a kernel. The default is one for each physical core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The bytes that all sessions may hold. The default is nine tenths of the machine's memory.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Uses the portable kernels, whatever vector instructions the processor has.
    pub fn portable(mut self, portable: bool) -> Self {
        self.portable = portable;
        self
    }

    /// Makes the backend. Its threads start with the first kernel that is worth sharing out.
    #[doc(hidden)]
    pub fn build(&self) -> Backend {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted);
        let isa = if self.portable { Isa::PORTABLE } else { Isa::best() };
        let threads = self.threads.unwrap_or_else(cores).clamp(1, Self::MAX_THREADS);
        let budget = MemoryBudget::new(self.memory_limit.unwrap_or_else(|| usable_memory(&system)));

        let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|b| !b.is_empty());
        let plural = if threads == 1 { "" } else { "s" };
        let name = format!("{} ({}, {threads} thread{plural})", brand.unwrap_or("CPU"), isa.name());
        let info = DeviceInfo::new(&name, DeviceKind::Cpu, Capabilities::all());
        let pool = Arc::new(ThreadPool::new(threads));
        let spare = MemoryBudget::new(budget.limit() / 16);
        Backend::new(info, budget, move |budget| {
            Context::new(isa, pool.clone(), Allocator::new(budget, spare.clone()))
        })
    }
}

fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |physical| physical.min(allowed))
}

fn usable_memory(system: &System) -> u64 {
    match system.total_memory() {
        0 => u64::MAX, // The platform does not say.
        total => {
            system.cgroup_limits().map_or(total, |group| group.total_memory.min(total)) / 10 * 9
        }
    }
}
