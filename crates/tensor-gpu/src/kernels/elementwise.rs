//! Writes one kernel for a chain of element-wise ops.

use std::fmt::Write;

use smallvec::SmallVec;
use tensor_ir::{BinaryOp, DType, Error, ErrorKind, Meta, Op, RandomOp, Result, Scalar, UnaryOp};

use crate::context::Context;
use crate::faults::Flag;
use crate::kernel::Kernel;
use crate::shader::{Access, compute_type, names};
use crate::view::View;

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
    let mut steps: SmallVec<[_; 3]> = inputs.iter().map(Step::Load).collect();
    steps.push(Step::Apply { op, inputs: &[0, 1, 2][..inputs.len()], dtype: out.dtype });
    let out = cx.allocate(&out.shape, out.dtype)?;
    run(cx, &steps, &out, flag.as_ref()).map(|()| out)
}

pub fn full(cx: &mut Context, value: Scalar, out: &Meta) -> Result<View> {
    unfused(cx, &Op::Full { dims: SmallVec::new(), dtype: out.dtype, value }, &[], out)
}

pub fn cast(cx: &mut Context, x: &View, dtype: DType) -> Result<View> {
    unfused(cx, &Op::Cast { dtype }, std::slice::from_ref(x), &Meta::new(x.dims(), dtype)?)
}

/// Fills `out`, which is packed, with the result of `steps`. A zero divisor raises `flag`.
pub fn run(cx: &mut Context, steps: &[Step], out: &View, flag: Option<&Flag>) -> Result<()> {
    let mut code = Code {
        text: String::with_capacity(48 * steps.len()),
        values: Vec::new(),
        checks: flag.is_some(),
    };
    code.text += "fn run(id: u32) {\n";
    for (number, step) in steps.iter().enumerate() {
        let _ = write!(code.text, "let v{number} = ");
        match step {
            Step::Load(_) => drop(write!(code.text, "x{number}_at(id)")),
            Step::Apply { op, inputs, dtype } => code.apply(
                op,
                inputs,
                inputs.first().map_or(*dtype, |first| steps[*first].dtype()),
                *dtype,
            )?,
        }
        code.text += ";\n";
    }
    let _ = writeln!(code.text, "out_set(id, v{}); }}", steps.len() - 1);
    if code.checks {
        code.text +=
            "fn divisor(x: $T) -> $T { if eq_$T(x, $T()) { fault(p.flag, long()); } return x; }\n";
    }

    let mut kernel = Kernel::new(code.text, out.dtype).output(out, 0);
    for (number, step) in steps.iter().enumerate() {
        if let Step::Load(view) = step {
            kernel = kernel.operand(
                format!("x{number}"),
                &view.expand(out.dims()),
                0,
                Access::ReadShared,
            );
        }
    }
    for (number, (value, dtype)) in code.values.into_iter().enumerate() {
        kernel = kernel.value(format!("s{number}"), value, dtype);
    }
    if let Some(flag) = flag {
        kernel = kernel.flag("flag", flag);
    }
    kernel.launch(cx, out.numel())
}

struct Code {
    text: String,
    /// The scalars, which are parameters and so no part of the text.
    values: Vec<(Scalar, DType)>,
    checks: bool,
}

/// What goes before and after a computed value, to make it one that `dtype` stores.
fn narrowing(dtype: DType) -> [&'static str; 2] {
    match dtype {
        DType::F16 => ["unpack_f16(pack_f16(", "))"],
        DType::BF16 => ["unpack_bf16(pack_bf16(", "))"],
        DType::I16 => ["unpack_i16(pack_i16(", "))"],
        DType::I8 => ["unpack_i8(pack_i8(", "))"],
        DType::U8 => ["255u & (", ")"],
        _ => ["", ""],
    }
}

impl Code {
    fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> String {
        self.values.push((value.into(), dtype));
        format!("s{}()", self.values.len() - 1)
    }

