//! Writes the function anew around its lock.
//!
//! The lock is taken first and the body built afterwards, so that `on_busy` can have the
//! arguments.

mod body;
mod lock;
mod outcome;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Error, Ident, Type, parse_quote, spanned::Spanned};

use crate::{
    args::{Args, Strategy},
    function::{Function, Param, is_named, mark_used, variables_of},
    tokens::mentions,
};

/// `quote!` whose variables and labels the user's code can't see.
macro_rules! private {
    ($($tokens:tt)*) => { quote::quote_spanned!(proc_macro2::Span::mixed_site()=> $($tokens)*) };
}
use private;

struct Expansion<'a> {
    args: &'a Args,
    function: &'a Function,
    /// The path of `dlock_runtime`.
    runtime: TokenStream,
    /// What awaiting a call gives.
    output: Type,
}

pub(crate) fn expand(args: &Args, mut function: Function) -> TokenStream {
    let runtime = args.runtime.as_ref().map_or_else(find_runtime, ToTokens::to_token_stream);
    let (sig, function) = (function.rebind(args), &function);
    if instrument_must_go_first(function) {
        let (args, mut attrs) = (&args.tokens, function.attrs.clone());
        attrs.insert(0, parse_quote!(#[#runtime::distributed_lock(#args)]));
        attrs.sort_by_key(|attr| !is_named(attr, "instrument"));
        return function.as_written(&attrs);
    }
    let expansion = Expansion { args, function, runtime, output: function.output_in_body() };
    let statements = expansion.statements();
    let locked = function.with(&sig, statements.clone());
    if !function.params.iter().any(|param| param.supply.is_none() && param.is_renamed()) {
        return locked;
    }
    // Rustdoc shows the patterns as written, and does not mind a body whose names are unknown.
    let documented = function.with(&function.sig, statements);
    quote!(#[cfg(not(doc))] #locked #[cfg(doc)] #documented)
}

/// The error, and the function without its lock, so that neither its callers nor its body add
/// errors of their own.
pub(crate) fn fallback(function: &Function, error: &Error) -> TokenStream {
    let bindings = function.params.iter().map(|param @ Param { cfg, pat, ty, .. }| {
        let supplied = param
            .supply
            .map(|_| quote!(#(#cfg)* let #pat: #ty = ::core::option::Option::None.unwrap();));
        // The attribute may have been their only use.
        let used = mark_used(variables_of(pat));
        quote!(#supplied #(#cfg)* { #used })
    });
    let (error, block) = (error.to_compile_error(), function.block.stream());
    let function = function.with(&function.sig, quote!(#(#bindings)* #block));
    quote!(#error #function)
}

fn find_runtime() -> TokenStream {
    let name = match crate_name("dlock-runtime") {
        Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
        Ok(FoundCrate::Itself) | Err(_) => format_ident!("dlock_runtime"),
    };
    quote!(::#name)
}

/// Whether an `#[instrument]` below needs parameters that the expansion renames or removes.
fn instrument_must_go_first(function: &Function) -> bool {
    let skip_all = Ident::new("skip_all", Span::call_site());
    let hidden = function.params.iter().filter(|it| it.supply.is_some() || it.is_renamed());
    function.attrs.iter().filter(|attr| is_named(attr, "instrument")).any(|attr| {
        hidden.clone().any(|param| {
            param.bindings().iter().any(|name| mentions(attr, name))
                || param.supply.is_none() && !mentions(attr, &skip_all)
        })
    })
}

impl Expansion<'_> {
    /// A function that returns a future builds its `Lock` when it is called, so that the future
    /// need not keep what only the key uses.
    fn statements(&self) -> TokenStream {
        let (runtime, lock, call) = (&self.runtime, self.lock(), self.call());
        let first = private!(use #runtime::expansion as __dlock; #lock);
        match &self.function.frame {
            Some(frame) => {
                let returns = self.fix_return_type();
                frame.around(&first, private!(async move { #returns #call }))
            }
            None => quote!(#first #call),
        }
    }

    /// Statements that run the body under `lock`, and give what the function returns.
    fn call(&self) -> TokenStream {
        let Self { runtime, output, .. } = self;
        let (outcome, settle) = (self.outcome(), self.settle());
        // `return` is for `clippy::implicit_return`. After a `!` it would be unreachable.
        let finish = if self.function.never_returns() { settle } else { private!(return #settle;) };
        let statements = private! {
            let outcome: __dlock::Outcome<#output> = #outcome;
            #finish
        };
        match self.args.strategy {
            Strategy::Lease => statements,
            Strategy::Row | Strategy::Optimistic => {
                private!(#runtime::__with_transactions!({ #statements }))
            }
        }
    }

    /// Turns `outcome` into what the function returns.
    fn settle(&self) -> TokenStream {
        let output = &self.output;
        let error = Ident::new("error", Span::mixed_site());
        let failed = match &self.args.on_error {
            Some(handler) => {
                let call =
                    quote_spanned!(here(handler)=> __dlock::handle::<#output, _>(#handler, #error));
                let names = self.kept_for_on_error();
                let used = mark_used(names.clone());
                if names.is_empty() {
                    call
                } else {
                    private!({ let (#(#names,)*) = kept; #used #call })
                }
            }
            None => {
                quote_spanned!(here(&self.function.output)=> <#output as __dlock::Fallible>::fail(#error))
            }
        };
        private!(match outcome {
            __dlock::Ok(value) => value,
            __dlock::Err(error) => #failed,
        })
    }

    /// An async block takes its type from its first `return`, and `?` and coercions need it.
    fn fix_return_type(&self) -> TokenStream {
        let output = &self.output;
        private! {
            if let ::core::option::Option::Some(value) = ::core::option::Option::None::<#output> {
                return value;
            }
        }
    }
}

/// A span that errors show at the user's `tokens`, and that lints know to be generated.
fn here(tokens: &impl Spanned) -> Span {
    tokens.span().resolved_at(Span::mixed_site())
}
