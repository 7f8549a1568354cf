//! Picks the cheapest statement for a batch.
//!
//! `slots.sql` serves any batch and lists what it served. A plain `UPDATE` costs the server half as
//! much and gives only a count, which is answer enough when it is the whole batch. When it falls
//! short the batch is repeated the long way, which is harmless but costs a round trip. For a lone
//! append or removal a count says everything, and the statement is prepared.

use std::sync::Arc;

use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, Either, Executor, MySqlConnection,
    mysql::{MySqlDatabaseError, MySqlQueryResult},
};

use super::{
    sql::{Parameter, Sql},
    statements::Statements,
};
use crate::{
    backends::sql::{
        batch::{Batch, Op, Step},
        dialect::{self, Call, Session},
    },
    store::async_trait,
};

/// How many batches in a row an `UPDATE` must have been enough for, before one is tried. Whatever
/// the share of new and taken keys, about one batch in twenty is then repeated at most.
const STREAK: u32 = 8;

/// The server's error once it has `max_prepared_stmt_count` statements.
const TOO_MANY_PREPARED: u16 = 1461;

pub(super) struct MySqlSession {
    connection: MySqlConnection,
    statements: Arc<Statements>,
    prepares: bool,
    /// For batches without appends and with them, since only appends meet new keys.
    streaks: [u32; 2],
}

impl MySqlSession {
    pub(super) fn new(
        connection: MySqlConnection,
        statements: Arc<Statements>,
        prepares: bool,
    ) -> Self {
        Self { connection, statements, prepares, streaks: [0; 2] }
    }

    /// The rows as lines, and the sum of the statements' counts with the last insert id.
    async fn send(&mut self, sql: Sql) -> Result<(String, MySqlQueryResult), sqlx::Error> {
        let text = AssertSqlSafe(sql.text);
        let mut results = match sql.parameters {
            None => self.connection.fetch_many(sqlx::raw_sql(text)),
            Some(parameters) => self.connection.fetch_many(parameters.into_iter().fold(
                sqlx::query(text),
                |query, parameter| match parameter {
                    Parameter::Number(number) => query.bind(number),
                    Parameter::Bytes(bytes) => query.bind(bytes),
                },
            )),
        };
        let (mut rows, mut done) = (Vec::new(), MySqlQueryResult::default());
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(result) => done.extend([result]),
                Either::Right(row) => rows.push(row),
            }
        }
        Ok((dialect::lines(&rows)?, done))
    }

    async fn lone(&mut self, step: &Step<'_>) -> Result<String, sqlx::Error> {
        let done = loop {
            let sql = if self.prepares { Sql::prepared() } else { Sql::default() };
            match self.send(self.statements.lone(sql, step)).await {
                Err(error) if self.prepares && is_too_many_prepared(&error) => {
                    self.prepares = false;
                }
                result => break result?.1,
            }
        };
        Ok(all_served(std::slice::from_ref(step), &done).unwrap_or_default())
    }

    async fn slots(&mut self, batch: &Batch<'_>) -> Result<String, sqlx::Error> {
        if let [step @ Step { op: Op::Append | Op::Remove, .. }] = &batch.steps[..] {
            return self.lone(step).await;
        }
        let streak = usize::from(has_appends(&batch.steps));
        if self.streaks[streak] >= STREAK
            && let Some(sql) = self.statements.update(batch)
        {
            match all_served(&batch.steps, &self.send(sql).await?.1) {
                Some(reply) => return Ok(reply),
                None => self.streaks[streak] = 0,
            }
        }
        let (reply, done) = self.send(self.statements.slots(batch)).await?;
        // An upsert counts a row twice if it was there and has changed.
        let was_plain = done.rows_affected() == 2 * batch.steps.len() as u64;
        self.streaks[streak] = if was_plain { self.streaks[streak].saturating_add(1) } else { 0 };
        Ok(reply)
    }
}

#[async_trait]
impl Session for MySqlSession {
    async fn call(&mut self, call: Call<'_>) -> Result<String, sqlx::Error> {
        let sql = match call {
            Call::Slots(batch) => return self.slots(batch).await,
            Call::Queues(batch) => self.statements.queues(batch),
            Call::Read(batch) => self.statements.read(batch),
            Call::Text(text) => Sql::of(text),
        };
        Ok(self.send(sql).await?.0)
    }
}

fn has_appends(steps: &[Step<'_>]) -> bool {
    steps.iter().any(|step| step.op == Op::Append)
}

/// The reply that lists all of `steps`, if `done` counts a row for each and has the appends' ticket.
fn all_served(steps: &[Step<'_>], done: &MySqlQueryResult) -> Option<String> {
    let ticket = done.last_insert_id();
    if done.rows_affected() < steps.len() as u64 || (ticket == 0 && has_appends(steps)) {
        return None;
    }
    let (mut reply, end) = (Sql::default(), format!(" {ticket}\n"));
    for step in steps {
        reply.hex(&step.id.to_be_bytes()).text(&end);
    }
    Some(reply.text)
}

fn is_too_many_prepared(error: &sqlx::Error) -> bool {
    let error = error.as_database_error().and_then(|error| error.try_downcast_ref());
    error.map(MySqlDatabaseError::number) == Some(TOO_MANY_PREPARED)
}
