//! The macros behind the op table, and what the table says of each op.

use std::fmt;

use crate::DTypeSet;

/// One row of the op table. It displays as the op's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpSpec {
    pub(crate) code: u16,
    pub(crate) name: &'static str,
    pub(crate) suffix: &'static str,
    pub(crate) dtypes: DTypeSet,
}

impl OpSpec {
    /// The most members that a family has room for.
    pub(crate) const MEMBERS: u16 = 64;

    /// The number by which the wire knows the op.
    #[doc(hidden)]
    pub fn code(&self) -> u16 {
        self.code
    }

    /// The dtypes that the op takes as its first input or, having no input, makes.
    pub fn dtypes(&self) -> DTypeSet {
        self.dtypes
    }
}

impl fmt::Display for OpSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.suffix)
    }
}

/// Declares the members of a family, each with its wire tag, name and dtypes.
macro_rules! members {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$member_doc:meta])* $member:ident = $tag:literal, $text:literal, $dtypes:ident;)* }
    )*) => {$(
        $crate::wire_enum! {
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            #[non_exhaustive]
            pub enum $name { $(#[doc = concat!("`", $text, "`.")] $(#[$member_doc])* $member = $tag),* }
        }

        impl $name {
            const ALL: &[Self] = &[$(Self::$member),*];

            #[inline]
            fn spec(self, family: u16, suffix: &'static str) -> OpSpec {
                let (tag, name, dtypes) = match self {
                    $(Self::$member => ($tag, $text, DTypeSet::$dtypes)),*
                };
                OpSpec { code: family * OpSpec::MEMBERS + tag, name, suffix, dtypes }
            }
        }
    )*};
}

/// Declares `Op` from the ops that stand alone and the families that have members.
macro_rules! op_table {
    (
        single {$(
            $(#[$doc:meta])*
            $op:ident $({ $($field:ident: $ty:ty),* })? = $tag:literal, $text:literal, $dtypes:ident;
        )*}
        families {$(
            $(#[$family_doc:meta])*
            $family:ident { op: $members:ident $(, $extra:ident: $extra_ty:ty)* } = $family_tag:literal, $suffix:literal;
        )*}
    ) => {
        $crate::wire_enum! {
            /// A primitive that a backend runs. Each variant's doc lists its inputs in order.
            /// A variant never gains a field: a later release adds another variant.
            #[derive(Clone, Debug, PartialEq)]
            #[non_exhaustive]
            pub enum Op {
                $($(#[$doc])* $op $({ $($field: $ty),* })? = $tag,)*
                $($(#[$family_doc])* $family { op: $members $(, $extra: $extra_ty)* } = $family_tag,)*
            }
        }

        impl Op {
            /// This op's row of the table.
            #[inline]
            pub fn spec(&self) -> OpSpec {
                match self {
                    $(Self::$op { .. } => op_table!(@spec $tag, $text, $dtypes),)*
                    $(Self::$family { op, .. } => op.spec($family_tag, $suffix),)*
                }
            }
        }

        impl OpSpec {
            /// Every row of the table.
            pub fn all() -> Vec<Self> {
                let mut rows = vec![$(op_table!(@spec $tag, $text, $dtypes)),*];
                $(rows.extend($members::ALL.iter().map(|op| op.spec($family_tag, $suffix)));)*
                rows
            }
        }
    };
    (@spec $tag:literal, $text:literal, $dtypes:ident) => {
        OpSpec { code: $tag * OpSpec::MEMBERS, name: $text, suffix: "", dtypes: DTypeSet::$dtypes }
    };
}

pub(crate) use {members, op_table};

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_op_has_its_own_name_and_code() {
        let rows = OpSpec::all();
        assert_eq!(rows.iter().map(|row| row.code).collect::<HashSet<_>>().len(), rows.len());
        assert_eq!(rows.iter().map(OpSpec::to_string).collect::<HashSet<_>>().len(), rows.len());
    }
}
