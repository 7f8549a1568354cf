//! Faults on demand.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use super::{Client, Shared};
use crate::store::{Action, ClaimId, Events, Key, Mode, Moment, Owner, Request};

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
        let holders = self.0.table.lock().holders_of(&key);
        holders.iter().for_each(|&id| self.0.lose(&key, id));
        !holders.is_empty()
    }

    /// Holds `key` as another process would, after any who hold it or wait for it now.
    pub fn hold(&self, key: impl fmt::Display) -> Held {
        let (key, id) = (Key::new(key), ClaimId { client: 0, serial: fastrand::u64(..) });
        let (mode, owner) = (Mode::Exclusive, Owner::here("Memory::hold"));
        let (ttl, action) = (Duration::MAX, Action::Append { waiting: Some(Duration::MAX) });
        let request = Request { key: key.clone(), id, mode, owner, ttl, tries_once: false, action };
        self.0.change(|table| table.apply(&request));
        Held { shared: Arc::clone(&self.0), key, id }
    }

    /// Starts or ends an outage. During one, calls wait and then fail with `Unavailable`, and a
    /// holder loses its lease once the outage has lasted for its `ttl`.
    pub fn set_unavailable(&self, unavailable: bool) {
        let mut table = self.0.table.lock();
        if unavailable == table.outage.is_some() {
            return;
        }
        let outage = unavailable.then(Moment::now);
        table.outage = outage;
        let holders = if unavailable { table.all_holders() } else { Vec::new() };
        drop(table);
        for (key, id, ttl) in holders.into_iter().filter(|(_, id, _)| id.client != 0) {
            self.0.after(ttl, move |shared| {
                if shared.table.lock().outage == outage {
                    shared.lose(&key, id);
                }
            });
        }
        self.0.tell(Events::recheck);
    }
}

impl Shared {
    /// The holder hears first, so that its lease has ended before the next begins.
    fn lose(&self, key: &Key, id: ClaimId) {
        self.tell(|client| client.lost(id));
        self.change(|table| table.delete(key, id));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.shared.change(|table| table.delete(&self.key, self.id));
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Held").field(&self.key).finish()
    }
}
