//! A session's side of the backend: its tensors' bytes, and its ops.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tensor_compute::{ComputeServer, Counters, SharedData, StopFlag};
use tensor_ir::{CheckedOp, DType, Error, Meta, Result};

use crate::buffer::{Buffer, SharedBuffer};
use crate::context::Context;
use crate::dispatch;
use crate::kernels::{copy, elementwise};
use crate::tensor::{CpuTensor, View};

const _: () = assert!(cfg!(target_endian = "little"), "buffers hold the wire's bytes as they are");

/// Bytes of a buffer that a read still holds, which keeps anything from overwriting them.
struct Pinned(Arc<Buffer>, Range<usize>);

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes()[self.1.clone()]
    }
}

impl ComputeServer for Context {
    type Tensor = CpuTensor;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<CpuTensor> {
        self.zeros(meta)
    }

    fn write(&mut self, tensor: &mut CpuTensor, offset: u64, data: &[u8]) -> Result<()> {
        let is_bool = tensor.dtype == DType::Bool;
        let bytes = tensor.exclusive().ok_or_else(|| Error::invalid("the tensor is in use"))?;
        let bytes = &mut bytes[offset as usize..][..data.len()];
        bytes.copy_from_slice(data);
        if is_bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }

    fn read(&mut self, tensor: &CpuTensor) -> Result<Bytes> {
        let View { buffer, layout, dtype } = &*copy::contiguous(self, tensor)?;
        let start = layout.offset * dtype.size();
        Ok(Bytes::from_owner(Pinned(buffer.clone(), start..start + layout.numel() * dtype.size())))
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<CpuTensor>,
        outputs: &mut Vec<CpuTensor>,
    ) -> Result<()> {
        let (op, metas) = (checked.op(), checked.outputs());
        // No kernel has to think about outputs that are all empty.
        if metas.iter().all(|meta| meta.shape.contains(&0)) {
            for meta in metas {
                outputs.push(self.zeros(meta)?);
            }
            return Ok(());
        }
        let dtype = inputs.first().map_or(metas[0].dtype, |first| first.dtype);
        match op.core() {
            Some(core) => dispatch::run_core(self, core, inputs, outputs, dtype, &metas[0])?,
            None => dispatch::run_other(op, inputs, outputs, self, dtype, &metas[0])?,
        }
        // A kernel may leave its results in the type that it computes in.
        for (made, meta) in outputs.iter_mut().zip(metas) {
            if made.dtype != meta.dtype {
                *made = elementwise::cast(self, made, meta.dtype)?;
            }
        }
        Ok(())
    }

    fn share(&mut self, tensor: &mut CpuTensor) -> Option<Arc<SharedData>> {
        let (shared, held) = SharedBuffer::new(tensor.buffer.clone())?;
        *tensor = CpuTensor::new(held, tensor.dims(), tensor.dtype);
        Some(shared)
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<CpuTensor> {
        let held = self.allocator.adopt(shared.downcast().ok()?)?;
        Some(CpuTensor::new(held, &meta.shape, meta.dtype))
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.copies.load(Ordering::Relaxed));
    }
}
