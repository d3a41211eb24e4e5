//! Turns a chain into a program, and runs that alone or as an epilogue.

use tensor_compute::fusion::Link;
use tensor_ir::{BinaryOp, CompareOp, DType, Error, ErrorKind, Layout, Meta, Op, Result, UnaryOp};

use super::has_epilogue;
use crate::compute_type::ComputeType;
use crate::context::Context;
use crate::dispatch;
use crate::kernels::program::{Action, Epilogue, Operand, Program, Source};
use crate::kernels::{copy, elementwise};
use crate::server::Session;
use crate::tensor::CpuTensor;

/// The values of the chain's last link.
pub fn run(cx: &Context, chain: &[Link<Session>]) -> Result<CpuTensor> {
    let root = &chain[chain.len() - 1].node;
    let out = root.meta;
    let ops = Vec::from_iter(chain.iter().map(|link| link.node.step().map(|it| it.op.clone())));
    let is_channels_last = root.step().is_some_and(|step| step.is_channels_last);
    let mut stored = chain.iter().map(take).collect::<Result<Vec<_>>>()?;
    let mut builder = Builder::new(cx, chain, out, is_channels_last);

    let first = ops.iter().position(|op| op.as_ref().is_some_and(has_epilogue));
    // Taken as they lie, since the order of a matmul's sums follows that.
    let inputs =
        first.iter().flat_map(|at| &chain[*at].inputs).filter_map(|it| stored[*it].clone());
    let inputs = Vec::from_iter(inputs);
    let read = (0..chain.len()).filter(|at| Some(*at) != first).flat_map(|at| &chain[at].inputs);
    read.for_each(|at| builder.transpose(&mut stored[*at]));
    let mut reused = None;
    if let Some(first) = first {
        builder.start_from(first);
    } else if let Some((at, x)) = builder.take_reusable(&mut stored) {
        builder.start_from(at);
        reused = Some(x);
    }
    for (at, op) in ops.iter().enumerate() {
        if let Some(op) = op.as_ref().filter(|op| !has_epilogue(op)) {
            builder.add(at, op, &stored);
        }
    }
    let in_memory = builder.in_memory(&Layout::packed(&out.shape));
    let program = builder.finish();

    let block = |start, block: &mut [f32], spare: &mut _| program.run(cx, start, block, spare);
    let work = program.instructions.len().max(1);
    let made = if let Some((at, op)) = first.and_then(|at| Some((at, ops[at].as_ref()?))) {
        dispatch::run_with_epilogue(cx, op, &inputs, &chain[at].node.meta, Epilogue::new(&program))
    } else if let Some(mut x) = reused {
        copy::make_exclusive(cx, &mut x)
            .and_then(|bytes| cx.blocks(bytes, out.dtype, true, work, &block))
            .map(|()| x)
    } else {
        cx.generate(&out, work, &block)
    }?;
    let made = made.view(Layout::packed(in_memory.dims()));
    Ok(if is_channels_last { made.channels_to_second() } else { made })
}

/// The values of a stored link. One that only the chain holds gives them up.
fn take(link: &Link<Session>) -> Result<Option<CpuTensor>> {
    let value = link.node.outcome().map(|outcome| outcome.clone()).transpose()?;
    if value.is_some() && link.outside == 0 {
        link.node.set(Err(Error::new(ErrorKind::Internal, "a fused op has taken this tensor")));
    }
    Ok(value)
}

struct Builder<'a> {
    cx: &'a Context,
    chain: &'a [Link<Session>],
    out: Meta,
    is_channels_last: bool,
    program: Program,
    /// For each link, where its values are, if that is the same for all who read them.
    places: Vec<Option<Operand>>,
    /// For each link, how many ops read it.
    uses: Vec<usize>,
    /// For each register, how many reads of it are still to come.
    reads: Vec<usize>,
}

impl<'a> Builder<'a> {
    fn new(cx: &'a Context, chain: &'a [Link<Session>], out: Meta, is_channels_last: bool) -> Self {
        let mut uses = vec![0; chain.len()];
        chain.iter().flat_map(|link| &link.inputs).for_each(|input| uses[*input] += 1);
        uses[chain.len() - 1] = 1;
        let (program, places) = (Program::default(), vec![None; chain.len()]);
        Self { cx, chain, out, is_channels_last, program, places, uses, reads: vec![0] }
    }

    /// `layout`, which has the result's shape or its order, with its dimensions as those lie in memory.
    fn in_memory(&self, layout: &Layout) -> Layout {
        if self.is_channels_last { layout.move_dim(1, layout.dims().len() - 1) } else { *layout }
    }

    /// Copies a stored input that lies across the result, since tiles transpose much faster than a block
    /// is gathered. It stays as it is unless the result has room beside the copy.
    fn transpose(&self, place: &mut Option<CpuTensor>) {
        let Some(x) = place.as_mut().filter(|x| x.dims() == &*self.out.shape) else { return };
        let layout = self.in_memory(&x.layout);
        if let [earlier @ .., (2..)] = layout.merged().strides()
            && earlier.contains(&1)
            && !earlier.contains(&0)
            && let Ok(_room) = self.cx.buffer(self.out.shape.numel(), self.out.dtype)
            && let Ok(copy) = copy::pack(self.cx, &x.view(layout))
        {
            *x = if self.is_channels_last { copy.channels_to_second() } else { copy };
        }
    }

