//! How each format's blocks unpack into small integers and their scales, in every lane at once.
#![allow(unsafe_code, reason = "vector loads take pointers")]

use std::marker::PhantomData;

use tensor_ir::Quantization;

use super::lanes::{Lanes, Rows, unrolled};
use super::panel::Kernels;

/// The values that are unpacked together, and the activations that share a scale.
pub const GROUP: usize = 32;

/// The eight words of a group. A closure might not be compiled with the vectors' instructions.
macro_rules! words {
    ($i:ident => $word:expr) => {
        words!($i => $word; 0 1 2 3 4 5 6 7)
    };
    ($i:ident => $word:expr; $($each:literal)*) => {
        [$({ let $i: usize = $each; $word }),*]
    };
}

/// A value is `scale * (integer - OFFSET) + min`. No format has both an offset and minimums.
pub trait Format: Sized {
    const FORMAT: Quantization;
    /// The bits of an integer. With eight, the offset is 128.
    const BITS: usize;
    const OFFSET: i32;
    /// How many equal parts of a group have scales of their own: one or two.
    const PARTS: usize;
    const HAS_MINS: bool = Self::OFFSET == 0;

    /// Gives `sink` each group of `block` in turn.
    fn unpack<V: Lanes>(block: Block<Self, V>, sink: &mut impl Sink<V>);
}

/// What takes the groups of a row.
pub trait Sink<V: Lanes> {
    /// `integers` has a byte for each value. `scales` and `mins` have an entry for each part, but
    /// `mins` is empty for a format with none.
    fn group(&mut self, integers: [V; 8], scales: &[V::Floats], mins: &[V::Floats]);
}

/// A block of `F` in each lane.
pub struct Block<'a, F, V> {
    rows: &'a Rows,
    kind: PhantomData<(F, V)>,
}

impl<'a, F: Format, V: Lanes> Block<'a, F, V> {
    /// # Safety
    /// The CPU has the instructions of `V`, and each row has a block there.
    #[inline(always)]
    pub unsafe fn new(rows: &'a Rows) -> Self {
        Self { rows, kind: PhantomData }
    }

    #[inline(always)]
    fn four(&self, at: usize) -> [V; 4] {
        assert!(at + 16 <= F::FORMAT.block_bytes());
        // SAFETY: the bytes lie in the block.
        unsafe { V::load4(self.rows, at) }
    }

    #[inline(always)]
    fn eight(&self, at: usize) -> [V; 8] {
        assert!(at + 32 <= F::FORMAT.block_bytes());
        // SAFETY: the bytes lie in the block.
        unsafe { V::load8(self.rows, at) }
    }

    /// The 32 nibbles from `at`, of which the bytes' low halves are the first sixteen.
    #[inline(always)]
    fn nibbles(&self, at: usize) -> [V; 8] {
        let bytes = self.four(at);
        words!(i => field(bytes[i % 4], i / 4 * 4, 4, 0))
    }
}

/// The `len` bits from bit `from` of each byte, moved to bit `to`.
#[inline(always)]
fn field<V: Lanes>(bytes: V, from: usize, len: usize, to: usize) -> V {
    let moved = if from < to { bytes.left(to - from) } else { bytes.right(from - to) };
    moved.and((((1 << len) - 1) << to) * 0x0101_0101)
}

/// Byte `at` of `words`.
#[inline(always)]
fn byte<V: Lanes>(words: &[V], at: usize) -> V {
    words[at / 4].right(at % 4 * 8).and(255)
}

/// The low six bits, less 32.
#[inline(always)]
fn centered<V: Lanes>(word: V) -> V {
    word.xor(32).left(26).right_signed(26)
}

/// The `f16` in the high half, negated.
#[inline(always)]
fn minus_high_half<V: Lanes>(word: V) -> V::Floats {
    word.right(16).xor(0x8000).half()
}

/// `nibbles`, each with its bit of `high` as a fifth.
#[inline(always)]
fn with_fifth_bits<V: Lanes>(nibbles: [V; 8], high: V) -> [V; 8] {
    // The product has a copy of four bits at every seventh place, so one of them in each byte.
    words!(i => nibbles[i].or(high.right(4 * i).and(15).times(0x0204_0810).and(0x1010_1010)))
}

/// A block of `q4_k`, or of `q5_k` with the `high` bits.
#[inline(always)]
fn unpack_k<F: Format, V: Lanes>(
    block: &Block<F, V>,
    high: Option<[V; 8]>,
    sink: &mut impl Sink<V>,
) {
    let [units, a, b, c] = block.four(0);
    let (scale_unit, min_unit) = (units.half(), minus_high_half(units));
    let scales = [field(a, 0, 6, 0), field(c, 0, 4, 0).or(field(a, 6, 2, 4))];
    let mins = [field(b, 0, 6, 0), field(c, 4, 4, 0).or(field(b, 6, 2, 4))];
    unrolled!(PAIR in 0 1 2 3 => {
        let low = block.eight(F::FORMAT.block_bytes() - 128 + 32 * PAIR);
        unrolled!(HALF in 0 1 => {
            let group = 2 * PAIR + HALF;
            let mut integers = words!(i => field(low[i], 4 * HALF, 4, 0));
            if let Some(high) = &high {
                integers = words!(i => integers[i].or(field(high[i], group, 1, 4)));
            }
            let scale = byte(&scales, group).scaled(scale_unit);
            sink.group(integers, &[scale], &[byte(&mins, group).scaled(min_unit)]);
        });
    });
}

