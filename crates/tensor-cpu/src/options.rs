//! Makes the CPU backend.

use std::path::Path;
use std::sync::Arc;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tensor_compute::{Backend, MemoryBudget};
use tensor_ir::{Capabilities, DTypeSet, DeviceInfo, DeviceKind};

use crate::buffer::{Allocator, Packings, Pools, Spare};
use crate::context::Context;
use crate::server::Session;
use crate::simd::Isa;
use crate::threads::ThreadPool;
use crate::{cgroup, fusion};

/// What a server takes beside its limit. In a small cgroup, a tenth would not hold that.
const PROCESS_OVERHEAD: u64 = 128 << 20;

/// The settings of a CPU backend.
#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    threads: Option<usize>,
    memory_limit: Option<u64>,
    isa: Option<Isa>,
    is_unfused: bool,
    large: Option<usize>,
}

impl CpuOptions {
    /// The most threads that one backend takes.
    pub const MAX_THREADS: usize = 1024;

    /// How many threads run a kernel. The default is one for each physical core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The bytes that all sessions may hold. The default is nine tenths of the machine's memory, or
    /// of what the process's cgroup allows.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Uses the portable kernels, whatever vector instructions the CPU has.
    pub fn portable(mut self, portable: bool) -> Self {
        self.isa = portable.then_some(Isa::PORTABLE);
        self
    }

    /// These options with each instruction set that the CPU has, for tests.
    #[doc(hidden)]
    pub fn for_each_instruction_set(&self) -> Vec<Self> {
        Isa::available().map(|isa| Self { isa: Some(isa), ..self.clone() }).collect()
    }

    /// Whether chains of ops run as one kernel, as they do by default. Results have the same bits
    /// either way, but for which NaN a NaN is.
    pub fn fusion(mut self, fusion: bool) -> Self {
        self.is_unfused = !fusion;
        self
    }

    /// Treats ops as large from so many elements on, so that small test cases reach their kernels.
    #[doc(hidden)]
    pub fn large_from(mut self, elements: usize) -> Self {
        self.large = Some(elements);
        self
    }

    /// Makes the backend. Its threads start with the first kernel that is worth sharing out.
    #[doc(hidden)]
    pub fn build(&self) -> Backend {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted);
        let isa = self.isa.unwrap_or_else(Isa::best);
        let threads = self.threads.unwrap_or_else(cores).clamp(1, Self::MAX_THREADS);
        let limit = self.memory_limit.unwrap_or_else(|| {
            default_limit(system.total_memory(), cgroup::memory_limit(Path::new("/")))
        });
        let pools = Pools::new(limit / 16);
        let packings = Packings::new(limit / 16);
        let budget =
            MemoryBudget::with_cache(limit, Arc::new(Spare(packings.clone(), pools.clone())));

        let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|b| !b.is_empty());
        let plural = if threads == 1 { "" } else { "s" };
        let name = format!("{} ({}, {threads} thread{plural})", brand.unwrap_or("CPU"), isa.name());
        let capabilities = Capabilities::core_and(DTypeSet::ALL, crate::dispatch::has_kernel);
        let info = DeviceInfo::new(&name, DeviceKind::Cpu, capabilities);
        let pool = Arc::new(ThreadPool::new(threads));
        let (fuses, large) = (!self.is_unfused, self.large.unwrap_or(fusion::LARGE));
        Backend::new(info, budget, move |budget| {
            let allocator = Allocator::new(budget, &pools);
            Session::new(Context::new(isa, pool.clone(), allocator, packings.clone()), fuses, large)
        })
    }
}

fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |physical| physical.min(allowed))
}

fn default_limit(machine: u64, cgroup: Option<u64>) -> u64 {
    // A platform that does not tell its memory gives 0.
    let Some(total) = cgroup.into_iter().chain((machine > 0).then_some(machine)).min() else {
        return u64::MAX;
    };
    (total / 10 * 9).min(total - PROCESS_OVERHEAD.min(total / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_limit_leaves_the_process_room_in_its_cgroup() {
        assert_eq!(default_limit(20 << 30, None), 18 << 30);
        assert_eq!(default_limit(20 << 30, Some(1 << 62)), 18 << 30);
        assert_eq!(default_limit(20 << 30, Some(10 << 30)), 9 << 30);
        assert_eq!(default_limit(20 << 30, Some(512 << 20)), 384 << 20);
        assert_eq!(default_limit(0, None), u64::MAX);
    }
}
