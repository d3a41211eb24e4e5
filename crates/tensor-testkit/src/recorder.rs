//! A backend that computes nothing, for tests of what a device is asked to do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use teletensor::backend::{
    Backend, Bytes, CheckedOp, ComputeServer, DeviceInfo, MemoryBudget, Meta, Op,
};
use teletensor::{Device, Result};

/// A backend that takes any upload and only records its ops. Its tensors cannot be read.
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<Vec<Op>>>);

impl Recorder {
    /// A device that claims to be `info`, and whose ops are recorded here.
    pub fn device(&self, info: DeviceInfo) -> Device {
        let recorder = self.clone();
        let backend = Backend::new(info, MemoryBudget::new(1 << 30), move |_| recorder.clone());
        Device::from_backend("recorder", backend)
    }

    /// The ops that have run so far, in order. Those still queued need a [`Device::sync`] first.
    pub fn ops(&self) -> Vec<Op> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Op>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ComputeServer for Recorder {
    type Tensor = ();

    fn empty(&mut self, _: &Meta) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, _: &mut (), _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, _: &()) -> Result<Bytes> {
        panic!("a recorder's tensors hold no values")
    }

    fn execute(&mut self, op: &CheckedOp, _: &mut Vec<()>, outputs: &mut Vec<()>) -> Result<()> {
        self.lock().push(op.op().clone());
        outputs.resize(op.outputs().len(), ());
        Ok(())
    }
}
