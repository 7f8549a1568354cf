//! What the future being polled runs under: a scoped registry, and the innermost held lock.
//!
//! This is set around each poll, so it follows the call chain rather than the task: two futures
//! joined in one task each see their own.

use std::{cell::RefCell, mem};

use tokio::task;
use triomphe::Arc;

use super::hold::Hold;
use crate::Registry;

#[derive(Default)]
pub(crate) struct Ambient {
    /// Set where a registry's scope is nearer than any lock.
    pub(crate) registry: Option<Registry>,
    pub(crate) hold: Option<Arc<Hold>>,
    /// Tasks that a body polls through a `LocalSet` are not part of it.
    task: Option<task::Id>,
}

thread_local! {
    static AMBIENT: RefCell<Ambient> =
        const { RefCell::new(Ambient { registry: None, hold: None, task: None }) };
}

/// Whether the code that is running is part of a locked body.
pub(crate) fn in_body() -> bool {
    Ambient::current().1.is_some()
}

impl Ambient {
    #[inline]
    pub(crate) fn new(registry: Option<Registry>, hold: Option<Arc<Hold>>) -> Self {
        Self { registry, hold, task: None }
    }

    /// The nearest registry in scope, and the innermost lock.
    #[inline]
    pub(crate) fn current() -> (Option<Registry>, Option<Arc<Hold>>) {
        let read = |ambient: &RefCell<Self>| {
            let Self { registry, hold, task } = &*ambient.borrow();
            let registry = registry.as_ref().or(hold.as_ref().map(|hold| &hold.backend.registry));
            (registry.cloned(), hold.as_ref().filter(|_| *task == task::try_id()).cloned())
        };
        AMBIENT.try_with(read).unwrap_or_default()
    }

    /// Runs `poll` with this in place.
    pub(crate) fn around<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a mut Ambient);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.leave();
            }
        }

        self.enter();
        let _restore = Restore(self);
        poll()
    }

    /// Puts this in place. Until [`leave`](Self::leave), `self` is what it displaced.
    #[inline]
    pub(super) fn enter(&mut self) {
        self.task = task::try_id();
        self.leave();
    }

    #[inline]
    pub(super) fn leave(&mut self) {
        _ = AMBIENT.try_with(|ambient| mem::swap(&mut *ambient.borrow_mut(), self));
    }
}
