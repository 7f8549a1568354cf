//! Transactions on PostgreSQL. All is plain text and local settings, so a transaction pooler serves.

use sqlx::{
    PgConnection,
    postgres::{PgDatabaseError, PgSeverity},
};

use super::{
    TransactionConnection,
    pool::{Sealed, Session},
    scripts::{Rejection, Scripts},
};

pub(super) const SCRIPTS: Scripts<&str> = Scripts {
    database: PgConnection::DATABASE,
    tickets: include_str!("../tickets.sql"),
    pin: include_str!("pin.sql"),
    pin_columns: "",
    probe: concat!(
        include_str!("../../backends/sql/postgres/rights.sql"),
        include_str!("../probe.sql")
    ),
    begin_row: include_str!("begin_row.sql"),
    begin_optimistic: include_str!("begin_optimistic.sql"),
    clock: include_str!("clock.sql"),
    intact: include_str!("intact.sql"),
    commit_row: include_str!("commit_row.sql"),
    commit_optimistic: include_str!("commit_optimistic.sql"),
    rollback: include_str!("rollback.sql"),
    reopen: "BEGIN;",
    spare: "SAVEPOINT _sqlx_savepoint_1",
    overdue: include_str!("overdue.sql"),
    kill: include_str!("kill.sql"),
};

impl TransactionConnection for PgConnection {
    const DATABASE: &'static str = "PostgreSQL";
}

impl Sealed for PgConnection {
    fn of(session: &mut Session) -> Option<&mut Self> {
        match session {
            Session::Postgres(connection) => Some(connection),
            #[cfg(feature = "mysql")]
            Session::MySql(_) => None,
        }
    }
}

/// `None` for an error that may have come after a commit took effect.
pub(super) fn rejection(error: &PgDatabaseError) -> Option<Rejection> {
    match error.code() {
        "DL001" => Some(Rejection::Overtaken),
        "DL002" => Some(Rejection::Ended),
        "25P02" => Some(Rejection::Failed),
        "40001" | "40P01" => Some(Rejection::Contention),
        // The session was ended while it sat idle, so before this statement.
        "25P03" => Some(Rejection::Other),
        // A pooler reports a server that it has lost in class 08.
        code if code.starts_with("08") || code == "40003" => None,
        // A statement can be cancelled after the commit too.
        "57014" => None,
        _ => (error.severity() == PgSeverity::Error).then_some(Rejection::Other),
    }
}
