//! Runs a chain of element-wise ops as one kernel.

mod program;

use smallvec::SmallVec;
use tensor_ir::{BinaryOp, DType, Error, ErrorKind, Meta, Op, Result, Scalar, UnaryOp};

use crate::context::Context;
use crate::cube::dtype::{encode, widened};
use crate::faults::Flag;
use crate::launch::{Binding, ELEMENT, Grid, launch};
use crate::view::View;
use program::{Instruction, Kind, Program, chain};

/// A kernel whose threads take four elements is four times the code, so small or heavy chains do not.
const FEWEST_FOR_QUADS: usize = 4096;
const HEAVIEST_FOR_QUADS: usize = 32;

/// One value of a chain. The last is its result.
pub enum Step<'a> {
    /// A tensor, broadcast to the result.
    Load(&'a View),
    /// An op on earlier steps, which gives `dtype`.
    Apply { op: &'a Op, inputs: &'a [usize], dtype: DType },
}

impl Step<'_> {
    fn dtype(&self) -> DType {
        match self {
            Self::Load(view) => view.dtype,
            Self::Apply { dtype, .. } => *dtype,
        }
    }
}

/// Whether `op` is element-wise, and cannot fail for its values.
pub fn is_fusible(op: &Op, out: DType) -> bool {
    let divides = |op: &BinaryOp| {
        !out.is_float() && matches!(op, BinaryOp::FloorDivide | BinaryOp::Remainder)
    };
    match op {
        Op::Binary { op } => !divides(op),
        Op::BinaryScalar { op, scalar, reversed } => {
            !divides(op) || !(*reversed || scalar.to_i64() == 0)
        }
        Op::Full { .. } | Op::Arange { .. } | Op::Random { .. } | Op::Cast { .. } | Op::Where => {
            true
        }
        Op::Unary { .. } | Op::Compare { .. } | Op::CompareScalar { .. } => true,
        _ => false,
    }
}

/// About how much code an op is. A kernel of much takes long to compile.
pub fn weight(op: &Op) -> usize {
    use UnaryOp::*;
    match op {
        Op::Binary { op } | Op::BinaryScalar { op, .. }
            if matches!(op, BinaryOp::FloorDivide | BinaryOp::Remainder | BinaryOp::Pow) =>
        {
            12
        }
        Op::Unary {
            op: Exp | Log | Log1p | Sin | Cos | Tanh | Erf | Sigmoid | Silu | Gelu | GeluTanh,
        }
        | Op::Random { .. } => 8,
        _ => 1,
    }
}

/// Runs one op, now.
pub fn unfused(cx: &mut Context, op: &Op, inputs: &[View], out: &Meta) -> Result<View> {
    let flag = if is_fusible(op, out.dtype) {
        None
    } else {
        Some(cx.flag(op.spec(), |_| "integer division by zero".into())?)
    };
    let out = cx.allocate(&out.shape, out.dtype)?;
    apply(cx, op, inputs, &out, flag).map(|()| out)
}

/// Writes the result of one op over `out`, which may be one of its inputs.
pub fn apply(
    cx: &mut Context,
    op: &Op,
    inputs: &[View],
    out: &View,
    flag: Option<Flag>,
) -> Result<()> {
    let mut steps: SmallVec<[_; 4]> = inputs.iter().map(Step::Load).collect();
    steps.push(Step::Apply { op, inputs: &[0, 1, 2][..inputs.len()], dtype: out.dtype });
    run(cx, &steps, out, flag).map(drop)
}

pub fn fill(cx: &mut Context, out: &View, value: Scalar) -> Result<()> {
    apply(cx, &Op::Full { dims: SmallVec::new(), dtype: out.dtype, value }, &[], out, None)
}

pub fn full(cx: &mut Context, value: Scalar, out: &Meta) -> Result<View> {
    let out = cx.allocate(&out.shape, out.dtype)?;
    fill(cx, &out, value).map(|()| out)
}

/// A packed copy of `x` as `dtype`.
pub fn cast(cx: &mut Context, x: &View, dtype: DType) -> Result<View> {
    unfused(cx, &Op::Cast { dtype }, std::slice::from_ref(x), &Meta::new(x.dims(), dtype)?)
}

/// Writes `a op b` over `out`. The three may be floats of different dtypes, if none is `f64`.
pub fn binary_into(cx: &mut Context, op: BinaryOp, [a, b]: [&View; 2], out: &View) -> Result<()> {
    apply(cx, &Op::Binary { op }, &[a.clone(), b.clone()], out, None)
}

