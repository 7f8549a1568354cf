//! sqlx's pools and connections, whichever database they are for.

use std::{any::Any, io, time::Duration};

use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Database, Executor, Row, SqlSafeStr,
    pool::{PoolConnection, PoolOptions},
};
use sqlx_core::transaction::TransactionManager;

use crate::{
    BackendConfig,
    backends::sql::{self, Kind},
    keeper,
    store::StoreError,
};

/// How long one of dlock's own statements usually gets.
pub(super) const STEP: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) enum Pool {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgPool),
    #[cfg(feature = "mysql")]
    MySql(sqlx::MySqlPool),
}

/// A connection from a [`Pool`].
pub enum Session {
    #[cfg(feature = "postgres")]
    Postgres(PoolConnection<sqlx::Postgres>),
    #[cfg(feature = "mysql")]
    MySql(PoolConnection<sqlx::MySql>),
}

/// Keeps [`TransactionConnection`](super::TransactionConnection) to sqlx's types.
pub trait Sealed {
    fn of(session: &mut Session) -> Option<&mut Self>;
}

/// Evaluates `$work` for the variant at hand, and with `into` wraps it in the same variant.
macro_rules! each {
    ($value:expr, $it:ident => $work:expr $(, into $target:ident)?) => {
        match $value {
            #[cfg(feature = "postgres")]
            Self::Postgres($it) => $($target::Postgres)?($work),
            #[cfg(feature = "mysql")]
            Self::MySql($it) => $($target::MySql)?($work),
        }
    };
}

impl Pool {
    /// The application's pool, if it is one for `kind`.
    pub(super) fn given(kind: Kind, pool: &(dyn Any + Send + Sync)) -> Option<Self> {
        match kind {
            #[cfg(feature = "postgres")]
            Kind::Postgres => pool.downcast_ref().cloned().map(Self::Postgres),
            #[cfg(feature = "mysql")]
            Kind::MySql => pool.downcast_ref().cloned().map(Self::MySql),
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => None,
        }
    }

    /// A pool of dlock's own, on this runtime. It connects on first use.
    pub(super) async fn open(
        kind: Kind,
        config: &BackendConfig,
        size: u32,
    ) -> Result<Self, StoreError> {
        match kind {
            #[cfg(feature = "postgres")]
            Kind::Postgres => Ok(Self::Postgres(lazy(sql::postgres::options(config).await?, size))),
            #[cfg(feature = "mysql")]
            Kind::MySql => Ok(Self::MySql(lazy(sql::mysql::options(config).await?, size))),
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => Err(StoreError::config("SQLite has no transaction strategies")),
        }
    }

    /// A pool of one, on this runtime, that logs in as this one does.
    pub(super) fn twin(&self) -> Self {
        each!(self, it => lazy((*it.connect_options()).clone().disable_statement_logging(), 1), into Pool)
    }

    /// Fetches credentials and TLS files afresh, if the next caller will open a connection.
    pub(super) async fn refresh(&self, config: &BackendConfig) -> Result<(), StoreError> {
        if each!(self, it => it.num_idle() > 0 || it.size() == it.options().get_max_connections()) {
            return Ok(());
        }
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(it) => it.set_connect_options(sql::postgres::options(config).await?),
            #[cfg(feature = "mysql")]
            Self::MySql(it) => it.set_connect_options(sql::mysql::options(config).await?),
        }
        Ok(())
    }

    /// A connection, within `limit` and the pool's own.
    pub(super) async fn acquire(&self, limit: Duration) -> sqlx::Result<Session> {
        let acquire = async { Ok(each!(self, it => it.acquire().await?, into Session)) };
        tokio::time::timeout(limit, acquire).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))
    }
}

/// No ping before use: a transaction that fails to begin is tried again anyway.
fn lazy<DB: Database>(
    options: <DB::Connection as Connection>::Options,
    size: u32,
) -> sqlx::Pool<DB> {
    PoolOptions::new().max_connections(size).test_before_acquire(false).connect_lazy_with(options)
}

impl Session {
    /// Runs a script whose every value is an integer, and gives them row by row.
    pub(super) async fn run(&mut self, sql: String) -> sqlx::Result<Vec<i64>> {
        self.run_within(STEP, sql).await
    }

    pub(super) async fn run_within(
        &mut self,
        limit: Duration,
        sql: String,
    ) -> sqlx::Result<Vec<i64>> {
        let (script, mut numbers) = (sqlx::raw_sql(AssertSqlSafe(sql)), Vec::new());
        let read = async {
            each!(self, it => {
                let mut rows = (&mut **it).fetch(script);
                while let Some(row) = rows.try_next().await? {
                    for column in 0..row.len() {
                        numbers.push(row.try_get_unchecked(column)?);
                    }
                }
            });
            Ok(())
        };
        within(limit, read).await?;
        Ok(numbers)
    }

    /// Runs a script that begins a transaction. sqlx then makes savepoints of the body's own.
    pub(super) async fn begin(&mut self, limit: Duration, sql: String) -> sqlx::Result<()> {
        let sql = Some(AssertSqlSafe(sql).into_sql_str());
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(it) => {
                within(limit, sqlx::postgres::PgTransactionManager::begin(it, sql)).await?;
                within(limit, sqlx::postgres::PgTransactionManager::begin(it, None)).await
            }
            #[cfg(feature = "mysql")]
            Self::MySql(it) => {
                within(limit, sqlx::mysql::MySqlTransactionManager::begin(it, sql)).await
            }
        }
    }

    /// How many levels of transaction sqlx counts, and how many [`begin`](Self::begin) left.
    ///
    /// When a body's own `begin` fails or is dropped, sqlx rolls back one level too many. Were that
    /// the transaction, PostgreSQL would commit the body's later statements one by one. So there it
    /// is a spare savepoint.
    pub(super) fn depth(&self) -> (usize, usize) {
        fn depth<DB: Database>(connection: &PoolConnection<DB>) -> usize {
            DB::TransactionManager::get_transaction_depth(connection)
        }
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(it) => (depth(it), 2),
            #[cfg(feature = "mysql")]
            Self::MySql(it) => (depth(it), 1),
        }
    }

    /// Tells sqlx that the transaction is over. Its `ROLLBACK` goes out with the pool's ping, so the
    /// caller does not wait for it.
    pub(super) fn end(&mut self) {
        fn end<DB: Database>(connection: &mut PoolConnection<DB>) {
            DB::TransactionManager::start_rollback(connection);
        }
        for _ in 0..self.depth().0 {
            each!(self, it => end(it));
        }
    }

    /// Closes the socket, so that the pool never sees this connection again.
    pub(super) fn close(self) {
        each!(self, it => drop(it.detach()));
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let silence = |_| Err(io::Error::new(io::ErrorKind::TimedOut, keeper::silence(limit)).into());
    tokio::time::timeout(limit, work).await.unwrap_or_else(silence)
}
