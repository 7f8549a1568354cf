//! Runs a body in a transaction, and decides whether it commits, fails or runs again.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, timeout, timeout_at};

use super::{
    TransactionConnection,
    open::{Blame, Failure, Open},
    start::{Started, back_off, start},
};
use crate::{
    error::{LockError, Loss, Subject, error},
    lease::{Guard, Lease},
    lock::{Lock, Purpose},
    store::Moment,
    stores::sql::transaction::Rejection,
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
    /// `None` past the attempt's deadline.
    output: Option<Result<T, LockError>>,
    took: Duration,
}

/// How an attempt ends.
enum Verdict {
    /// The body's output stands: it was committed, or not.
    Output(bool),
    Error(LockError),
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
            None => Some(watched.await),
            Some(deadline) => {
                let output = timeout(deadline.since(began), watched).await.ok();
                output.filter(|output| output.is_err() || Moment::now() < deadline)
            }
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
        let (output, outcome) = match ran.output {
            Some(Ok(output)) => {
                let succeeded = succeeded(&output);
                (Some(output), Some(Ok(succeeded)))
            }
            Some(Err(lost)) => (None, Some(Err(lost))),
            None => (None, None),
        };
        Box::pin(self.end(outcome, ran.took)).await?;
        Ok(output.expect("only a body that gave an output ends well"))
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
            back_off(self.failed).await;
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
        outcome: Option<Result<bool, LockError>>,
        took: Duration,
    ) -> Result<(), LockError> {
        let mut started = self.started.take().expect("an attempt has begun");
        let (open, lease) = (&mut started.open, started.guard.lease());
        self.lock.has_run = true;
        let answer_limit = lease.0.backend.driver().timeout;
        let mut release_by = None;
        let conflict =
            |why: &str| Verdict::Error(error!(lease.0.subject(0), Conflict, reason: why));
        let frees = self.lock.min_hold.is_none() && started.guard.is_alone_with(&open.hold);
        // A body that was cut short may be mid-statement, so its connection is closed instead.
        let verdict = match outcome {
            None => {
                self.purpose = Purpose::Row;
                conflict("the attempt outlasted `ttl`; raise that or `retries`")
            }
            Some(Err(lost)) => Verdict::Error(lost),
            Some(Ok(true)) => match open.commit(frees).await {
                Ok(()) => Verdict::Output(true),
                Err(failure) => Verdict::Error(self.explain(open, lease, failure).await),
            },
            Some(Ok(false)) => {
                let optimistic = self.may_retry() || open.unclaimed_since().is_some();
                release_by = Some(Instant::now() + answer_limit);
                match timeout(answer_limit, open.roll_back_and_blame(took)).await {
                    Ok(Ok(Blame::Ended)) => Verdict::Error(ended(lease)),
                    Ok(Ok(Blame::Rival)) if optimistic => {
                        conflict("the body failed while another writer was at work")
                    }
                    _ => Verdict::Output(false),
                }
            }
        };

        let is_unclaimed = lease.0.parts[0].is_unclaimed();
        drop(started.open);
        match verdict {
            Verdict::Output(committed) => {
                // The rollback and the release share one `timeout`.
                let released = started.guard.finish(Ok(committed));
                match release_by {
                    Some(deadline) => _ = timeout_at(deadline, released).await,
                    None => _ = released.await,
                }
                Ok(())
            }
            // A nested call has stopped the attempt.
            Verdict::Error(error @ LockError::Lost { reason: Loss::Released, .. })
                if is_unclaimed =>
            {
                self.stopped = Some(started.guard);
                Err(error)
            }
            Verdict::Error(error) => {
                let released = started.guard.finish(Err(&error));
                // Then the keys stay taken until the reaper has seen the transaction end.
                if !matches!(error, LockError::CommitUnknown { .. }) {
                    released.await;
                }
                Err(error)
            }
        }
    }

    /// Rolls back what a failed commit left open, and gives the caller's error.
    async fn explain(&self, open: &mut Open, lease: &Lease, failure: Failure) -> LockError {
        let subject = lease.0.subject(0);
        let (rejection, cause) = match failure {
            Failure::Lost(lost) => return lost,
            Failure::Rejected(rejection, cause) => (Some(rejection), cause),
            Failure::Unanswered(cause) => (None, cause),
        };
        // After any other error a reply may still be on its way.
        if rejection.is_some() && cause.as_database_error().is_some() {
            _ = open.roll_back().await;
        }
        let error = match rejection {
            None => error!(subject, CommitUnknown, reason: cause.to_string()),
            Some(Rejection::Overtaken) if open.unclaimed_since().is_some() => {
                error!(subject, Conflict, reason: "another writer had the key first; raise `retries`")
            }
            Some(Rejection::Overtaken) => lease
                .0
                .check()
                .err()
                .unwrap_or_else(|| error!(subject, Lost, reason: Loss::Expired)),
            Some(Rejection::Contention) if self.retries.is_some() => {
                error!(subject, Conflict, reason: cause.to_string())
            }
            Some(Rejection::Ended) => ended(lease),
            Some(Rejection::Failed) => {
                let reason =
                    "a statement or `begin` failed, yet the body returned `Ok`; return its error";
                error!(subject, CommitRefused, reason: reason)
            }
            Some(_) => error!(subject, CommitRefused, reason: cause.to_string()),
        };
        error.caused_by(cause.into())
    }
}

fn ended(lease: &Lease) -> LockError {
    let reason = "the transaction ended during the body, by its own COMMIT, ROLLBACK or DDL, by a \
                  `begin` that it dropped, or by a deadlock that it ignored";
    error!(lease.0.subject(0), CommitUnknown, reason: reason)
}