/// Fills `out` with the result of `steps`. A zero divisor raises `flag`. False if several ops would
/// need a new kernel, and there may be no more.
pub fn run(cx: &mut Context, steps: &[Step], out: &View, flag: Option<Flag>) -> Result<bool> {
    let mut lowering = Lowering::default();
    let mut leaves = Vec::new();
    let mut results = SmallVec::<[u16; 64]>::new();
    let (mut ops, mut total_weight) = (0, 0);
    for step in steps {
        results.push(match step {
            Step::Load(view) => {
                leaves.push(view.expand(out.dims()).merged());
                lowering.push(Kind::Load(leaves.len() as u16 - 1), &[], view.dtype)
            }
            Step::Apply { op, inputs, dtype } => {
                ops += 1;
                total_weight += weight(op);
                let from = inputs.first().map_or(*dtype, |first| steps[*first].dtype());
                let inputs =
                    SmallVec::<[u16; 3]>::from_iter(inputs.iter().map(|input| results[*input]));
                lowering.lower(op, &inputs, from, *dtype)?
            }
        });
    }

    let out = out.merged();
    let has_quads = out.numel() >= FEWEST_FOR_QUADS
        && total_weight <= HEAVIEST_FOR_QUADS
        && out.has_quads_along(out.dims().len() - 1);
    let bind = |view: &View| if has_quads { view.quads(0) } else { view.input(0) };
    let leaves = leaves.iter().map(bind).collect::<Result<Vec<Binding>>>()?;
    let lanes = if has_quads { 4 } else { 1 };
    let work = lanes * (ELEMENT * (leaves.len() as u64 + 1) + 4 * total_weight as u64);
    let grid = Grid::threads(out.numel() / lanes as usize).looping(1, work).optional(ops > 1);
    let program = Program { instructions: lowering.instructions, lanes: lanes as usize };
    launch!(cx, grid, chain(leaves, lowering.scalars, bind(&out)?.written(), flag; program))
}

/// A program as it is being made.
#[derive(Default)]
struct Lowering {
    instructions: Vec<Instruction>,
    /// They are parameters, and so no part of the program.
    scalars: Vec<u64>,
}

impl Lowering {
    /// Adds an instruction, and gives its number.
    fn push(&mut self, kind: Kind, inputs: &[u16], dtype: DType) -> u16 {
        let inputs = std::array::from_fn(|index| inputs.get(index).copied().unwrap_or(0));
        self.instructions.push(Instruction { kind, inputs, dtype });
        self.instructions.len() as u16 - 1
    }

    /// A number for an op on `dtype`, which is not rounded to half precision.
    fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> u16 {
        self.scalars.push(encode(value, dtype));
        let dtype = if dtype.is_float() { widened(dtype) } else { DType::I64 };
        self.push(Kind::Scalar(self.scalars.len() as u16 - 1), &[], dtype)
    }

    /// Adds `op` on `inputs`, the first of which is `from`, with a result of the dtype `to`.
    fn lower(&mut self, op: &Op, inputs: &[u16], from: DType, to: DType) -> Result<u16> {
        Ok(match (op, inputs) {
            (Op::Unary { op }, [_]) => self.push(Kind::Unary(*op), inputs, to),
            (Op::Binary { op }, [_, _]) => self.push(Kind::Binary(*op), inputs, to),
            (Op::BinaryScalar { op, scalar, reversed }, [x]) => {
                let scalar = self.scalar(*scalar, from);
                self.push(
                    Kind::Binary(*op),
                    &if *reversed { [scalar, *x] } else { [*x, scalar] },
                    to,
                )
            }
            (Op::Compare { op }, [_, _]) => self.push(Kind::Compare(*op), inputs, to),
            (Op::CompareScalar { op, scalar }, [x]) => {
                // An integer is compared with any `i64`, and a float with what it would store.
                let mut scalar = self.scalar(*scalar, from);
                if from.is_float() {
                    scalar = self.push(Kind::Cast, &[scalar], from);
                }
                self.push(Kind::Compare(*op), &[*x, scalar], to)
            }
            (Op::Where, [_, _, _]) => self.push(Kind::Where, inputs, to),
            (Op::Cast { .. }, [_]) => self.push(Kind::Cast, inputs, to),
            (Op::Full { value, .. }, []) => {
                let value = self.scalar(*value, to);
                self.push(Kind::Cast, &[value], to)
            }
            (Op::Arange { start, step, .. }, []) => {
                let [start, step] = [start, step].map(|value| self.scalar(*value, to));
                let index = self.push(Kind::Index, &[], DType::I64);
                let index = self.push(Kind::Cast, &[index], widened(to));
                let distance = self.push(Kind::Binary(BinaryOp::Mul), &[step, index], widened(to));
                self.push(Kind::Binary(BinaryOp::Add), &[start, distance], to)
            }
            (Op::Random { op, seed, counter, .. }, []) => {
                let [seed, first] =
                    [seed, counter].map(|bits| self.scalar(*bits as i64, DType::I64));
                let index = self.push(Kind::Index, &[], DType::I64);
                let counter = self.push(Kind::Binary(BinaryOp::Add), &[first, index], DType::I64);
                self.push(Kind::Random(*op), &[seed, counter], to)
            }
            _ => {
                return Err(Error::new(
                    ErrorKind::Internal,
                    format!("{} is not element-wise", op.spec()),
                ));
            }
        })
    }
}
