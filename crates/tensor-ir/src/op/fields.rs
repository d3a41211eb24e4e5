//! Makes an op from its fields' values, so that tests and fuzzing reach each row of the table.

use crate::{DType, Dims, Quantization, Scalar};

/// Gives the value of each field of an op, by the field's name.
#[doc(hidden)]
pub trait FieldSource {
    /// An integer. One that is negative stands for a huge size.
    fn integer(&mut self, name: &str) -> i64;
    /// A float or a [`Scalar`].
    fn scalar(&mut self, name: &str) -> Scalar;
    /// A list, of `len` numbers if that is fixed.
    fn sizes(&mut self, name: &str, len: Option<usize>) -> Dims;
    /// A truth value, or whether an optional field is given.
    fn flag(&mut self, name: &str) -> bool;
    /// The place of a name `among` these.
    fn choice(&mut self, name: &str, among: &[&str]) -> usize;
    /// Which of a family's `count` members is meant. The row answers this.
    fn member(&mut self, _count: usize) -> usize {
        0
    }
}

/// The type of a field of an op.
pub trait Field {
    fn take(source: &mut dyn FieldSource, name: &str) -> Self;

    /// About the bytes that it holds outside itself. This follows from its value alone.
    #[inline]
    fn heap_bytes(&self) -> usize {
        0
    }
}

macro_rules! fields {
    ($($ty:ty: |$source:ident, $name:pat_param| $value:expr;)*) => {$(
        impl Field for $ty {
            fn take($source: &mut dyn FieldSource, $name: &str) -> Self {
                $value
            }
        }
    )*};
}

fields! {
    i64: |source, name| source.integer(name);
    u64: |source, name| source.integer(name) as u64;
    usize: |source, name| source.integer(name) as usize;
    u8: |source, name| source.integer(name) as u8;
    bool: |source, name| source.flag(name);
    f64: |source, name| source.scalar(name).to_f64();
    Scalar: |source, name| source.scalar(name);
    Quantization: |source, _| Self::ALL[source.member(Self::ALL.len())];
    DType: |source, name| {
        let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
        Self::ALL[source.choice(name, &names)]
    };
    [usize; 2]: |source, name| (*source.sizes(name, Some(2))).try_into().unwrap_or_default();
}

impl Field for Dims {
    fn take(source: &mut dyn FieldSource, name: &str) -> Self {
        source.sizes(name, None)
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        if self.len() > 4 { 8 * self.len() } else { 0 }
    }
}

impl<T: Field> Field for Option<T> {
    fn take(source: &mut dyn FieldSource, name: &str) -> Self {
        source.flag(name).then(|| T::take(source, name))
    }
}
