//! The lock table as a store: its start-up, and what operators ask of it.

use std::{collections::BTreeMap, sync::Arc};

use tokio::task::JoinSet;

use super::{
    Dialect,
    batch::{Batch, Op, Step},
    database::Database,
    dialect::Call,
    fault::Cause,
    link::SqlLink,
    poller,
    reply::{self, Fields, State},
    sweep,
    template::{FORMAT, no_holes},
};
use crate::store::{
    Endpoint, Finding, Key, Link, Profile, Record, Scan, Setup, Severity, Store, StoreError,
    Ticket, async_trait, supervise,
};

/// The most rows that one page of a scan looks at.
const MOST_ROWS: usize = 4096;

pub(super) struct SqlStore {
    pub(super) database: Arc<Database>,
    /// The sweeper and the poller, which end when this is dropped.
    _tasks: JoinSet<()>,
}

/// Opens the database, and checks or creates the tables.
pub(crate) async fn connect(
    dialect: &'static Dialect,
    setup: Setup,
) -> Result<Arc<dyn Store>, StoreError> {
    let database = Arc::new(Database::new(dialect, &setup)?);
    let prepared = prepare(&database, setup.create_tables.unwrap_or(true)).await;
    prepared.map_err(|error| locate(&setup.endpoint, error))?;
    let (mut tasks, swept) = (JoinSet::new(), database.clone());
    tasks.spawn(supervise("sweep", move || sweep::run(swept.clone())));
    tasks.spawn(poller::run(database.clone()));
    Ok(Arc::new(SqlStore { database, _tasks: tasks }))
}

impl SqlStore {
    /// The queues of the names from `first` through `last`.
    async fn list(&self, first: &[u8], last: &[u8]) -> Result<Vec<(Key, Vec<Record>)>, StoreError> {
        let script = include_str!("list.sql");
        let reply = self
            .database
            .run(script, |sql, hole| sql.bytes(if hole == "first" { first } else { last }));
        let reply = reply.await?;
        let (now, lines) = reply::timed(&reply)?;
        let mut queues = BTreeMap::<Key, Vec<Record>>::new();
        for mut line in lines {
            let key = self.database.key(&line.bytes()?).ok_or_else(reply::garbled)?.into();
            let (claim, state) = line.claim(now)?;
            // A ticket is the time of its append, or a few microseconds more.
            let age = reply::between(claim.ticket.cast_signed(), now);
            let (kept, revoked) = (state == State::Kept, state == State::Revoked);
            queues.entry(key).or_default().push(Record { claim, age, kept, revoked });
        }
        queues.values_mut().for_each(|queue| queue.sort_by_key(|record| record.claim.ticket));
        Ok(queues.into_iter().collect())
    }
}

#[async_trait]
impl Store for SqlStore {
    fn profile(&self) -> Profile {
        self.database.server.profile()
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(SqlLink { database: self.database.clone(), connection: None })
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        let name = self.database.name(key);
        Ok(self.list(&name, &name).await?.pop().map(|(_, queue)| queue).unwrap_or_default())
    }

