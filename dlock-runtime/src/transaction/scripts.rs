//! The statements of a transaction, and what their errors mean.

use std::fmt::{Display, Write};

use crate::{backends::sql::Tables, driver::PASS_BITS};

/// One dialect's statements. The `.sql` file of each says what it takes and gives.
pub(super) struct Scripts<T> {
    pub(super) database: &'static str,
    pub(super) tickets: T,
    pub(super) pin: T,
    /// What follows the name in each row that `pin` takes.
    pub(super) pin_columns: &'static str,
    pub(super) probe: T,
    pub(super) begin_row: T,
    pub(super) begin_optimistic: T,
    pub(super) clock: T,
    pub(super) intact: T,
    pub(super) commit_row: T,
    pub(super) commit_optimistic: T,
    pub(super) rollback: T,
    /// Follows the end of a transaction on the application's pool, as something for sqlx to end.
    pub(super) reopen: &'static str,
    /// Makes the level that sqlx counts above the transaction: see `Session::depth`.
    pub(super) spare: &'static str,
    pub(super) overdue: T,
    pub(super) kill: T,
}

impl Scripts<&str> {
    /// `own_pool` says whose connections they are for: see `Open::ended`.
    pub(super) fn on(&self, tables: &Tables, own_pool: bool) -> Scripts<Script> {
        let script = |text| Script::new(tables, text);
        let ending = |text| match own_pool {
            true => script(text),
            false => Script::new(tables, &[text, self.reopen, self.spare].concat()),
        };
        Scripts {
            database: self.database,
            tickets: script(self.tickets),
            pin: script(self.pin),
            pin_columns: self.pin_columns,
            probe: script(self.probe),
            begin_row: script(self.begin_row),
            begin_optimistic: script(self.begin_optimistic),
            clock: script(self.clock),
            intact: script(self.intact),
            commit_row: ending(self.commit_row),
            commit_optimistic: ending(self.commit_optimistic),
            rollback: ending(self.rollback),
            reopen: self.reopen,
            spare: self.spare,
            overdue: script(self.overdue),
            kill: script(self.kill),
        }
    }
}

/// Statements on one backend's tables.
pub(super) struct Script(String);

impl Script {
    pub(super) fn new(tables: &Tables, text: &str) -> Self {
        Self(tables.compact(text).replace("{pass bits}", &PASS_BITS.to_string()))
    }

    /// Fills in placeholders. Values are made of numbers and hex literals, never of users' text.
    pub(super) fn with(&self, values: &[(&str, &dyn Display)]) -> String {
        let fill = |sql: String, (name, value): &(&str, &dyn Display)| {
            sql.replace(name, &value.to_string())
        };
        let used = values.iter().filter(|(name, _)| self.0.contains(name));
        used.fold(self.0.clone(), fill)
    }

    /// As [`with`](Self::with), for a script that takes one number per key. A dialect takes them
    /// as two lists, `{names}` and `{numbers}`, or as `{values}`, whose rows end with `last`.
    pub(super) fn with_keys(
        &self,
        names: &[String],
        number: impl Fn(usize) -> u64,
        last: impl Display,
        others: &[(&str, &dyn Display)],
    ) -> String {
        let numbers: Vec<_> = (0..names.len()).map(|at| number(at).to_string()).collect();
        let keys: [(_, &dyn Display); 4] = [
            ("{count}", &names.len()),
            ("{names}", &names.join(",")),
            ("{numbers}", &numbers.join(",")),
            ("{values}", &values(names, |at| format!(",{},{last}", numbers[at]))),
        ];
        self.with(&[others, &keys].concat())
    }
}

/// The rows of a `VALUES` list: each name, then its `columns`, which start with a comma.
pub(super) fn values<C: Display>(names: &[String], columns: impl Fn(usize) -> C) -> String {
    let mut list = String::new();
    for (index, name) in names.iter().enumerate() {
        _ = write!(list, "({name}{}),", columns(index));
    }
    list.pop();
    list
}

/// Why the database turned a script down, before any commit in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    /// dlock's own check: another has had the key, or may have it by now.
    Overtaken,
    /// A statement or a `begin` of the body failed, and the transaction with it.
    Failed,
    /// The transaction is no longer the one that dlock began.
    Ended,
    /// A deadlock, or a serialization failure.
    Contention,
    Other,
}

impl Rejection {
    /// `None` if `error` leaves it open how far the script got.
    pub(super) fn of(error: &sqlx::Error) -> Option<Self> {
        let error = error.as_database_error()?;
        #[cfg(feature = "postgres")]
        if let Some(error) = error.try_downcast_ref() {
            return super::postgres::rejection(error);
        }
        #[cfg(feature = "mysql")]
        if let Some(error) = error.try_downcast_ref() {
            return super::mysql::rejection(error);
        }
        None
    }
}
