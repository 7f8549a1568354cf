//! Takes a lock and begins its transaction, within the lock's `wait`.

use std::{borrow::Cow, pin::pin, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use super::{Database, open::Open, pool::STEP, scripts::Rejection};
use crate::{
    Guard, Lock, LockError,
    backends::sql::fault::{self, Cause, Fault},
    lease::hold::Hold,
    lock::Purpose,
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
    let (began, wait) = (Instant::now(), lock.patience(purpose));
    let left = || if wait == Duration::MAX { wait } else { wait.saturating_sub(began.elapsed()) };
    let (mut lock, mut failures) = (Cow::Borrowed(lock), 0);
    loop {
        let guard = lock.take(purpose).await.map_err(|error| after(wait, error))?;
        let hold = &guard.lease().0;
        let begun = guard.watch(pin!(begin(database, hold, purpose, lock.ttl, left()))).await;
        let error = match begun {
            Ok(Ok(Some(open))) => return Ok(Started { open, guard }),
            Ok(Ok(None)) => {
                guard.finish(Ok(false)).await;
                purpose = Purpose::Row;
                continue;
            }
            Ok(Err(fault)) => explain(database, hold, fault, wait),
            Err(lost) if hold.check_sources().is_err() => lost,
            Err(lost) => LockError::Unavailable {
                key: lost.key().into(),
                backend: lost.backend().into(),
                reason: format!("the transaction did not begin in time: {lost}"),
            },
        };
        guard.finish(Err(&error)).await;
        failures += 1;
        // One more try is always due: a pooled connection may have died while it was idle.
        let lasting = matches!(error, LockError::Config { .. }) || left().is_zero();
        if error.body_ran() || failures > 1 && lasting {
            return Err(error);
        }
        back_off(failures).await;
        lock = Cow::Owned(lock.into_owned().wait(left()));
    }
}

/// `None` if an optimistic transaction has to take claims.
async fn begin(
    database: &Arc<Database>,
    hold: &triomphe::Arc<Hold>,
    purpose: Purpose,
    ttl: Duration,
    wait: Duration,
) -> Result<Option<Open>, Fault> {
    if purpose == Purpose::Optimistic && !hold.sources.is_empty() {
        return Ok(None);
    }
    let mut open = Open::new(database, hold, ttl, database.session(wait.max(STEP)).await?);
    if purpose == Purpose::Row {
        open.begin_row().await?;
    } else if !open.begin_optimistic().await? {
        return Ok(None);
    }
    Ok(Some(open))
}

fn explain(database: &Database, hold: &Hold, fault: Fault, waited: Duration) -> LockError {
    let (key, backend) = (hold.parts[0].key.to_string(), hold.backend.name().to_owned());
    let Fault::Sql(error) = &fault else {
        return LockError::from_store(&key, &backend, &fault.into());
    };
    match (Rejection::of(error), fault::cause(error)) {
        (Some(Rejection::Overtaken), _) | (_, Cause::LockTimeout) => {
            LockError::Busy { key, backend, holder: None, waited }
        }
        (Some(Rejection::Contention), _) => {
            LockError::Deadlock { key, backend, reason: error.to_string() }
        }
        _ if matches!(error, sqlx::Error::PoolTimedOut) => {
            let reason = "the pool gave no connection in time; it is full or cut off".into();
            LockError::Unavailable { key, backend, reason }
        }
        _ if matches!(error, sqlx::Error::PoolClosed) => {
            LockError::config(&key, &backend, "`pool` is closed; shut dlock down before closing it")
        }
        _ => {
            database.reconnect();
            LockError::from_store(&key, &backend, &fault.into())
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
