//! Reads the blocks of each format as they lie, a part at a time.
//!
//! A part is two runs of eight values, which in most formats are the low and the high bits of the
//! same bytes. So neighbouring threads load neighbouring words, and unpack four values at once.

use cubecl::prelude::*;
use tensor_ir::Quantization;
use tensor_ir::Quantization::*;

use crate::cube::operand::Operand;
use crate::cube::{Quad, bits, dtype, quad_of};

/// The values in a part.
pub const PART_LEN: usize = 16;

/// What the place of each block must be a multiple of.
pub fn alignment(format: Quantization) -> usize {
    if format.block_bytes().is_multiple_of(4) { 4 } else { 2 }
}

/// How far the second run of a part lies behind the first.
fn run_distance(format: Quantization) -> u32 {
    match format {
        Q2_K | Q3_K | Q4_K | Q5_K => 32,
        Q6_K => 64,
        _ => 16,
    }
}

/// Where quad `quad` of part `part` starts among the values of a row.
#[cube]
pub fn quad_start(part: u32, #[comptime] quad: usize, #[comptime] format: Quantization) -> u32 {
    let distance = comptime!(run_distance(format));
    let first = 8 * part + 8 * part / distance * distance;
    first + comptime!(quad as u32 / 2 * distance + quad as u32 % 2 * 4)
}

/// A lane for each quad of a part. A value is its byte of `integers` times a scale, plus an offset.
/// Each such product is exact, so a fused multiply-add gives what the CPU gives. In the `IQ4` formats
/// the byte names a level, which takes its place.
#[derive(CubeType)]
struct Part {
    integers: Quad<u32>,
    scales: Quad<f32>,
    offsets: Quad<f32>,
}

/// The part whose integers are `middle` more than what the scales multiply.
#[cube]
fn centred(integers: Quad<u32>, scales: Quad<f32>, middle: f32) -> Part {
    Part { integers, scales, offsets: scales * Quad::<f32>::new(-middle) }
}

/// The lanes of a part, given those of its two runs.
#[cube]
fn by_run(first: u32, second: u32) -> Quad<u32> {
    quad_of::<u32>(first, first, second, second)
}

/// The bits `mask` of each lane, from bit `shifts` on.
#[cube]
fn field(words: Quad<u32>, shifts: Quad<u32>, mask: u32) -> Quad<u32> {
    (words >> shifts) & Quad::<u32>::new(mask)
}

/// For each run, the bits `mask` of `word`: from bit `shift`, and from `step` further on.
#[cube]
fn fields(word: u32, shift: u32, step: u32, mask: u32) -> Quad<u32> {
    field(Quad::<u32>::new(word), by_run(shift, shift + step), mask)
}

#[cube]
fn joined(low: Quad<u32>, high: Quad<u32>, bits: u32) -> Quad<u32> {
    low | (high << Quad::<u32>::new(bits))
}

/// `unit` times what `integers` are above `middle`.
#[cube]
fn times(unit: f32, integers: Quad<u32>, middle: f32) -> Quad<f32> {
    Quad::<f32>::new(unit) * (Quad::<f32>::cast_from(integers) - Quad::<f32>::new(middle))
}

/// The bytes from `at` to the end of their word.
#[cube]
fn bytes_at(blocks: &Operand, at: u32) -> u32 {
    blocks.word(at / 4) >> (at % 4 * 8)
}

/// The `f16` in the low half of `word`.
#[cube]
fn half_of(blocks: &Operand, word: u32) -> f32 {
    dtype::unpack_f16(word, comptime!(blocks.key.has_f16_casts))
}

#[cube]
fn half_at(blocks: &Operand, at: u32) -> f32 {
    half_of(blocks, bytes_at(blocks, at))
}

/// The four bytes from `at`, which is aligned as the format's blocks are.
#[cube]
fn word_at(blocks: &Operand, at: u32, #[comptime] format: Quantization) -> u32 {
    if comptime!(alignment(format) == 4) {
        blocks.word(at / 4)
    } else {
        bits::funnel_right(blocks.word((at + 2) / 4), blocks.word(at / 4), at % 4 * 8)
    }
}

/// The eight bytes from such a place, once for each run.
#[cube]
fn run_at(blocks: &Operand, at: u32, #[comptime] format: Quantization) -> Quad<u32> {
    let first = blocks.word(at / 4);
    let second = blocks.word(at / 4 + 1);
    if comptime!(alignment(format) == 4) {
        quad_of::<u32>(first, second, first, second)
    } else {
        let low = bits::funnel_right(second, first, at % 4 * 8);
        let high = bits::funnel_right(blocks.word((at + 6) / 4), second, at % 4 * 8);
        quad_of::<u32>(low, high, low, high)
    }
}

