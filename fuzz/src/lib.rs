//! Random calls of any row of the op table, for the `instructions` fuzz target and for tests.
//!
//! But for the sizes of blocks, nothing here knows an op. It draws fields and shapes until `infer` accepts them.

use fastrand::Rng;
use tensor_ir::{DType, Dims, FieldSource, Meta, Op, OpSpec, Scalar, infer};

/// An op on more elements than this is valid, and only slow.
const ELEMENTS: usize = 5000;

/// An op, with inputs that `infer` accepts.
#[derive(Debug)]
pub struct Call {
    /// The op.
    pub op: Op,
    /// Its inputs.
    pub inputs: Vec<Meta>,
    /// What it makes of them.
    pub outputs: Vec<Meta>,
}

/// Whether an op on `meta` is quick.
pub fn is_small(meta: &Meta) -> bool {
    meta.shape.iter().map(|size| *size.max(&1)).product::<usize>() <= ELEMENTS
}

/// The rows that a backend can be given.
pub fn rows() -> Vec<OpSpec> {
    let is_kernel = |row: &OpSpec| match row.sample() {
        Op::Drop | Op::Custom { .. } => false,
        Op::Quantize { format } => format.is_writable(),
        _ => true,
    };
    OpSpec::all().into_iter().filter(is_kernel).collect()
}

/// An op of `row`, whose numbers are small but for a few that are huge.
pub fn random_op(row: OpSpec, random: &mut Rng) -> Op {
    let rank = random.usize(..5);
    row.build(&mut Fields { random, rank })
}

/// A call of `row`, unless none is found in `tries`.
pub fn random_call(row: OpSpec, random: &mut Rng, tries: usize) -> Option<Call> {
    let mut call = (0..tries).find_map(|_| {
        let op = random_op(row, random);
        let inputs = in_blocks(&op, random_inputs(row, random)?)?;
        accepted(op, inputs)
    })?;
    // Sizes of 1 are the likeliest to fit each other, so walk away from them.
    for _ in 0..60 {
        let op = if random.u8(..3) == 0 { random_op(row, random) } else { call.op.clone() };
        let (from, to) = (random.usize(1..4), random.usize(1..8));
        let resize = |meta: &Meta| {
            let size = |&size: &usize| if size == from && random.bool() { to } else { size };
            Meta::new(&meta.shape.iter().map(size).collect::<Dims>(), meta.dtype).ok()
        };
        let inputs: Option<_> = call.inputs.iter().map(resize).collect();
        call = inputs.and_then(|inputs| accepted(op, inputs)).unwrap_or(call);
    }
    Some(call)
}

fn accepted(op: Op, inputs: Vec<Meta>) -> Option<Call> {
    let outputs = infer(&op, &Vec::from_iter(&inputs)).ok()?.outputs().to_vec();
    inputs.iter().chain(&outputs).all(is_small).then_some(Call { op, inputs, outputs })
}

/// If `op` is quantized, gives its inputs their dtypes, and takes the last sizes of its rows and its
/// weight as counts of blocks. These would hardly ever fit by chance.
fn in_blocks(op: &Op, mut inputs: Vec<Meta>) -> Option<Vec<Meta>> {
    let (format, dtypes): (_, &[DType]) = match *op {
        Op::Quantize { format } => (format, &[DType::F32]),
        Op::Dequantize { format } => (format, &[DType::U8]),
        Op::QuantizedMatmul { format } => (format, &[DType::F32, DType::U8]),
        Op::QuantizedExpertMatmul { format } => (format, &[DType::F32, DType::U8, DType::I64]),
        _ => return Some(inputs),
    };
    for (input, &dtype) in inputs.iter_mut().zip(dtypes) {
        let mut dims = Dims::from_slice(&input.shape);
        *dims.last_mut()? *= match dtype {
            DType::F32 => format.block_len(),
            DType::U8 => format.block_bytes(),
            _ => 1,
        };
        *input = Meta::new(&dims, dtype).ok()?;
    }
    Some(inputs)
}

