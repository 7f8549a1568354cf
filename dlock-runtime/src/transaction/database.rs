//! What the transactions of one backend share, and its checks at start-up.

use std::{
    any::Any,
    future::pending,
    sync::{Arc, Once},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};

use super::{
    pool::{Pool, STEP, Session},
    reaper::{self, Reaper},
    scripts::{Script, Scripts, values},
};
use crate::{
    BackendConfig,
    backends::sql::{
        Kind, SqlStore,
        fault::{Cause, Fault},
    },
    driver::Driver,
    keeper::{self, Task},
    store::{Key, StoreError},
};

/// How many connections dlock opens for bodies, per runtime, when it is given no pool.
const OWN_POOL: u32 = 16;

pub(crate) struct Database {
    pub(super) store: Arc<SqlStore>,
    pub(super) scripts: Scripts<Script>,
    pub(super) reaper: Reaper,
    pub(super) given: Option<Pool>,
    /// A connection works only while the runtime that opened it does. Each task ends with its own.
    own: Mutex<HashMap<runtime::Id, (Pool, Task)>>,
    keeper: &'static Handle,
    reaping: Once,
}

impl Database {
    /// `None` if the backend has no transaction strategies.
    pub(crate) async fn open(
        driver: &Driver,
        config: &BackendConfig,
    ) -> Result<Option<Arc<Self>>, StoreError> {
        let own_pool = config.pool.is_none();
        let none = || match own_pool {
            true => Ok(None),
            false => Err(StoreError::config("`pool` is for PostgreSQL and MySQL; remove it")),
        };
        let store: Arc<dyn Any + Send + Sync> = driver.store.clone();
        let Ok(store) = store.downcast::<SqlStore>() else { return none() };
        let scripts = match store.kind() {
            #[cfg(feature = "postgres")]
            Kind::Postgres => super::postgres::SCRIPTS.on(store.tables(), own_pool),
            #[cfg(feature = "mysql")]
            Kind::MySql => super::mysql::SCRIPTS.on(store.tables(), own_pool),
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => return none(),
        };
        let given = config.pool.as_deref().map(|pool| {
            Pool::given(store.kind(), pool).ok_or_else(|| {
                StoreError::config(format_args!(
                    "`pool` is for another kind of database; give a pool for {}",
                    scripts.database
                ))
            })
        });
        let database = Arc::new(Self {
            given: given.transpose()?,
            store,
            scripts,
            reaper: Reaper::default(),
            own: Mutex::default(),
            keeper: driver.keeper,
            reaping: Once::new(),
        });
        if let Some(pool) = &database.given {
            database.check(pool).await?;
            database.reap();
        }
        Ok(Some(database))
    }

    /// Readies it for bodies whose connection is to the database of this name, if it is that one.
    pub(crate) fn serve(self: &Arc<Self>, wanted: &str) -> Result<(), String> {
        let actual = self.scripts.database;
        if wanted != actual {
            return Err(format!(
                "the transaction is a {wanted} connection, but the backend is {actual}; change \
                 its type or the backend"
            ));
        }
        self.reap();
        Ok(())
    }

    /// The longest that one of dlock's own statements may take, a commit aside.
    pub(super) fn step(&self) -> Duration {
        self.store.config().deadline(STEP)
    }

    /// How `key` is written in a statement.
    pub(super) fn name(&self, key: &Key) -> String {
        self.store.tables().bytes(&self.store.name(key))
    }

    /// The script that keeps the rows of `names` for `span`.
    pub(super) fn pin(&self, names: &[String], span: Duration) -> String {
        let values = values(names, |_| self.scripts.pin_columns);
        self.scripts.pin.with(&[("{span}", &span.as_micros()), ("{values}", &values)])
    }

    /// A connection for a body, within `limit`.
    pub(super) async fn session(&self, limit: Duration) -> Result<Session, Fault> {
        if let Some(pool) = &self.given {
            return Ok(pool.acquire(limit).await?);
        }
        let runtime = Handle::current().id();
        let known = self.own.lock().get(&runtime).map(|(pool, _)| pool.clone());
        let pool = match known {
            Some(pool) => {
                pool.refresh(self.store.config()).await?;
                pool
            }
            None => {
                let pool = self.new_pool(OWN_POOL).await?;
                let mut own = self.own.lock();
                own.retain(|_, (_, task)| !task.0.is_finished());
                own.entry(runtime).or_insert((pool, Task(tokio::spawn(pending())))).0.clone()
            }
        };
        Ok(pool.acquire(limit).await?)
    }

    /// Forgets dlock's pool on this runtime: whatever broke one connection may have broken all.
    pub(super) fn reconnect(&self) {
        let _closed = self.own.lock().remove(&Handle::current().id());
    }

    pub(super) async fn new_pool(&self, size: u32) -> Result<Pool, StoreError> {
        Pool::open(self.store.kind(), self.store.config(), size).await
    }

    fn reap(self: &Arc<Self>) {
        self.reaping.call_once(|| {
            let database = Arc::downgrade(self);
            self.keeper.spawn(keeper::supervise("reaper", move || reaper::run(database.clone())));
        });
    }

    /// A commit through `pool` must see the claims, so a row written through the URL must show.
    async fn check(&self, pool: &Pool) -> Result<(), StoreError> {
        const FIX: &str = "give a pool on the primary of the same database and schema as the URL";
        // No lock's name starts with a slash.
        let name = self.store.tables().bytes(format!("/{}", super::open::new_id()).as_bytes());
        let mut own = self.new_pool(1).await?.acquire(STEP).await.map_err(Fault::from)?;
        own.run(self.pin(std::slice::from_ref(&name), 4 * STEP)).await.map_err(Fault::from)?;
        let seen = async {
            let mut session = pool.acquire(STEP).await?;
            let probe = self.scripts.probe.with(&[("{names}", &name)]);
            match session.run(probe).await {
                Ok(seen) => Ok(seen == [1]),
                Err(error) => {
                    session.close();
                    Err(Fault::from(error))
                }
            }
        };
        let seen = seen.await;
        let unprobe = Script::new(self.store.tables(), include_str!("unprobe.sql"));
        let unprobe = unprobe.with(&[("{names}", &name)]);
        // The sweeper clears the row if this fails.
        _ = own.run(unprobe).await;
        own.close();
        match seen {
            Ok(true) => Ok(()),
            Err(Fault::Sql(sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed)) => Err(
                StoreError::unavailable("`pool` gave no connection; it is closed, full or cut off"),
            ),
            Err(fault) if !fault.is(Cause::Missing) => Err(StoreError::config(format_args!(
                "`pool` can't write to dlock's tables ({}); {FIX}",
                StoreError::from(fault)
            ))),
            _ => Err(StoreError::config(format_args!("`pool` reaches another database; {FIX}"))),
        }
    }
}
