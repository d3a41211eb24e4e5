//! An op with the tensors that it reads and makes.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use smallvec::SmallVec;

use crate::{Error, ErrorKind, Op};

/// A slot in a session's tensor table. Slots are reused, so ids stay small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorId(pub u32);

impl TensorId {
    /// The most tensors that one session holds at once.
    pub const LIMIT: u32 = 1 << 24;

    /// The error of a session that wants more than its `limit` of tensors.
    pub fn too_many(limit: u32) -> Error {
        Error::new(ErrorKind::OutOfMemory, format!("a session holds at most {limit} tensors"))
    }
}

/// How an instruction uses a tensor. The numbers are its wire tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorStatus {
    /// An input that lives on.
    ReadOnly = 0,
    /// An input in its last use: its slot is freed, and its buffer may be reused.
    ReadWrite = 1,
    /// An output.
    NotInit = 2,
}

/// One use of a tensor. On the wire it is one number: the id times four, plus the status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorIr {
    /// Which tensor.
    pub id: TensorId,
    /// How it is used.
    pub status: TensorStatus,
}

impl Serialize for TensorIr {
    #[inline]
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u64(u64::from(self.id.0) << 2 | self.status as u64)
    }
}

impl<'de> Deserialize<'de> for TensorIr {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let packed = u64::deserialize(input)?;
        let status = match packed & 3 {
            0 => TensorStatus::ReadOnly,
            1 => TensorStatus::ReadWrite,
            2 => TensorStatus::NotInit,
            _ => return Err(D::Error::custom("unknown tensor status")),
        };
        Ok(Self { id: TensorId(u32::try_from(packed >> 2).map_err(D::Error::custom)?), status })
    }
}

/// An op with its inputs and outputs. Shapes follow from [`infer`](crate::infer).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instruction {
    /// What to compute.
    pub op: Op,
    /// What it reads.
    pub inputs: SmallVec<[TensorIr; 3]>,
    /// What it makes.
    pub outputs: SmallVec<[TensorIr; 2]>,
}

impl Instruction {
    /// About the bytes that this takes while it waits in a queue. Credit is counted in it, so it
    /// is part of the protocol, and depends on nothing but the instruction's value.
    #[inline]
    pub fn cost(&self) -> u64 {
        (128 + 8 * (self.inputs.len() + self.outputs.len()) + self.op.heap_bytes()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dims;

    #[test]
    fn the_cost_is_the_same_on_both_sides_of_the_wire() {
        let mut dims = Dims::from_slice(&[1, 2, 3, 4, 5]);
        dims.remove(0);
        let (op, inputs, outputs) = (Op::Reshape { dims }, SmallVec::new(), SmallVec::new());
        let sent = Instruction { op, inputs, outputs };
        let bytes = postcard::to_stdvec(&sent).unwrap();
        assert_eq!(postcard::from_bytes::<Instruction>(&bytes).unwrap().cost(), sent.cost());
    }
}
