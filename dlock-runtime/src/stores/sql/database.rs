//! Makes calls: connects, repeats what lost a race, and keeps a connection for chores.

use std::{mem::take, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::Level;

use super::{
    Dialect, Tables,
    batch::{Batch, Op},
    dialect::{Call, Connection, Server},
    fault::Cause,
    link::Spilled,
    poller::Poller,
    reply::Reading,
    template::Holes,
};
use crate::store::{Claim, Endpoint, Mode, Setup, StoreError, grant, is_background, log};

/// A connection, or none yet.
pub(super) type Lazy = Option<Box<dyn Connection>>;

/// One namespace in one set of tables.
pub(super) struct Database {
    /// The backend's name.
    pub(super) backend: String,
    pub(super) endpoint: Endpoint,
    pub(super) tables: Tables,
    pub(super) server: Box<dyn Server>,
    pub(super) poller: Poller,
    pub(super) spilled: Spilled,
    /// What every stored name starts with.
    prefix: String,
    /// Opened on dlock's thread, and used only there.
    spare: Mutex<Lazy>,
}

impl Database {
    pub(super) fn new(dialect: &'static Dialect, setup: &Setup) -> Result<Self, StoreError> {
        let tables = Tables::new(dialect, setup.table.as_deref())?;
        Ok(Self {
            backend: setup.name.clone(),
            endpoint: setup.endpoint.clone(),
            server: (dialect.server)(setup, &tables)?,
            tables,
            poller: Poller::new(setup.events.clone()),
            spilled: Spilled::default(),
            prefix: format!("{}/", setup.namespace),
            spare: Mutex::default(),
        })
    }

    /// How `key` is stored. A namespace has no slash, so no two keys share a name.
    pub(super) fn name(&self, key: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), key.as_bytes()].concat()
    }

    /// The inverse of [`name`](Self::name).
    pub(super) fn key<'a>(&self, name: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(name).ok()?.strip_prefix(&self.prefix)
    }

    /// Makes `call`. After a failure, or if this is dropped, the connection is closed, and with it
    /// any transaction.
    pub(super) async fn call(&self, on: &mut Lazy, call: Call<'_>) -> Result<String, StoreError> {
        let (mut kept, give_up) = (on.take(), Instant::now() + self.timeout() * 3 / 4);
        loop {
            let attempt = async {
                let connection = match &mut kept {
                    Some(connection) => connection,
                    None => kept.insert(self.open().await?),
                };
                Ok(connection.call(call).await?)
            };
            match attempt.await {
                // The pause does not grow, or newcomers would overtake those who have waited.
                Err(error) if Cause::Deadlock.is_behind(&error) && Instant::now() < give_up => {
                    sleep(Duration::from_micros(fastrand::u64(..2000))).await;
                }
                result => return result.inspect(|_| *on = kept),
            }
        }
    }

    /// A new connection. If none can be had, a renewal needs the spare more than a chore does.
    async fn open(&self) -> Result<Box<dyn Connection>, StoreError> {
        let spare = |error| self.spare.lock().take_if(|_| is_background()).ok_or(error);
        self.server.open().await.or_else(spare)
    }

    /// How long one call may take.
    fn timeout(&self) -> Duration {
        self.endpoint.deadline(self.server.profile().timeout)
    }

    /// Makes `call` from dlock's thread, under a deadline.
    pub(super) async fn chore(&self, call: Call<'_>) -> Result<String, StoreError> {
        let (limit, mut on) = (self.timeout() * 2, self.spare.lock().take());
        let reused = on.is_some();
        let reply = timeout(limit, async {
            match self.call(&mut on, call).await {
                // The server may have closed the connection while it was idle.
                Err(error) if reused && Cause::Passing.is_behind(&error) => {
                    self.call(&mut on, call).await
                }
                result => result,
            }
        });
        let reply = reply.await.map_err(|_| StoreError::timed_out(limit))??;
        *self.spare.lock() = on;
        Ok(reply)
    }

    /// [`chore`](Self::chore) for a script.
    pub(super) async fn run(&self, script: &str, holes: impl Holes) -> Result<String, StoreError> {
        self.chore(Call::Text(&self.tables.fill(script, holes))).await
    }

    /// Applies `batch` on a link's connection, or with none only reads it, as a chore. Queues whose
    /// holders run past what was read are read again, further.
    pub(super) async fn read(
        &self,
        mut on: Option<&mut Lazy>,
        batch: &mut Batch<'_>,
    ) -> Result<Reading, StoreError> {
        let (mut reading, mut applies) = (Reading::default(), on.is_some());
        loop {
            let call = if take(&mut applies) { Call::Queues(batch) } else { Call::Read(batch) };
            reading.add(&match &mut on {
                Some(on) => self.call(on, call).await?,
                None => self.chore(call).await?,
            })?;
            for (index, step) in batch.steps.iter_mut().enumerate().filter(|it| it.1.depth > 0) {
                let start = reading.queues.entry(index).or_default();
                if (start.len() as i64) < step.depth || ends_the_front(start) {
                    step.depth = 0;
                } else {
                    (*start, step.depth) = (Vec::new(), step.depth.saturating_mul(64));
                }
            }
            if batch.steps.iter().all(|step| step.depth == 0) {
                return Ok(reading);
            }
            batch.steps.iter_mut().for_each(|step| step.op = Op::Pass);
        }
    }

    /// Logs the failure of work that nobody waits for.
    pub(super) fn log(&self, work: &str, error: &StoreError) {
        let level = if error.is_config() { Level::WARN } else { Level::DEBUG };
        log(level, &self.backend, format_args!("{work} failed: {error}"));
    }
}

/// Whether no claim behind `start` could hold the key.
fn ends_the_front(start: &[Claim]) -> bool {
    start.first().is_some_and(|first| first.mode == Mode::Exclusive)
        || grant::holding(start).len() < start.len()
}
