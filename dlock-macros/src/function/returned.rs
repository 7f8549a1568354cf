//! A function that is not `async`, but returns a future. The lock is taken inside that future.
//!
//! `#[async_trait]` has made its methods such functions by the time that the attribute sees them.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Block, Expr, GenericArgument, Generics, Path, PathArguments, Stmt, Type, TypeParamBound,
    parse_quote,
};

use super::{braced, inferred};

/// The function's block, with a gap where its future goes.
pub(crate) struct Frame(Block);

/// Such a function, taken apart.
pub(super) struct Returned {
    pub(super) frame: Frame,
    /// The block of the future.
    pub(super) body: Group,
    pub(super) output: Type,
}

impl Returned {
    /// `None` if a function with this return type and block does not return a future.
    ///
    /// A closing async block is the body, provided that what comes before it only makes copies,
    /// and `can_run_first`. Otherwise the body is to run all of `block`, and await that.
    pub(super) fn split(
        ty: &Type,
        block: &Group,
        can_run_first: impl Fn(&TokenStream) -> bool,
    ) -> Option<Self> {
        let mut parsed = syn::parse2::<Block>(block.to_token_stream()).ok();
        let future = parsed.as_mut().and_then(closing_future).map(|future| future.clone());
        if future.is_none() && future_path(ty).is_none() {
            return None;
        }
        let output = output(ty).cloned().unwrap_or_else(|| match ty {
            Type::ImplTrait(_) => parse_quote!(_),
            _ => parse_quote!(<#ty as ::core::future::Future>::Output),
        });
        if let (Some(parsed), Some(Expr::Async(future))) = (parsed, future)
            && let [before @ .., _] = &parsed.stmts[..]
            && before.iter().all(does_no_work)
            && (before.is_empty() || can_run_first(&quote!(#(#before)*)))
        {
            let statements = &future.block.stmts;
            let body = braced(quote!(#(#statements)*), future.block.brace_token.span.join());
            return Some(Self { frame: Frame(parsed), body, output });
        }
        let frame = match ty {
            Type::ImplTrait(_) => parse_quote!({ async {} }),
            _ => parse_quote!({ ::std::boxed::Box::pin(async {}) }),
        };
        let (ty, span) = (inferred(ty.clone(), &Generics::default()), Span::mixed_site());
        let body = braced(quote_spanned!(span=> __dlock::call(move || -> #ty #block).await), span);
        Some(Self { frame: Frame(frame), body, output })
    }
}

impl Frame {
    /// The function's statements, beginning with `first` and returning `future`.
    pub(crate) fn around(&self, first: &TokenStream, future: TokenStream) -> TokenStream {
        let mut block = self.0.clone();
        *closing_future(&mut block).expect("a frame ends in a future") = Expr::Verbatim(future);
        // Clippy objects to an item that comes after a statement.
        let items = block.stmts.iter().take_while(|it| matches!(it, Stmt::Item(_))).count();
        let (items, rest) = block.stmts.split_at(items);
        quote!(#(#items)* #first #(#rest)*)
    }
}

/// Whether `statement` may run without the lock: it declares an item, or binds a copy.
fn does_no_work(statement: &Stmt) -> bool {
    match statement {
        Stmt::Item(_) => true,
        Stmt::Local(local) => {
            local.init.iter().all(|init| init.diverge.is_none() && is_copy(&init.expr))
        }
        _ => false,
    }
}

/// Whether `value` is a variable or a field, or that cloned, borrowed or swapped out.
fn is_copy(value: &Expr) -> bool {
    let copies = |name: &Ident| {
        ["clone", "to_owned", "to_string", "to_vec", "replace"].iter().any(|it| name == it)
    };
    match value {
        Expr::Path(_) | Expr::Lit(_) => true,
        Expr::Field(field) => is_copy(&field.base),
        Expr::Reference(reference) => is_copy(&reference.expr),
        Expr::MethodCall(call) => {
            copies(&call.method) && call.args.is_empty() && is_copy(&call.receiver)
        }
        Expr::Call(call) => {
            let Expr::Path(callee) = &*call.func else { return false };
            let path = &callee.path.segments;
            path.len() > 1 && copies(&path[path.len() - 1].ident) && call.args.iter().all(is_copy)
        }
        _ => false,
    }
}

/// The async block that `block` ends in, bare or boxed.
fn closing_future(block: &mut Block) -> Option<&mut Expr> {
    let Stmt::Expr(last, None) = block.stmts.last_mut()? else { return None };
    let future = match last {
        Expr::Call(call) => match &*call.func {
            Expr::Path(callee) if is_box_pin(&callee.path) => call.args.first_mut()?,
            _ => return None,
        },
        Expr::MethodCall(call) => (call.method == "boxed" || call.method == "boxed_local")
            .then_some(&mut *call.receiver)?,
        bare => bare,
    };
    matches!(future, Expr::Async(_)).then_some(future)
}

fn is_box_pin(path: &Path) -> bool {
    path.segments.iter().rev().take(2).map(|segment| &segment.ident).eq(["pin", "Box"].iter())
}

/// The `Future<..>` or `BoxFuture<..>` in a return type. It goes by the name, since a macro can't
/// ask what a type implements.
fn future_path(ty: &Type) -> Option<&Path> {
    let named = |path: &&Path| {
        path.segments.last().is_some_and(|last| last.ident.to_string().ends_with("Future"))
    };
    let bounds = match ty {
        Type::Group(group) => return future_path(&group.elem),
        Type::ImplTrait(ty) => &ty.bounds,
        Type::TraitObject(ty) => &ty.bounds,
        Type::Path(ty) => {
            let last = &ty.path.segments.last()?.ident;
            return match arguments(&ty.path).next() {
                Some(GenericArgument::Type(ty)) if last == "Pin" || last == "Box" => {
                    future_path(ty)
                }
                _ => Some(&ty.path).filter(named),
            };
        }
        _ => return None,
    };
    bounds.iter().find_map(|bound| match bound {
        TypeParamBound::Trait(bound) => Some(&bound.path).filter(named),
        _ => None,
    })
}

/// The `T` of `Output = T`, where the return type spells that out.
fn output(ty: &Type) -> Option<&Type> {
    arguments(future_path(ty)?).find_map(|argument| match argument {
        GenericArgument::AssocType(assoc) if assoc.ident == "Output" => Some(&assoc.ty),
        _ => None,
    })
}

fn arguments(path: &Path) -> impl Iterator<Item = &GenericArgument> {
    let arguments = path.segments.last().and_then(|last| match &last.arguments {
        PathArguments::AngleBracketed(arguments) => Some(&arguments.args),
        _ => None,
    });
    arguments.into_iter().flatten()
}
