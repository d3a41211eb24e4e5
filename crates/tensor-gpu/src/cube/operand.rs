//! A tensor as a kernel reaches it. Offsets count elements from the start of its buffer.

use cubecl::ir::ExpandValue;
use cubecl::prelude::*;
use tensor_ir::DType;

use super::bits::{self, Bits};
use super::{Quad, dtype, float, quad_of, sequence_of};

type Pair = Vector<u32, Const<2>>;

/// What a buffer is an array of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Word,
    /// Elements of one or two bytes.
    Narrow,
    /// Words into which several threads write at once.
    AtomicWord,
    /// Four elements.
    Quad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OperandKey {
    pub dtype: DType,
    pub unit: Unit,
    /// How many dimensions the kernel numbers as one, and how many it steps through by itself.
    pub outer: usize,
    pub inner: usize,
    pub has_f16_casts: bool,
}

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Operand {
    #[cube(comptime)]
    pub key: OperandKey,
    /// A slice of whatever `key` says. None if the launch has left this operand out.
    #[cube(comptime)]
    buffer: Option<ExpandValue>,
    pub offset: u32,
    sizes: Sequence<u32>,
    strides: Sequence<u32>,
}

impl OperandExpand {
    pub fn declare(key: OperandKey, builder: &mut KernelBuilder) -> Self {
        fn slice<T: CubePrimitive>(builder: &mut KernelBuilder) -> ExpandValue {
            <[T] as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder).expand
        }
        let buffer = match (key.unit, key.dtype.size()) {
            (Unit::Word, _) | (Unit::Quad, 1) => slice::<u32>(builder),
            (Unit::Narrow, 1) => slice::<u8>(builder),
            (Unit::Narrow, _) => slice::<u16>(builder),
            (Unit::AtomicWord, _) => slice::<Atomic<u32>>(builder),
            (Unit::Quad, 2) => slice::<Pair>(builder),
            (Unit::Quad, _) => slice::<Quad<u32>>(builder),
        };
        let offset = u32::expand_scalar(builder);
        let axis = |_| (u32::expand_scalar(builder), u32::expand_scalar(builder));
        let (sizes, strides): (Vec<_>, Vec<_>) = (0..key.outer + key.inner).map(axis).unzip();
        let [sizes, strides] = [sizes, strides].map(|numbers| sequence_of(&builder.scope, numbers));
        Self { key, buffer: Some(buffer), offset, sizes, strides }
    }

    pub fn absent(scope: &Scope) -> Self {
        let key = OperandKey {
            dtype: DType::U32,
            unit: Unit::Word,
            outer: 0,
            inner: 0,
            has_f16_casts: false,
        };
        let none = || sequence_of(scope, []);
        Self { key, buffer: None, offset: 0u32.into(), sizes: none(), strides: none() }
    }

    fn slice<T: CubePrimitive>(&self) -> NativeExpand<[T]> {
        self.buffer.expect("a kernel reaches only the operands that it was given").into()
    }
}

#[cube]
fn load<T: CubePrimitive>(units: &[T], index: u32) -> T {
    units[index as usize]
}

#[cube]
fn store<T: CubePrimitive>(units: &mut [T], index: u32, value: T) {
    units[index as usize] = value;
}

/// Replaces the bits `mask` of a word, and gives the word as it was.
#[cube]
fn replace(words: &[Atomic<u32>], index: u32, mask: u32, value: u32) -> u32 {
    let before = words[index as usize].fetch_and(!mask);
    words[index as usize].fetch_or(value & mask);
    before
}

#[cube]
fn load_atomic(words: &[Atomic<u32>], index: u32) -> u32 {
    words[index as usize].load()
}

/// The first thread to raise a flag leaves the value that was wrong.
#[cube]
fn raise(words: &[Atomic<u32>], flag: u32, value: Bits) {
    if words[flag as usize].exchange(1u32) == 0 {
        words[flag as usize + 1].store(value.low);
        words[flag as usize + 2].store(value.high);
    }
}

#[cube]
#[allow(unused_variables, reason = "only their expansions read them")]
impl Operand {
    fn load<T: CubePrimitive>(&self, index: u32) -> T {
        intrinsic!(|scope| load::expand::<T>(scope, &self.slice(), index))
    }

    fn store<T: CubePrimitive>(&self, index: u32, value: T) {
        intrinsic!(|scope| store::expand::<T>(scope, &mut self.slice(), index, value))
    }

    fn load_atomic(&self, index: u32) -> u32 {
        intrinsic!(|scope| load_atomic::expand(scope, &self.slice(), index))
    }

