//! The GPU's [`ComputeServer`].

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use tensor_compute::fusion::Fuser;
use tensor_compute::{ComputeServer, Counters, SharedData, StartedRead, StopFlag};
use tensor_ir::{CheckedOp, Meta, Result};

use crate::context::Context;
use crate::dispatch;
use crate::faults::PendingError;
use crate::fusion::{self, Node};
use crate::view::SharedStorage;

#[derive(Clone)]
pub struct GpuTensor {
    node: Rc<Node>,
    pending: PendingError,
}

impl ComputeServer for Context {
    type Tensor = GpuTensor;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<GpuTensor> {
        self.check_usable()?;
        let node = fusion::blank(*meta, self.allocate_parts(&meta.shape, meta.dtype)?);
        Ok(GpuTensor { node, pending: PendingError::default() })
    }

    fn write(&mut self, tensor: &mut GpuTensor, offset: u64, data: &[u8]) -> Result<()> {
        let meta = tensor.node.meta;
        match fusion::if_blank(&tensor.node).filter(|_| data.len() as u64 == meta.bytes()) {
            Some(view) => {
                self.upload(&view, 0, data)?;
                tensor.node = fusion::stored(meta, view);
                Ok(())
            }
            None => {
                let view = self.view_of(&tensor.node)?;
                self.upload(&view, offset, data)
            }
        }
    }

    fn read(&mut self, tensor: &GpuTensor) -> Result<Bytes> {
        match self.start_read(tensor)? {
            StartedRead::Ready(bytes) => Ok(bytes),
            StartedRead::Pending(mut read) => {
                self.wait_until(|cx, timeout: Duration| read.wait(cx, timeout))
            }
        }
    }

    fn has_async_reads(&self) -> bool {
        true
    }

    fn start_read(&mut self, tensor: &GpuTensor) -> Result<StartedRead<Self>> {
        self.check_usable()?;
        tensor.pending.check()?;
        let view = self.view_of(&tensor.node)?;
        self.download(&view, &tensor.pending)
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<GpuTensor>,
        outputs: &mut Vec<GpuTensor>,
    ) -> Result<()> {
        self.check_usable()?;
        if self.faults.is_full() {
            let ticket = self.fetch(Vec::new())?;
            self.wait(&ticket)?;
        }
        inputs.iter().for_each(|input| self.faults.inherit(&input.pending));
        let nodes = inputs.drain(..).map(|input| input.node).collect();
        let made = dispatch::run(self, checked.op(), nodes, checked.outputs());
        let pending = self.faults.take();
        outputs.extend(made?.into_iter().map(|node| GpuTensor { node, pending: pending.clone() }));
        Ok(())
    }

    fn share(&mut self, tensor: &mut GpuTensor) -> Option<Arc<SharedData>> {
        // All sessions have one stream, so their commands come after the writes.
        Some(self.view_of(&tensor.node).ok()?.storage.share())
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<GpuTensor> {
        self.check_usable().ok()?;
        let view = shared.downcast::<SharedStorage>().ok()?.view(meta, &self.budget).ok()?;
        Some(GpuTensor { node: fusion::stored(*meta, view), pending: PendingError::default() })
    }

    fn flush(&mut self) {
        if let Err(cause) = self.submit() {
            self.broken = Some(cause);
        }
        // These are fences, and reads that were given up.
        while self.end_oldest_fetch(Waker::noop()) {}
    }

    fn sync(&mut self) -> Result<()> {
        self.materialize_all();
        let ticket = self.fetch(Vec::new())?;
        self.wait(&ticket)?;
        self.faults.first_failure.take().map_or(Ok(()), Err)
    }

    fn settle(&mut self) {
        self.materialize_all();
        // A failure breaks the session, so the next op says why.
        let _ = self.launch_held();
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.counts.copies);
        counters.push(Counters::LAUNCHES, self.counts.launches);
        counters.push(Counters::TENSOR_CORE_LAUNCHES, self.counts.tensor_core_launches);
        counters.push(Counters::COMPILATIONS, self.counts.compilations);
    }
}