    /// A cursor is the last key that was looked at, in hex.
    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        let database = &self.database;
        let after = cursor.map(|cursor| {
            let key = hex::decode(cursor.trim()).ok().and_then(|key| String::from_utf8(key).ok());
            key.map(|key| database.name(&key)).ok_or_else(|| {
                StoreError::config("the cursor is not valid; pass the one that the last page gave")
            })
        });
        let (prefix, after) = (database.name(prefix), after.transpose()?);
        // Rows outlive their claims for a while, so a page may have to look at many more.
        let (limit, mut rows) = (limit.max(1), limit.clamp(1, MOST_ROWS) + 1);
        let entries = loop {
            let entries = sweep::page(database, &prefix, after.as_deref(), rows).await?;
            let taken = entries.iter().filter(|entry| entry.taken).count();
            if taken >= limit || entries.len() < rows || rows >= MOST_ROWS {
                break entries;
            }
            rows = MOST_ROWS.min(rows * 16);
        };
        let mut taken = (0..entries.len()).filter(|&at| entries[at].taken);
        let last = taken.nth(limit - 1).or(entries.len().checked_sub(1));
        let Some(last) = last else { return Ok(Scan::default()) };
        let has_more = last + 1 < entries.len() || entries.len() == rows;
        Ok(Scan {
            queues: self.list(&entries[0].name, &entries[last].name).await?,
            cursor: database.key(&entries[last].name).filter(|_| has_more).map(hex::encode),
        })
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        let queue = self.inspect(key).await?;
        let Some(Record { claim, .. }) = queue.iter().find(|it| it.claim.ticket == ticket) else {
            return Ok(false);
        };
        let (name, id, place) = (self.database.name(key), claim.id.to_u128(), ticket.cast_signed());
        let step = Step { name, op: Op::Revoke, id, place, ..Step::default() };
        self.database.chore(Call::Queues(&Batch::new(vec![step]))).await.map(|_| true)
    }

    async fn health(&self) -> Result<(), StoreError> {
        prepare(&self.database, false).await
    }

    /// A dialect's script gives one line of `severity|subject|message` per finding.
    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        let (severity, tables) = match self.health().await {
            Ok(()) => (Severity::Ok, format!("format {FORMAT}, with all rights needed")),
            Err(error) => (Severity::Problem, error.to_string()),
        };
        let mut findings = vec![Finding::new(severity, "tables", tables)];
        for line in
            self.database.run(self.database.tables.dialect.diagnose, no_holes).await?.lines()
        {
            findings.push(match line.splitn(3, '|').collect::<Vec<_>>()[..] {
                ["ok", subject, message] => Finding::new(Severity::Ok, subject, message),
                ["warning", subject, message] => Finding::new(Severity::Warning, subject, message),
                [_, subject, message] => Finding::new(Severity::Problem, subject, message),
                _ => return Err(reply::garbled()),
            });
        }
        Ok(findings)
    }
}

/// Succeeds if the tables are in this format and the user may lock with them. Nothing that exists
/// is changed.
async fn prepare(database: &Database, create: bool) -> Result<(), StoreError> {
    let mut found = format(database).await;
    let missing =
        found.as_ref().map_or_else(|error| Cause::Missing.is_behind(error), Option::is_none);
    if missing && create {
        // The script's last act is to write the version. If that is there afterwards, it does not
        // matter whose script did it, or what this one tripped over in the race.
        let script = database.tables.schema(database.tables.dialect.schema);
        let created = database.chore(Call::Text(&script)).await;
        found = format(database).await;
        if !matches!(found, Ok(Some(_))) {
            created?;
        }
    }
    match found? {
        Some(FORMAT) => {}
        Some(other) => {
            return Err(StoreError::config(format_args!(
                "the tables are in format {other} and this version of dlock knows format {FORMAT}; \
                 upgrade dlock to a newer version, or choose another `table`"
            )));
        }
        None => {
            return Err(StoreError::config(
                "dlock's tables are incomplete; run all of the SQL that `dlock schema` prints",
            ));
        }
    }
    database.run(database.tables.dialect.rights, no_holes).await?;
    database.chore(Call::Queues(&Batch::new(Vec::new()))).await?;
    Ok(())
}

/// Adds the server's address to the failure to reach it.
fn locate(endpoint: &Endpoint, error: StoreError) -> StoreError {
    use url::{Position, Url};

    match Url::parse(endpoint.place()) {
        Ok(url) if !error.is_config() => {
            let place = &url[Position::BeforeHost..Position::AfterPath];
            StoreError::unavailable(format_args!("can't use the database at {place}: {error}"))
                .caused_by(error)
        }
        _ => error,
    }
}

async fn format(database: &Database) -> Result<Option<i64>, StoreError> {
    let reply = database.run(include_str!("format.sql"), no_holes).await?;
    reply.lines().next().map(|line| Fields::of(line).number()).transpose()
}
