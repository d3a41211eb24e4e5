//! The values of each format's blocks, from core ops.

use crate::{DType, Quantization, Result, Tensor};

/// The `f32` values of `blocks`, which is `[blocks, bytes]`; or none for a format unknown here.
pub fn unpack(blocks: &Tensor, format: Quantization) -> Result<Option<Tensor>> {
    let blocks = Blocks(blocks);
    let values = match format {
        Quantization::Q8_0 => blocks.signed(2, 32)?.mul(&blocks.half(0)?),
        Quantization::Q4_0 => centred(&blocks.nibbles(2)?, 8)?.mul(&blocks.half(0)?),
        Quantization::Q5_0 => centred(&blocks.five_bits(2)?, 16)?.mul(&blocks.half(0)?),
        Quantization::Q4_1 => blocks.above_min(&blocks.nibbles(4)?),
        Quantization::Q5_1 => blocks.above_min(&blocks.five_bits(4)?),
        Quantization::Q2_K => blocks.q2_k(),
        Quantization::Q3_K => blocks.q3_k(),
        Quantization::Q4_K => blocks.with_six_bit_scales(&blocks.fields(16..144, 32, 4)?),
        Quantization::Q5_K => {
            let high = blocks.fields(16..48, 32, 1)?;
            blocks.with_six_bit_scales(&joined(&blocks.fields(48..176, 32, 4)?, &high, 4)?)
        }
        Quantization::Q6_K => blocks.q6_k(),
        Quantization::IQ4_NL => levels(&blocks.nibbles(2)?)?.mul(&blocks.half(0)?),
        Quantization::IQ4_XS => blocks.iq4_xs(),
        _ => return Ok(None),
    };
    values.map(Some)
}

struct Blocks<'a>(&'a Tensor);

impl Blocks<'_> {
    /// The `f16` that starts at byte `at`.
    fn half(&self, at: usize) -> Result<Tensor> {
        self.0.narrow(1, at, 2)?.bitcast(DType::F16)?.to_dtype(DType::F32)
    }

    fn signed(&self, at: usize, len: usize) -> Result<Tensor> {
        self.0.narrow(1, at, len)?.bitcast(DType::I8)?.to_dtype(DType::F32)
    }

    /// The integers of so many `bits` in `bytes`. Each `run` of bytes gives the lowest field of all
    /// of them first, and then the next.
    fn fields(&self, bytes: std::ops::Range<usize>, run: usize, bits: usize) -> Result<Tensor> {
        let shape = [self.0.shape()[0], bytes.len() / run, 1, run];
        let runs = self.0.slice(1, bytes)?.reshape(shape)?;
        let shifts = Tensor::arange(0, 8, bits, DType::U8, &runs.device())?.unsqueeze(1)?;
        runs.bitwise_right_shift(&shifts)?.bitwise_and((1 << bits) - 1)?.flatten(1, 3)
    }

    /// The 32 integers in the 16 bytes from `at`.
    fn nibbles(&self, at: usize) -> Result<Tensor> {
        self.fields(at..at + 16, 16, 4)
    }

    /// The 32 integers whose fifth bits start at `at`, and whose nibbles follow those.
    fn five_bits(&self, at: usize) -> Result<Tensor> {
        joined(&self.nibbles(at + 4)?, &self.fields(at..at + 4, 1, 1)?, 4)
    }

    /// For blocks that begin with their scale and their minimum.
    fn above_min(&self, integers: &Tensor) -> Result<Tensor> {
        integers.to_dtype(DType::F32)?.mul(&self.half(0)?)?.add(&self.half(2)?)
    }

    /// For blocks whose groups have integer `scales` and `mins`, with the units of both from `at`.
    fn less_mins(
        &self,
        integers: &Tensor,
        [scales, mins]: [Tensor; 2],
        at: usize,
    ) -> Result<Tensor> {
        let scales = scales.to_dtype(DType::F32)?.mul(&self.half(at)?)?;
        let mins = mins.to_dtype(DType::F32)?.mul(&self.half(at + 2)?)?;
        scaled(&integers.to_dtype(DType::F32)?, &scales)?.sub(&mins.unsqueeze(2)?)
    }

    fn q2_k(&self) -> Result<Tensor> {
        let both = self.nibbles(0)?;
        let factors = [both.slice(1, ..16)?, both.slice(1, 16..)?];
        self.less_mins(&self.fields(16..80, 32, 2)?, factors, 80)
    }

    fn q3_k(&self) -> Result<Tensor> {
        let integers = joined(&self.fields(32..96, 32, 2)?, &self.fields(0..32, 32, 1)?, 2)?;
        let scales = joined(&self.fields(96..104, 8, 4)?, &self.fields(104..108, 4, 2)?, 4)?;
        scaled(&centred(&integers, 4)?, &centred(&scales, 32)?.mul(&self.half(108)?)?)
    }

    /// For `q4_k` and `q5_k`. Eight bytes have the scales and then the minimums of the first four
    /// groups, and above those the top bits of the last four's, whose nibbles follow.
    fn with_six_bit_scales(&self, integers: &Tensor) -> Result<Tensor> {
        let bytes = self.0.slice(1, 4..12)?;
        let first = bytes.bitwise_and(63)?;
        let last = joined(&self.fields(12..16, 4, 4)?, &bytes.bitwise_right_shift(6)?, 4)?;
        let from = |at| Tensor::cat(&[first.narrow(1, at, 4)?, last.narrow(1, at, 4)?], 1);
        self.less_mins(integers, [from(0)?, from(4)?], 0)
    }

    fn q6_k(&self) -> Result<Tensor> {
        let integers = joined(&self.fields(0..128, 64, 4)?, &self.fields(128..192, 32, 2)?, 4)?;
        scaled(&centred(&integers, 32)?, &self.signed(192, 16)?.mul(&self.half(208)?)?)
    }

    fn iq4_xs(&self) -> Result<Tensor> {
        let scales = joined(&self.fields(4..8, 1, 4)?, &self.fields(2..4, 1, 2)?, 4)?;
        scaled(&levels(&self.fields(8..136, 16, 4)?)?, &centred(&scales, 32)?.mul(&self.half(0)?)?)
    }
}

/// `high` above the so many `bits` of `low`.
fn joined(low: &Tensor, high: &Tensor, bits: usize) -> Result<Tensor> {
    low.bitwise_or(&high.bitwise_left_shift(bits)?)
}

fn centred(integers: &Tensor, middle: usize) -> Result<Tensor> {
    integers.to_dtype(DType::F32)?.sub(middle)
}

/// `values` as `[blocks, groups, len]`, each group times its own of `scales`.
fn scaled(values: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let (blocks, groups) = (scales.shape()[0], scales.shape()[1]);
    values.reshape([blocks, groups, values.shape()[1] / groups])?.mul(&scales.unsqueeze(2)?)
}

/// What the `nibbles` of an `IQ4` format stand for.
fn levels(nibbles: &Tensor) -> Result<Tensor> {
    let level = |level: &i8| Tensor::full([1], i32::from(*level), DType::F32, &nibbles.device());
    let table = Quantization::IQ4_LEVELS.iter().map(level).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&table, 0)?.index_select(0, &nibbles.to_dtype(DType::I32)?)
}
