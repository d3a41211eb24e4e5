//! A whole backend, written with Teletensor's public items only. It has the core ops, each as a
//! plain loop, and so it runs every op: clients decompose the others.

mod array;
mod functions;
mod kernels;

use std::rc::Rc;

use teletensor::backend::{
    Backend, Bytes, Capabilities, CheckedOp, ComputeServer, DTypeSet, DeviceInfo, MemoryBudget,
    Meta, StopFlag,
};
use teletensor::{DType, Device, DeviceKind, Error, ErrorKind, Result};

use self::array::Array;

/// A device of this backend, with 1 GiB of memory.
pub fn device() -> Device {
    let info = DeviceInfo::new("abacus", DeviceKind::Other, Capabilities::core(DTypeSet::ALL));
    let open = |budget| Abacus { budget, stop: StopFlag::default() };
    Device::from_backend("abacus", Backend::new(info, MemoryBudget::new(1 << 30), open))
}

/// One session's server.
struct Abacus {
    budget: MemoryBudget,
    stop: StopFlag,
}

impl ComputeServer for Abacus {
    type Tensor = Rc<Array>;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<Rc<Array>> {
        Array::zeros(meta, &self.budget).map(Rc::new)
    }

    fn write(&mut self, tensor: &mut Rc<Array>, offset: u64, data: &[u8]) -> Result<()> {
        let array = Rc::get_mut(tensor).ok_or_else(|| Error::invalid("the tensor is in use"))?;
        let is_bool = array.meta.dtype == DType::Bool;
        for (to, &byte) in array.bytes[offset as usize..].iter_mut().zip(data) {
            *to = if is_bool { byte.min(1) } else { byte };
        }
        Ok(())
    }

    fn read(&mut self, tensor: &Rc<Array>) -> Result<Bytes> {
        Ok(tensor.bytes.clone().into())
    }

    fn execute(
        &mut self,
        op: &CheckedOp,
        inputs: &mut Vec<Rc<Array>>,
        outputs: &mut Vec<Rc<Array>>,
    ) -> Result<()> {
        let unlisted = || Error::new(ErrorKind::Unsupported, "an abacus has only the core ops");
        let core = op.op().core().ok_or_else(unlisted)?;
        let zeros = op.outputs().iter().map(|meta| Array::zeros(meta, &self.budget));
        let mut made = zeros.collect::<Result<Vec<_>>>()?;
        if made[0].len() > 0 {
            kernels::run(core, inputs, &mut made, &self.stop)?;
        }
        outputs.extend(made.into_iter().map(Rc::new));
        Ok(())
    }
}
