//! The macros that declare the op table, the members of its families, and the fields of its rows.

/// Declares the members of a family, each with its wire tag, name and dtypes.
macro_rules! members {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$member_doc:meta])* $member:ident = $tag:literal, $text:literal, $dtypes:ident;)* }
    )*) => {$(
        $crate::wire_enum! {
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            pub enum $name { $(#[doc = concat!("`", $text, "`.")] $(#[$member_doc])* $member = $tag),* }
        }

        impl $name {
            #[inline]
            pub(super) fn spec(self, family: u16, suffix: &'static str) -> $crate::OpSpec {
                let (tag, name, dtypes) = match self {
                    $(Self::$member => ($tag, $text, $crate::DTypeSet::$dtypes)),*
                };
                $crate::OpSpec::new(family, tag, [name, suffix], dtypes)
            }
        }

        impl super::Field for $name {
            fn take(source: &mut dyn super::FieldSource, _: &str) -> Self {
                let all = [$(Self::$member),*];
                all[source.member(all.len())]
            }
        }
    )*};
}

/// Declares enums that are fields of ops, each variant with its wire tag and name. Unlike a
/// family's members they make no rows, so a kernel takes them all.
macro_rules! choices {
    ($(
        $(#[$attr:meta])*
        $name:ident { $($(#[$doc:meta])* $variant:ident = $tag:literal, $text:literal;)* }
    )*) => {$(
        $crate::wire_enum! {
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            $(#[$attr])*
            pub enum $name { $($(#[$doc])* $variant = $tag),* }
        }

        impl super::Field for $name {
            fn take(source: &mut dyn super::FieldSource, name: &str) -> Self {
                [$(Self::$variant),*][source.choice(name, &[$($text),*])]
            }
        }
    )*};
}

/// Declares structs of fields that several ops share, or that are many.
macro_rules! params {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub struct $name { $($(#[$field_doc])* pub $field: $ty),* }

        impl super::Field for $name {
            fn take(source: &mut dyn super::FieldSource, _: &str) -> Self {
                Self { $($field: super::Field::take(source, stringify!($field))),* }
            }
        }
    )*};
}

/// Declares `Op` and `CoreOp`. A row is
///
/// ```text
/// Variant { fields } = wire tag, name, dtypes, [inputs] => rule;
/// ```
///
/// In a family's row, the field that holds the member and a suffix stand for the name and dtypes.
macro_rules! op_table {
    (core { $($core:tt)* } others { $($others:tt)* }) => {
        op_table!(@core $($core)*);
        op_table!(@all $($core)* $($others)*);
    };
    (@core $(
        $(#[$doc:meta])*
        $op:ident $({ $($field:ident: $ty:ty),* })? = $tag:literal, $name:tt, $more:tt,
        $inputs:pat => $rule:expr;
    )*) => {
        /// An [`Op`] of the core. A backend that has these runs everything, and a `match` on this
        /// needs no catch-all arm, so the compiler finds a kernel that is missing.
        #[derive(Clone, Copy, Debug)]
        pub enum CoreOp<'a> {
            $($(#[$doc])* $op $({ $(#[allow(missing_docs)] $field: &'a $ty),* })?),*
        }

        impl Op {
            /// This op, if it is of the core.
            #[inline]
            pub fn core(&self) -> Option<CoreOp<'_>> {
                match self {
                    $(Self::$op $({ $($field),* })? => Some(CoreOp::$op $({ $($field),* })?),)*
                    _ => None,
                }
            }
        }
    };
    (@all $(
        $(#[$doc:meta])*
        $op:ident $({ $($field:ident: $ty:ty),* })? = $tag:literal, $name:tt, $more:tt,
        $inputs:pat => $rule:expr;
    )*) => {
        $crate::wire_enum! {
            /// What a backend runs. Each variant's doc lists its inputs in order. One that is no
            /// [`CoreOp`] reaches only a backend that lists it, and any other gets its decomposition.
            /// A variant never gains a field: a later release adds another variant.
            #[derive(Clone, Debug, PartialEq)]
            #[non_exhaustive]
            pub enum Op { $($(#[$doc])* $op $({ $($field: $ty),* })? = $tag),* }
        }

        #[allow(unused_variables, reason = "a row's name and rule need only some of its fields")]
        impl Op {
            /// For each variant, what makes it from its fields.
            const BUILDERS: &[fn(&mut dyn FieldSource) -> Self] = &[
                $(|source| Self::$op $({ $($field: Field::take(source, stringify!($field))),* })?),*
            ];

            /// This op's row of the table.
            #[inline]
            pub fn spec(&self) -> OpSpec {
                match self {
                    $(Self::$op $({ $($field),* })? => op_table!(@spec $tag, $name, $more)),*
                }
            }

            /// About the bytes that its fields hold outside it.
            #[inline]
            pub(crate) fn heap_bytes(&self) -> usize {
                match self {
                    $(Self::$op $({ $($field),* })? => 0 $($(+ Field::heap_bytes($field))*)?),*
                }
            }

            #[inline]
            pub(crate) fn rule(&self, inputs: &[&Meta], outputs: &mut Outputs) -> Result<()> {
                match (self, inputs) {
                    $((Self::$op $({ $($field),* })?, $inputs) => $rule.map(|made| *outputs = made.into_outputs()),)*
                    _ => Err(Error::invalid(format!("it does not take {} inputs", inputs.len()))),
                }
            }
        }
    };
    (@spec $tag:literal, [$prefix:literal, $format:ident], $dtypes:ident) => {
        OpSpec::new($tag, $format.tag(), [$prefix, $format.name()], DTypeSet::$dtypes)
    };
    (@spec $tag:literal, $member:ident, $suffix:literal) => {
        $member.spec($tag, $suffix)
    };
    (@spec $tag:literal, $name:literal, $dtypes:ident) => {
        OpSpec::new($tag, 0, [$name, ""], DTypeSet::$dtypes)
    };
}

pub(super) use {choices, members, op_table, params};
