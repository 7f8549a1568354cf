//! A store in this process, for tests.
//!
//! It answers in place and tells waiters before it returns, so nothing waits for another thread
//! and tokio's paused time works. Leases run on the real clock; what a test can wait out (a
//! `min_hold`, an outage) also has a timer on the test's runtime.

mod controls;
mod table;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::Instant};

pub use self::controls::{Held, Memory};
use self::table::Table;
use crate::store::{
    Action, Answer, Events, Key, Link, Placement, Profile, Record, Request, Scan, Setup, Store,
    StoreError, Ticket, async_trait,
};

/// One store, however many registries use it.
#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    clients: Mutex<BTreeMap<u64, Events>>,
}

/// One registry's use of a store.
struct Client {
    shared: Arc<Shared>,
    id: u64,
}

/// `memory://` is a new store. `memory://name` is shared by all who give that name and namespace.
pub(super) fn connect(setup: Setup) -> Result<Arc<dyn Store>, StoreError> {
    static NAMED: Mutex<BTreeMap<(String, String), Arc<Shared>>> = Mutex::new(BTreeMap::new());

    let name = setup.config.url.trim_start_matches("memory://").trim_end_matches('/');
    if name.contains(['?', '@']) || setup.config.tls.is_some() {
        return Err(StoreError::config(
            "memory:// takes a name and the option timeout, and no login, other option or TLS",
        ));
    }
    let shared: Arc<Shared> = match name {
        "" => Arc::default(),
        _ => Arc::clone(NAMED.lock().entry((name.to_lowercase(), setup.namespace)).or_default()),
    };
    let id = setup.events.client();
    shared.clients.lock().insert(id, setup.events);
    Ok(Arc::new(Client { shared, id }))
}

impl Shared {
    /// Changes the table, and then tells every client of the queues that moved.
    fn change<R>(&self, change: impl FnOnce(&mut Table) -> R) -> R {
        let mut table = self.table.lock();
        let result = change(&mut table);
        let fronts = table.take_news();
        drop(table);
        for front in fronts {
            self.tell(|client| client.front(&front));
        }
        result
    }

    fn tell(&self, news: impl Fn(&Events)) {
        let clients: Vec<_> = self.clients.lock().values().cloned().collect();
        clients.iter().for_each(news);
    }

    fn ask<R>(&self, question: impl FnOnce(&mut Table) -> R) -> Result<R, StoreError> {
        self.change(|table| match table.outage {
            Some(_) => Err(StoreError::unavailable("the memory store is set to be unavailable")),
            None => Ok(question(table)),
        })
    }

    /// Does something after `delay` on the clock of the current runtime, if there is one.
    fn after(self: &Arc<Self>, delay: Duration, then: impl FnOnce(&Self) + Send + 'static) {
        let (shared, time) = (Arc::downgrade(self), Instant::now() + delay);
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::sleep_until(time).await;
                Weak::upgrade(&shared).inspect(|shared| then(shared));
            });
        }
    }
}

#[async_trait]
impl Store for Client {
    fn profile(&self) -> Profile {
        Profile { placement: Placement::Inline, ..Profile::default() }
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(Arc::clone(&self.shared))
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        self.shared.ask(|table| table.records(key))
    }

    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        self.shared.ask(|table| table.scan(prefix, cursor, limit))
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        let found = self.shared.ask(|table| table.revoke(key, ticket))?;
        // Under paused time the holder's next renewal would never come.
        self.shared.tell(Events::recheck);
        Ok(found)
    }

    async fn health(&self) -> Result<(), StoreError> {
        self.shared.ask(|_| ())
    }
}

#[async_trait]
impl Link for Arc<Shared> {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let answers = self.ask(|table| batch.iter().map(|it| table.apply(it)).collect())?;
        for Request { key, id, action, .. } in batch {
            if let Action::Remove { keep: Some(keep) } = *action {
                let (key, id) = (key.clone(), *id);
                self.after(keep, move |shared| shared.change(|table| table.delete(&key, id)));
            }
        }
        Ok(answers)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.shared.clients.lock().remove(&self.id);
    }
}
