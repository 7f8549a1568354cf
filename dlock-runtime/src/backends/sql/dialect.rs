//! What differs between databases.

use std::convert::Infallible;

use super::{batch::Batch, database::Database, fault::Fault, watch::Watch};
use crate::{
    BackendConfig,
    store::{Profile, StoreError, async_trait},
};

/// Which database a URL names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    #[cfg(feature = "postgres")]
    Postgres,
    #[cfg(feature = "mysql")]
    MySql,
    #[cfg(feature = "sqlite")]
    Sqlite,
}

impl Kind {
    pub(super) fn of(config: &BackendConfig) -> Result<Self, StoreError> {
        match config.scheme() {
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Ok(Self::Postgres),
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => Ok(Self::MySql),
            #[cfg(feature = "sqlite")]
            "sqlite" => Ok(Self::Sqlite),
            _ => Err(StoreError::config(
                "only postgres://, mysql:// and sqlite:// backends have tables, and each needs \
                 the feature of its name in dlock-runtime",
            )),
        }
    }

    pub(super) fn scripts(self) -> &'static Scripts {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres => &super::postgres::SCRIPTS,
            #[cfg(feature = "mysql")]
            Self::MySql => &super::mysql::SCRIPTS,
            #[cfg(feature = "sqlite")]
            Self::Sqlite => &super::sqlite::SCRIPTS,
        }
    }
}

/// A dialect's text, for [`Tables::fill`](super::Tables::fill).
pub(super) struct Scripts {
    pub(super) schema: &'static str,
    /// Fails unless the user has every right that is needed.
    pub(super) rights: &'static str,
    pub(super) sweep: &'static str,
    pub(super) diagnose: &'static str,
    /// The database's clock, in microseconds since 1970.
    pub(super) now: &'static str,
    /// What stands either side of a quoted identifier.
    pub(super) quote: char,
    /// What stands before and after hex digits to make a binary literal.
    pub(super) from_hex: [&'static str; 2],
    /// What stands before and after a binary column to make hex digits.
    pub(super) to_hex: [&'static str; 2],
}

/// One message to the database. [`reply`](super::reply) reads the answers.
#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    /// Applies each step that its key's slot can serve, one step per key, and lists those. A slot
    /// serves an append if the key is free, and any step of the claim that is in it.
    Slots(&'a Batch<'a>),
    /// Applies every step, commits, and goes on as `Read`.
    Queues(&'a Batch<'a>),
    /// Lists the clock, the steps' spilled claims, and the start of their keys' queues.
    Read(&'a Batch<'a>),
    /// Runs statements whose rows, if any, are one line of text each.
    Text(&'a str),
}

#[async_trait]
pub(super) trait Dialect: Send + Sync {
    fn profile(&self) -> Profile;

    async fn open(&self) -> Result<Box<dyn Session>, Fault>;

    /// Passes the database's wake-ups to `watch`, where it has any.
    async fn listen(&self, _database: &Database, _watch: &Watch) -> Infallible {
        std::future::pending().await
    }
}

/// One connection.
#[async_trait]
pub(super) trait Session: Send {
    /// The reply's rows, a line each.
    async fn call(&mut self, call: Call<'_>) -> Result<String, sqlx::Error>;
}

/// Joins rows of one text column into lines.
pub(super) fn lines<R>(rows: &[R]) -> Result<String, sqlx::Error>
where
    R: sqlx::Row,
    usize: sqlx::ColumnIndex<R>,
    for<'r> Option<&'r str>: sqlx::Decode<'r, R::Database>,
{
    let mut text = String::new();
    for row in rows {
        if let Some(line) = row.try_get_unchecked::<Option<&str>, _>(0)?.filter(|l| !l.is_empty()) {
            text.extend([line, "\n"]);
        }
    }
    Ok(text)
}
