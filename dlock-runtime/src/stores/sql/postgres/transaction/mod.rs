//! Transactions on PostgreSQL. All is plain text and local settings, so a transaction pooler serves.

use sqlx::postgres::{PgConnectOptions, PgDatabaseError, PgSeverity};

use crate::stores::sql::transaction::{Pool, Rejection, Scripts, pool::lazy};

pub(super) static SCRIPTS: Scripts = Scripts {
    new_pool: |size| Pool::Postgres(lazy(PgConnectOptions::new(), size)),
    given_pool: |pool| pool.downcast_ref().cloned().map(Pool::Postgres),
    tickets: include_str!("../../transaction/tickets.sql"),
    pin: include_str!("pin.sql"),
    pin_columns: "",
    probe: concat!(include_str!("../rights.sql"), include_str!("../../transaction/probe.sql")),
    begin_row: include_str!("begin_row.sql"),
    begin_optimistic: include_str!("begin_optimistic.sql"),
    clock: include_str!("clock.sql"),
    intact: include_str!("intact.sql"),
    commit_row: include_str!("commit_row.sql"),
    commit_optimistic: include_str!("commit_optimistic.sql"),
    rollback: include_str!("rollback.sql"),
    overdue: include_str!("overdue.sql"),
    kill: include_str!("kill.sql"),
    rejection: |error| match error.code()?.as_ref() {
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
        _ => (error.try_downcast_ref::<PgDatabaseError>()?.severity() == PgSeverity::Error)
            .then_some(Rejection::Other),
    },
};