    fn replace(&self, index: u32, mask: u32, value: u32) -> u32 {
        intrinsic!(|scope| replace::expand(scope, &self.slice(), index, mask, value))
    }

    /// Raises the flag that this is.
    pub fn raise(&self, value: Bits) {
        intrinsic!(|scope| raise::expand(scope, &self.slice(), self.offset, value))
    }
}

#[cube]
impl Operand {
    pub fn is_given(&self) -> comptime_type!(bool) {
        comptime!(self.buffer.is_some())
    }

    /// `index` if it is below `end`. Any other raises the flag that this is, and counts as 0.
    pub fn checked(&self, index: Bits, end: u32) -> u32 {
        let is_inside = (index.high == 0) & (index.low < end);
        if !is_inside {
            self.raise(index);
        }
        select(is_inside, index.low, 0u32)
    }

    /// Of an inner dimension.
    pub fn size(&self, #[comptime] dim: usize) -> u32 {
        self.sizes[comptime!(self.key.outer + dim)]
    }

    pub fn stride(&self, #[comptime] dim: usize) -> u32 {
        self.strides[comptime!(self.key.outer + dim)]
    }

    /// The offset of place `index` among the outer dimensions, in row-major order.
    pub fn place(&self, index: u32) -> u32 {
        let outer = comptime!(self.key.outer);
        if comptime!(outer == 1) {
            self.offset + index * self.strides[0]
        } else {
            let mut rest = index;
            let mut at = self.offset;
            #[unroll]
            for step in 1..outer {
                let size = self.sizes[comptime!(outer - step)];
                let above = rest / size;
                at += (rest - above * size) * self.strides[comptime!(outer - step)];
                rest = above;
            }
            at + rest * self.strides[0]
        }
    }

    /// Word `index` of the buffer.
    pub fn word(&self, index: u32) -> u32 {
        let size = comptime!(self.key.dtype.size());
        if comptime!(self.key.unit == Unit::AtomicWord) {
            self.load_atomic(index)
        } else if comptime!(self.key.unit == Unit::Quad && size == 4) {
            self.load::<Quad<u32>>(index / 4).extract_dynamic((index % 4) as usize)
        } else if comptime!(self.key.unit == Unit::Quad && size == 2) {
            self.load::<Pair>(index / 2).extract_dynamic((index % 2) as usize)
        } else {
            self.load::<u32>(index)
        }
    }

    fn unpack(&self, word: u32) -> Bits {
        dtype::unpack(word, comptime!(self.key.dtype), comptime!(self.key.has_f16_casts))
    }

    pub fn get(&self, at: u32) -> Bits {
        let size = comptime!(self.key.dtype.size() as u32);
        let is_narrow = comptime!(self.key.unit == Unit::Narrow);
        if comptime!(size == 8) {
            bits::bits(self.word(2 * at), self.word(2 * at + 1))
        } else if comptime!(size == 4) {
            self.unpack(self.word(at))
        } else if comptime!(is_narrow && size == 1) {
            self.unpack(u32::cast_from(self.load::<u8>(at)))
        } else if comptime!(is_narrow) {
            self.unpack(u32::cast_from(self.load::<u16>(at)))
        } else {
            self.unpack(self.word(at / comptime!(4 / size)) >> ((at * comptime!(8 * size)) & 31))
        }
    }

    /// The element at place `index` of the outer dimensions.
    pub fn at(&self, index: u32) -> Bits {
        self.get(self.place(index))
    }

    pub fn real<F: Float>(&self, at: u32) -> F {
        float::of_bits::<F>(self.get(at))
    }

    pub fn set(&self, at: u32, value: Bits) {
        let size = comptime!(self.key.dtype.size() as u32);
        let is_narrow = comptime!(self.key.unit == Unit::Narrow);
        let word = dtype::pack(value, comptime!(self.key.dtype));
        if comptime!(size == 8) {
            self.store::<u32>(2 * at, value.low);
            self.store::<u32>(2 * at + 1, value.high);
        } else if comptime!(size == 4) {
            self.store::<u32>(at, word);
        } else if comptime!(is_narrow && size == 1) {
            self.store::<u8>(at, u8::cast_from(word));
        } else if comptime!(is_narrow) {
            self.store::<u16>(at, u16::cast_from(word));
        } else {
            let shift = (at * comptime!(8 * size)) & 31;
            let mask = comptime!((1u32 << (8 * size)) - 1).runtime();
            self.replace(at / comptime!(4 / size), mask << shift, word << shift);
        }
    }