    /// Writes the expression for `op` on `inputs`, the first of which is `from`. It is rounded to
    /// `to`, so that a chain gives what its ops would one by one.
    fn apply(&mut self, op: &Op, inputs: &[usize], from: DType, to: DType) -> Result<()> {
        let (t, [open, close]) = (compute_type(from), narrowing(to));
        let divisor = if self.checks { "divisor" } else { "" };
        // A compiler takes floats for real numbers: it would make `x - x` zero though `x` is NaN,
        // and `x + y - y` into `x`.
        let guard = |name| if from.is_float() { format!("{name}_{t}") } else { String::new() };
        self.text += open;
        let _ = match (op, inputs) {
            (Op::Unary { op }, [x]) => write!(self.text, "{}_{t}(v{x})", names::unary(*op)),
            (Op::Binary { op }, [a, b]) => {
                let (name, b) = (names::binary(*op), format!("{}(v{b})", guard("distinct")));
                write!(self.text, "{}({name}_{t}(v{a}, {divisor}({b})))", guard("opaque"))
            }
            (Op::BinaryScalar { op, scalar, reversed }, [x]) => {
                let (x, scalar) = (format!("v{x}"), self.scalar(*scalar, from));
                let (a, b) = if *reversed { (scalar, x) } else { (x, scalar) };
                let name = names::binary(*op);
                write!(self.text, "{}({name}_{t}({a}, {divisor}({b})))", guard("opaque"))
            }
            (Op::Compare { op }, [a, b]) => {
                write!(self.text, "u32({}_{t}(v{a}, v{b}))", names::compare(*op))
            }
            (Op::CompareScalar { op, scalar }, [x]) => {
                let name = names::compare(*op);
                let [open, close] = narrowing(from);
                // An integer is compared with any `i64`, and a float with what it would store.
                match (
                    from.is_float(),
                    self.scalar(*scalar, if from.is_float() { from } else { DType::I64 }),
                ) {
                    (true, scalar) => {
                        write!(self.text, "u32({name}_{t}(v{x}, {open}{scalar}{close}))")
                    }
                    (false, scalar) => {
                        write!(self.text, "u32({name}_long(long_of_{t}(v{x}), {scalar}))")
                    }
                }
            }
            (Op::Where, [a, b, condition]) => {
                write!(self.text, "select(v{b}, v{a}, v{condition} != 0u)")
            }
            (Op::Cast { .. }, [x]) => match compute_type(to) {
                _ if to == DType::Bool => write!(self.text, "u32(ne_{t}(v{x}, {t}()))"),
                other if to.is_float() && from != DType::I64 => write!(self.text, "{other}(v{x})"),
                other => write!(self.text, "{other}_of_long(long_of_{t}(v{x}))"),
            },
            (Op::Full { value, .. }, []) => {
                let value = self.scalar(*value, to);
                self.text.write_str(&value)
            }
            (Op::Arange { start, step, .. }, []) => {
                let (start, step) = (self.scalar(*start, to), self.scalar(*step, to));
                write!(self.text, "add_{t}({start}, mul_{t}({step}, {t}_of_long(long(id, 0u))))")
            }
            (Op::Random { op, seed, counter, .. }, []) => {
                let [seed, counter] =
                    [seed, counter].map(|bits| self.scalar(*bits as i64, DType::I64));
                let block = format!("threefry({seed}, add_long({counter}, long(id, 0u)))");
                // No more bits than the dtype holds, or rounding would give 1.
                match (op, to) {
                    (RandomOp::Normal, _) => write!(self.text, "normal_{t}({block})"),
                    (RandomOp::Uniform, DType::F64) => write!(self.text, "uniform_f64({block})"),
                    (RandomOp::Uniform, DType::BF16) => {
                        write!(self.text, "unit_f32({block}.x, 8u)")
                    }
                    (RandomOp::Uniform, DType::F16) => {
                        write!(self.text, "unit_f32({block}.x, 11u)")
                    }
                    (RandomOp::Uniform, _) => write!(self.text, "unit_f32({block}.x, 24u)"),
                }
            }
            _ => {
                return Err(Error::new(
                    ErrorKind::Internal,
                    format!("{} is not element-wise", op.spec()),
                ));
            }
        };
        self.text += close;
        Ok(())
    }
}
