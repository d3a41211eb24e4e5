//! A kernel's arguments: as the host binds them, and as the kernel's code takes them.
//!
//! Sizes, strides and scalars are parameters. Only dtypes, ranks and the way in which a buffer is
//! reached are part of a kernel's key.

use std::collections::VecDeque;

use cubecl::prelude::*;
use cubecl::server::Handle;
use smallvec::SmallVec;
use tensor_ir::{DType, Layout, MAX_RANK};

use super::Binding;
use crate::cube::bits::BitsExpand;
use crate::cube::operand::{OperandExpand, OperandKey, Unit};
use crate::cube::sequence_of;
use crate::faults::Flag;
use crate::features::Features;

#[allow(clippy::large_enum_variant, reason = "they live for one launch")]
enum Argument {
    Number(usize),
    Operand(Binding),
    Absent,
    /// The first of so many values of one type follows.
    List(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ArgumentKey {
    Number,
    Operand(OperandKey),
    Absent,
    List(usize),
}

pub struct Arguments {
    list: Vec<Argument>,
    largest_number: usize,
    has_narrow_stores: bool,
    has_f16_casts: bool,
    is_general: bool,
}

/// A value of the host that a kernel can take. What it takes it as implements [`Take`].
pub trait Bind {
    fn bind(self, arguments: &mut Arguments);
}

impl Bind for usize {
    fn bind(self, arguments: &mut Arguments) {
        arguments.largest_number = arguments.largest_number.max(self);
        arguments.list.push(Argument::Number(self));
    }
}

impl Bind for bool {
    fn bind(self, arguments: &mut Arguments) {
        usize::from(self).bind(arguments);
    }
}

/// The kernel takes it as `Bits`.
impl Bind for u64 {
    fn bind(self, arguments: &mut Arguments) {
        let halves = [self as u32, (self >> 32) as u32];
        arguments.list.extend(halves.map(|half| Argument::Number(half as usize)));
    }
}

impl Bind for Binding {
    fn bind(self, arguments: &mut Arguments) {
        arguments.list.push(Argument::Operand(self));
    }
}

impl Bind for Option<Binding> {
    fn bind(self, arguments: &mut Arguments) {
        arguments.list.push(self.map_or(Argument::Absent, Argument::Operand));
    }
}

/// The kernel takes it as an operand that starts at the flag's word.
impl Bind for Option<Flag> {
    fn bind(self, arguments: &mut Arguments) {
        let words = |flag: Flag| Binding {
            is_flag: true,
            ..Binding::new(&flag.buffer, &Layout::of(flag.word, [(3, 1)]), DType::U32, 0).written()
        };
        self.map(words).bind(arguments);
    }
}

impl<T: Bind> Bind for Vec<T> {
    fn bind(self, arguments: &mut Arguments) {
        arguments.list.push(Argument::List(self.len()));
        self.into_iter().for_each(|item| item.bind(arguments));
    }
}

impl<T: Bind, const N: usize> Bind for [T; N] {
    fn bind(self, arguments: &mut Arguments) {
        Vec::from(self).bind(arguments);
    }
}

impl Arguments {
    pub fn new(features: &Features) -> Self {
        Self {
            list: Vec::with_capacity(16),
            largest_number: 0,
            has_narrow_stores: features.has_narrow_stores,
            has_f16_casts: features.has_f16_casts,
            is_general: false,
        }
    }

    pub fn largest_number(&self) -> usize {
        self.largest_number
    }

    /// Makes the key independent of the operands' ranks and alignments, at a cost in speed.
    pub fn generalize(&mut self) {
        self.is_general = true;
    }

    fn key_of(&self, binding: &Binding) -> OperandKey {
        let unit = match binding.dtype.size() {
            _ if binding.is_flag => Unit::AtomicWord,
            _ if binding.has_quads && !self.is_general => Unit::Quad,
            1 | 2 if binding.is_written && self.has_narrow_stores => Unit::Narrow,
            1 | 2 if binding.is_written => Unit::AtomicWord,
            _ => Unit::Word,
        };
        let outer = binding.outer.dims().len();
        OperandKey {
            dtype: binding.dtype,
            unit,
            outer: if self.is_general { MAX_RANK } else { outer.max(1) },
            inner: binding.inner.dims().len(),
            has_f16_casts: self.has_f16_casts,
        }
    }

    pub(super) fn keys(&self) -> Vec<ArgumentKey> {
        let key = |argument: &Argument| match argument {
            Argument::Number(_) => ArgumentKey::Number,
            Argument::Operand(binding) => ArgumentKey::Operand(self.key_of(binding)),
            Argument::Absent => ArgumentKey::Absent,
            Argument::List(len) => ArgumentKey::List(*len),
        };
        self.list.iter().map(key).collect()
    }

    /// Gives cubecl the buffers and the numbers, in the order in which [`Expanded::new`] takes them.
    #[allow(unsafe_code, reason = "cubecl leaves a buffer's length to its caller")]
    pub(super) fn register(&self, launcher: &mut KernelLauncher, stand_in: Option<&Handle>) {
        let mut numbers = SmallVec::<[u32; 64]>::new();
        for argument in &self.list {
            match argument {
                Argument::Number(number) => numbers.push(*number as u32),
                Argument::Operand(binding) => {
                    let padding = self.key_of(binding).outer - binding.outer.dims().len();
                    let outer = std::iter::repeat_n((1, 0), padding).chain(binding.outer.axes());
                    let axes = outer.chain(binding.inner.axes());
                    numbers.push(binding.offset as u32);
                    numbers.extend(axes.flat_map(|(size, stride)| [size as u32, stride as u32]));
                    let buffer = stand_in.unwrap_or(&binding.buffer);
                    let bytes = buffer.size_in_used() as usize;
                    launcher.declare_io(if binding.is_written {
                        BufferIOAttr::ReadWrite
                    } else {
                        BufferIOAttr::ReadOnly
                    });
                    // SAFETY: that is the buffer's length. Kernels stay within their views, and check
                    // each index that they read from a tensor.
                    launcher.register_buffer(
                        unsafe { BufferArg::from_raw_parts(buffer.clone(), bytes) },
                        1,
                    );
                }
                Argument::Absent | Argument::List(_) => {}
            }
        }
        launcher.register_scalar_raw(bytemuck::cast_slice(&numbers), u32::elem_type_native());
    }
}

enum Value {
    Number(NativeExpand<u32>),
    Operand(OperandExpand),
    List(usize),
}

/// The arguments that a kernel's code has not taken yet.
pub struct Expanded(VecDeque<Value>);

/// What a kernel's code can take as an argument.
pub trait Take: Sized {
    /// None if the host has bound something else.
    fn take_from(scope: &Scope, expanded: &mut Expanded) -> Option<Self>;
}

impl Expanded {
    pub(super) fn new(keys: &[ArgumentKey], builder: &mut KernelBuilder) -> Self {
        let value = |key: &ArgumentKey| match key {
            ArgumentKey::Number => Value::Number(u32::expand_scalar(builder)),
            ArgumentKey::Operand(key) => Value::Operand(OperandExpand::declare(*key, builder)),
            ArgumentKey::Absent => Value::Operand(OperandExpand::absent(&builder.scope)),
            ArgumentKey::List(len) => Value::List(*len),
        };
        Self(keys.iter().map(value).collect())
    }

    /// cubecl turns the panic into the launch's error.
    pub fn take<T: Take>(&mut self, scope: &Scope, source: &str) -> T {
        T::take_from(scope, self)
            .unwrap_or_else(|| panic!("the kernel takes something else than {source}"))
    }
}

impl Take for NativeExpand<u32> {
    fn take_from(_: &Scope, expanded: &mut Expanded) -> Option<Self> {
        if let Value::Number(number) = expanded.0.pop_front()? { Some(number) } else { None }
    }
}

impl Take for OperandExpand {
    fn take_from(_: &Scope, expanded: &mut Expanded) -> Option<Self> {
        if let Value::Operand(operand) = expanded.0.pop_front()? { Some(operand) } else { None }
    }
}

impl Take for BitsExpand {
    fn take_from(scope: &Scope, expanded: &mut Expanded) -> Option<Self> {
        Some(Self {
            low: Take::take_from(scope, expanded)?,
            high: Take::take_from(scope, expanded)?,
        })
    }
}

impl<T: CubeType<ExpandType: Take>> Take for SequenceExpand<T> {
    fn take_from(scope: &Scope, expanded: &mut Expanded) -> Option<Self> {
        let Value::List(len) = expanded.0.pop_front()? else { return None };
        let items: Option<Vec<_>> = (0..len).map(|_| Take::take_from(scope, expanded)).collect();
        Some(sequence_of(scope, items?))
    }
}

/// Declares a group of arguments twice: as the host binds it, and as a kernel takes it.
macro_rules! arguments {
    (
        $(#[$doc:meta])*
        $host:ident as $device:ident, $expand:ident {
            $($(#[$field_doc:meta])* $field:ident: $bound:ty => $taken:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $host {
            $($(#[$field_doc])* pub $field: $bound,)*
        }

        #[derive(CubeType)]
        pub struct $device {
            $(pub $field: $taken,)*
        }

        impl $crate::launch::Bind for $host {
            fn bind(self, arguments: &mut $crate::launch::Arguments) {
                $($crate::launch::Bind::bind(self.$field, arguments);)*
            }
        }

        impl $crate::launch::Take for $expand {
            fn take_from(scope: &Scope, expanded: &mut $crate::launch::Expanded) -> Option<Self> {
                Some(Self { $($field: $crate::launch::Take::take_from(scope, expanded)?,)* })
            }
        }
    };
}

pub(crate) use arguments;
