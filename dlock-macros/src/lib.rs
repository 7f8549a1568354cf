//! The `#[distributed_lock]` attribute. Use it through `dlock-runtime`, which documents it.
//!
//! The stages are `args` and `function`, which parse; `check`, which refuses what makes no
//! sense; and `expand`. Each stops at its first error, so that one mistake gives one message.

mod args;
mod check;
mod expand;
mod function;
mod hint;
mod limits;
mod tokens;

use proc_macro::TokenStream;
use syn::parse::{ParseStream, Parser};

use crate::{args::Args, function::Function};

/// Import this as `dlock_runtime::distributed_lock`.
#[proc_macro_attribute]
pub fn distributed_lock(args: TokenStream, item: TokenStream) -> TokenStream {
    let (args, fault) = match syn::parse::<Args>(args) {
        Ok(args) => (args, None),
        Err(fault) => (Args::default(), Some(fault)),
    };
    let parser = |input: ParseStream<'_>| Function::parse(input, &args);
    let function = match parser.parse(item.clone()) {
        Ok(function) => function,
        Err(error) => return TokenStream::from_iter([error.into_compile_error().into(), item]),
    };
    match fault.or_else(|| check::check(&args, &function).err()) {
        Some(fault) => expand::fallback(&function, &fault).into(),
        None => expand::expand(&args, function).into(),
    }
}

/// For dlock-runtime: one of the limits that it shares with the attribute, by name.
#[doc(hidden)]
#[proc_macro]
pub fn limit(name: TokenStream) -> TokenStream {
    limits::expand(&syn::parse_macro_input!(name)).into()
}
