//! A parameter other than `self`.

use std::mem;

use proc_macro2::{Ident, Span};
use quote::format_ident;
use syn::{
    Attribute, FnArg, Pat, PatIdent, PatType, Signature, Type, parse_quote,
    visit_mut::{self, VisitMut},
};

use super::lints;

/// What the attribute passes in place of the caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Supply {
    Lease,
    Transaction,
}

impl Supply {
    fn of(attr: &Attribute) -> Option<Self> {
        [Self::Lease, Self::Transaction].into_iter().find(|it| attr.path().is_ident(it.marker()))
    }

    pub(crate) fn marker(self) -> &'static str {
        match self {
            Self::Lease => "lease",
            Self::Transaction => "transaction",
        }
    }
}

pub(crate) struct Param {
    pub(crate) position: usize,
    /// The variable that holds the whole argument.
    pub(crate) name: Ident,
    /// What the body binds it to.
    pub(crate) pat: Pat,
    pub(crate) ty: Type,
    pub(crate) supply: Option<Supply>,
    /// Its `#[lease]` and `#[transaction]`.
    pub(crate) markers: Vec<Attribute>,
    /// Its `#[cfg]`.
    pub(crate) cfg: Vec<Attribute>,
    /// Its `#[allow]`, `#[expect]` and the like.
    pub(crate) lints: Vec<Attribute>,
    /// The pattern that takes the argument apart, where the signature no longer has it.
    pub(crate) parts: Option<Pat>,
    /// Whether the body binds it to `pat`. If not, the signature has it as written.
    pub(crate) rebound: bool,
}

impl Param {
    /// Whether the signature has `name` in place of a pattern.
    pub(crate) fn is_renamed(&self) -> bool {
        self.rebound && plain(&self.pat).is_none()
    }

    /// The variables that the user wrote.
    pub(crate) fn bindings(&self) -> Vec<Ident> {
        variables_of(self.parts.as_ref().unwrap_or(&self.pat))
    }

    /// The variables through which a key reaches the argument.
    pub(super) fn variables(&self) -> Vec<Ident> {
        match (&self.parts, plain(&self.pat)) {
            (None, Some(_)) => vec![self.name.clone()],
            _ => self.bindings(),
        }
    }

    /// The attributes and pattern with which the attribute's expressions see into the argument.
    pub(crate) fn view(&self) -> Option<(Vec<Attribute>, Pat)> {
        let attrs = self.lints.iter().map(lints::without_expectation).collect();
        Some((attrs, lints::with_generated_mut(self.parts.as_ref()?)))
    }

    /// Leaves one plain name in the signature, so that all of the argument moves into the body and
    /// is dropped before the release. Lints know that name to be generated, unless the user's own
    /// must stay `visible` to code outside the body.
    pub(super) fn rebind(&mut self, input: &mut PatType, visible: bool) {
        self.rebound = true;
        match plain(&self.pat) {
            Some(_) if visible => {}
            Some(name) => self.name.set_span(Span::call_site().located_at(name.span())),
            None => self.parts = Some(self.pat.clone()),
        }
        let name = &self.name;
        *input.pat = if visible || self.parts.is_some() {
            parse_quote!(mut #name)
        } else {
            parse_quote!(#name)
        };
        let levels = input.attrs.iter_mut().filter(|it| lints::is_level(it));
        for (in_signature, in_body) in levels.zip(&mut self.lints) {
            let spare = if lints::is_about_type(in_body) { in_body } else { in_signature };
            *spare = lints::without_expectation(spare);
        }
    }
}

/// The variable, if that is all there is to `pat`.
fn plain(pat: &Pat) -> Option<&Ident> {
    match pat {
        Pat::Ident(PatIdent { by_ref: None, subpat: None, ident, .. }) => Some(ident),
        _ => None,
    }
}

pub(crate) fn variables_of(pat: &Pat) -> Vec<Ident> {
    struct Variables(Vec<Ident>);

    impl VisitMut for Variables {
        fn visit_pat_ident_mut(&mut self, pat: &mut PatIdent) {
            self.0.push(pat.ident.clone());
            visit_mut::visit_pat_ident_mut(self, pat);
        }
    }

    let mut found = Variables(Vec::new());
    found.visit_pat_mut(&mut pat.clone());
    found.0
}

/// The `T` of a `&mut T`.
pub(crate) fn behind_mut(ty: &Type) -> Option<&Type> {
    match ty {
        Type::Group(group) => behind_mut(&group.elem),
        Type::Reference(reference) => reference.mutability.map(|_| &*reference.elem),
        _ => None,
    }
}

/// Reads the parameters of `sig`, and removes those that the attribute supplies.
pub(super) fn take(sig: &mut Signature) -> Vec<Param> {
    let mut params = Vec::new();
    for (position, input) in mem::take(&mut sig.inputs).into_iter().enumerate() {
        if let FnArg::Typed(typed) = &input {
            let attrs = |keep: fn(&Attribute) -> bool| -> Vec<_> {
                typed.attrs.iter().filter(|it| keep(it)).cloned().collect()
            };
            let markers = attrs(|it| Supply::of(it).is_some());
            let supply = markers.first().and_then(Supply::of);
            let generated = || format_ident!("__argument{position}", span = Span::mixed_site());
            params.push(Param {
                position,
                name: plain(&typed.pat).cloned().unwrap_or_else(generated),
                pat: (*typed.pat).clone(),
                ty: (*typed.ty).clone(),
                supply,
                markers,
                cfg: attrs(|it| it.path().is_ident("cfg")),
                lints: attrs(lints::is_level),
                parts: None,
                rebound: supply.is_some(),
            });
            if supply.is_some() {
                continue;
            }
        }
        sig.inputs.push(input);
    }
    params
}
