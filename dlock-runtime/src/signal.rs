//! A latch that says why a lease has ended.

use once_cell::race::OnceBox;
use tokio::sync::{Notify, futures::Notified};

use crate::{Loss, key::Key, report::shielded};

/// What ended a lease, and on which key if only one is to blame.
#[derive(Clone, Debug)]
pub(crate) struct Ending {
    pub(crate) loss: Loss,
    pub(crate) key: Option<Key>,
}

impl Ending {
    /// Whether the body stops even under `on_lost = "finish"`.
    pub(crate) fn is_firm(&self) -> bool {
        matches!(self.loss, Loss::MaxHold | Loss::Shutdown | Loss::Released | Loss::Forked)
    }

    /// The first of two endings, unless only the second is firm.
    pub(crate) fn prefer(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        match (first, second) {
            (Some(first), Some(second)) if second.is_firm() && !first.is_firm() => Some(second),
            (first, second) => first.or(second),
        }
    }
}

impl From<Loss> for Ending {
    fn from(loss: Loss) -> Self {
        Self { loss, key: None }
    }
}

/// Once set, it stays set.
#[derive(Default)]
pub(crate) struct Signal {
    first: OnceBox<Ending>,
    /// The first that [is firm](Ending::is_firm).
    firm: OnceBox<Ending>,
    notify: Notify,
}

impl Signal {
    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.first.get().is_some()
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<Ending> {
        self.first.get().map(|first| self.firm.get().unwrap_or(first).clone())
    }

    /// Sets it without waking anyone, for a caller that holds a mutex. [`wake`](Self::wake) must
    /// follow.
    pub(crate) fn set(&self, ending: Ending) {
        if ending.is_firm() {
            _ = self.firm.set(Box::new(ending.clone()));
        }
        _ = self.first.set(Box::new(ending));
    }

    pub(crate) fn wake(&self) {
        shielded(|| self.notify.notify_waiters());
    }

    pub(crate) fn raise(&self, loss: Loss) {
        self.set(loss.into());
        self.wake();
    }

    /// Completes at the first wake after this call.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.notify.notified()
    }

    pub(crate) async fn raised(&self) {
        let changed = self.changed();
        if !self.is_raised() {
            changed.await;
        }
    }
}
