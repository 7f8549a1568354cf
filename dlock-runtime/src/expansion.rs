//! What the attribute's expansion calls. Not part of the public API.
//!
//! Whatever is generic here is compiled again for each annotated function, so it stays small.

use std::{fmt, ops::Deref, pin::Pin};
pub use std::{
    option::Option::{None, Some},
    result::Result::{Err, Ok},
};

pub use inventory;
use smallvec::smallvec;

#[cfg(any(feature = "postgres", feature = "mysql"))]
pub use crate::transaction::{Attempt, Ran, Transaction};
use crate::{Guard, Lock, LockError, lock::Purpose, site::Source, store::Key};
pub use crate::{
    lock::leader::reign,
    site::{Attribute, Facts, Site},
};

/// What a body returned, or why it did not.
pub type Outcome<T> = Result<T, LockError>;

/// The path of the annotated function, from that of an item inside it.
#[must_use]
pub fn function(item: &'static str) -> &'static str {
    let parent = item.rsplit_once("::").map_or(item, |(parent, _)| parent);
    parent.trim_end_matches("::{{closure}}")
}

/// The lock of an attribute with one key. Its backend comes from `site`.
pub fn lock(site: &'static Site, key: fmt::Arguments<'_>) -> Lock {
    let key = key.as_str().map_or_else(|| Key::formatted(key), Key::from);
    Lock::on(smallvec![key], Source::Attribute(site))
}

/// The lock of an attribute with a list of keys.
pub fn lock_list(site: &'static Site, keys: &[fmt::Arguments<'_>]) -> Lock {
    lock_all(site, keys)
}

/// The lock of an attribute whose keys are an expression.
pub fn lock_all(site: &'static Site, keys: impl IntoIterator<Item: fmt::Display>) -> Lock {
    let mut lock = Lock::all(keys);
    lock.source = Source::Attribute(site);
    lock
}

/// Takes the lock. [`watch`] and [`finish`] follow.
pub fn acquire(lock: &Lock) -> impl Future<Output = Outcome<Guard>> + Send {
    lock.take(Purpose::Lease)
}

/// Waits to lead. [`reign`] follows.
pub fn campaign(lock: &Lock) -> impl Future<Output = Outcome<Guard>> + Send {
    lock.take(Purpose::Leader)
}

/// Runs `body` under `guard`. The caller drops it before the guard.
pub fn watch<'a, F: Future>(
    guard: &'a Guard,
    body: Pin<&'a mut F>,
) -> impl Future<Output = Outcome<F::Output>> {
    guard.watch(body)
}

/// Releases. `Ok(true)` is a success, after which `min_hold` applies.
pub fn finish(guard: Guard, verdict: Result<bool, &LockError>) -> impl Future + Send + use<> {
    guard.finish(verdict)
}

/// A return type that can carry a [`LockError`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no way to return a `LockError`",
    label = "not a `Result<T, E>` with `E: From<LockError>`",
    note = "implement `From<LockError>` for the error type, or add `on_error = |error| ..` to the attribute"
)]
pub trait Fallible {
    /// The value that reports `error`.
    fn fail(error: LockError) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E: From<LockError>> Fallible for Result<T, E> {
    fn fail(error: LockError) -> Self {
        Err(error.into())
    }
}

/// Calls `on_error`. Going through here tells a closure its argument and return types.
pub fn handle<T, F: FnOnce(LockError) -> T>(on_error: F, error: LockError) -> T {
    on_error(error)
}

/// An argument of a body that may run more than once.
#[diagnostic::on_unimplemented(
    message = "this body may run more than once, so `{Self}` must be `Clone`",
    label = "cloned for each run",
    note = "take it by reference, or derive `Clone`"
)]
pub trait Repeatable {
    /// The argument for one run.
    #[must_use]
    fn again(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Repeatable for T {
    fn again(&self) -> Self {
        self.clone()
    }
}

/// What a body returned. A `Result` has a `succeeded` of its own; for any other type, method
/// look-up goes on to [`Plain`].
pub struct Returned<'a, T>(pub &'a T);

/// A return value that is not a `Result`.
pub struct Plain;

impl<T, E> Returned<'_, Result<T, E>> {
    /// Whether it is `Ok`.
    #[must_use]
    pub fn succeeded(&self) -> bool {
        self.0.is_ok()
    }
}

impl Plain {
    /// Any return is a success.
    #[must_use]
    pub fn succeeded(&self) -> bool {
        true
    }
}

impl<T> Deref for Returned<'_, T> {
    type Target = Plain;

    fn deref(&self) -> &Plain {
        &Plain
    }
}

/// A return type that says whether to commit. Guessing would commit the work of a failed body.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say whether to commit the transaction",
    label = "return a `Result`: `Ok` commits and `Err` rolls back"
)]
pub trait Commits {
    /// Whether the body succeeded.
    fn commits(&self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T, E> Commits for Result<T, E> {
    fn commits(&self) -> bool {
        self.is_ok()
    }
}

/// Gives its block back, if there is a database to run it on.
#[cfg(any(feature = "postgres", feature = "mysql"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __with_transactions {
    ($block:tt) => {
        $block
    };
}

/// Stands in for a block that would otherwise give an error for each missing item.
#[cfg(not(any(feature = "postgres", feature = "mysql")))]
#[doc(hidden)]
#[macro_export]
macro_rules! __with_transactions {
    ($block:tt) => {
        ::core::compile_error!(
            "this strategy needs the `postgres` or `mysql` feature of dlock-runtime"
        )
    };
}