/// Declares a type for each [`Quantization`], and `kernels_of`.
macro_rules! formats {
    ($($name:ident: $bits:literal bits less $offset:literal, a scale for $len:literal,
        |$block:ident, $sink:ident| $unpack:block)*) => {
        $(
            #[allow(non_camel_case_types, reason = "these are ggml's names")]
            pub struct $name;

            impl Format for $name {
                const FORMAT: Quantization = Quantization::$name;
                const BITS: usize = $bits;
                const OFFSET: i32 = $offset;
                const PARTS: usize = GROUP / $len;

                #[inline(always)]
                fn unpack<V: Lanes>($block: Block<Self, V>, $sink: &mut impl Sink<V>) $unpack
            }
        )*

        pub fn kernels_of(format: Quantization) -> Option<Kernels> {
            match format {
                $(Quantization::$name => Some(Kernels::new::<$name>()),)*
                _ => None,
            }
        }
    };
}

formats! {
    Q8_0: 8 bits less 128, a scale for 32, |block, sink| {
        let (scale, signed) = (block.four(0)[0].half(), block.eight(2));
        sink.group(words!(i => signed[i].xor(0x8080_8080)), &[scale], &[]);
    }
    Q4_0: 4 bits less 8, a scale for 32, |block, sink| {
        sink.group(block.nibbles(2), &[block.four(0)[0].half()], &[]);
    }
    Q4_1: 4 bits less 0, a scale for 32, |block, sink| {
        let [head, ..] = block.four(0);
        sink.group(block.nibbles(4), &[head.half()], &[head.right(16).half()]);
    }
    Q5_0: 5 bits less 16, a scale for 32, |block, sink| {
        let [head, next, ..] = block.four(0);
        let integers = with_fifth_bits(block.nibbles(6), head.right(16).or(next.left(16)));
        sink.group(integers, &[head.half()], &[]);
    }
    Q5_1: 5 bits less 0, a scale for 32, |block, sink| {
        let [head, high, ..] = block.four(0);
        let integers = with_fifth_bits(block.nibbles(8), high);
        sink.group(integers, &[head.half()], &[head.right(16).half()]);
    }
    Q2_K: 2 bits less 0, a scale for 16, |block, sink| {
        let (both, [.., units]) = (block.four(0), block.four(68));
        let (scale_unit, min_unit) = (units.half(), minus_high_half(units));
        for half in 0..2 {
            let low = block.eight(16 + 32 * half);
            for quarter in 0..4 {
                let part = 8 * half + 2 * quarter;
                let [a, b] = [byte(&both, part), byte(&both, part + 1)];
                let scales = [a.and(15).scaled(scale_unit), b.and(15).scaled(scale_unit)];
                let mins = [a.right(4).scaled(min_unit), b.right(4).scaled(min_unit)];
                sink.group(words!(i => field(low[i], 2 * quarter, 2, 0)), &scales, &mins);
            }
        }
    }
    Q3_K: 3 bits less 4, a scale for 16, |block, sink| {
        let (high, [_, a, b, c]) = (block.eight(0), block.four(92));
        let unit = block.four(94)[3].right(16).half();
        for half in 0..2 {
            let low = block.eight(32 + 32 * half);
            let sixes = [
                field(a, 4 * half, 4, 0).or(field(c.right(4 * half), 0, 2, 4)),
                field(b, 4 * half, 4, 0).or(field(c.right(4 * half), 2, 2, 4)),
            ];
            for quarter in 0..4 {
                let third = words!(i => field(high[i], 4 * half + quarter, 1, 0).left(2));
                let integers = words!(i => field(low[i], 2 * quarter, 2, 0).or(third[i]));
                let first = centered(byte(&sixes, 2 * quarter)).scaled(unit);
                let second = centered(byte(&sixes, 2 * quarter + 1)).scaled(unit);
                sink.group(integers, &[first, second], &[]);
            }
        }
    }
    Q4_K: 4 bits less 0, a scale for 32, |block, sink| { unpack_k(&block, None, sink) }
    Q5_K: 5 bits less 0, a scale for 32, |block, sink| { unpack_k(&block, Some(block.eight(16)), sink) }
    Q6_K: 6 bits less 32, a scale for 16, |block, sink| {
        let (scales, unit) = (block.four(192), block.four(194)[3].right(16).half());
        for half in 0..2 {
            let low = [block.eight(64 * half), block.eight(64 * half + 32)];
            let high = block.eight(128 + 32 * half);
            unrolled!(QUARTER in 0 1 2 3 => {
                let nibbles = words!(i => field(low[QUARTER % 2][i], QUARTER / 2 * 4, 4, 0));
                let integers = words!(i => nibbles[i].or(field(high[i], 2 * QUARTER, 2, 4)));
                let two = scales[2 * half + QUARTER / 2].left(16 - QUARTER % 2 * 16);
                let [first, second] = [two.left(8).right_signed(24), two.right_signed(24)];
                sink.group(integers, &[first.scaled(unit), second.scaled(unit)], &[]);
            });
        }
    }
    IQ4_NL: 8 bits less 128, a scale for 32, |block, sink| {
        let nibbles = block.nibbles(2);
        sink.group(words!(i => nibbles[i].levels()), &[block.four(0)[0].half()], &[]);
    }
    IQ4_XS: 8 bits less 128, a scale for 32, |block, sink| {
        let [head, low, ..] = block.four(0);
        let unit = head.half();
        for group in 0..8 {
            let six = low.right(4 * group).and(15).or(head.right(16 + 2 * group).left(4));
            let nibbles = block.nibbles(8 + 16 * group);
            sink.group(words!(i => nibbles[i].levels()), &[centered(six).scaled(unit)], &[]);
        }
    }
}