    pub fn set_real<F: Float>(&self, at: u32, value: F) {
        self.set(at, float::bits_of::<F>(value));
    }

    pub fn has_quads(&self) -> comptime_type!(bool) {
        comptime!(self.key.unit == Unit::Quad)
    }

    /// The four elements from `at`, in one load. It must have quads.
    pub fn get_four(&self, at: u32) -> Sequence<Bits> {
        let size = comptime!(self.key.dtype.size());
        let mut four = Sequence::new();
        if comptime!(size == 4) {
            let words = self.load::<Quad<u32>>(at / 4);
            #[unroll]
            for lane in 0..4usize {
                four.push(self.unpack(words.extract(lane)));
            }
        } else if comptime!(size == 2) {
            let words = self.load::<Pair>(at / 4);
            #[unroll]
            for half in 0..2usize {
                four.push(self.unpack(words.extract(half)));
                four.push(self.unpack(words.extract(half) >> 16));
            }
        } else {
            let word = self.load::<u32>(at / 4);
            #[unroll]
            for lane in 0..4u32 {
                four.push(self.unpack(word >> comptime!(8 * lane)));
            }
        }
        four
    }

    pub fn set_four(&self, at: u32, four: &Sequence<Bits>) {
        let size = comptime!(self.key.dtype.size());
        let a = dtype::pack(four[0], comptime!(self.key.dtype));
        let b = dtype::pack(four[1], comptime!(self.key.dtype));
        let c = dtype::pack(four[2], comptime!(self.key.dtype));
        let d = dtype::pack(four[3], comptime!(self.key.dtype));
        if comptime!(size == 4) {
            self.store::<Quad<u32>>(at / 4, quad_of::<u32>(a, b, c, d));
        } else if comptime!(size == 2) {
            let mut words = Pair::new((a & 0xffff) | (b << 16));
            words.insert(1usize, (c & 0xffff) | (d << 16));
            self.store::<Pair>(at / 4, words);
        } else {
            self.store::<u32>(at / 4, (a & 255) | ((b & 255) << 8) | ((c & 255) << 16) | (d << 24));
        }
    }

    /// Four floats from `at`, `stride` apart. Only the first `count` exist, which are at least one,
    /// and the last of those stands in for the others.
    pub fn quad<F: Float>(&self, at: u32, stride: u32, count: u32) -> Quad<F> {
        if comptime!(self.key.unit == Unit::Quad && self.key.dtype == DType::F32) {
            Quad::<F>::reinterpret(self.load::<Quad<u32>>(at / 4))
        } else if comptime!(self.key.unit == Unit::Quad) {
            let four = self.get_four(at);
            quad_of::<F>(
                float::of_bits::<F>(four[0]),
                float::of_bits::<F>(four[1]),
                float::of_bits::<F>(four[2]),
                float::of_bits::<F>(four[3]),
            )
        } else {
            let last = count - 1;
            quad_of::<F>(
                self.real::<F>(at),
                self.real::<F>(at + min(last, 1u32) * stride),
                self.real::<F>(at + min(last, 2u32) * stride),
                self.real::<F>(at + min(last, 3u32) * stride),
            )
        }
    }

    /// The same, with `fill` for those that do not exist.
    pub fn quad_or<F: Float>(&self, at: u32, stride: u32, count: u32, fill: F) -> Quad<F> {
        let quad = self.quad::<F>(at, stride, count);
        if comptime!(self.key.unit == Unit::Quad) { quad } else { first_or::<F>(quad, count, fill) }
    }

    /// Writes the first `count` of four floats, `stride` apart from `at`.
    pub fn set_quad<F: Float>(&self, at: u32, stride: u32, count: u32, quad: Quad<F>) {
        if comptime!(self.key.unit == Unit::Quad) {
            let mut four = Sequence::new();
            #[unroll]
            for lane in 0..4usize {
                four.push(float::bits_of::<F>(quad.extract(lane)));
            }
            self.set_four(at, &four);
        } else {
            for lane in 0..min(count, 4u32) {
                self.set_real::<F>(at + lane * stride, quad.extract_dynamic(lane as usize));
            }
        }
    }
}

/// `quad`, with `fill` after its first `count`.
#[cube]
pub fn first_or<F: Float>(quad: Quad<F>, count: u32, fill: F) -> Quad<F> {
    let exists = quad_of::<u32>(0u32, 1u32, 2u32, 3u32).less_than(&Quad::<u32>::new(count));
    select_many(exists, quad, Quad::<F>::new(fill))
}