/// The low and then the high nibbles of the eight bytes from `at`.
#[cube]
fn nibbles_at(blocks: &Operand, at: u32, #[comptime] format: Quantization) -> Quad<u32> {
    field(run_at(blocks, at, format), by_run(0u32, 4u32), 0x0f0f_0f0fu32)
}

#[cube]
fn q8_0(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let first = run_at(blocks, at + 2 + 8 * part, format);
    let mut bytes = run_at(blocks, at + 18 + 8 * part, format);
    bytes.insert(0usize, first.extract(0usize));
    bytes.insert(1usize, first.extract(1usize));
    // With its top bit turned, a signed byte is 128 more.
    let integers = bytes ^ Quad::<u32>::new(0x8080_8080u32);
    centred(integers, Quad::<f32>::new(half_at(blocks, at)), 128f32)
}

/// A block of 32 values that ends with their nibbles.
#[cube]
fn small_block(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let nibbles = at + comptime!(format.block_bytes() as u32 - 16);
    let mut integers = nibbles_at(blocks, nibbles + 8 * part, format);
    if comptime!(matches!(format, Q5_0 | Q5_1)) {
        let high = Quad::<u32>::new(word_at(blocks, nibbles - 4, format) >> (8 * part));
        let fours = field(high, quad_of::<u32>(0u32, 4u32, 16u32, 20u32), 15u32);
        // The product has bit `i` of four at the bottom of byte `i`.
        let spread = (fours * Quad::<u32>::new(0x0020_4081u32)) & Quad::<u32>::new(0x0101_0101u32);
        integers = joined(integers, spread, 4u32);
    }
    let head = bytes_at(blocks, at);
    let scales = Quad::<f32>::new(half_of(blocks, head));
    if comptime!(matches!(format, Q4_1 | Q5_1)) {
        Part { integers, scales, offsets: Quad::<f32>::new(half_of(blocks, head >> 16)) }
    } else if comptime!(format == Q5_0) {
        centred(integers, scales, 16f32)
    } else if comptime!(format == Q4_0) {
        centred(integers, scales, 8f32)
    } else {
        centred(integers, scales, 128f32)
    }
}

/// The part whose integer `scales` and `mins` have the two `f16` of `units` as their units.
#[cube]
fn less_mins(
    blocks: &Operand,
    integers: Quad<u32>,
    scales: Quad<u32>,
    mins: Quad<u32>,
    units: u32,
) -> Part {
    Part {
        integers,
        scales: times(half_of(blocks, units), scales, 0f32),
        offsets: times(-half_of(blocks, units >> 16), mins, 0f32),
    }
}