    /// A stored input that the result can overwrite, as a packed tensor.
    fn take_reusable(&self, stored: &mut [Option<CpuTensor>]) -> Option<(usize, CpuTensor)> {
        stored.iter_mut().enumerate().find_map(|(at, place)| {
            let fits = |x: &mut CpuTensor| {
                let is_alike = match self.is_channels_last {
                    true => x.dims() == &*self.out.shape && x.is_channels_last(),
                    false => x.layout.is_contiguous(),
                };
                let is_whole = x.buffer.bytes().len() as u64 == self.out.bytes()
                    && x.layout.numel() == self.out.shape.numel();
                x.dtype == self.out.dtype && is_alike && is_whole && x.is_sole_holder()
            };
            let x = place.take_if(fits)?;
            Some((at, x.view(Layout::packed(&[self.out.shape.numel()]))))
        })
    }

    /// Says that register 0 starts with the values of link `at`.
    fn start_from(&mut self, at: usize) {
        self.places[at] = Some(Operand::Register(0));
        self.reads[0] = self.uses[at];
    }

    fn source(&mut self, source: Source) -> Operand {
        self.program.sources.push(source);
        Operand::Source(self.program.sources.len() - 1)
    }

    /// Link `input`, as link `at` reads it.
    fn operand(&mut self, at: usize, input: usize, stored: &[Option<CpuTensor>]) -> Operand {
        let (None, Some(x)) = (self.places[input], &stored[input]) else {
            return self.places[input].expect("a chain has each link after its inputs");
        };
        let shape = self.chain[at].node.meta.shape;
        if x.layout.numel() != shape.numel() {
            return self.source(Source::new(x, &self.in_memory(&x.layout.expand(&shape))));
        }
        // In row-major order it needs no broadcast, and may be the input of a reshape.
        let layout =
            if self.is_channels_last { self.in_memory(&x.layout.expand(&shape)) } else { x.layout };
        let operand = self.source(Source::new(x, &layout));
        self.places[input] = Some(operand);
        operand
    }

    fn is_last_read(&self, operand: Operand) -> bool {
        matches!(operand, Operand::Register(it) if self.reads[it] == 1)
    }

    /// A register that has `first` and may be changed.
    fn target(&mut self, first: Operand) -> usize {
        if let Operand::Register(own) = first
            && self.is_last_read(first)
        {
            return own;
        }
        let free = self.reads.iter().position(|reads| *reads == 0).unwrap_or_else(|| {
            self.reads.push(0);
            self.reads.len() - 1
        });
        self.program.instructions.push((free, Action::Copy(first)));
        free
    }

    fn add(&mut self, at: usize, op: &Op, stored: &[Option<CpuTensor>]) {
        let link = &self.chain[at];
        let dtype = link.node.meta.dtype;
        let input_dtype = self.chain[link.inputs[0]].node.meta.dtype;
        let mut operands =
            Vec::from_iter(link.inputs.iter().map(|it| self.operand(at, *it, stored)));
        let constant = match *op {
            Op::BinaryScalar { scalar, .. } => Some(f32::from_scalar(scalar)),
            Op::CompareScalar { scalar, .. } if input_dtype.is_float() => {
                Some(elementwise::rounded(scalar, input_dtype))
            }
            Op::CompareScalar { scalar, .. } => Some(f32::from_scalar(scalar)),
            Op::Unary { op: UnaryOp::Not } => Some(0.0),
            _ => None,
        };
        operands.extend(constant.map(|value| self.source(Source::constant(value))));
        let is_swapped = match op {
            Op::BinaryScalar { reversed, .. } => *reversed,
            Op::Binary { op: BinaryOp::Add | BinaryOp::Mul } => {
                self.is_last_read(operands[1]) && !self.is_last_read(operands[0])
            }
            _ => false,
        };
        if is_swapped {
            operands.swap(0, 1);
        }
        let action = match *op {
            Op::Unary { op: UnaryOp::Not } => Some(Action::Compare(CompareOp::Eq, operands[1])),
            Op::Unary { op } => Some(Action::Unary(op)),
            Op::Math { op } => Some(Action::Math(op)),
            Op::Binary { op } | Op::BinaryScalar { op, .. } => Some(match op {
                BinaryOp::And => Action::Binary(BinaryOp::Minimum, operands[1]),
                BinaryOp::Or => Action::Binary(BinaryOp::Maximum, operands[1]),
                BinaryOp::Xor => Action::Compare(CompareOp::Ne, operands[1]),
                _ => Action::Binary(op, operands[1]),
            }),
            Op::Compare { op } | Op::CompareScalar { op, .. } => {
                Some(Action::Compare(op, operands[1]))
            }
            Op::Where => Some(Action::Select { other: operands[1], condition: operands[2] }),
            _ => None,
        };
        let target = self.target(operands[0]);
        self.program.instructions.extend(action.map(|action| (target, action)));
        // Storing the result rounds it, and a comparison gives ones and zeros.
        let may_change = match op {
            Op::Reshape { .. } | Op::Where => false,
            Op::Cast { .. } => dtype != input_dtype,
            _ => dtype != DType::Bool,
        };
        if may_change && dtype != DType::F32 && at + 1 < self.chain.len() {
            self.program.instructions.push((target, Action::Round(dtype)));
        }
        for operand in operands {
            if let Operand::Register(it) = operand {
                self.reads[it] -= 1;
            }
        }
        self.places[at] = Some(Operand::Register(target));
        self.reads[target] = self.uses[at];
    }

    fn finish(mut self) -> Program {
        if let Some(result @ Operand::Register(1..)) = self.places[self.chain.len() - 1] {
            self.program.instructions.push((0, Action::Copy(result)));
        }
        self.program.registers = self.reads.len() - 1;
        self.program
    }
}
