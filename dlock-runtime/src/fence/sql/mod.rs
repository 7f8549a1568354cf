//! Fences in a table of the caller's own database.

mod connection;

pub use self::connection::FenceConnection;
use super::FORMAT;
use crate::{
    error::{LockError, NOTHING, Subject, error},
    lease::Lease,
    stores::sql::{
        Tables,
        fault::{self, Cause},
    },
};

/// The most fences in one statement. Given a longer list, MariaDB may scan and lock other rows.
const CHUNK: usize = 500;

/// The table that [`Lease::fence`] writes to, `dlock_fences`, or one of another name.
///
/// It belongs in the database that is written to, which need not be a backend. Create it at
/// start-up or in a migration: in MySQL, creating it on first use would commit the transaction.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "sqlite")]
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use dlock_runtime::{Fences, Lock, configure};
/// use sqlx::{Connection, SqliteConnection};
///
/// let registry = configure().backend("main", "memory://").connect().await?;
/// let mut database = SqliteConnection::connect("sqlite::memory:").await?;
/// Fences::new().create(&mut database).await?;
///
/// let guard = Lock::new("order:7").registry(&registry).acquire().await?;
/// let mut tx = database.begin().await?;
/// guard.lease().fence(&mut tx).await?;
/// // Read and write through `tx`.
/// tx.commit().await?;
/// # Ok(()) }
/// # #[cfg(not(feature = "sqlite"))] fn main() {}
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fences {
    table: Option<String>,
}

impl Fences {
    /// The table `dlock_fences`.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// The table `<prefix>_fences`. As for [`BackendConfig::table`](crate::BackendConfig::table),
    /// `prefix` may start with a schema and a dot.
    #[must_use]
    pub fn named(prefix: impl Into<String>) -> Self {
        Self { table: Some(prefix.into()) }
    }

    /// The SQL that creates the table in the database of `C`, for a migration.
    ///
    /// # Errors
    ///
    /// `Config` if the table's name is not valid.
    pub fn schema<C: FenceConnection>(&self) -> Result<String, LockError> {
        Ok(self.tables::<C>(NOTHING)?.schema(C::DIALECT.fence_schema))
    }

    /// Creates the table unless it exists. Safe when many processes do so at once.
    ///
    /// # Errors
    ///
    /// `Config` inside a transaction, or without the right to; `Unavailable` if the database fails.
    pub async fn create<C: FenceConnection>(&self, connection: &mut C) -> Result<(), LockError> {
        if connection.in_transaction().await {
            let reason = "creating a table may commit a transaction; create the fences outside it";
            return Err(NOTHING.config(reason));
        }
        let created = connection.fences(self.schema::<C>()?).await;
        created.map(drop).map_err(|error| match fault::cause(&error) {
            Cause::Rights => {
                let fix = "have a user who may create tables run `Fences::schema`";
                NOTHING.config(format!("{error}; {fix}"))
            }
            _ => NOTHING.store_failed(error.into()),
        })
    }

    /// [`Lease::fence`], in this table.
    ///
    /// # Errors
    ///
    /// As for [`Lease::fence`].
    pub async fn check<C: FenceConnection>(
        &self,
        lease: &Lease,
        transaction: &mut C,
    ) -> Result<(), LockError> {
        lease.check_fenceable()?;
        let subject = lease.0.subject(0);
        if !transaction.in_transaction().await {
            let reason = "a fence guards only its own transaction; call sqlx's `begin` first";
            return Err(subject.config(reason));
        }
        let (tables, namespace) =
            (self.tables::<C>(subject)?, lease.0.backend.registry.namespace());
        for (chunk, parts) in lease.0.parts.chunks(CHUNK).enumerate() {
            let raise = tables.fill(C::DIALECT.fence_raise, |sql, hole| {
                sql.list(parts, |sql, part| {
                    let name = format!("{namespace}/{}", part.key);
                    if hole == "names" {
                        return sql.bytes(name);
                    }
                    sql.text("(").bytes(name).text(",").number(FORMAT);
                    sql.text(",").number(part.token()).text(")")
                })
            });
            let fences =
                transaction.fences(raise).await.map_err(|error| explain(subject, error))?;
            if fences.len() != parts.len() {
                return Err(explain(subject, sqlx::Error::RowNotFound));
            }
            for ((format, token), part) in fences.into_iter().zip(chunk * CHUNK..) {
                lease.judge_fence(part, format, token.try_into().unwrap_or_default())?;
            }
        }
        Ok(())
    }

    fn tables<C: FenceConnection>(&self, subject: Subject<'_>) -> Result<Tables, LockError> {
        Tables::new(C::DIALECT, self.table.as_deref()).map_err(|error| subject.store_failed(error))
    }
}

impl Lease {
    /// Fails if a newer token has written under one of this lease's keys. Otherwise no older one
    /// can from now on, and a newer one waits for `transaction` to end. The lock may be on any
    /// backend.
    ///
    /// Call it before the transaction reads anything, and roll back if it fails. It needs the
    /// table of [`Fences`].
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] with [`Loss::Fenced`](crate::Loss::Fenced) if a newer token has written;
    /// `Config` if the lease is not exclusive, or there is no transaction or no table;
    /// `CommitRefused` if the database fails.
    pub async fn fence(&self, transaction: &mut impl FenceConnection) -> Result<(), LockError> {
        Fences::new().check(self, transaction).await
    }
}

fn explain(subject: Subject<'_>, cause: sqlx::Error) -> LockError {
    let config = |fix| subject.config(format!("{cause}; {fix}")).following_a_body();
    let error = match fault::cause(&cause) {
        Cause::Missing => config("create the table at start-up with `Fences::create`"),
        Cause::Rights => config("grant SELECT, INSERT and UPDATE on the table of fences"),
        _ => {
            error!(subject, CommitRefused, reason: format!("its fence could not be checked: {cause}"))
        }
    };
    error.caused_by(cause.into())
}
