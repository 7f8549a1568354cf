//! What operators ask.

use std::collections::BTreeMap;

use super::{
    batch::{Batch, Op, Step},
    database::Database,
    dialect::Call,
    reply::{self, State},
    setup, sweep,
    template::{FORMAT, no_holes},
};
use crate::store::{Finding, Key, Record, Scan, Severity, StoreError, Ticket};

/// The most rows that one query of a scan looks at.
const MOST_ROWS: usize = 4096;

/// The queues of the names from `first` through `last`.
async fn list(
    database: &Database,
    first: &[u8],
    last: &[u8],
) -> Result<Vec<(Key, Vec<Record>)>, StoreError> {
    let reply = database.run(include_str!("list.sql"), |sql, hole| match hole {
        "first" => sql.bytes(first),
        _ => sql.bytes(last),
    });
    let reply = reply.await?;
    let (now, lines) = reply::timed(&reply)?;
    let mut queues = BTreeMap::<Key, Vec<Record>>::new();
    for mut line in lines {
        let key = database.key(&line.bytes()?).ok_or_else(reply::garbled)?.into();
        let (claim, state) = line.claim(now)?;
        // A ticket is the time of its append, or a few microseconds more.
        let age = reply::between(claim.ticket.cast_signed(), now);
        let (kept, revoked) = (state == State::Kept, state == State::Revoked);
        queues.entry(key).or_default().push(Record { claim, age, kept, revoked });
    }
    queues.values_mut().for_each(|queue| queue.sort_by_key(|record| record.claim.ticket));
    Ok(queues.into_iter().collect())
}

pub(super) async fn inspect(database: &Database, key: &Key) -> Result<Vec<Record>, StoreError> {
    let name = database.name(key);
    Ok(list(database, &name, &name).await?.pop().map(|(_, queue)| queue).unwrap_or_default())
}

/// A cursor is the last key that was looked at, in hex.
pub(super) async fn scan(
    database: &Database,
    prefix: &str,
    cursor: Option<&str>,
    limit: usize,
) -> Result<Scan, StoreError> {
    let after = cursor.map(|cursor| {
        let key = hex::decode(cursor.trim()).ok().and_then(|key| String::from_utf8(key).ok());
        key.map(|key| database.name(&key)).ok_or_else(|| {
            StoreError::config("the cursor is not valid; pass the one that the last page gave")
        })
    });
    let (prefix, after) = (database.name(prefix), after.transpose()?);
    let limit = limit.clamp(1, MOST_ROWS);

    // Rows outlive their claims for a while, so a page may have to look at many more.
    let mut rows = limit + 1;
    let mut entries = sweep::page(database, &prefix, after.as_deref(), rows).await?;
    while entries.len() == rows
        && rows < MOST_ROWS
        && entries.iter().filter(|entry| entry.taken).count() < limit
    {
        rows = MOST_ROWS.min(rows * 16);
        entries = sweep::page(database, &prefix, after.as_deref(), rows).await?;
    }
    let taken = entries.iter().enumerate().filter(|(_, entry)| entry.taken);
    let end = taken.map(|(index, _)| index + 1).nth(limit - 1).unwrap_or(entries.len());
    let more = end < entries.len() || entries.len() == rows;
    let (Some(first), Some(last)) = (entries.first(), entries[..end].last()) else {
        return Ok(Scan::default());
    };
    Ok(Scan {
        queues: list(database, &first.name, &last.name).await?,
        cursor: database.key(&last.name).filter(|_| more).map(hex::encode),
    })
}

pub(super) async fn revoke(
    database: &Database,
    key: &Key,
    ticket: Ticket,
) -> Result<bool, StoreError> {
    let queue = inspect(database, key).await?;
    let Some(record) = queue.iter().find(|record| record.claim.ticket == ticket) else {
        return Ok(false);
    };
    let step = Step::on(database.name(key), Op::Revoke);
    let step = Step { id: record.claim.id.to_u128(), place: ticket.cast_signed(), ..step };
    database.chore(Call::Queues(&Batch::new(vec![step]))).await?;
    Ok(true)
}

/// A dialect's script gives one line of `severity|subject|message` per finding.
pub(super) async fn diagnose(database: &Database) -> Result<Vec<Finding>, StoreError> {
    let mut findings = vec![match setup::prepare(database, false).await {
        Ok(()) => {
            Finding::new(Severity::Ok, "tables", format!("format {FORMAT}, with all rights needed"))
        }
        Err(error) => Finding::new(Severity::Problem, "tables", error.to_string()),
    }];
    for line in database.run(database.tables.dialect.diagnose, no_holes).await?.lines() {
        let [severity, subject, message] = line.splitn(3, '|').collect::<Vec<_>>()[..] else {
            return Err(reply::garbled());
        };
        let severity = match severity {
            "ok" => Severity::Ok,
            "warning" => Severity::Warning,
            _ => Severity::Problem,
        };
        findings.push(Finding::new(severity, subject, message));
    }
    Ok(findings)
}
