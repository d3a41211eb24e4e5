//! The GPU's [`ComputeServer`].

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use tensor_compute::{ComputeServer, Counters, SharedData, StopFlag};
use tensor_ir::{CheckedOp, Meta, Result};

use crate::context::Context;
use crate::dispatch;
use crate::faults::PendingError;
use crate::fusion::Node;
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
        self.gpu.check_alive()?;
        Ok(GpuTensor {
            node: Node::stored(*meta, self.zeros(&meta.shape, meta.dtype)?),
            pending: PendingError::default(),
        })
    }

    fn write(&mut self, tensor: &mut GpuTensor, offset: u64, data: &[u8]) -> Result<()> {
        let view = self.materialize(&tensor.node)?;
        self.upload(&view, offset, data)
    }

    fn read(&mut self, tensor: &GpuTensor) -> Result<Bytes> {
        let bytes = self.materialize(&tensor.node).and_then(|view| self.download(&view));
        tensor.pending.check().and(bytes)
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<GpuTensor>,
        outputs: &mut Vec<GpuTensor>,
    ) -> Result<()> {
        self.gpu.check_alive()?;
        if self.faults.is_full() {
            self.fetch(Vec::new())?;
        }
        inputs.iter().for_each(|input| self.faults.inherit(&input.pending));
        let nodes = inputs.drain(..).map(|input| input.node).collect();
        let made = dispatch::run(self, checked.op(), nodes, checked.outputs());
        let pending = self.faults.take();
        outputs.extend(made?.into_iter().map(|node| GpuTensor { node, pending: pending.clone() }));
        Ok(())
    }

    fn share(&mut self, tensor: &mut GpuTensor) -> Option<Arc<SharedData>> {
        let view = self.materialize(&tensor.node).ok()?;
        // All sessions have one queue, so their commands come after the writes.
        self.stream.flush().ok()?;
        Some(view.storage.share())
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<GpuTensor> {
        self.gpu.check_alive().ok()?;
        let view = shared.downcast::<SharedStorage>().ok()?.view(meta, &self.budget).ok()?;
        Some(GpuTensor { node: Node::stored(*meta, view), pending: PendingError::default() })
    }

    fn flush(&mut self) {
        // A batch that fails breaks the stream, so the next read says why.
        let _ = self.stream.flush();
    }

    fn sync(&mut self) -> Result<()> {
        self.materialize_all();
        self.fetch(Vec::new())?;
        self.faults.first_failure.take().map_or(Ok(()), Err)
    }

    fn settle(&mut self) {
        self.materialize_all();
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.counts.copies);
        counters.push(Counters::LAUNCHES, self.counts.launches);
        counters.push(Counters::TENSOR_CORE_LAUNCHES, self.counts.tensor_core_launches);
        counters.push(Counters::COMPILATIONS, self.counts.compilations);
    }
}
