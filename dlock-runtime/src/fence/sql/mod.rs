//! Fences in a table of the caller's own database.

mod connection;

pub use self::connection::FenceConnection;
use super::FORMAT;
use crate::{
    Lease, LockError,
    backends::sql::{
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
        Ok(self.tables::<C>("", "")?.fill(C::DIALECT.schema))
    }

    /// Creates the table unless it exists. Safe when many processes do so at once.
    ///
    /// # Errors
    ///
    /// `Config` inside a transaction, or without the right to; `Unavailable` if the database fails.
    pub async fn create<C: FenceConnection>(&self, connection: &mut C) -> Result<(), LockError> {
        if connection.in_transaction().await {
            let reason = "creating a table may commit a transaction; create the fences outside it";
            return Err(LockError::config("", "", reason));
        }
        let created = connection.fences(self.schema::<C>()?).await;
        created.map(drop).map_err(|error| match fault::cause(&error) {
            Cause::Rights => {
                let fix = "have a user who may create tables run `Fences::schema`";
                LockError::config("", "", format!("{error}; {fix}"))
            }
            _ => LockError::from_store("", "", &fault::explain(&error)),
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
        let (key, backend) = (lease.key(), lease.backend());
        if !transaction.in_transaction().await {
            let reason = "a fence guards only its own transaction; call sqlx's `begin` first";
            return Err(LockError::config(key, backend, reason));
        }
        let (tables, namespace) =
            (self.tables::<C>(key, backend)?, lease.0.backend.registry.namespace());
        let raise = tables.compact(C::DIALECT.raise);
        for (chunk, parts) in lease.0.parts.chunks(CHUNK).enumerate() {
            let (mut names, mut values) = (Vec::new(), Vec::new());
            for part in parts {
                let name = tables.bytes(format!("{namespace}/{}", part.key.as_str()).as_bytes());
                values.push(format!("({name},{FORMAT},{})", part.token()));
                names.push(name);
            }
            let sql = raise.replace("{values}", &values.join(","));
            let fences = match transaction.fences(sql.replace("{names}", &names.join(","))).await {
                Ok(fences) if fences.len() == parts.len() => fences,
                other => {
                    return Err(explain(lease, &other.err().unwrap_or(sqlx::Error::RowNotFound)));
                }
            };
            for ((format, token), part) in fences.into_iter().zip(chunk * CHUNK..) {
                lease.judge_fence(part, format, token.try_into().unwrap_or_default())?;
            }
        }
        Ok(())
    }

    fn tables<C: FenceConnection>(&self, key: &str, backend: &str) -> Result<Tables, LockError> {
        let tables = Tables::new(C::DIALECT.kind, self.table.as_deref());
        tables.map_err(|error| LockError::from_store(key, backend, &error))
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

fn explain(lease: &Lease, error: &sqlx::Error) -> LockError {
    let (key, backend) = (lease.key().to_owned(), lease.backend().to_owned());
    let fix = match fault::cause(error) {
        Cause::Missing => "create the table at start-up with `Fences::create`",
        Cause::Rights => "grant SELECT, INSERT and UPDATE on the table of fences",
        _ => {
            let reason = format!("its fence could not be checked: {error}");
            return LockError::CommitRefused { key, backend, reason };
        }
    };
    LockError::Config { key, backend, reason: format!("{error}; {fix}"), after_body: true }
}
