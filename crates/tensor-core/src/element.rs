//! The Rust types that a tensor's elements are read and written as.

use bytemuck::NoUninit;
use half::{bf16, f16};

use crate::DType;
use crate::sealed::Sealed;

/// The Rust type of a [`DType`].
pub trait Element: NoUninit + Send + Sync + Sealed {
    /// The dtype of tensors with these elements.
    const DTYPE: DType;

    /// Appends the elements that `bytes` holds, little-endian and at any alignment.
    #[doc(hidden)]
    fn extend_from_bytes(values: &mut Vec<Self>, bytes: &[u8]);
}

macro_rules! element {
    ($($ty:ty => $dtype:ident, $decode:expr;)*) => {$(
        impl Sealed for $ty {}

        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;

            fn extend_from_bytes(values: &mut Vec<Self>, bytes: &[u8]) {
                values.extend(bytes.as_chunks().0.iter().copied().map($decode));
            }
        }
    )*};
}

element! {
    f64 => F64, f64::from_le_bytes;
    f32 => F32, f32::from_le_bytes;
    f16 => F16, f16::from_le_bytes;
    bf16 => BF16, bf16::from_le_bytes;
    i64 => I64, i64::from_le_bytes;
    i32 => I32, i32::from_le_bytes;
    u32 => U32, u32::from_le_bytes;
    i16 => I16, i16::from_le_bytes;
    i8 => I8, i8::from_le_bytes;
    u8 => U8, u8::from_le_bytes;
    bool => Bool, |[byte]: [u8; 1]| byte != 0;
}
