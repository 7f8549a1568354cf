//! What the future being polled runs under: a scoped registry, and the innermost held lock.
//!
//! This is set around each poll, so it follows the call chain rather than the task: two futures
//! joined in one task each see their own.

use std::{cell::RefCell, future::poll_fn, mem, pin::pin, time::Duration};

use tokio::task;
use triomphe::Arc;

use super::hold::Hold;
use crate::{
    error::{BODY, LockError, NOTHING, in_body},
    registry::Registry,
};

#[derive(Default)]
pub(crate) struct Ambient {
    /// Set where a registry's scope is nearer than any lock.
    registry: Option<Registry>,
    hold: Option<Arc<Hold>>,
}

/// Keeps an [`Ambient`] in place. Meanwhile that holds what it displaced.
pub(super) struct Entered<'a>(&'a mut Ambient, Option<Option<task::Id>>);

thread_local! {
    static AMBIENT: RefCell<Ambient> = const { RefCell::new(Ambient { registry: None, hold: None }) };
}

impl Ambient {
    pub(super) fn of(hold: &Arc<Hold>) -> Self {
        Self { registry: None, hold: Some(Arc::clone(hold)) }
    }

    /// The nearest registry in scope, and the innermost lock.
    #[inline]
    pub(crate) fn current() -> (Option<Registry>, Option<Arc<Hold>>) {
        let read = |ambient: &RefCell<Self>| {
            let Self { registry, hold } = &*ambient.borrow();
            let registry = registry.as_ref().or(hold.as_ref().map(|hold| &hold.backend.registry));
            (registry.cloned(), hold.as_ref().filter(|_| in_body()).cloned())
        };
        AMBIENT.try_with(read).unwrap_or_default()
    }

    #[inline]
    pub(super) fn enter(&mut self) -> Entered<'_> {
        let outer_body = BODY.replace(self.hold.as_ref().map(|_| task::try_id()));
        self.swap();
        Entered(self, outer_body)
    }

    #[inline]
    fn swap(&mut self) {
        _ = AMBIENT.try_with(|ambient| mem::swap(&mut *ambient.borrow_mut(), self));
    }
}

impl Entered<'_> {
    /// The hold that was ambient before.
    pub(super) fn outer(&self) -> Option<&Hold> {
        self.0.hold.as_deref()
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.swap();
        BODY.set(self.1);
    }
}

impl Registry {
    /// Runs `future` with this registry in place of the installed one. Tasks that it spawns need a
    /// scope of their own.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (mut ambient, future) =
            (Ambient { registry: Some(self.clone()), hold: None }, future.into_future());
        async move {
            let mut future = pin!(future);
            poll_fn(|cx| {
                ambient.hold = Ambient::current().1;
                let _entered = ambient.enter();
                future.as_mut().poll(cx)
            })
            .await
        }
    }
}

/// The registry in scope, or else the installed one.
///
/// # Errors
///
/// `Config` if there is neither.
pub fn registry() -> Result<Registry, LockError> {
    Ambient::current().0.map_or_else(Registry::installed, Ok).map_err(|why| NOTHING.config(why))
}

/// Shuts down the [`registry`], if there is one: see [`Registry::shutdown`].
pub async fn shutdown(grace: Duration) {
    if let Ok(registry) = registry() {
        registry.shutdown(grace).await;
    }
}
