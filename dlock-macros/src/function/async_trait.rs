//! Makes up for what `#[async_trait]` has done to a method before the attribute sees it.

use std::mem;

use proc_macro2::Ident;
use quote::ToTokens;
use syn::{
    Block, Expr, GenericParam, Lifetime, Local, Pat, Stmt, WherePredicate, parse_quote,
    visit_mut::{self, VisitMut},
};

use super::{Function, Param, braced, mark_used, variables_of};
use crate::tokens::mentions;

/// Adapts `function` if `#[async_trait]` wrote it. The attribute `uses` some of its variables.
pub(super) fn adapt(function: &mut Function, uses: &dyn Fn(&Ident) -> bool) {
    if !function.sig.generics.lifetimes().any(|it| it.lifetime.ident == "async_trait") {
        return;
    }
    let Ok(mut block) = syn::parse2::<Block>(function.body.to_token_stream()) else { return };
    Rebindings { params: &mut function.params, uses }.visit_block_mut(&mut block);
    let statements = block.stmts.iter().map(ToTokens::to_token_stream);
    function.body = braced(statements.collect(), function.body.span());
    remove_supplied_lifetimes(function);
}

/// Finds where the future binds each argument again: `let id = id`, or for a pattern,
/// `let (a, b) = { let __arg1 = __arg1; __arg1 }`.
struct Rebindings<'a> {
    params: &'a mut [Param],
    uses: &'a dyn Fn(&Ident) -> bool,
}

impl VisitMut for Rebindings<'_> {
    fn visit_block_mut(&mut self, block: &mut Block) {
        for mut statement in mem::take(&mut block.stmts) {
            let mut variables = Vec::new();
            if let Stmt::Local(local) = &statement
                && let Some(param) = self.params.iter_mut().find(|it| rebinds(local, it))
            {
                if !matches!(&local.pat, Pat::Ident(pat) if pat.ident == param.name) {
                    param.parts = Some(local.pat.clone());
                }
                variables = variables_of(&local.pat);
            } else {
                visit_mut::visit_stmt_mut(self, &mut statement);
            }
            let used = mark_used(variables.into_iter().filter(self.uses));
            block.stmts.push(statement);
            block.stmts.extend::<Vec<Stmt>>(parse_quote!(#used));
        }
    }
}

fn rebinds(local: &Local, param: &Param) -> bool {
    let Some(init) = &local.init else { return false };
    match &*init.expr {
        Expr::Block(inner) => matches!(
            inner.block.stmts.last(),
            Some(Stmt::Expr(Expr::Path(last), None))
                if last.path.is_ident(&param.name) && param.name.to_string().starts_with("__arg")
        ),
        Expr::Path(source) => {
            source.path.is_ident(&param.name) && mentions(&local.pat, &param.name)
        }
        _ => false,
    }
}

/// The trait's declaration has no supplied parameter, so it has no lifetime for one either.
fn remove_supplied_lifetimes(function: &mut Function) {
    struct Elide(Vec<Ident>);

    impl VisitMut for Elide {
        fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
            let name = lifetime.ident.to_string();
            if name.strip_prefix("life").is_some_and(|number| number.parse::<u32>().is_ok()) {
                self.0.push(mem::replace(lifetime, parse_quote!('_)).ident);
            }
        }
    }

    let mut elided = Elide(Vec::new());
    for param in function.params.iter_mut().filter(|param| param.supply.is_some()) {
        elided.visit_type_mut(&mut param.ty);
    }
    let stays = |lifetime: &Lifetime| !elided.0.contains(&lifetime.ident);
    let generics = &mut function.sig.generics;
    generics.params = (mem::take(&mut generics.params).into_iter())
        .filter(|param| !matches!(param, GenericParam::Lifetime(it) if !stays(&it.lifetime)))
        .collect();
    if let Some(clause) = &mut generics.where_clause {
        clause.predicates = (mem::take(&mut clause.predicates).into_iter())
            .filter(|bound| !matches!(bound, WherePredicate::Lifetime(it) if !stays(&it.lifetime)))
            .collect();
    }
}