/// The low two bits of each value, from the 64 bytes at `at`.
#[cube]
fn two_bits(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Quad<u32> {
    let shift = part / 4 % 2 * 4;
    let bytes = run_at(blocks, at + part / 8 * 32 + part % 4 * 8, format);
    field(bytes, by_run(shift, shift + 2), 0x0303_0303u32)
}

/// The top bit of each value, from the 32 bytes at `at`.
#[cube]
fn top_bits(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Quad<u32> {
    let shift = part / 4 * 2;
    field(run_at(blocks, at + part % 4 * 8, format), by_run(shift, shift + 1), 0x0101_0101u32)
}

#[cube]
fn q2_k(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let groups = blocks.word(at / 4 + part / 4);
    let shift = part / 2 % 2 * 8;
    let scales = fields(groups, shift, 16u32, 15u32);
    let mins = fields(groups, shift + 4, 16u32, 15u32);
    less_mins(
        blocks,
        two_bits(blocks, at + 16, part, format),
        scales,
        mins,
        blocks.word(at / 4 + 20),
    )
}

#[cube]
fn q3_k(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let low = two_bits(blocks, at + 32, part, format);
    let integers = joined(low, top_bits(blocks, at, part, format), 2u32);
    let shift = part / 2 % 2 * 8;
    let nibbles = word_at(blocks, at + 96 + part / 4 % 2 * 4, format);
    let scales = joined(
        fields(nibbles, shift + part / 8 * 4, 16u32, 15u32),
        fields(word_at(blocks, at + 104, format), shift + part / 4 * 2, 16u32, 3u32),
        4u32,
    );
    centred(integers, times(half_at(blocks, at + 108), scales, 32f32), 4f32)
}

/// The six-bit numbers of the part's two groups. `first` has those of the first four groups, and the
/// top bits of the last four's, whose nibbles are in `last`.
#[cube]
fn six_bits(first: u32, last: u32, part: u32) -> Quad<u32> {
    let four = select(part < 8, first, (last & 0x0f0f_0f0f) | ((first >> 2) & 0x3030_3030));
    fields(four, part / 4 % 2 * 16, 8u32, 63u32)
}

#[cube]
fn q4_k_or_q5_k(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let nibbles = at + comptime!(format.block_bytes() as u32 - 128);
    let mut integers = nibbles_at(blocks, nibbles + 8 * part, format);
    if comptime!(format == Q5_K) {
        integers = joined(integers, top_bits(blocks, at + 16, part, format), 4u32);
    }
    let last = blocks.word(at / 4 + 3);
    let scales = six_bits(blocks.word(at / 4 + 1), last, part);
    let mins = six_bits(blocks.word(at / 4 + 2), last >> 4, part);
    less_mins(blocks, integers, scales, mins, blocks.word(at / 4))
}

#[cube]
fn q6_k(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let shift = part / 4 % 2 * 2;
    let bytes = run_at(blocks, at + 128 + part / 8 * 32 + part % 4 * 8, format);
    let high = field(bytes, by_run(shift, shift + 4), 0x0303_0303u32);
    let integers = joined(nibbles_at(blocks, at + 8 * part, format), high, 4u32);
    let group = at + 192 + part / 8 * 8 + part / 2 % 4;
    let signed = by_run(bytes_at(blocks, group) & 255, bytes_at(blocks, group + 4) & 255);
    let scales = times(half_at(blocks, at + 208), signed ^ Quad::<u32>::new(128u32), 128f32);
    centred(integers, scales, 32f32)
}

#[cube]
fn iq4_xs(blocks: &Operand, at: u32, part: u32, #[comptime] format: Quantization) -> Part {
    let head = blocks.word(at / 4);
    let low = (blocks.word(at / 4 + 1) >> (part / 2 * 4)) & 15;
    let high = (head >> (16 + part / 2 * 2)) & 3;
    let scales = times(half_of(blocks, head), Quad::<u32>::new(low | (high << 4)), 32f32);
    centred(nibbles_at(blocks, at + 8 + 8 * part, format), scales, 128f32)
}

/// Four of the `IQ4` levels as bytes, each 128 more than it is.
fn level_word(index: u32) -> u32 {
    let levels = Quantization::IQ4_LEVELS.as_chunks::<4>().0[index as usize];
    u32::from_le_bytes(levels.map(|level| level.cast_unsigned() ^ 128))
}

/// 128 more than the levels that `nibbles` name.
#[cube]
fn levels(nibbles: Quad<u32>) -> Quad<u32> {
    let mut words = Quad::<u32>::new(comptime!(level_word(3)).runtime());
    #[unroll]
    for step in 0..3u32 {
        let is_below = nibbles.less_than(&Quad::<u32>::new(comptime!(12 - 4 * step).runtime()));
        let word = Quad::<u32>::new(comptime!(level_word(2 - step)).runtime());
        words = select_many(is_below, word, words);
    }
    field(words, (nibbles & Quad::<u32>::new(3u32)) * Quad::<u32>::new(8u32), 255u32)
}

/// The four quads of part `part` of the blocks that follow each other from `start`.
#[cube]
pub fn values_of(
    blocks: &Operand,
    start: u32,
    part: u32,
    #[comptime] format: Quantization,
) -> Sequence<Quad<f32>> {
    let parts = comptime!((format.block_len() / PART_LEN) as u32);
    let at = start + part / parts * comptime!(format.block_bytes() as u32);
    let own = part % parts;
    let packed = if comptime!(format == Q8_0) {
        q8_0(blocks, at, own, format)
    } else if comptime!(format == Q2_K) {
        q2_k(blocks, at, own, format)
    } else if comptime!(format == Q3_K) {
        q3_k(blocks, at, own, format)
    } else if comptime!(matches!(format, Q4_K | Q5_K)) {
        q4_k_or_q5_k(blocks, at, own, format)
    } else if comptime!(format == Q6_K) {
        q6_k(blocks, at, own, format)
    } else if comptime!(format == IQ4_XS) {
        iq4_xs(blocks, at, own, format)
    } else {
        small_block(blocks, at, own, format)
    };
    let mut quads = Sequence::new();
    #[unroll]
    for quad in 0..4usize {
        let word = Quad::<u32>::new(packed.integers.extract(quad));
        let bytes = field(word, quad_of::<u32>(0u32, 8u32, 16u32, 24u32), 255u32);
        let integers =
            if comptime!(matches!(format, IQ4_NL | IQ4_XS)) { levels(bytes) } else { bytes };
        quads.push(fma(
            Quad::<f32>::cast_from(integers),
            Quad::<f32>::new(packed.scales.extract(quad)),
            Quad::<f32>::new(packed.offsets.extract(quad)),
        ));
    }
    quads
}
