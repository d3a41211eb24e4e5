//! A backend's kernels for ops outside the core, from which follows what it lists.

use tensor_ir::{Error, ErrorKind, Op};

/// Declares `$run`, which hands an op to its kernel and pushes what that gives, and `$has`, which
/// says whether there is one. A row is `op pattern, inputs pattern => kernel,`. An op's pattern may
/// choose among the members of a family, and must take all values of its other fields.
#[macro_export]
macro_rules! kernel_table {
    (
        $has_vis:vis fn $has:ident;
        $run_vis:vis fn $run:ident($($argument:ident: $type:ty),*) for $inputs:ty => $tensor:ty {
            $($op:pat, $given:pat => $kernel:expr,)*
        }
    ) => {
        #[allow(unused_variables, reason = "the patterns are the kernels'")]
        $has_vis fn $has(op: &Op) -> bool {
            $(matches!(op, $op))||*
        }

        #[inline]
        $run_vis fn $run(
            op: &Op,
            inputs: $inputs,
            outputs: &mut impl Extend<$tensor>,
            $($argument: $type),*
        ) -> Result<()> {
            match (op, inputs) {
                $(($op, $given) => $crate::KernelOutputs::<$tensor>::push_to($kernel?, outputs),)*
                _ => return Err($crate::unlisted(op)),
            }
            Ok(())
        }
    };
}

/// What a kernel gives: one tensor, or several.
pub trait KernelOutputs<T> {
    /// Appends them in order.
    fn push_to(self, outputs: &mut impl Extend<T>);
}

impl<T> KernelOutputs<T> for T {
    #[inline]
    fn push_to(self, outputs: &mut impl Extend<T>) {
        outputs.extend([self]);
    }
}

impl<T, const N: usize> KernelOutputs<T> for [T; N] {
    fn push_to(self, outputs: &mut impl Extend<T>) {
        outputs.extend(self);
    }
}

/// The error of a backend that is given an op, or inputs, that the runner should have refused.
#[cold]
pub fn unlisted(op: &Op) -> Error {
    Error::new(ErrorKind::Internal, format!("the backend has no kernel for this {}", op.spec()))
}