fn random_inputs(row: OpSpec, random: &mut Rng) -> Option<Vec<Meta>> {
    let sizes = random.choice([&[1][..], &[2], &[1, 2], &[2, 3], &[0, 1, 2, 4]])?;
    let dtype = random.choice(Vec::from_iter(row.dtypes().iter()))?;
    let is_mixed = random.bool();
    let mut inputs: Vec<Meta> = Vec::new();
    for _ in 0..random.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 7])? {
        let rank = random.choice([0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5])?;
        let mut dims: Dims = (0..rank).map(|_| sizes[random.usize(..sizes.len())]).collect();
        let mut own = dtype;
        if let [first, ..] = &inputs[..] {
            // Parameters tend to be like the input before them, and gradients like the first.
            match random.u8(..5) {
                0 => dims = Dims::from_slice(&first.shape),
                1 | 2 => dims = Dims::from_slice(&inputs[inputs.len() - 1].shape),
                _ => {}
            }
            if is_mixed && random.bool() {
                let others =
                    [DType::I64, DType::I64, DType::I32, DType::Bool, DType::U8, DType::BF16];
                own = random.choice(others)?;
            }
        }
        inputs.push(Meta::new(&dims, own).ok()?);
    }
    Some(inputs)
}

struct Fields<'a> {
    random: &'a mut Rng,
    /// The length of most lists, so that two of one op agree.
    rank: usize,
}

impl FieldSource for Fields<'_> {
    fn integer(&mut self, _: &str) -> i64 {
        match self.random.usize(..60) {
            0 => (u64::MAX >> self.random.u32(..64)) as i64,
            place => [0, 0, 1, 1, 1, 1, 1, 2, 2, 3][place % 10],
        }
    }

    fn scalar(&mut self, _: &str) -> Scalar {
        match self.random.u8(..3) {
            0 => self.random.i8(-1..4).into(),
            _ => (f64::from(self.random.u8(1..8)) / 8.0).into(),
        }
    }

    fn sizes(&mut self, name: &str, len: Option<usize>) -> Dims {
        if len.is_none() && self.random.u8(..4) == 0 {
            let mut order: Dims = (0..self.rank).collect();
            self.random.shuffle(&mut order);
            return order;
        }
        (0..len.unwrap_or(self.rank)).map(|_| self.integer(name) as usize).collect()
    }

    fn flag(&mut self, _: &str) -> bool {
        self.random.bool()
    }

    fn choice(&mut self, _: &str, among: &[&str]) -> usize {
        self.random.usize(..among.len())
    }
}

/// An input of a call, as a view of a flat tensor.
pub struct Input {
    /// The flat tensor.
    pub flat: Meta,
    /// Its bytes.
    pub bytes: Vec<u8>,
    /// The op that makes the input of it.
    pub view: Op,
}

/// An input of `meta` that is packed, or else has any strides. Its floats are quarters from -2 to 2,
/// and its integers 0 to 2. If `hostile`, some bytes are anything.
pub fn random_input(meta: &Meta, random: &mut Rng, hostile: bool) -> Input {
    let mut strides = Dims::from_slice(tensor_ir::Layout::packed(&meta.shape).strides());
    if random.bool() {
        strides.iter_mut().for_each(|stride| *stride = random.usize(..5));
    }
    let offset = random.usize(..3);
    let reach = |(size, stride): (&usize, &usize)| size.saturating_sub(1) * stride;
    let len = offset + meta.shape.iter().zip(&strides).map(reach).sum::<usize>() + 1;
    let mut bytes = Vec::new();
    let largest = random.u64(..3);
    for _ in 0..len {
        let number = f32::from(random.i8(-8..=8)) / 4.0;
        let word = match meta.dtype {
            _ if hostile && random.u8(..16) == 0 => random.u64(..),
            DType::F64 => f64::from(number).to_bits(),
            DType::F32 => number.to_bits().into(),
            DType::BF16 => half::bf16::from_f32(number).to_bits().into(),
            DType::F16 => half::f16::from_f32(number).to_bits().into(),
            _ => random.u64(..=largest),
        };
        bytes.extend(&word.to_le_bytes()[..meta.dtype.size()]);
    }
    Input {
        flat: Meta::new(&[len], meta.dtype).expect("the input is small"),
        bytes,
        view: Op::AsStrided { dims: Dims::from_slice(&meta.shape), strides, offset },
    }
}
