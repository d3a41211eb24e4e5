//! The kernel of a chain: a short program of scalar instructions, unrolled when it is compiled.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, CompareOp, DType, RandomOp, UnaryOp};

use crate::cube::bits::{self, Bits, BitsExpand};
use crate::cube::operand::Operand;
use crate::cube::{dtype, ops, random};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The element of one of the tensors.
    Load(u16),
    /// One of the scalars.
    Scalar(u16),
    /// The element's place in the result.
    Index,
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    Where,
    Cast,
    /// From a seed and a counter.
    Random(RandomOp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub kind: Kind,
    /// The numbers of earlier instructions.
    pub inputs: [u16; 3],
    /// What its result is rounded to, so that a chain gives what its ops would one by one.
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// The last gives the result.
    pub instructions: Vec<Instruction>,
    /// The elements that a thread takes: one or four.
    pub lanes: usize,
}

#[cube]
fn check_divisor(divisor: Bits, flag: &Operand) {
    if bits::is_zero(divisor) {
        flag.raise(divisor);
    }
}

#[cube]
fn choose(then: Bits, otherwise: Bits, condition: Bits) -> Bits {
    bits::choose(condition.low != 0, then, otherwise)
}

/// The result for place `index`, given the tensors' `elements` there.
#[cube]
#[allow(unused_variables, reason = "only its expansion reads them")]
fn evaluate(
    index: u32,
    elements: &Sequence<Bits>,
    scalars: &Sequence<Bits>,
    flag: &Operand,
    #[comptime] program: Program,
) -> Bits {
    intrinsic!(|scope| {
        let elements = Vec::from_iter(elements.iter_cloned());
        let scalars = Vec::from_iter(scalars.iter_cloned());
        let mut values = Vec::<BitsExpand>::new();
        for (number, &Instruction { kind, inputs, dtype }) in
            program.instructions.iter().enumerate()
        {
            let input = |which: usize| values[inputs[which] as usize];
            let from = program.instructions[inputs[0] as usize].dtype;
            let value = match kind {
                Kind::Load(which) => elements[which as usize],
                Kind::Scalar(which) => scalars[which as usize],
                Kind::Index => bits::unsigned::expand(scope, index),
                Kind::Unary(op) => ops::unary::expand(scope, input(0), op, dtype),
                Kind::Binary(op) => {
                    if flag.__expand_is_given_method(scope) {
                        check_divisor::expand(scope, input(1), flag);
                    }
                    ops::binary::expand(scope, input(0), input(1), op, dtype)
                }
                Kind::Compare(op) => ops::compare::expand(scope, input(0), input(1), op, from),
                Kind::Where => choose::expand(scope, input(0), input(1), input(2)),
                Kind::Cast => dtype::cast::expand(scope, input(0), from, dtype),
                Kind::Random(op) => random::draw::expand(scope, input(0), input(1), op, dtype),
            };
            // The store rounds the last.
            let is_exact = matches!(kind, Kind::Load(_) | Kind::Compare(_) | Kind::Where)
                || number + 1 == program.instructions.len();
            values.push(if is_exact { value } else { dtype::rounded::expand(scope, value, dtype) });
        }
        values[values.len() - 1]
    })
}

/// The `lanes` elements of `x` from place `first`.
#[cube]
fn load(x: &Operand, first: u32, #[comptime] lanes: usize) -> Sequence<Bits> {
    let has_quads = x.has_quads();
    if comptime!(has_quads) {
        x.get_four(x.place(first))
    } else {
        let mut elements = Sequence::new();
        #[unroll]
        for lane in 0..lanes {
            elements.push(x.at(first + comptime!(lane as u32)));
        }
        elements
    }
}

/// A thread loads all of its elements before it stores any, so `out` may be one of the `leaves`.
#[cube]
pub fn chain(
    id: u32,
    leaves: Sequence<Operand>,
    scalars: Sequence<Bits>,
    out: Operand,
    flag: Operand,
    #[comptime] program: Program,
) {
    let lanes = comptime!(program.lanes);
    let first = id * comptime!(lanes as u32);
    let mut loaded = Sequence::<Sequence<Bits>>::new();
    #[unroll]
    for leaf in 0..leaves.len() {
        loaded.push(load(&leaves[leaf], first, lanes));
    }
    let mut results = Sequence::new();
    #[unroll]
    for lane in 0..lanes {
        let mut elements = Sequence::new();
        #[unroll]
        for leaf in 0..leaves.len() {
            elements.push(loaded[leaf][lane]);
        }
        let index = first + comptime!(lane as u32);
        results.push(evaluate(index, &elements, &scalars, &flag, comptime!(program.clone())));
    }
    let has_quads = out.has_quads();
    if comptime!(has_quads) {
        out.set_four(out.place(first), &results);
    } else {
        #[unroll]
        for lane in 0..lanes {
            out.set(out.place(first + comptime!(lane as u32)), results[lane]);
        }
    }
}
