//! Enums whose variants carry explicit wire tags.

/// Declares an enum that is serialised by the tag written beside each variant, so that neither
/// reordering nor removing variants changes the bytes. A tag is never reused.
#[doc(hidden)]
#[macro_export]
macro_rules! wire_enum {
    (
        $(#[$attr:meta])*
        $vis:vis enum $name:ident {
            $(
                $(#[$variant_attr:meta])*
                $variant:ident $({ $($field:ident: $ty:ty),* $(,)? })? = $tag:literal
            ),* $(,)?
        }
    ) => {
        $(#[$attr])*
        $vis enum $name {
            $($(#[$variant_attr])* $variant $({ $(#[allow(missing_docs)] $field: $ty),* })?),*
        }

        impl $crate::__serde::Serialize for $name {
            fn serialize<S: $crate::__serde::Serializer>(
                &self,
                out: S,
            ) -> ::core::result::Result<S::Ok, S::Error> {
                match self {
                    $(Self::$variant $({ $($field),* })? => out.serialize_newtype_variant(
                        stringify!($name),
                        $tag,
                        stringify!($variant),
                        &($($($field,)*)?),
                    )),*
                }
            }
        }

        impl<'de> $crate::__serde::Deserialize<'de> for $name {
            fn deserialize<D: $crate::__serde::Deserializer<'de>>(
                input: D,
            ) -> ::core::result::Result<Self, D::Error> {
                use $crate::__serde::de::{EnumAccess, Error as _, VariantAccess as _, Visitor};

                struct ByTag;
                impl<'de> Visitor<'de> for ByTag {
                    type Value = $name;

                    fn expecting(&self, f: &mut ::core::fmt::Formatter) -> ::core::fmt::Result {
                        f.write_str(stringify!($name))
                    }

                    #[deny(unreachable_patterns)] // A tag that is used twice.
                    fn visit_enum<A: EnumAccess<'de>>(
                        self,
                        data: A,
                    ) -> ::core::result::Result<$name, A::Error> {
                        let (tag, body) = data.variant::<u32>()?;
                        match tag {
                            $($tag => {
                                let ($($($field,)*)?) = body.newtype_variant::<($($($ty,)*)?)>()?;
                                Ok($name::$variant $({ $($field),* })?)
                            })*
                            _ => Err(A::Error::custom("unknown tag")),
                        }
                    }
                }
                input.deserialize_enum(stringify!($name), &[], ByTag)
            }
        }
    };
}

#[cfg(test)]
mod tests {
    wire_enum! {
        #[derive(Debug, PartialEq)]
        enum Sample { Late { a: u8, b: bool } = 9, Early = 2 }
    }

    #[test]
    fn a_variant_is_coded_by_its_tag_and_not_its_position() {
        let late = Sample::Late { a: 7, b: true };
        assert_eq!(postcard::to_stdvec(&late).unwrap(), [9, 7, 1]);
        assert_eq!(postcard::from_bytes::<Sample>(&[9, 7, 1]).unwrap(), late);
        assert_eq!(postcard::from_bytes::<Sample>(&[2]).unwrap(), Sample::Early);
        assert!(postcard::from_bytes::<Sample>(&[0]).is_err());
    }
}
