//! What a session's kernels run with: memory, threads, an instruction set and its stop flag.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use parking_lot::Mutex;
use tensor_compute::{Reservation, StopFlag};
use tensor_ir::{DType, Meta, Result, Run};

use crate::buffer::{Allocator, Buffer, Packings};
use crate::compute_type::{self, ComputeType};
use crate::simd::Isa;
use crate::tensor::CpuTensor;
use crate::threads::{Task, ThreadPool};

/// About the work, counted in additions of one element, that repays handing a task to a thread.
const TASK_WORK: usize = 32 << 10;
/// The most work in a share of several rows: a few milliseconds.
const SHARE_WORK: usize = 4 << 20;
/// The most work in a task for the threads that sessions share: about a tenth of a second.
const LONG_TASK_WORK: usize = 128 << 20;
/// How many elements of a long row a kernel handles between two looks at the stop flag.
pub const SLICE: usize = 256 << 10;
/// How many elements a kernel handles at once, so that they stay in the first-level cache.
pub const BLOCK: usize = 1024;

pub struct Context {
    pub isa: Isa,
    pub threads: Arc<ThreadPool>,
    /// Looked at before each task. A task whose size follows its input also has to look by itself.
    pub stop: StopFlag,
    pub allocator: Allocator,
    pub packings: Arc<Packings>,
    /// Counts the packed block that the session's thread keeps from its first blocked matmul on.
    pub panels: OnceLock<Reservation>,
    /// Updates in place that had to copy first.
    pub copies: AtomicU64,
}

impl Context {
    pub fn new(
        isa: Isa,
        threads: Arc<ThreadPool>,
        allocator: Allocator,
        packings: Arc<Packings>,
    ) -> Self {
        Self {
            isa,
            threads,
            stop: StopFlag::default(),
            allocator,
            packings,
            panels: OnceLock::new(),
            copies: AtomicU64::new(0),
        }
    }

    /// One on two threads, for a kernel's own tests.
    #[cfg(test)]
    pub fn for_tests(isa: Isa, budget: &tensor_compute::MemoryBudget) -> Self {
        let allocator = Allocator::new(budget.clone(), &crate::buffer::Pools::new(0));
        Self::new(isa, Arc::new(ThreadPool::new(2)), allocator, Packings::new(1 << 30))
    }

    /// Room for `count` elements, which the caller overwrites.
    pub fn buffer(&self, count: usize, dtype: DType) -> Result<Buffer> {
        self.allocator.allocate((count as u64).saturating_mul(dtype.size() as u64), false)
    }

    pub fn zeros(&self, meta: &Meta) -> Result<CpuTensor> {
        Ok(CpuTensor::new(self.allocator.allocate(meta.bytes(), true)?, &meta.shape, meta.dtype))
    }

    /// How many threads [`Self::tasks`] would put on so much `work`.
    pub fn threads_for(&self, work: usize) -> usize {
        if work < 2 * TASK_WORK { 1 } else { self.threads.threads() }
    }

    /// Runs `count` tasks, on all threads if their `work` in all repays that. One error is kept.
    pub fn tasks(&self, count: usize, work: usize, task: Task) -> Result<()> {
        let task = |index| self.stop.check().and_then(|()| task(index));
        if self.threads_for(work) == 1 {
            (0..count).try_for_each(task)
        } else if work <= LONG_TASK_WORK.saturating_mul(count) {
            self.threads.run(count, &task)
        } else {
            self.threads.run_long(count, &task)
        }
    }

    /// Calls `visit(start, slice)` for each [`SLICE`] of `values`, while the session lasts.
    #[inline(always)]
    pub fn slices<T>(
        &self,
        values: &mut [T],
        mut visit: impl FnMut(usize, &mut [T]),
    ) -> Result<()> {
        for (index, slice) in values.chunks_mut(SLICE).enumerate() {
            self.stop.check()?;
            visit(index * SLICE, slice);
        }
        Ok(())
    }

