//! From a struct to its `impl Module`.

use std::collections::HashSet;

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Field, Generics, LitStr, Member, Result, parse_quote};

/// The `impl Module` of `input`. `nn` is the path of the module that holds the trait.
pub fn expand(input: TokenStream, nn: &TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(input)?;
    let Data::Struct(data) = &input.data else {
        let why = "only a struct can derive Module; write `members` by hand for this type";
        return Err(Error::new(input.ident.span(), why));
    };
    if let Some(attribute) = input.attrs.iter().find(|it| it.path().is_ident("module")) {
        return Err(Error::new_spanned(attribute, "#[module(...)] belongs on a field"));
    }

    let mut generics = input.generics.clone();
    let mut names = HashSet::new();
    let mut calls = Vec::new();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        let Some(name) = member_name(field, &member)? else { continue };
        if !name.is_empty() && !names.insert(name.clone()) {
            let why = format!("two members are named {name:?}; rename one of them");
            return Err(Error::new_spanned(field, why));
        }
        let ty = &field.ty;
        // A bound on every field would never be resolved for a struct that contains itself.
        if has_type_parameter(ty.to_token_stream(), &input.generics) {
            generics.make_where_clause().predicates.push(parse_quote!(#ty: #nn::Module));
        }
        // With the type spelled out, the error for a field that is no module points at the field.
        calls.push(if name.is_empty() {
            quote!(.flattened::<#ty>(&self.#member))
        } else {
            quote!(.module::<#ty>(#name, &self.#member))
        });
    }
    if input.generics.type_params().next().is_some() {
        let thread_safe = parse_quote!(Self: ::core::marker::Send + ::core::marker::Sync);
        generics.make_where_clause().predicates.push(thread_safe);
    }

    let ident = &input.ident;
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics #nn::Module for #ident #type_generics #where_clause {
            fn members(&self) -> #nn::Members {
                <#nn::Members as ::core::default::Default>::default() #(#calls)*
            }
        }
    })
}

/// The name that a field is listed under: empty if it is flattened, and none if it is skipped.
fn member_name(field: &Field, member: &Member) -> Result<Option<String>> {
    let mut name = Some(match member {
        Member::Named(ident) => ident.unraw().to_string(),
        Member::Unnamed(index) => index.index.to_string(),
    });
    let mut is_set = false;
    for attribute in field.attrs.iter().filter(|it| it.path().is_ident("module")) {
        attribute.parse_nested_meta(|option| {
            if is_set {
                return Err(
                    option.error("a field takes only one of `rename`, `flatten` and `skip`")
                );
            }
            is_set = true;
            name = if option.path.is_ident("rename") {
                Some(option.value()?.parse::<LitStr>()?.value())
            } else if option.path.is_ident("flatten") {
                Some(String::new())
            } else if option.path.is_ident("skip") {
                None
            } else {
                return Err(option.error("expected `rename = \"name\"`, `flatten` or `skip`"));
            };
            Ok(())
        })?;
    }
    Ok(name)
}

fn has_type_parameter(tokens: TokenStream, generics: &Generics) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => generics.type_params().any(|it| it.ident == ident),
        TokenTree::Group(group) => has_type_parameter(group.stream(), generics),
        TokenTree::Punct(_) | TokenTree::Literal(_) => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misuse_is_an_error_that_names_the_remedy() {
        for (input, words) in [
            ("enum A { B(Linear) }", "write `members` by hand"),
            ("#[module(skip)] struct A { b: Linear }", "belongs on a field"),
            ("struct A { #[module(ignore)] b: Linear }", "expected `rename"),
            ("struct A { #[module(skip, flatten)] b: Linear }", "only one of"),
            ("struct A { b: Linear, #[module(rename = \"b\")] c: Linear }", "are named \"b\""),
        ] {
            let error = expand(input.parse().unwrap(), &quote!(nn)).unwrap_err().to_string();
            assert!(error.contains(words), "{input}: {error}");
        }
    }
}
