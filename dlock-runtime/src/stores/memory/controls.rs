//! Faults on demand.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use super::{Client, Shared};
use crate::store::{Action, ClaimId, Events, Key, Moment, Owner, Record, Request, grant};

/// The fault controls of a `memory://` backend, from [`Backend::memory`](crate::Backend::memory).
///
/// # Examples
///
/// ```
/// use dlock_runtime::{Lock, LockError, configure};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), LockError> {
/// let registry = configure().fallback("memory://").connect().await?;
/// let memory = registry.backend("redis")?.memory().unwrap();
///
/// let _rival = memory.hold("order:7");
/// let result = registry.scope(Lock::new("order:7").run(async |_| ())).await;
/// assert!(matches!(result, Err(LockError::Busy { .. })));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Memory(Arc<Shared>);

/// A key held as if by another process, until this is dropped.
#[must_use = "the key is freed when this is dropped"]
pub struct Held {
    shared: Arc<Shared>,
    key: Key,
    id: ClaimId,
}

impl Memory {
    pub(crate) fn of(store: &dyn Any) -> Option<Self> {
        store.downcast_ref::<Client>().map(|client| Self(Arc::clone(&client.shared)))
    }

    /// Takes `key` from its holders, whose calls end with `Lost`. Returns whether it had any.
    pub fn lose(&self, key: impl fmt::Display) -> bool {
        let key = Key::new(key);
        let queue = self.0.model.lock().inspect(&key, Moment::now());
        holders(&queue).for_each(|holder| self.0.lose(&key, holder.claim.id));
        !queue.is_empty()
    }

    /// Holds `key` as another process would, after any who hold it or wait for it now.
    pub fn hold(&self, key: impl fmt::Display) -> Held {
        let (key, id) = (Key::new(key), ClaimId { client: 0, serial: fastrand::u64(..) });
        let (owner, action) =
            (Owner::here("Memory::hold"), Action::Append { waiting: Some(Duration::MAX) });
        let request = Request::new(key.clone(), id, owner, Duration::MAX, action);
        self.0.change(|model, now| model.apply(&[request], now));
        Held { shared: Arc::clone(&self.0), key, id }
    }

    /// Starts or ends an outage. During one, calls wait and then fail with `Unavailable`, and a
    /// holder loses its lease once the outage has lasted for the rest of it.
    pub fn set_unavailable(&self, unavailable: bool) {
        let outage = unavailable.then(Moment::now);
        match &mut *self.0.outage.lock() {
            current if current.is_some() == unavailable => return,
            current => *current = outage,
        }
        let scan = outage.map(|now| self.0.model.lock().scan("", None, usize::MAX, now));
        for (key, queue) in scan.unwrap_or_default().queues {
            for Record { claim, .. } in
                holders(&queue).filter(|it| !it.kept && it.claim.id.client != 0)
            {
                let (key, id) = (key.clone(), claim.id);
                self.0.after(claim.left.unwrap_or_default(), move |shared| {
                    if *shared.outage.lock() == outage {
                        shared.lose(&key, id);
                    }
                });
            }
        }
        self.0.tell(Events::recheck);
    }
}

fn holders(queue: &[Record]) -> impl Iterator<Item = &Record> {
    queue.iter().take(grant::holders(queue.iter().map(|record| record.claim.mode)))
}

impl Shared {
    /// The holder hears first, so that its lease has ended before the next begins.
    fn lose(&self, key: &Key, id: ClaimId) {
        self.tell(|client| client.lost(id));
        self.change(|model, now| model.delete(key, id, now));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.shared.change(|model, now| model.delete(&self.key, self.id, now));
    }
}

debug_shows!(Memory, self);
debug_shows!(Held, self, key: self.key);
