//! Makes calls: connects, repeats what lost a race, and keeps a connection for chores.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Dialect, Tables,
    batch::{Batch, Op, Step},
    dialect::{Call, Connection, Server},
    fault::Cause,
    reply::Reading,
    template::Holes,
};
use crate::store::{
    Claim, Endpoint, Front, Mode, Setup, StoreError, StoreErrorKind, grant, is_background, report,
};

/// A connection, or none yet.
pub(super) type Lazy = Option<Box<dyn Connection>>;

/// One namespace in one set of tables.
pub(super) struct Database {
    /// The backend's name.
    backend: String,
    pub(super) endpoint: Endpoint,
    pub(super) tables: Tables,
    pub(super) server: Box<dyn Server>,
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

    /// The front of each queue that `batch` has read, with the index of its key's first step.
    /// Queues whose holders run past what was read are read again, further, on `on` or as a chore.
    pub(super) async fn fronts(
        &self,
        mut on: Option<&mut Lazy>,
        batch: &Batch<'_>,
        reading: &mut Reading,
    ) -> Result<foldhash::HashMap<usize, Front>, StoreError> {
        let mut fronts = foldhash::HashMap::default();
        let mut read: Vec<_> = (batch.steps.iter().enumerate())
            .filter(|(_, step)| step.depth > 0)
            .map(|(index, step)| (index, step.depth, reading.queues.remove(&index)))
            .collect();
        loop {
            let mut deeper = Vec::new();
            for (origin, depth, queue) in read {
                let queue = queue.unwrap_or_default();
                if (queue.len() as i64) < depth || ends_the_front(&queue) {
                    fronts.insert(origin, queue.into());
                } else {
                    let step = Step::on(batch.steps[origin].name.clone(), Op::Pass);
                    deeper.push(Step { depth: depth.saturating_mul(64), origin, ..step });
                }
            }
            if deeper.is_empty() {
                return Ok(fronts);
            }
            let again = Batch::new(deeper);
            let mut queues = Reading::parse(&match &mut on {
                Some(on) => self.call(on, Call::Read(&again)).await?,
                None => self.chore(Call::Read(&again)).await?,
            })?
            .queues;
            read = (again.steps.iter().enumerate())
                .map(|(index, step)| (step.origin, step.depth, queues.remove(&index)))
                .collect();
        }
    }

    /// Logs the failure of work that nobody waits for.
    pub(super) fn log(&self, work: &'static str, error: &StoreError) {
        let (backend, error) = (self.backend.clone(), error.clone());
        if error.kind() == StoreErrorKind::Config {
            report(move || tracing::warn!(target: "dlock", backend, %error, "{work} failed"));
        } else {
            report(move || tracing::debug!(target: "dlock", backend, %error, "{work} failed"));
        }
    }
}

/// Whether no claim behind `start` could hold the key.
fn ends_the_front(start: &[Claim]) -> bool {
    start.first().is_some_and(|first| first.mode == Mode::Exclusive)
        || grant::holding(start).len() < start.len()
}
