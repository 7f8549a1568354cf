//! What the cases are written with.

mod bed;
mod call;
mod deployment;
mod footprint;
mod fork;
mod gauge;
mod run;
mod sabotage;
mod worker;

pub use std::sync::Arc;
pub use std::time::Duration;

pub use dlock_runtime::{Lease, Lock, LockError, Loss, OnLost, Registry};
pub use dlock_testkit::now;
pub use tokio::time::sleep;

pub use self::bed::{Bed, Client};
pub use self::call::Call;
pub use self::deployment::{Backend, Deployment};
pub use self::gauge::Gauge;
pub use self::run::{run, run_bulk};
pub use self::sabotage::Sabotage;
pub use self::worker::{Job, Worker};

/// The key, where one is enough.
pub const KEY: &str = "order:7";

/// For a lease that is meant to run out, or to need renewals.
pub const SHORT: Duration = Duration::from_secs(2);

/// For every other lease. It outlasts [`PROMPTLY`], so expiry can't pass for a release.
pub const LONG: Duration = Duration::from_secs(60);

/// The limit for what should take a few round trips.
pub const PROMPTLY: Duration = Duration::from_secs(12);

/// What a loaded machine may add to a promised bound.
pub const SLACK: Duration = Duration::from_secs(2);

/// Long enough for something that must not happen to have happened.
pub const A_WHILE: Duration = Duration::from_millis(300);

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Awaits `future`, and fails if that takes longer than [`PROMPTLY`].
#[track_caller]
pub fn promptly<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let caller = std::panic::Location::caller();
    async move {
        tokio::time::timeout(PROMPTLY, future)
            .await
            .unwrap_or_else(|_| panic!("timed out at {caller}"))
    }
}

/// Asks until `holds` does, and fails after [`PROMPTLY`].
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = now();
    while !holds().await {
        assert!(now() - start < PROMPTLY, "timed out waiting until {what}");
        sleep(millis(20)).await;
    }
}

/// Runs an empty body and gives its token.
pub async fn token(lock: Lock) -> Result<u64, LockError> {
    lock.run(|lease| async move { lease.token() }).await
}

/// Like [`token`], without waiting.
pub async fn try_once(lock: Lock) -> Result<u64, LockError> {
    token(lock.wait(Duration::ZERO)).await
}

/// Gives the error of a call whose body must not run.
pub async fn refusal(lock: Lock) -> LockError {
    promptly(lock.run(|_| async { panic!("the body ran") })).await.unwrap_err()
}

/// Runs the tasks side by side, and gives their results in order.
pub async fn spawn_all<F>(tasks: impl IntoIterator<Item = F>) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    futures_util::future::try_join_all(tasks.into_iter().map(tokio::spawn)).await.unwrap()
}

/// Like `assert!(matches!(..))`, but shows the value.
macro_rules! assert_is {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            ref other => panic!("expected {}, got {other:?}", stringify!($pattern $(if $guard)?)),
        }
    };
}
pub(crate) use assert_is;