    /// Shares out `out` as rows of `row` elements that cost `work` each, and calls
    /// `task(first_row, rows)` for each share.
    #[inline]
    pub fn share<T: Pod + Send>(
        &self,
        out: &mut [T],
        row: usize,
        work: usize,
        task: &(dyn Fn(usize, &mut [T]) -> Result<()> + Sync),
    ) -> Result<()> {
        if out.len().saturating_mul(work) < 2 * TASK_WORK * row {
            return task(0, out);
        }
        let even = out.len() / row / (16 * self.threads.threads());
        let rows = even.min(SHARE_WORK / work).max(TASK_WORK.div_ceil(work));
        let shares = out.chunks_mut(rows * row).enumerate();
        let (count, shares) = (shares.len(), Mutex::new(shares));
        self.tasks(count, count.saturating_mul(rows * work), &|_| {
            let next = shares.lock().next();
            next.map_or(Ok(()), |(index, share)| task(index * rows, share))
        })
    }

    /// A new tensor of `dims` and `C`'s own dtype, whose rows are filled as by [`Self::share`].
    pub fn rows<C: ComputeType>(
        &self,
        dims: &[usize],
        row: usize,
        work: usize,
        task: &(dyn Fn(usize, &mut [C]) -> Result<()> + Sync),
    ) -> Result<CpuTensor> {
        let mut buffer = self.buffer(dims.iter().product(), C::DTYPE)?;
        self.share(buffer.as_mut(), row, work, task)?;
        Ok(CpuTensor::new(buffer, dims, C::DTYPE))
    }

    /// A new tensor, filled as by [`Self::blocks`].
    pub fn generate<C: ComputeType>(
        &self,
        meta: &Meta,
        work: usize,
        block: BlockFn<C>,
    ) -> Result<CpuTensor> {
        let mut buffer = self.buffer(meta.shape.numel(), meta.dtype)?;
        self.blocks(buffer.bytes_mut(), meta.dtype, false, work, block)?;
        Ok(CpuTensor::new(buffer, &meta.shape, meta.dtype))
    }

    /// Computes `out`, whose elements cost `work` each, a block at a time. If `update`, a block
    /// starts with the values that `out` has.
    #[inline]
    pub fn blocks<C: ComputeType>(
        &self,
        out: &mut [u8],
        dtype: DType,
        update: bool,
        work: usize,
        block: BlockFn<C>,
    ) -> Result<()> {
        self.share(out, dtype.size(), work, &|first, share| {
            self.share_in_blocks(first, share, dtype, update, block)
        })
    }

    /// Computes one share of [`Self::blocks`], which begins at place `first`, on this thread.
    #[inline]
    pub fn share_in_blocks<C: ComputeType>(
        &self,
        first: usize,
        share: &mut [u8],
        dtype: DType,
        update: bool,
        block: BlockFn<C>,
    ) -> Result<()> {
        let size = dtype.size();
        let (mut converted, mut spare) = (Vec::new(), Vec::new());
        let (mut start, mut rest) = (first, share);
        while !rest.is_empty() {
            self.stop.check()?;
            let bytes;
            (bytes, rest) = rest.split_at_mut(rest.len().min(BLOCK * size));
            if dtype == C::DTYPE {
                block(start, bytemuck::cast_slice_mut(bytes), &mut spare)?;
            } else {
                let len = bytes.len() / size;
                converted.resize(len, C::ZERO);
                if update {
                    compute_type::load(
                        dtype,
                        bytes,
                        Run { offset: 0, stride: 1, len },
                        &mut converted,
                    );
                }
                block(start, &mut converted, &mut spare)?;
                compute_type::store(&converted, dtype, bytes);
            }
            start += BLOCK;
        }
        Ok(())
    }
}

/// Takes a block's first place, the block, and a spare vector for `Reader::slice`.
pub type BlockFn<'a, C> = &'a (dyn Fn(usize, &mut [C], &mut Vec<C>) -> Result<()> + Sync);
