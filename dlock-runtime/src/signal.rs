//! A latch that says why a lease has ended.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::{Notify, futures::Notified};

use crate::{Loss, key::Key};

/// What ended a lease, and on which key if only one is to blame.
#[derive(Clone, Debug)]
pub(crate) struct Ending {
    pub(crate) loss: Loss,
    pub(crate) key: Option<Key>,
}

impl Ending {
    /// Whether the body stops even under `on_lost = "finish"`.
    pub(crate) fn is_firm(&self) -> bool {
        matches!(self.loss, Loss::MaxHold | Loss::Shutdown | Loss::Released)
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
    raised: AtomicBool,
    ending: Mutex<Option<Box<Ending>>>,
    notify: Notify,
}

impl Signal {
    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(SeqCst)
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<Ending> {
        if self.is_raised() { self.ending.lock().as_deref().cloned() } else { None }
    }

    /// Sets it without waking anyone, for a caller that holds a mutex. [`wake`](Self::wake) must
    /// follow.
    pub(crate) fn set(&self, ending: Ending) {
        let mut slot = self.ending.lock();
        *slot = Ending::prefer(slot.take().map(|first| *first), Some(ending)).map(Box::new);
        self.raised.store(true, SeqCst);
    }

    pub(crate) fn wake(&self) {
        self.notify.notify_waiters();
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
