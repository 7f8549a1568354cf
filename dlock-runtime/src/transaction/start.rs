//! Takes a lock and begins its transaction, within the lock's `wait`.

use std::{borrow::Cow, future::poll_fn, pin::pin, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use super::{Database, open::Open, scripts::Rejection};
use crate::{
    Guard, Lock, LockError, Loss,
    backends::sql::fault::{self, Cause, Fault},
    keeper,
    lease::hold::Hold,
    lock::Purpose,
    store::StoreError,
};

/// A lock and its transaction, which is dropped first.
pub(super) struct Started {
    pub(super) open: Open,
    pub(super) guard: Guard,
}

/// The jittered pause before try number `tries` + 1: from a millisecond to a fifth of a second.
pub(super) async fn back_off(tries: u32) {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(1))
        .with_max_delay(Duration::from_millis(100))
        .with_jitter()
        .without_max_times();
    sleep(pauses.build().nth(tries.clamp(1, 8) as usize - 1).unwrap_or_default()).await;
}

/// Starts a transaction on the database named `kind`. An optimistic one whose keys are taken, by
/// a caller or a rival, waits its turn and runs as under `row`.
pub(super) async fn start(
    lock: &Lock,
    mut purpose: Purpose,
    kind: &str,
) -> Result<Started, LockError> {
    let (backend, _) = lock.locate()?;
    let database = backend
        .database(kind)
        .map_err(|reason| LockError::config(lock.first_key(), backend.name(), reason))?;
    let (mut began, wait) = (Instant::now(), lock.patience(purpose));
    let left = |began: Instant| match wait {
        Duration::MAX => wait,
        _ => wait.saturating_sub(began.elapsed()),
    };
    let patience = backend.driver().timeout;
    let (mut lock, mut failures) = (Cow::Borrowed(lock), 0);
    loop {
        let guard = lock.take(purpose).await.map_err(|error| after(wait, error))?;
        let hold = &guard.lease().0;
        let limit = left(began).max(patience);
        let begun = before_body(&guard, begin(database, hold, purpose, lock.ttl, limit)).await;
        let error = match begun {
            Ok(Ok(Some(open))) => return Ok(Started { open, guard }),
            Ok(Ok(None)) => {
                guard.finish(Ok(false)).await;
                purpose = Purpose::Row;
                continue;
            }
            Ok(Err(fault)) => explain(database, hold, fault, wait),
            Err(lost) if hold.check_sources().is_err() => lost,
            // The call was not polled, so its keys went back and its wait starts over.
            Err(LockError::Lost { reason: Loss::Released, .. }) => {
                began = Instant::now();
                continue;
            }
            Err(lost) => {
                let reason = format!("the transaction did not begin in time: {lost}");
                LockError::unavailable(lost.key(), lost.backend(), reason)
            }
        };
        guard.finish(Err(&error)).await;
        failures += 1;
        // Even without a `wait`, one more try is due: a pooled connection may have died while idle.
        let second_try = failures == 1 && began.elapsed() < patience;
        let lasting = matches!(error, LockError::Config { .. }) || left(began).is_zero();
        if error.body_ran() || lasting && !second_try {
            return Err(error);
        }
        back_off(failures).await;
        lock = Cow::Owned(lock.into_owned().wait(left(began)));
    }
}

/// Runs `work` under the lease. Until it has ended, the keys go back if the call is not polled.
async fn before_body<F: Future>(guard: &Guard, work: F) -> Result<F::Output, LockError> {
    let (hold, work) = (&guard.lease().0, pin!(work));
    let mut work = guard.watch(work);
    let output = poll_fn(|cx| {
        hold.tenure.as_ref().inspect(|tenure| tenure.still_waiting(cx));
        work.poll_unpin(cx)
    });
    let output = output.await?;
    hold.tenure.as_ref().inspect(|tenure| tenure.collect());
    hold.check().map(|()| output)
}

/// `None` if an optimistic transaction has to take claims.
async fn begin(
    database: &Arc<Database>,
    hold: &triomphe::Arc<Hold>,
    purpose: Purpose,
    ttl: Duration,
    limit: Duration,
) -> Result<Option<Open>, Fault> {
    if purpose == Purpose::Optimistic && !hold.sources.is_empty() {
        return Ok(None);
    }
    let asked = Instant::now();
    let mut open = Open::new(database, hold, ttl, database.session(limit).await?);
    let begin = async {
        match purpose {
            Purpose::Row => open.begin_row().await.map(|()| true),
            _ => open.begin_optimistic().await,
        }
    };
    let begun = timeout(limit.saturating_sub(asked.elapsed()), begin).await;
    Ok(begun.map_err(|_| keeper::silence(hold.backend.driver().timeout))??.then_some(open))
}

fn explain(database: &Database, hold: &Hold, fault: Fault, waited: Duration) -> LockError {
    let (key, backend) = (&hold.parts[0].key, hold.backend.name());
    let outage =
        |fault| LockError::from_store(key, backend, &StoreError::from(fault).after_start_up());
    let Fault::Sql(error) = &fault else { return outage(fault) };
    match (Rejection::of(error), fault::cause(error)) {
        (Some(Rejection::Overtaken), _) | (_, Cause::LockTimeout) => {
            LockError::busy(key, backend, None, waited)
        }
        (Some(Rejection::Contention), _) => LockError::deadlock(key, backend, error.to_string()),
        _ if matches!(error, sqlx::Error::PoolTimedOut) => {
            let reason = "the pool gave no connection in time; it is full or cut off";
            LockError::unavailable(key, backend, reason)
        }
        _ if matches!(error, sqlx::Error::PoolClosed) => {
            LockError::config(key, backend, "`pool` is closed; shut dlock down before closing it")
        }
        _ => {
            database.reconnect();
            outage(fault)
        }
    }
}

/// A later try has only what is left of `wait`, but the caller is told the whole.
fn after(wait: Duration, mut error: LockError) -> LockError {
    if let LockError::Busy { waited, .. } = &mut error {
        *waited = wait;
    }
    error
}
