//! A number given to an op beside its tensors.

use std::fmt;

use crate::{DType, wire_enum};

wire_enum! {
    /// A number given to an op beside its tensors. Rust's numbers and `bool` convert into it.
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[non_exhaustive]
    pub enum Scalar {
        /// An integer, or a truth value as 0 or 1.
        Int { value: i64 } = 0,
        /// A floating-point number.
        Float { value: f64 } = 1,
    }
}

impl Scalar {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int { value } => value as f64,
            Self::Float { value } => value,
        }
    }

    /// The number as an `i64`, rounded towards zero and saturating.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int { value } => value,
            Self::Float { value } => value as i64,
        }
    }

    /// Whether `dtype` holds this number: a float dtype holds any, the others only exactly.
    #[doc(hidden)]
    pub fn fits(self, dtype: DType) -> bool {
        let range = match dtype {
            DType::F64 | DType::F32 | DType::F16 | DType::BF16 => return true,
            DType::I64 => i64::MIN..=i64::MAX,
            DType::I32 => i32::MIN.into()..=i32::MAX.into(),
            DType::U32 => 0..=u32::MAX.into(),
            DType::I16 => i16::MIN.into()..=i16::MAX.into(),
            DType::I8 => i8::MIN.into()..=i8::MAX.into(),
            DType::U8 => 0..=u8::MAX.into(),
            DType::Bool => 0..=1,
        };
        self.to_i64() as f64 == self.to_f64() && range.contains(&self.to_i64())
    }
}

macro_rules! scalar_from {
    ($variant:ident: $($ty:ty),*) => {$(
        impl From<$ty> for Scalar {
            fn from(value: $ty) -> Self {
                Self::$variant { value: value.into() }
            }
        }
    )*};
}
scalar_from!(Int: i64, i32, u32, i16, i8, u8, bool);
scalar_from!(Float: f64, f32);

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::Float { value: value as f64 }, Self::from)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int { value } => value.fmt(f),
            Self::Float { value } => value.fmt(f),
        }
    }
}
