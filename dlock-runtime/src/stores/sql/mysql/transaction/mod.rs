//! Transactions on MySQL and MariaDB. Settings belong to the session, so each ending restores them.

use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};

use crate::stores::sql::transaction::{Pool, Rejection, Scripts, pool::lazy};

pub(super) static SCRIPTS: Scripts = Scripts {
    new_pool: |size| Pool::MySql(lazy(MySqlConnectOptions::new(), size)),
    given_pool: |pool| pool.downcast_ref().cloned().map(Pool::MySql),
    tickets: concat!(include_str!("../../transaction/tickets.sql"), include_str!("settle.sql")),
    pin: concat!(include_str!("pin.sql"), include_str!("settle.sql")),
    pin_columns: ",@dlock_now,0,@dlock_pin",
    probe: concat!(include_str!("../../transaction/probe.sql"), include_str!("settle.sql")),
    begin_row: include_str!("begin_row.sql"),
    begin_optimistic: include_str!("begin_optimistic.sql"),
    clock: include_str!("clock.sql"),
    intact: include_str!("intact.sql"),
    commit_row: concat!(
        include_str!("prepare.sql"),
        include_str!("commit_row.sql"),
        include_str!("commit.sql"),
        include_str!("restore.sql"),
        include_str!("verdict.sql")
    ),
    commit_optimistic: concat!(
        include_str!("prepare.sql"),
        include_str!("commit_optimistic.sql"),
        include_str!("commit.sql"),
        include_str!("restore.sql"),
        include_str!("verdict.sql")
    ),
    rollback: concat!(include_str!("rollback.sql"), include_str!("restore.sql")),
    overdue: include_str!("overdue.sql"),
    kill: include_str!("kill.sql"),
    rejection: |error| match error.try_downcast_ref::<MySqlDatabaseError>()?.number() {
        1690 => Some(Rejection::Overtaken),
        1305 => Some(Rejection::Ended),
        1020 | 1213 => Some(Rejection::Contention),
        // No rights or no table, a lock time-out, read-only, or ended while idle.
        1142 | 1146 | 1205 | 1290 | 1792 | 1836 | 4031 => Some(Rejection::Other),
        _ => None,
    },
};
