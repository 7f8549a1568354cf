//! Keeps a parameter's lints as they would be without the attribute.
//!
//! The expansion adds no `allow` of its own, which would be an error under `forbid`. It relies on
//! lints passing over what a macro generated, and leaves them one binding of each variable that is
//! the user's: the one in the body.

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Attribute, Pat, PatIdent, parse_quote,
    visit_mut::{self, VisitMut},
};

use crate::tokens::mentions;

/// Whether `attr` sets the level of a lint, perhaps under `cfg_attr`.
pub(super) fn is_level(attr: &Attribute) -> bool {
    ["allow", "expect", "warn", "deny", "forbid"].iter().any(|level| {
        attr.path().is_ident(level)
            || attr.path().is_ident("cfg_attr") && mentions(attr, &ident(level))
    })
}

/// Whether `attr` is about the parameter's type, which stays in the signature.
pub(super) fn is_about_type(attr: &Attribute) -> bool {
    mentions(attr, &ident("ptr_arg"))
}

/// `attr` for a second binding of the parameter, where the lint that it expects may not arise.
pub(super) fn without_expectation(attr: &Attribute) -> Attribute {
    fn relax(tokens: TokenStream) -> TokenStream {
        let relaxed = tokens.into_iter().map(|token| match token {
            TokenTree::Ident(word) if word == "expect" => ident("allow").into(),
            TokenTree::Group(group) => Group::new(group.delimiter(), relax(group.stream())).into(),
            token => token,
        });
        relaxed.collect::<TokenStream>()
    }
    let meta = relax(attr.meta.to_token_stream());
    parse_quote!(#[#meta])
}

/// `pat` for a second binding of the parameter, which need not use its `mut`.
pub(super) fn with_generated_mut(pat: &Pat) -> Pat {
    struct Generate;

    impl VisitMut for Generate {
        fn visit_pat_ident_mut(&mut self, pat: &mut PatIdent) {
            pat.mutability = pat.mutability.map(|_| parse_quote!(mut));
            visit_mut::visit_pat_ident_mut(self, pat);
        }
    }

    let mut pat = pat.clone();
    Generate.visit_pat_mut(&mut pat);
    pat
}

/// `value` as a `let` must give it to `pat` for lints to treat it like an argument. Without the
/// call, `let _x = value` is reported as having no effect, and a value that is overwritten unread
/// is not reported.
pub(crate) fn as_passed(pat: &Pat, value: TokenStream) -> TokenStream {
    match pat {
        Pat::Ident(PatIdent { by_ref: None, subpat: None, mutability, ident, .. })
            if mutability.is_some() || ident.to_string().starts_with('_') =>
        {
            quote_spanned!(ident.span()=> __dlock::identity(#value))
        }
        _ => value,
    }
}

/// Statements that count as a use of each variable, and neither move nor borrow it.
pub(crate) fn mark_used(variables: impl IntoIterator<Item = Ident>) -> TokenStream {
    let warned_about = variables.into_iter().filter(|name| !name.to_string().starts_with('_'));
    let uses = warned_about.map(|name| quote_spanned!(Span::mixed_site()=> let _ = #name;));
    quote!(#(#uses)*)
}

fn ident(name: &str) -> Ident {
    Ident::new(name, Span::call_site())
}
