//! The instructions that have not left yet, and the ids in use.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::{SmallVec, smallvec};
use tensor_ir::{Instruction, Op, Result, TensorId, TensorIr, TensorStatus};

/// The [`Instruction::cost`] at which a batch is full: some 850 ops.
const FULL: u64 = 128 << 10;

/// Where a tensor was last read.
#[derive(Clone, Copy, Default)]
struct LastUse {
    /// The batch's number, or 0 for none.
    batch: u64,
    instruction: u32,
    input: u32,
}

#[derive(Default)]
pub struct Batch {
    instructions: Vec<Instruction>,
    cost: u64,
    /// How many batches have left. The one being filled is number `sent + 1`.
    sent: u64,
    last_use: Vec<LastUse>,
    /// The lowest is taken first, so a step that is repeated gets the same ids each time.
    free: BinaryHeap<Reverse<u32>>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.instructions.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.cost >= FULL
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Refuses to go on if `count` more ids would pass the session's `limit`.
    #[inline]
    pub fn check_ids(&self, count: usize, limit: impl FnOnce() -> u32) -> Result<()> {
        if count <= self.free.len() {
            return Ok(());
        }
        let (wanted, limit) = (self.last_use.len() - self.free.len() + count, limit());
        if wanted > limit as usize { Err(TensorId::too_many(limit)) } else { Ok(()) }
    }

    /// A free slot, or else the next new one.
    #[inline]
    pub fn new_id(&mut self) -> TensorId {
        self.free.pop().map(|Reverse(id)| TensorId(id)).unwrap_or_else(|| {
            self.last_use.push(LastUse::default());
            TensorId(self.last_use.len() as u32 - 1)
        })
    }

    #[inline]
    pub fn push(&mut self, instruction: Instruction) {
        let (batch, at) = (self.sent + 1, self.instructions.len() as u32);
        for (input, tensor) in (0..).zip(&instruction.inputs) {
            self.last_use[tensor.id.0 as usize] = LastUse { batch, instruction: at, input };
        }
        for tensor in instruction.inputs.iter().filter(|it| it.status == TensorStatus::ReadWrite) {
            if instruction.outputs.iter().any(|output| output.id == tensor.id) {
                self.last_use[tensor.id.0 as usize] = LastUse::default();
            } else {
                self.recycle(tensor.id);
            }
        }
        self.cost += instruction.cost();
        self.instructions.push(instruction);
    }

    /// Ends a tensor's life: in its last use if that is still here, or else with a `Drop`.
    #[inline]
    pub fn release(&mut self, id: TensorId) {
        let last = self.last_use[id.0 as usize];
        if last.batch == self.sent + 1 {
            let instruction = &mut self.instructions[last.instruction as usize];
            instruction.inputs[last.input as usize].status = TensorStatus::ReadWrite;
            self.recycle(id);
        } else {
            let inputs = smallvec![TensorIr { id, status: TensorStatus::ReadWrite }];
            self.push(Instruction { op: Op::Drop, inputs, outputs: SmallVec::new() });
        }
    }

    #[inline]
    fn recycle(&mut self, id: TensorId) {
        self.last_use[id.0 as usize] = LastUse::default();
        self.free.push(Reverse(id.0));
    }

    /// Takes the instructions and starts the next batch.
    pub fn take(&mut self) -> Vec<Instruction> {
        let next = Vec::with_capacity(self.instructions.len() + 1);
        self.sent += 1;
        self.cost = 0;
        std::mem::replace(&mut self.instructions, next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use TensorStatus::*;

    fn copy(batch: &mut Batch, from: TensorId) -> TensorId {
        let id = batch.new_id();
        let inputs = smallvec![TensorIr { id: from, status: ReadOnly }];
        let outputs = smallvec![TensorIr { id, status: NotInit }];
        batch.push(Instruction { op: Op::Contiguous, inputs, outputs });
        id
    }

    fn uses(batch: &mut Batch) -> Vec<(Op, u32, TensorStatus)> {
        batch.take().into_iter().map(|it| (it.op, it.inputs[0].id.0, it.inputs[0].status)).collect()
    }

    #[test]
    fn a_last_use_still_in_the_batch_takes_the_place_of_a_drop() {
        let mut batch = Batch::default();
        let x = batch.new_id();
        copy(&mut batch, x);
        copy(&mut batch, x);
        batch.release(x);
        assert_eq!(
            uses(&mut batch),
            [(Op::Contiguous, 0, ReadOnly), (Op::Contiguous, 0, ReadWrite)]
        );
    }

    #[test]
    fn a_last_use_that_has_left_is_followed_by_one_drop() {
        let mut batch = Batch::default();
        let x = batch.new_id();
        copy(&mut batch, x);
        batch.take();
        batch.release(x);
        assert_eq!(uses(&mut batch), [(Op::Drop, 0, ReadWrite)]);
    }

    #[test]
    fn a_reused_slot_forgets_the_uses_of_its_earlier_tensor() {
        let mut batch = Batch::default();
        let x = batch.new_id();
        let y = copy(&mut batch, x);
        batch.release(x);
        let z = copy(&mut batch, y);
        assert_eq!(z, x);
        batch.release(z);
        assert_eq!(uses(&mut batch).last(), Some(&(Op::Drop, 0, ReadWrite)));
    }
}
