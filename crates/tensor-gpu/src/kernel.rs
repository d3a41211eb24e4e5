//! One launch: a kernel's body with its operands and parameters.

use std::borrow::Cow;

use smallvec::SmallVec;
use tensor_ir::{DType, Error, ErrorKind, Result, Scalar};

use crate::context::Context;
use crate::faults::Flag;
use crate::shader::{Access, Declaration, Name, Operand, ShaderKey, compute_type};
use crate::stream::Buffers;
use crate::view::View;

/// Kernels count places and threads in 32 bits, and a launch rounds up to whole rows of workgroups.
const MAX_PLACES: usize = 1 << 31;
const GROUPS_IN_A_ROW: usize = 65_535;

#[must_use]
pub struct Kernel {
    key: ShaderKey,
    parameters: SmallVec<[u32; 64]>,
    buffers: Buffers,
    /// The most iterations that one thread makes in all of its loops.
    loop_iterations: usize,
    /// Why an operand or a number cannot be bound.
    refusal: Option<Error>,
}

fn too_many(count: usize) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("a GPU kernel takes at most {MAX_PLACES} elements or threads, not {count}"),
    )
}

impl Kernel {
    /// A kernel whose `$T` is the compute type of `dtype`. `shader` says how a body is written.
    pub fn new(body: impl Into<Cow<'static, str>>, dtype: DType) -> Self {
        let key = ShaderKey {
            body: body.into(),
            declarations: Vec::with_capacity(12),
            group: 64,
            together: false,
        };
        Self {
            key,
            parameters: SmallVec::new(),
            buffers: Buffers::new(),
            loop_iterations: 0,
            refusal: None,
        }
        .word("$T", compute_type(dtype))
    }

    fn declare(mut self, name: impl Into<Name>, declaration: Declaration) -> Self {
        self.key.declarations.push((name.into(), declaration));
        self
    }

    pub fn word(self, name: &'static str, word: &'static str) -> Self {
        self.declare(name, Declaration::Word(word))
    }

    pub fn constant(self, name: &'static str, value: impl Into<usize>) -> Self {
        self.declare(name, Declaration::Constant(value.into() as u32))
    }

    pub fn number(mut self, name: &'static str, value: usize) -> Self {
        if value > MAX_PLACES {
            self.refusal = Some(too_many(value));
        }
        self.parameters.push(value as u32);
        self.declare(name, Declaration::Number)
    }

    /// A number in the compute type of `dtype`.
    pub fn value(mut self, name: impl Into<Name>, value: Scalar, dtype: DType) -> Self {
        let bits = match dtype {
            DType::F64 => value.to_f64().to_bits(),
            _ if dtype.is_float() => (value.to_f64() as f32).to_bits().into(),
            _ => value.to_i64() as u64,
        };
        self.parameters.extend([bits as u32, (bits >> 32) as u32]);
        self.declare(name, Declaration::Value(compute_type(dtype)))
    }

    /// A tensor, whose last `inner` dimensions the body steps through by itself.
    pub fn operand(
        mut self,
        name: impl Into<Name>,
        view: &View,
        inner: usize,
        access: Access,
    ) -> Self {
        let (buffer, offset) = match view.place() {
            Ok(_) if view.numel() > MAX_PLACES => {
                return Self { refusal: Some(too_many(view.numel())), ..self };
            }
            Ok(place) => place,
            Err(refusal) => return Self { refusal: Some(refusal), ..self },
        };
        let split = view.dims().len() - inner;
        let outer = view.layout.only(0..split).merged();
        self.buffers.push(buffer.clone());
        self.parameters.push(offset as u32);
        self.parameters.extend(
            outer
                .axes()
                .chain(view.layout.axes().skip(split))
                .flat_map(|(size, stride)| [size as u32, stride as u32]),
        );
        self.declare(
            name,
            Declaration::Operand(Operand {
                dtype: view.dtype,
                access,
                outer: outer.dims().len(),
                inner,
            }),
        )
    }

    pub fn input<'a>(
        self,
        name: &'static str,
        view: impl Into<Option<&'a View>>,
        inner: usize,
    ) -> Self {
        view.into()
            .into_iter()
            .fold(self, |kernel, view| kernel.operand(name, view, inner, Access::Read))
    }

    /// The tensor `out`.
    pub fn output(self, view: &View, inner: usize) -> Self {
        self.operand("out", view, inner, Access::Write)
    }

    /// Lets the body raise `flag`, which it knows as `p.name`.
    pub fn flag(mut self, name: &'static str, flag: &Flag) -> Self {
        // All flags of a session lie in one buffer.
        if !self.key.declarations.iter().any(|(_, known)| *known == Declaration::Faults) {
            self.buffers.push(flag.buffer.clone());
            self = self.declare("faults", Declaration::Faults);
        }
        self.number(name, flag.word)
    }

    /// Runs in workgroups of `threads`, which meet at barriers if `together`.
    pub fn group(mut self, threads: usize, together: bool) -> Self {
        (self.key.group, self.key.together) = (threads as u32, together);
        self
    }

    pub fn loop_iterations(self, loop_iterations: usize) -> Self {
        Self { loop_iterations, ..self }
    }

    pub fn launch(mut self, cx: &mut Context, threads: usize) -> Result<()> {
        cx.stop.check()?;
        match self.refusal {
            _ if threads == 0 => return Ok(()),
            Some(refusal) => return Err(refusal),
            None if threads > MAX_PLACES => return Err(too_many(threads)),
            None if self.loop_iterations >= cx.gpu.loop_limit - 1000 => {
                let message = format!(
                    "it needs {} steps in one thread, and this software adapter stops at {}",
                    self.loop_iterations, cx.gpu.loop_limit
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            None => self.parameters.push(threads as u32),
        }
        let groups = threads.div_ceil(self.key.group as usize);
        let rows = groups.div_ceil(GROUPS_IN_A_ROW);
        let pipeline = match cx.gpu.pipelines.get(&self.key) {
            Some(pipeline) => pipeline,
            None => {
                cx.counts.compilations += 1;
                cx.gpu.pipelines.compile(&cx.gpu, self.key)?
            }
        };
        cx.counts.launches += 1;
        cx.stream.launch(
            pipeline,
            self.buffers,
            &self.parameters,
            [groups.div_ceil(rows) as u32, rows as u32],
        )
    }
}
