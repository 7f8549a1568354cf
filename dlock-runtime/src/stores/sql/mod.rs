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
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod options;
mod poller;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod reply;
mod setup;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
mod sweep;
mod template;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) mod transaction;

use std::sync::Arc;

use tokio::task::JoinSet;

use self::{
    database::Database,
    link::{Spilled, SqlLink},
    poller::Poller,
};
pub(crate) use self::{
    dialect::Dialect,
    template::{Sql, Tables, no_holes},
};
use crate::store::{
    Finding, Key, Link, Profile, Record, Scan, Setup, Store, StoreError, Ticket, async_trait,
    supervise,
};

/// Opens the database, and checks or creates the tables.
pub(super) async fn connect(
    dialect: &'static Dialect,
    setup: Setup,
) -> Result<Arc<dyn Store>, StoreError> {
    let database = Arc::new(Database::new(dialect, &setup)?);
    let prepared = setup::prepare(&database, setup.create_tables.unwrap_or(true)).await;
    prepared.map_err(|error| setup::locate(&setup.endpoint, error))?;

    let (poller, swept) = (Arc::new(Poller::new(setup.events)), database.clone());
    let mut tasks = JoinSet::new();
    tasks.spawn(supervise("sweep", move || sweep::run(swept.clone())));
    tasks.spawn(poller::run(database.clone(), poller.clone()));
    Ok(Arc::new(SqlStore { database, poller, spilled: Arc::default(), _tasks: tasks }))
}

/// An open lock table.
struct SqlStore {
    database: Arc<Database>,
    poller: Arc<Poller>,
    spilled: Arc<Spilled>,
    /// The sweeper and the poller, which end when this is dropped.
    _tasks: JoinSet<()>,
}

#[async_trait]
impl Store for SqlStore {
    fn profile(&self) -> Profile {
        self.database.server.profile()
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(SqlLink::new(self.database.clone(), self.poller.clone(), self.spilled.clone()))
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
