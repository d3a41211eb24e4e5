//! The backend's [`ComputeServer`].

use std::sync::Arc;

use teletensor::backend::{
    Bytes, CheckedOp, ComputeServer, Counters, Meta, SharedData, StartedRead, StopFlag,
};
use teletensor::{Error, Result};

use super::context::{Context, Views};
use super::dispatch;
use super::faults::PendingError;
use super::transfer::{Download, upload};
use super::view::View;

#[derive(Clone)]
pub struct TorchTensor {
    /// None if its op has failed, and then `pending` will say why.
    view: Option<View>,
    pending: PendingError,
}

impl From<View> for TorchTensor {
    fn from(view: View) -> Self {
        Self { view: Some(view), pending: PendingError::default() }
    }
}

impl Context {
    /// Waits for the queued work, and so resolves every pending error.
    fn fetch_checks(&mut self) -> Result<()> {
        Download::start(self, None, PendingError::default())?.finish(self).map(drop)
    }

    fn download(&mut self, tensor: &TorchTensor) -> Result<Download> {
        tensor.pending.check()?;
        Download::start(self, tensor.view.as_ref(), tensor.pending.clone())
    }
}

impl ComputeServer for Context {
    type Tensor = TorchTensor;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<TorchTensor> {
        self.zeros(meta).map(TorchTensor::from)
    }

    fn write(&mut self, tensor: &mut TorchTensor, offset: u64, data: &[u8]) -> Result<()> {
        let target = tensor.view.as_ref().filter(|view| view.is_exclusive());
        upload(self, target.ok_or_else(|| Error::invalid("the tensor is in use"))?, offset, data)
    }

    fn read(&mut self, tensor: &TorchTensor) -> Result<Bytes> {
        self.download(tensor)?.finish(self)
    }

    fn start_read(&mut self, tensor: &TorchTensor) -> Result<StartedRead<Self>> {
        Ok(StartedRead::Pending(Box::new(self.download(tensor)?)))
    }

    fn has_async_reads(&self) -> bool {
        true
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<TorchTensor>,
        outputs: &mut Vec<TorchTensor>,
    ) -> Result<()> {
        if self.faults.is_full() {
            self.fetch_checks()?;
        }
        let (op, metas) = (checked.op(), checked.outputs());
        inputs.iter().for_each(|input| self.faults.inherit(&input.pending));
        let views: Option<Views> = inputs.drain(..).map(|input| input.view).collect();
        let made = match views.map(|views| dispatch::run(self, op, views, metas)) {
            Some(Err(error)) => self.faults.add_failure(error, op.spec()).map(|()| Views::new()),
            Some(made) => made,
            None => Ok(Views::new()),
        };
        let pending = self.faults.take();
        let mut made = made?.into_iter();
        let output = |_| TorchTensor { view: made.next(), pending: pending.clone() };
        outputs.extend(metas.iter().map(output));
        Ok(())
    }

    fn share(&mut self, tensor: &mut TorchTensor) -> Option<Arc<SharedData>> {
        // All sessions compute on one stream, so their kernels come after the writes.
        let weight = tensor.view.as_mut()?.share()?;
        Some(weight)
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<TorchTensor> {
        View::adopt(shared.downcast().ok()?, meta, &self.budget).ok().map(TorchTensor::from)
    }

    fn sync(&mut self) -> Result<()> {
        self.fetch_checks()?;
        self.faults.first_failure.take().map_or(Ok(()), Err)
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.copies);
        counters.push(Counters::LAUNCHES, self.launches);
    }
}
