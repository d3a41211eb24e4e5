//! Element types, and sets of them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, wire_enum};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $tag:literal, $name:literal, $size:literal;)*) => {
        wire_enum! {
            /// The type of a tensor's elements.
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            #[non_exhaustive]
            pub enum DType { $($(#[$doc])* $variant = $tag),* }
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The dtype's name, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The bytes that one element takes.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size),* }
            }

            #[inline]
            const fn bit(self) -> u64 {
                match self { $(Self::$variant => 1 << $tag),* }
            }
        }
    };
}

dtypes! {
    /// 64-bit float.
    F64 = 0, "f64", 8;
    /// 32-bit float.
    F32 = 1, "f32", 4;
    /// IEEE half-precision float.
    F16 = 2, "f16", 2;
    /// Brain float: the range of `f32` with 8 bits of precision.
    BF16 = 3, "bf16", 2;
    /// 64-bit signed integer.
    I64 = 4, "i64", 8;
    /// 32-bit signed integer.
    I32 = 5, "i32", 4;
    /// 32-bit unsigned integer.
    U32 = 6, "u32", 4;
    /// 8-bit unsigned integer.
    U8 = 7, "u8", 1;
    /// Truth value, one byte each.
    Bool = 8, "bool", 1;
    /// 16-bit signed integer.
    I16 = 9, "i16", 2;
    /// 8-bit signed integer.
    I8 = 10, "i8", 1;
}

impl DType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        DTypeSet::FLOAT.contains(self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            Error::invalid(format!("unknown dtype {text:?}; use one of {}", DTypeSet::ALL))
        })
    }
}

/// A set of dtypes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DTypeSet(u64);

impl DTypeSet {
    /// No dtype.
    pub const NONE: Self = Self(0);
    /// Every dtype.
    pub const ALL: Self = Self::of(DType::ALL);
    /// The floating-point dtypes.
    pub const FLOAT: Self = Self::of(&[DType::F64, DType::F32, DType::F16, DType::BF16]);
    /// The integer dtypes.
    pub const INT: Self =
        Self::of(&[DType::I64, DType::I32, DType::U32, DType::I16, DType::I8, DType::U8]);
    /// Floats and integers.
    pub const NUMBER: Self = Self(Self::FLOAT.0 | Self::INT.0);
    /// The dtypes that hold indices and positions.
    pub const INDEX: Self = Self::of(&[DType::I64, DType::I32, DType::U32]);
    /// `bool` alone.
    pub const BOOL: Self = Self::of(&[DType::Bool]);
    /// `f32` alone.
    pub(crate) const F32: Self = Self::of(&[DType::F32]);
    /// `u8` alone.
    pub(crate) const U8: Self = Self::of(&[DType::U8]);

    /// The set of the given dtypes.
    pub const fn of(dtypes: &[DType]) -> Self {
        match dtypes {
            [] => Self::NONE,
            [first, rest @ ..] => Self(first.bit() | Self::of(rest).0),
        }
    }

    /// Whether `dtype` is in the set.
    #[inline]
    pub const fn contains(self, dtype: DType) -> bool {
        self.0 & dtype.bit() != 0
    }

    /// The dtypes that are in both sets.
    pub const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// The members.
    pub fn iter(self) -> impl Iterator<Item = DType> {
        DType::ALL.iter().copied().filter(move |dtype| self.contains(*dtype))
    }
}

impl fmt::Display for DTypeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(DType::name).collect::<Vec<_>>().join(", "))
    }
}
