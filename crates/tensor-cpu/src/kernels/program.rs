//! A chain of element-wise ops as one pass over memory: each op in turn on a block that stays in the
//! first-level cache.
//!
//! Values are `f32`, and are rounded to their dtype after each op. So a chain gives the bits that its
//! ops give one by one.

mod source;

use half::{bf16, f16};
use tensor_ir::{BinaryOp, CompareOp, DType, MathOp, Result, UnaryOp};

pub use self::source::Source;
use super::functions::{self, Functions};
use super::matmul::MatrixMut;
use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::simd::MAX_LANES;

/// Where an instruction finds a block. Register 0 is the result's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Register(usize),
    Source(usize),
}

/// What is done to a block in place.
#[derive(Clone, Copy)]
pub enum Action {
    /// It is overwritten.
    Copy(Operand),
    Unary(UnaryOp),
    Math(MathOp),
    Binary(BinaryOp, Operand),
    Compare(CompareOp, Operand),
    /// It takes the `other` values where the `condition` does not hold.
    Select {
        other: Operand,
        condition: Operand,
    },
    /// It becomes what a narrower dtype would hold.
    Round(DType),
}

#[derive(Default)]
pub struct Program {
    pub sources: Vec<Source>,
    /// Each with the register that it changes, which is none of its operands.
    pub instructions: Vec<(usize, Action)>,
    /// How many there are besides register 0.
    pub registers: usize,
}

impl Program {
    /// Turns `block`, which has at most [`BLOCK`] elements from place `start`, into the result.
    pub fn run(
        &self,
        cx: &Context,
        start: usize,
        block: &mut [f32],
        spare: &mut Vec<f32>,
    ) -> Result<()> {
        let len = block.len();
        // Two more blocks are for sources that have to be gathered.
        spare.resize((self.registers + 2) * BLOCK + MAX_LANES, 0.0);
        let skip = spare.as_ptr().align_offset(64).min(MAX_LANES);
        let (gathered, registers) = spare[skip..].split_at_mut(2 * BLOCK);
        let (first_room, second_room) = gathered.split_at_mut(BLOCK);
        for &(target, action) in &self.instructions {
            let (before, rest) = registers.split_at_mut(target.saturating_sub(1) * BLOCK);
            let (x, own, after) = if target == 0 {
                (&mut *block, &[][..], &*rest)
            } else {
                let (x, after) = rest.split_at_mut(BLOCK);
                (&mut x[..len], &*block, &*after)
            };
            let others = Others { program: self, start, len, target, own, before, after };
            match action {
                Action::Copy(Operand::Source(source)) => self.sources[source].read(start, x),
                Action::Copy(from) => x.copy_from_slice(others.get(from, first_room)),
                Action::Unary(op) => f32::unary(cx.isa, op, x)?,
                Action::Math(op) => functions::math(op, x),
                Action::Binary(op, y) => f32::binary(cx.isa, op, x, others.get(y, first_room))?,
                Action::Compare(op, y) => {
                    functions::compare(cx.isa, op, x, others.get(y, first_room))
                }
                Action::Select { other, condition } => {
                    let other = others.get(other, first_room);
                    functions::select(cx.isa, x, other, others.get(condition, second_room));
                }
                Action::Round(dtype) => round(cx, dtype, x),
            }
        }
        Ok(())
    }
}

/// What an instruction may read while it changes register `target`.
struct Others<'a> {
    program: &'a Program,
    start: usize,
    len: usize,
    target: usize,
    /// Register 0, those between that and the target, and those after the target.
    own: &'a [f32],
    before: &'a [f32],
    after: &'a [f32],
}

impl Others<'_> {
    #[inline]
    fn get<'s>(&'s self, operand: Operand, room: &'s mut [f32]) -> &'s [f32] {
        match operand {
            Operand::Source(it) => self.program.sources[it].get(self.start, &mut room[..self.len]),
            Operand::Register(0) => self.own,
            Operand::Register(it) if it < self.target => {
                &self.before[(it - 1) * BLOCK..][..self.len]
            }
            Operand::Register(it) => &self.after[(it - self.target - 1) * BLOCK..][..self.len],
        }
    }
}

fn round(cx: &Context, dtype: DType, values: &mut [f32]) {
    cx.isa.vectorize(
        #[inline(always)]
        || {
            for value in values {
                *value = match dtype {
                    DType::F16 => f16::from_f32(*value).to_f32(),
                    DType::BF16 => bf16::from_f32(*value).to_f32(),
                    _ => f32::from_bool(*value != 0.0),
                };
            }
        },
    );
}

/// The ops that a matmul or a convolution applies to each part of its result while that is in the cache.
#[derive(Clone, Copy)]
pub struct Epilogue<'a>(Option<&'a Program>);

impl<'a> Epilogue<'a> {
    pub const NONE: Self = Self(None);

    /// For a kernel whose result is `f32`.
    pub fn new(program: &'a Program) -> Self {
        Self(Some(program).filter(|it| !it.instructions.is_empty()))
    }

    /// Applies it to `part` of the result, whose first element has the place `start` in memory.
    #[inline]
    pub fn apply<C: ComputeType>(
        self,
        cx: &Context,
        start: usize,
        part: &mut MatrixMut<C>,
    ) -> Result<()> {
        thread_local! {
            static SPARE: std::cell::RefCell<Vec<f32>> = const { std::cell::RefCell::new(Vec::new()) };
        }
        let Some(program) = self.0 else { return Ok(()) };
        let pitch = part.raw().1;
        SPARE.with_borrow_mut(|spare| {
            part.cast::<f32>().runs(|row, values| {
                for (index, block) in values.chunks_mut(BLOCK).enumerate() {
                    cx.stop.check()?;
                    program.run(cx, start + row * pitch + index * BLOCK, block, spare)?;
                }
                Ok(())
            })
        })
    }
}
