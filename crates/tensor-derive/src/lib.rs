//! `#[derive(Module)]`.
//!
//! Generated code has to name the trait by a crate that its user depends on. So the macro has two
//! entry points: one that the facade re-exports, and one for the crates below the facade.

mod module;

use proc_macro::TokenStream;
use quote::quote;

/// Implements `Module` for a struct. Each field is a member under its own name, or in a tuple
/// struct under its index.
///
/// A field is a `Parameter`, a `Mode`, a module, or an `Option`, `Vec`, array, `Box` or `Arc` of
/// those. Any other is a compile error until it is skipped, so no weight is left out by mistake.
///
/// | on a field | effect |
/// |---|---|
/// | `#[module(rename = "attention.self")]` | gives it this name, which may have dots |
/// | `#[module(flatten)]` | lists its members under their own names, with no prefix |
/// | `#[module(skip)]` | leaves it out |
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    module::expand(input.into(), &quote!(::teletensor::nn))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// [`Module`], for a crate that depends on `tensor-nn` and not on the facade.
#[proc_macro_derive(NnModule, attributes(module))]
pub fn derive_nn_module(input: TokenStream) -> TokenStream {
    module::expand(input.into(), &quote!(::tensor_nn))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
