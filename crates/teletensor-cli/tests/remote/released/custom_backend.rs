//! A small backend, written with Teletensor's public items only. It keeps `f32` tensors in
//! vectors, and fills, negates, adds and multiplies them.

use std::rc::Rc;

use teletensor::backend::{
    Backend, BinaryOp, Bytes, Capabilities, CheckedOp, ComputeServer, DTypeSet, DeviceInfo,
    MemoryBudget, Meta, Op, OpSpec, Reservation, UnaryOp,
};
use teletensor::{DType, Device, DeviceKind, Error, ErrorKind, Result};

/// A device of this backend, with 1 MiB of memory.
pub fn device() -> Device {
    let only_f32 = DTypeSet::of(&[DType::F32]);
    let runs = |op: OpSpec| match &*op.to_string() {
        "full" | "neg" | "add" | "mul" => only_f32,
        _ => DTypeSet::NONE,
    };
    let info = DeviceInfo::new("abacus", DeviceKind::Other, Capabilities::new(only_f32, runs));
    let budget = MemoryBudget::new(1 << 20);
    Device::from_backend("abacus", Backend::new(info, budget, Abacus))
}

struct Abacus(MemoryBudget);

type Beads = Rc<(Vec<f32>, Reservation)>;

impl Abacus {
    fn make(&self, meta: &Meta, element: impl Fn(usize) -> f32) -> Result<Beads> {
        let reserved = self.0.reserve(meta.bytes())?;
        Ok(Rc::new(((0..meta.shape.numel()).map(element).collect(), reserved)))
    }
}

impl ComputeServer for Abacus {
    type Tensor = Beads;

    fn empty(&mut self, meta: &Meta) -> Result<Beads> {
        self.make(meta, |_| 0.0)
    }

    fn write(&mut self, tensor: &mut Beads, offset: u64, data: &[u8]) -> Result<()> {
        let (values, _) =
            Rc::get_mut(tensor).ok_or_else(|| Error::invalid("the tensor is in use"))?;
        for (value, bytes) in values[offset as usize / 4..].iter_mut().zip(data.as_chunks().0) {
            *value = f32::from_le_bytes(*bytes);
        }
        Ok(())
    }

    fn read(&mut self, tensor: &Beads) -> Result<Bytes> {
        Ok(tensor.0.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn execute(
        &mut self,
        op: &CheckedOp,
        inputs: &mut Vec<Beads>,
        outputs: &mut Vec<Beads>,
    ) -> Result<()> {
        let out = &op.outputs()[0];
        if inputs.iter().any(|input| input.0.len() != out.shape.numel()) {
            return Err(Error::new(ErrorKind::Unsupported, "an abacus does not broadcast"));
        }
        outputs.push(match (op.op(), &inputs[..]) {
            (Op::Full { value, .. }, []) => self.make(out, |_| value.to_f64() as f32),
            (Op::Unary { op: UnaryOp::Neg }, [x]) => self.make(out, |i| -x.0[i]),
            (Op::Binary { op: BinaryOp::Add }, [a, b]) => self.make(out, |i| a.0[i] + b.0[i]),
            (Op::Binary { op: BinaryOp::Mul }, [a, b]) => self.make(out, |i| a.0[i] * b.0[i]),
            _ => Err(Error::new(ErrorKind::Unsupported, "an abacus cannot do that")),
        }?);
        Ok(())
    }
}
