//! Checks each op, and queues it or, if the device has no kernel for it, its decomposition.

use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use tensor_ir::{
    CheckedOp, Error, Instruction, Meta, Op, Precision, Result, TensorId, TensorIr, TensorStatus,
    infer,
};

use super::{Queue, RunnerClient};
use crate::RouterTensor;

/// Queues other ops that give an op's outputs. It is never given an op of the core.
pub type Decompose = fn(&CheckedOp, &[&RouterTensor]) -> Result<Vec<RouterTensor>>;

const PRECISIONS: [Precision; 3] = [Precision::Highest, Precision::High, Precision::Medium];

impl RunnerClient {
    /// Checks and queues an op that has one output.
    pub fn run(
        &self,
        op: Op,
        inputs: &[&RouterTensor],
        decompose: Decompose,
    ) -> Result<RouterTensor> {
        let (checked, has_kernel) = self.check(&op, inputs)?;
        let meta = only_output(&checked)?;
        if !has_kernel {
            return Ok(decompose(&checked, inputs)?.swap_remove(0));
        }
        drop(checked);
        let mut queue = self.queue_with_room(1)?;
        let id = queue.batch.new_id();
        self.push(&mut queue, op, inputs.iter().map(|input| input.to_ir()), &[id]);
        Ok(RouterTensor::new(id, meta, self.clone()))
    }

    /// Checks and queues an op that has any number of outputs.
    pub fn run_many(
        &self,
        op: Op,
        inputs: &[&RouterTensor],
        decompose: Decompose,
    ) -> Result<Vec<RouterTensor>> {
        let (checked, has_kernel) = self.check(&op, inputs)?;
        if !has_kernel {
            return decompose(&checked, inputs);
        }
        let metas = checked.outputs().to_vec();
        drop(checked);
        let mut queue = self.queue_with_room(metas.len())?;
        let ids: Vec<_> = metas.iter().map(|_| queue.batch.new_id()).collect();
        self.push(&mut queue, op, inputs.iter().map(|input| input.to_ir()), &ids);
        let outputs = ids.into_iter().zip(metas);
        Ok(outputs.map(|(id, meta)| RouterTensor::new(id, meta, self.clone())).collect())
    }

    /// Replaces `targets` with the outputs of `op(targets..., rest...)`. Where one is the last
    /// handle, the runner may overwrite its buffer. On an error they are unchanged.
    pub fn update<const N: usize>(
        &self,
        op: Op,
        mut targets: [&mut RouterTensor; N],
        rest: &[&RouterTensor],
        decompose: Decompose,
    ) -> Result<()> {
        let inputs: SmallVec<[&RouterTensor; 4]> =
            targets.iter().map(|target| &**target).chain(rest.iter().copied()).collect();
        let (checked, has_kernel) = self.check(&op, &inputs)?;
        let metas: [Meta; N] =
            checked.outputs().try_into().map_err(|_| wrong_count(&checked, N))?;
        if !has_kernel {
            let outputs = decompose(&checked, &inputs)?;
            drop(inputs);
            targets.into_iter().zip(outputs).for_each(|(target, output)| *target = output);
            return Ok(());
        }
        drop((checked, inputs));

        let mut queue = self.queue_with_room(N)?;
        // A tensor that is updated at each step keeps its id, and so the steps stay alike.
        let ids = targets
            .each_mut()
            .map(|target| if target.is_last() { target.id() } else { queue.batch.new_id() });
        let given_up: [_; N] = std::array::from_fn(|i| {
            let output = RouterTensor::new(ids[i], metas[i], self.clone());
            std::mem::replace(targets[i], output).into_ir()
        });
        let inputs = given_up.iter().map(|(ir, _)| *ir).chain(rest.iter().map(|it| it.to_ir()));
        self.push(&mut queue, op, inputs, &ids);
        drop(queue);
        drop(given_up);
        Ok(())
    }

    /// The precision that this session's matmuls ask for.
    #[inline]
    pub fn precision(&self) -> Precision {
        PRECISIONS[usize::from(self.0.precision.load(Ordering::Relaxed))]
    }

    /// Sets [`precision`](Self::precision).
    pub fn set_precision(&self, precision: Precision) {
        self.0.precision.store(precision as u8, Ordering::Relaxed);
    }

    /// The op with its outputs, and whether the device runs it as it is.
    #[inline(always)]
    pub fn check<'a>(&self, op: &'a Op, inputs: &[&RouterTensor]) -> Result<(CheckedOp<'a>, bool)> {
        let mut metas = SmallVec::<[&Meta; 5]>::new();
        for input in inputs {
            if input.client() != self {
                self.check_owner(&op.spec(), input)?;
            }
            metas.push(input.meta());
        }
        let checked = infer(op, &metas)?;
        let info = self.channel().info()?;
        let has_kernel = info.has_kernel(&checked, &metas);
        if !has_kernel {
            let is_stored = checked.outputs().iter().all(|it| info.dtypes().contains(it.dtype));
            if op.core().is_some() || !is_stored {
                info.check_op(&checked, &metas)
                    .map_err(|error| Error::new(error.kind(), format_args!("{error} ({self})")))?;
            }
        }
        Ok((checked, has_kernel))
    }

    #[inline]
    fn push(
        &self,
        queue: &mut Queue,
        op: Op,
        inputs: impl Iterator<Item = TensorIr>,
        outputs: &[TensorId],
    ) {
        let mut instruction = Instruction { op, inputs: SmallVec::new(), outputs: SmallVec::new() };
        inputs.for_each(|input| instruction.inputs.push(input));
        for &id in outputs {
            instruction.outputs.push(TensorIr { id, status: TensorStatus::NotInit });
        }
        queue.batch.push(instruction);
        if let Some(marks) = &queue.marks {
            marks.lock().op_queued();
        }
        self.set_timer(queue);
    }
}

#[inline]
fn only_output(checked: &CheckedOp) -> Result<Meta> {
    match checked.outputs() {
        [meta] => Ok(*meta),
        _ => Err(wrong_count(checked, 1)),
    }
}

#[cold]
fn wrong_count(checked: &CheckedOp, count: usize) -> Error {
    Error::invalid(format!("{} does not have {count} outputs", checked.op().spec()))
}
