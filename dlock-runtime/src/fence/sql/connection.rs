//! The caller's sqlx connection, whichever database it is to.

use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, Connection, Database, Executor, Row, Transaction, pool::PoolConnection};

use crate::stores::sql::{self, Dialect};

/// A sqlx connection, pooled connection or transaction, to PostgreSQL, MySQL or SQLite.
#[diagnostic::on_unimplemented(
    label = "give a sqlx transaction, as in `&mut tx`",
    note = "each database needs its feature of dlock-runtime, and sqlx 0.9"
)]
pub trait FenceConnection: Sealed + Send {}

impl<C: Sealed + Send> FenceConnection for C {}

pub trait Sealed {
    const DIALECT: &'static Dialect;

    fn in_transaction(&mut self) -> BoxFuture<'_, bool>;

    /// Runs a script whose rows are each a format and a token.
    fn fences(&mut self, sql: String) -> BoxFuture<'_, sqlx::Result<Vec<(i64, i64)>>>;
}

macro_rules! dialect {
    ($connection:ty, $module:ident) => {
        impl Sealed for $connection {
            const DIALECT: &'static Dialect = &sql::$module::DIALECT;

            fn in_transaction(&mut self) -> BoxFuture<'_, bool> {
                Box::pin(async {
                    // On SQLite a dropped transaction counts until a thread has rolled it back.
                    // If that thread has failed, so will the next statement.
                    if <Self as Connection>::Database::NAME == "SQLite" {
                        _ = self.ping().await;
                    }
                    self.is_in_transaction()
                })
            }

            fn fences(&mut self, sql: String) -> BoxFuture<'_, sqlx::Result<Vec<(i64, i64)>>> {
                let rows = self.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql)));
                Box::pin(async {
                    rows.await?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
                })
            }
        }
    };
}

#[cfg(feature = "postgres")]
dialect!(sqlx::PgConnection, postgres);
#[cfg(feature = "mysql")]
dialect!(sqlx::MySqlConnection, mysql);
#[cfg(feature = "sqlite")]
dialect!(sqlx::SqliteConnection, sqlite);

macro_rules! wrapper {
    ($wrapper:ty) => {
        impl<DB: Database<Connection: Sealed>> Sealed for $wrapper {
            const DIALECT: &'static Dialect = <DB::Connection>::DIALECT;

            fn in_transaction(&mut self) -> BoxFuture<'_, bool> {
                (**self).in_transaction()
            }

            fn fences(&mut self, sql: String) -> BoxFuture<'_, sqlx::Result<Vec<(i64, i64)>>> {
                (**self).fences(sql)
            }
        }
    };
}

wrapper!(Transaction<'_, DB>);
wrapper!(PoolConnection<DB>);
