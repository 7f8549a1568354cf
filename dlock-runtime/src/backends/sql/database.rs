//! Makes calls: connects, repeats what lost a race, and keeps a connection for chores.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Tables,
    batch::{Batch, Op, Step},
    dialect::{Call, Dialect, Session},
    fault::{Cause, Fault},
    reply::Reading,
};
use crate::{
    BackendConfig, keeper,
    report::log,
    store::{Claim, Front, Mode, StoreError, StoreErrorKind, grant},
};

/// A connection, or none yet.
pub(super) type Connection = Option<Box<dyn Session>>;

/// One namespace in one set of tables.
pub(super) struct Database {
    /// The backend's name.
    pub(super) backend: String,
    pub(super) tables: Tables,
    pub(super) dialect: Box<dyn Dialect>,
    /// How long one call may take.
    timeout: Duration,
    /// What every stored name starts with.
    prefix: String,
    /// Opened on dlock's thread, and used only there.
    spare: Mutex<Connection>,
}

impl Database {
    pub(super) fn new(
        backend: String,
        namespace: &str,
        tables: Tables,
        dialect: Box<dyn Dialect>,
        config: &BackendConfig,
    ) -> Self {
        let timeout = config.deadline(dialect.profile().timeout);
        Self {
            backend,
            tables,
            dialect,
            timeout,
            prefix: format!("{namespace}/"),
            spare: Mutex::default(),
        }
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
    pub(super) async fn attempt(
        &self,
        on: &mut Connection,
        call: Call<'_>,
    ) -> Result<String, Fault> {
        let mut session = on.take();
        let give_up = Instant::now() + self.timeout * 3 / 4;
        loop {
            let result = match &mut session {
                Some(session) => session.call(call).await.map_err(Fault::from),
                None => match self.open().await {
                    Ok(opened) => {
                        session = Some(opened);
                        continue;
                    }
                    Err(fault) => Err(fault),
                },
            };
            match result {
                // The pause does not grow, or newcomers would overtake those who have waited.
                Err(fault) if fault.is(Cause::Deadlock) && Instant::now() < give_up => {
                    sleep(Duration::from_micros(fastrand::u64(..2000))).await;
                }
                Err(fault) => return Err(fault),
                Ok(reply) => {
                    *on = session;
                    return Ok(reply);
                }
            }
        }
    }

    /// A new connection. If none can be had, a renewal needs the spare more than a chore does.
    async fn open(&self) -> Result<Box<dyn Session>, Fault> {
        let spare = |fault| self.spare.lock().take_if(|_| keeper::is_current()).ok_or(fault);
        self.dialect.open().await.or_else(spare)
    }

    /// [`attempt`](Self::attempt), with a failure put into words.
    pub(super) async fn call(
        &self,
        on: &mut Connection,
        call: Call<'_>,
    ) -> Result<String, StoreError> {
        Ok(self.attempt(on, call).await?)
    }

    /// Makes `call` from dlock's thread, under a deadline.
    pub(super) async fn chore(&self, call: Call<'_>) -> Result<String, Fault> {
        let limit = self.timeout * 2;
        let mut on = self.spare.lock().take();
        let reused = on.is_some();
        let reply = timeout(limit, async {
            match self.attempt(&mut on, call).await {
                // The server may have closed the connection while it was idle.
                Err(fault) if reused && fault.is(Cause::Passing) => {
                    self.attempt(&mut on, call).await
                }
                result => result,
            }
        });
        let reply = reply.await.map_err(|_| {
            StoreError::unavailable(format_args!("the database did not answer within {limit:?}"))
        })??;
        *self.spare.lock() = on;
        Ok(reply)
    }

    /// [`chore`](Self::chore) for a script, whose `values` replace their placeholders.
    pub(super) async fn run(&self, script: &str, values: &[(&str, &str)]) -> Result<String, Fault> {
        let mut script = self.tables.compact(script);
        for (placeholder, value) in values {
            script = script.replace(placeholder, value);
        }
        self.chore(Call::Text(&script)).await
    }

    /// The front of each queue that `batch` has read, with the index of its key's first step.
    /// Queues whose holders run past what was read are read again, further, on `on` or as a chore.
    pub(super) async fn fronts(
        &self,
        mut on: Option<&mut Connection>,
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
                Some(on) => self.attempt(on, Call::Read(&again)).await?,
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
            log!(warn, backend, %error, "{work} failed");
        } else {
            log!(debug, backend, %error, "{work} failed");
        }
    }
}

/// The claims of `queue` that hold its key.
pub(super) fn holders(queue: &[Claim]) -> &[Claim] {
    &queue[..grant::holders(queue.iter().map(|claim| claim.mode))]
}

/// Whether no claim behind `start` could hold the key.
fn ends_the_front(start: &[Claim]) -> bool {
    start.first().is_some_and(|first| first.mode == Mode::Exclusive)
        || holders(start).len() < start.len()
}
