//! A tensor as packed bytes, and its elements as numbers.

use teletensor::backend::{MemoryBudget, Meta, Reservation};
use teletensor::{DType, Result, bf16, f16};

/// An element, widened. Integers wrap when they are stored.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Number {
    Float(f64),
    Int(i64),
}

impl Number {
    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    pub fn int(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Int(value) => value,
        }
    }
}

pub struct Array {
    pub meta: Meta,
    pub bytes: Vec<u8>,
    _counted: Reservation,
}

impl Array {
    pub fn zeros(meta: &Meta, budget: &MemoryBudget) -> Result<Self> {
        let _counted = budget.reserve(meta.bytes())?;
        Ok(Self { meta: *meta, bytes: vec![0; meta.bytes() as usize], _counted })
    }

    pub fn len(&self) -> usize {
        self.meta.shape.numel()
    }

    /// How far apart the elements of each dimension lie.
    pub fn strides(&self) -> Vec<usize> {
        let shape = &self.meta.shape;
        (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
    }

    /// The strides with which this is broadcast to `rank` dimensions.
    pub fn broadcast_strides(&self, rank: usize) -> Vec<usize> {
        let own = self.strides().into_iter().zip(self.meta.shape.iter());
        let mut strides = vec![0; rank - self.meta.shape.len()];
        strides.extend(own.map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        strides
    }

    pub fn get(&self, at: usize) -> Number {
        match self.meta.dtype {
            DType::F64 => Number::Float(f64::from_le_bytes(self.word(at))),
            DType::F32 => Number::Float(f32::from_le_bytes(self.word(at)).into()),
            DType::F16 => Number::Float(f16::from_le_bytes(self.word(at)).into()),
            DType::BF16 => Number::Float(bf16::from_le_bytes(self.word(at)).into()),
            DType::I64 => Number::Int(i64::from_le_bytes(self.word(at))),
            DType::I32 => Number::Int(i32::from_le_bytes(self.word(at)).into()),
            DType::U32 => Number::Int(u32::from_le_bytes(self.word(at)).into()),
            DType::I16 => Number::Int(i16::from_le_bytes(self.word(at)).into()),
            DType::I8 => Number::Int(i8::from_le_bytes(self.word(at)).into()),
            _ => Number::Int(self.bytes[at].into()),
        }
    }

    fn word<const N: usize>(&self, at: usize) -> [u8; N] {
        self.bytes.as_chunks().0[at]
    }

    pub fn set(&mut self, at: usize, number: Number) {
        let bits = match self.meta.dtype {
            DType::F64 => number.float().to_bits(),
            DType::F32 => (number.float() as f32).to_bits().into(),
            DType::F16 => f16::from_f32(number.float() as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(number.float() as f32).to_bits().into(),
            DType::Bool => (number.float() != 0.0).into(),
            _ => number.int() as u64,
        };
        let size = self.meta.dtype.size();
        self.bytes[at * size..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
    }
}

/// Where row-major element `at` of `shape` lies, by `strides`.
pub fn offset(mut at: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut offset = 0;
    for (&size, stride) in shape.iter().zip(strides).rev() {
        offset += at % size * stride;
        at /= size;
    }
    offset
}
