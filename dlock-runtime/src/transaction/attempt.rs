//! Runs a body in a transaction, and decides whether it commits, fails or runs again.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, timeout, timeout_at};

use super::{
    TransactionConnection,
    open::Blame,
    start::{Started, pause, start},
};
use crate::{
    error::{LockError, Loss, Subject, error},
    lease::{Guard, Lease},
    lock::{Lock, Purpose},
    store::Moment,
};

/// The attempts of one call. Each is a [`begin`](Self::begin), an [`Attempt::run`] and a commit.
pub struct Transaction {
    lock: Lock,
    /// `None` under `row`.
    retries: Option<u32>,
    /// How many attempts have been rolled back to run again.
    failed: u32,
    /// The last attempt, if it was stopped because a nested call needs its keys claimed. It has no
    /// claims, and stays until the next has begun so that a shutdown does not end between them.
    stopped: Option<Guard>,
    /// What the next attempt takes its lock for.
    purpose: Purpose,
    started: Option<Started>,
}

/// A transaction that is ready for its body.
pub struct Attempt<'a> {
    guard: &'a Guard,
    /// With no claim to renew, nothing tells a slow body from a stopped one. It gets one `ttl`.
    deadline: Option<Moment>,
}

/// What came of a body.
pub struct Ran<T> {
    output: Result<T, LockError>,
    took: Duration,
}

impl Attempt<'_> {
    /// The attempt's lease.
    #[must_use]
    pub fn lease(&self) -> Lease {
        self.guard.lease().clone()
    }

    /// Runs `body` under the lease.
    pub async fn run<F: Future>(self, body: F) -> Ran<F::Output> {
        let (body, began) = (pin!(body), Moment::now());
        let watched = self.guard.watch(body);
        let output = match self.deadline {
            None => watched.await,
            Some(deadline) => match timeout(deadline.since(began), watched).await {
                Ok(output) if output.is_err() || Moment::now() < deadline => output,
                _ => Err(conflict(
                    self.guard,
                    "the attempt outlasted `ttl`; raise that or `retries`",
                )),
            },
        };
        Ran { output, took: Moment::now().since(began) }
    }
}

impl Transaction {
    /// One attempt, under claims.
    #[must_use]
    pub fn row(lock: Lock) -> Self {
        Self { lock, retries: None, failed: 0, stopped: None, purpose: Purpose::Row, started: None }
    }

    /// An attempt under no claims, and up to `retries` more. The last of those takes claims.
    #[must_use]
    pub fn optimistic(lock: Lock, retries: u32) -> Self {
        Self { retries: Some(retries), purpose: Purpose::Optimistic, ..Self::row(lock) }
    }

    /// Starts the next attempt.
    ///
    /// # Errors
    ///
    /// Any [`LockError`] from taking the lock. After an attempt has run, that is `Conflict`.
    pub async fn begin<C: TransactionConnection>(
        &mut self,
    ) -> Result<(&mut C, Attempt<'_>), LockError> {
        let _stopped = self.stopped.take();
        let started = Box::pin(self.start(C::DATABASE)).await?;
        let Started { open, guard } = self.started.insert(started);
        let deadline = open.unclaimed_since().map(|began| began + self.lock.ttl);
        let connection = C::of(open.connection()).expect("`start` checked the kind of database");
        Ok((connection, Attempt { guard, deadline }))
    }

    /// Ends the only attempt, with a commit if the body `succeeded`.
    ///
    /// # Errors
    ///
    /// If the lease was lost, or the commit refused or unanswered.
    pub async fn commit<T>(
        &mut self,
        ran: Ran<T>,
        succeeded: impl FnOnce(&T) -> bool,
    ) -> Result<T, LockError> {
        let outcome = ran.output.as_ref().map(succeeded).map_err(Clone::clone);
        Box::pin(self.end(outcome, ran.took)).await.and(ran.output)
    }

    /// As [`commit`](Self::commit), or `None` if the body is to run again.
    pub async fn commit_or_retry<T>(
        &mut self,
        ran: Ran<T>,
        succeeded: impl FnOnce(&T) -> bool,
    ) -> Option<Result<T, LockError>> {
        match self.commit(ran, succeeded).await {
            Err(_) if self.stopped.is_some() => {
                self.purpose = Purpose::Row;
                None
            }
            Err(LockError::Conflict { .. }) if self.may_retry() => {
                self.failed += 1;
                if !self.may_retry() {
                    self.purpose = Purpose::Row;
                }
                None
            }
            result => Some(result),
        }
    }

    fn may_retry(&self) -> bool {
        self.retries.is_some_and(|retries| self.failed < retries)
    }

    async fn start(&self, kind: &str) -> Result<Started, LockError> {
        if !self.lock.has_run {
            return start(&self.lock, self.purpose, kind).await;
        }
        if self.purpose == Purpose::Optimistic {
            pause(self.failed).await;
        }
        start(&self.lock, self.purpose, kind).await.map_err(|error| {
            let reason = format!("an attempt was rolled back, and the next did not start: {error}");
            let subject = Subject { key: error.key(), backend: error.backend() };
            if error.body_ran() { error } else { error!(subject, Conflict, reason: reason) }
        })
    }

    /// Ends the attempt of a body that succeeded or not, lost its lease, or ran out of time.
    async fn end(
        &mut self,
        outcome: Result<bool, LockError>,
        took: Duration,
    ) -> Result<(), LockError> {
        let mut started = self.started.take().expect("an attempt has begun");
        let Started { open, guard } = &mut started;
        self.lock.has_run = true;
        let (limit, mut release_by) = (open.hold.backend.driver().timeout, None);
        let frees = self.lock.min_hold.is_none() && guard.is_alone_with(&open.hold);
        // A body that was cut short may be mid-statement, so its connection is closed instead.
        let verdict = match outcome {
            Err(outlasted @ LockError::Conflict { .. }) => {
                self.purpose = Purpose::Row;
                Err(outlasted)
            }
            Err(lost) => Err(lost),
            Ok(true) => open.commit(frees, self.retries.is_some()).await.map(|()| true),
            Ok(false) => {
                let optimistic = self.may_retry() || open.unclaimed_since().is_some();
                // The rollback and the release share one `timeout`.
                release_by = Some(Instant::now() + limit);
                match timeout(limit, open.roll_back_and_blame(took)).await {
                    Ok(Ok(Blame::Ended)) => Err(open.ended()),
                    Ok(Ok(Blame::Rival)) if optimistic => {
                        Err(conflict(guard, "the body failed while another writer was at work"))
                    }
                    _ => Ok(false),
                }
            }
        };

        let is_unclaimed = open.hold.parts[0].is_unclaimed();
        drop(started.open);
        match (&verdict, release_by) {
            // A nested call has stopped the attempt.
            (Err(LockError::Lost { reason: Loss::Released, .. }), _) if is_unclaimed => {
                self.stopped = Some(started.guard);
            }
            // The keys stay taken until the reaper has seen the transaction end.
            (Err(error @ LockError::CommitUnknown { .. }), _) => {
                _ = started.guard.finish(Err(error))
            }
            (Ok(_), Some(deadline)) => {
                _ = timeout_at(deadline, started.guard.finish(Ok(false))).await
            }
            _ => _ = started.guard.finish(verdict.as_ref().copied()).await,
        }
        verdict.map(drop)
    }
}

fn conflict(guard: &Guard, why: &str) -> LockError {
    error!(guard.lease().0.subject(0), Conflict, reason: why)
}
