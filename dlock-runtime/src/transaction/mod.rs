//! The `row` and `optimistic` strategies: a body's writes and its lock stand or fall together.
//!
//! Both commit in one message that locks the keys' rows in the lock table, checks the lock, and
//! commits. Every grant needs those rows too, so none falls between the check and the commit, and
//! a client that stops holds none of them.
//!
//! - Under `row` the call has ordinary claims, and the check is that their lease has not run out
//!   by the database's clock. The transaction also locks a second row per key for its whole life,
//!   so the transactions of one key never overlap, whatever becomes of their claims. The commit
//!   also removes the claims, if nobody else has asked for their keys.
//! - Under `optimistic` the call has none. The check is that each key's last ticket is the one that
//!   it had, with no claim, before the transaction began. The commit raises it, as any claim does.

mod attempt;
mod open;
mod start;

pub use self::attempt::{Attempt, Ran, Transaction};
use crate::{error::LockError, lease::Lease, lock::Lock, stores::sql::transaction::Pooled};

/// What the body of a `row` or `optimistic` lock gets: sqlx's `PgConnection` or `MySqlConnection`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't carry the transaction of a lock",
    label = "use `&mut sqlx::PgConnection` or `&mut sqlx::MySqlConnection`",
    note = "they need the `postgres` or `mysql` feature of dlock-runtime, and sqlx 0.9"
)]
pub trait TransactionConnection: Send + 'static {
    /// The kind of database, as errors name it.
    const DATABASE: &'static str;

    /// Only dlock can name the argument's type, so only it implements this.
    #[doc(hidden)]
    fn of(pooled: &mut Pooled) -> Option<&mut Self>;
}

macro_rules! connection {
    ($connection:ty, $variant:ident, $database:literal) => {
        impl TransactionConnection for $connection {
            const DATABASE: &'static str = $database;

            #[allow(irrefutable_let_patterns, reason = "one feature may be on alone")]
            fn of(pooled: &mut Pooled) -> Option<&mut Self> {
                if let Pooled::$variant(connection) = pooled { Some(connection) } else { None }
            }
        }
    };
}

#[cfg(feature = "postgres")]
connection!(sqlx::PgConnection, Postgres, "PostgreSQL");
#[cfg(feature = "mysql")]
connection!(sqlx::MySqlConnection, MySql, "MySQL");

impl Lock {
    /// Takes the lock and runs `body` in a transaction, which commits on `Ok` if the lock is still
    /// held, and otherwise rolls back. For PostgreSQL and MySQL backends.
    ///
    /// # Errors
    ///
    /// The body's, or a [`LockError`] converted into it. Only after `CommitUnknown` may anything
    /// have been committed.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transaction's connection is closed, and the pool opens
    /// another. A commit that was already sent may still take effect, before the lock is freed.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[cfg(feature = "postgres")]
    /// # async fn debit(id: i64) -> Result<(), Box<dyn std::error::Error>> {
    /// use dlock_runtime::Lock;
    /// use sqlx::PgConnection;
    ///
    /// Lock::new(format!("account:{id}"))
    ///     .row(async |tx: &mut PgConnection, _lease| {
    ///         let debit = sqlx::query("UPDATE accounts SET cents = cents - 5 WHERE id = $1");
    ///         debit.bind(id).execute(tx).await?;
    ///         Ok(())
    ///     })
    ///     .await
    /// # }
    /// ```
    pub async fn row<C: TransactionConnection, T, E: From<LockError>>(
        self,
        body: impl AsyncFnOnce(&mut C, Lease) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut transaction = Transaction::row(self);
        let ran = attempt(&mut transaction, body).await?;
        transaction.commit(ran, Result::is_ok).await?
    }

    /// Runs `body` in a transaction without waiting for other optimistic bodies. Of those that
    /// overlap, one commits. The others roll back and run a fresh clone of `body`, up to `retries`
    /// times, so it should change nothing outside its transaction.
    ///
    /// An attempt takes the lock, as under [`row`](Self::row), if it is the last retry, if it finds
    /// the lock taken, or if the one before it outlasted `ttl`. An attempt that makes a nested call
    /// on one of its keys is stopped there and runs again under the lock, which uses up no retry.
    ///
    /// # Errors
    ///
    /// As for [`row`](Self::row), or `Conflict` when the retries are used up.
    pub async fn optimistic<C: TransactionConnection, T, E: From<LockError>>(
        self,
        retries: u32,
        body: impl AsyncFnOnce(&mut C, Lease) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let mut transaction = Transaction::optimistic(self, retries);
        loop {
            let ran = attempt(&mut transaction, body.clone()).await?;
            if let Some(result) = transaction.commit_or_retry(ran, Result::is_ok).await {
                return result?;
            }
        }
    }
}

async fn attempt<C: TransactionConnection, R>(
    transaction: &mut Transaction,
    body: impl AsyncFnOnce(&mut C, Lease) -> R,
) -> Result<Ran<R>, LockError> {
    let (connection, attempt) = transaction.begin().await?;
    let lease = attempt.lease();
    Ok(attempt.run(async move { body(connection, lease).await }).await)
}
