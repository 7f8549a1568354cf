//! The lock table, on PostgreSQL, MySQL and SQLite.
//!
//! Each key has a row that holds its last ticket, and every change to the key's queue happens
//! under that row's lock. A claim that is alone lives in the row itself, in its *slot*, so that an
//! uncontended request is one write. Anything else *spills* the slot into the table of claims,
//! where the queue stays until it is empty.
//!
//! Every call is one message that commits before it answers at any length, so a client that stops
//! holds no row lock. A [`Dialect`] supplies the statements. What to send, and what the replies
//! mean, is decided here once.

mod admin;
mod batch;
mod database;
mod dialect;
pub(crate) mod fault;
mod link;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod reply;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
mod setup;
#[cfg(feature = "sqlite")]
mod sqlite;
mod sweep;
mod tables;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use tokio::task::JoinSet;

use self::{
    database::Database,
    dialect::Dialect,
    link::{Spilled, SqlLink},
    watch::Watch,
};
pub(crate) use self::{dialect::Kind, tables::Tables};
use crate::{
    BackendConfig, LockError, keeper,
    store::{
        Finding, Key, Link, Profile, Record, Scan, Setup, Store, StoreError, Ticket, async_trait,
    },
};

/// The SQL that creates dlock's tables, for whoever has the right to run it.
///
/// The URL's scheme picks the dialect and [`table`](BackendConfig::table) the names. Nothing is
/// contacted, so `"postgres://"` is URL enough. The script can be run more than once.
///
/// ```
/// # #[cfg(feature = "sqlite")] {
/// let script = dlock_runtime::schema("sqlite://locks.db").unwrap();
/// assert!(script.contains("CREATE TABLE"));
/// # }
/// ```
///
/// # Errors
///
/// [`LockError::Config`] if the URL is not that of an SQL backend whose feature is on, or the
/// table name is not valid.
pub fn schema(config: impl Into<BackendConfig>) -> Result<String, LockError> {
    let config = config.into();
    let script = Kind::of(&config).and_then(|kind| {
        Ok(Tables::new(kind, config.table.as_deref())?.fill(kind.scripts().schema))
    });
    script.map_err(|error| LockError::from_store("", "", &error))
}

/// Opens the database, and checks or creates the tables.
pub(crate) async fn connect(setup: Setup) -> Result<Arc<dyn Store>, StoreError> {
    let Setup { name, namespace, config, events } = setup;
    let kind = Kind::of(&config)?;
    let tables = Tables::new(kind, config.table.as_deref())?;
    let dialect: Box<dyn Dialect> = match kind {
        #[cfg(feature = "postgres")]
        Kind::Postgres => Box::new(postgres::Postgres::new(&config, &tables)),
        #[cfg(feature = "mysql")]
        Kind::MySql => Box::new(mysql::MySql::new(&config, &tables)),
        #[cfg(feature = "sqlite")]
        Kind::Sqlite => Box::new(sqlite::Sqlite::new(&config, &tables)?),
    };
    let database = Arc::new(Database::new(name, &namespace, tables, dialect, &config));
    let prepared = setup::prepare(&database, config.create_tables.unwrap_or(true)).await;
    prepared.map_err(|error| setup::locate(&config, error))?;

    let watch = Arc::new(Watch::new(events));
    let mut tasks = JoinSet::new();
    let swept = database.clone();
    tasks.spawn(keeper::supervise("sweep", move || sweep::run(swept.clone())));
    tasks.spawn(watch::run(database.clone(), watch.clone()));
    Ok(Arc::new(SqlStore { config, database, watch, spilled: Arc::default(), _tasks: tasks }))
}

/// An open lock table.
pub(crate) struct SqlStore {
    config: BackendConfig,
    database: Arc<Database>,
    watch: Arc<Watch>,
    spilled: Arc<Spilled>,
    /// The sweeper and the poller, which end when this is dropped.
    _tasks: JoinSet<()>,
}

/// What the transaction strategies build on.
#[allow(dead_code, reason = "SQLite has no transaction strategies")]
impl SqlStore {
    pub(crate) fn kind(&self) -> Kind {
        self.tables().kind()
    }

    pub(crate) fn tables(&self) -> &Tables {
        &self.database.tables
    }

    pub(crate) fn config(&self) -> &BackendConfig {
        &self.config
    }

    /// How `key` is stored.
    pub(crate) fn name(&self, key: &Key) -> Vec<u8> {
        self.database.name(key)
    }
}

#[async_trait]
impl Store for SqlStore {
    fn profile(&self) -> Profile {
        self.database.dialect.profile()
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(SqlLink::new(self.database.clone(), self.watch.clone(), self.spilled.clone()))
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        admin::inspect(&self.database, key).await
    }

    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        admin::scan(&self.database, prefix, cursor, limit).await
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        admin::revoke(&self.database, key, ticket).await
    }

    async fn health(&self) -> Result<(), StoreError> {
        setup::prepare(&self.database, false).await
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        admin::diagnose(&self.database).await
    }
}
