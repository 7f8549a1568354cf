//! dlock's own thread, which renews and cleans up whatever the program's runtimes are doing.

use std::{cell::Cell, future, panic::AssertUnwindSafe, thread, time::Duration};

use futures_util::FutureExt;
use once_cell::sync::OnceCell;
use tokio::{
    runtime::{Builder, Handle},
    task::JoinHandle,
};

use crate::{
    process,
    report::{self, log, shielded},
    store::{Placement, StoreError},
};

thread_local!(static IS_KEEPER: Cell<bool> = const { Cell::new(false) });

/// The runtime on that thread, started on first use.
pub(crate) fn runtime() -> Result<&'static Handle, StoreError> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    if process::is_fork() {
        return Err(StoreError::config(process::FORKED));
    }
    HANDLE.get_or_try_init(|| {
        process::watch_for_fork();
        let divert = || shielded(report::divert_this_thread);
        let handle = start("dlock", Builder::new_current_thread().on_thread_unpark(divert))?;
        handle.spawn(async move {
            IS_KEEPER.set(true);
            divert();
        });
        Ok(handle)
    })
}

/// Builds `runtime`, and runs it for good on a new thread.
pub(crate) fn start(name: &str, runtime: &mut Builder) -> Result<Handle, StoreError> {
    let fail = |error| StoreError::unavailable(format!("can't start the {name} thread: {error}"));
    let runtime = runtime.enable_all().build().map_err(fail)?;
    let handle = runtime.handle().clone();
    // The runtime's timers call wakers, which may be the program's and may panic.
    let run = move || {
        loop {
            shielded(|| runtime.block_on(future::pending()));
        }
    };
    thread::Builder::new().name(name.into()).spawn(run).map_err(fail)?;
    Ok(handle)
}

/// Whether this is dlock's thread.
pub(crate) fn is_current() -> bool {
    IS_KEEPER.get()
}

/// Runs `task` to its end, and starts it again whenever it panics.
pub(crate) async fn supervise<F: Future>(name: &'static str, mut task: impl FnMut() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        log!(error, "the {name} task panicked, and starts again");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Runs `work` on that thread for at most `limit`, or until this future is dropped.
pub(crate) async fn run<T: Send + 'static>(
    limit: Duration,
    work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
) -> Result<T, StoreError> {
    let bounded = async move {
        tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(silence(limit)))
    };
    let mut task = Task(runtime()?.spawn(bounded));
    (&mut task.0).await.map_err(StoreError::unavailable)?
}

/// As [`run`], except for an inline store. That is asked in place, because a caller's paused
/// clock would jump ahead while it waited for another thread.
pub(crate) async fn run_for<T: Send + 'static>(
    placement: Placement,
    limit: Duration,
    work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
) -> Result<T, StoreError> {
    runtime()?;
    if placement == Placement::Inline { work.await } else { run(limit, work).await }
}

/// The error for a store that has not answered within `limit`.
pub(crate) fn silence(limit: Duration) -> StoreError {
    let limit = humantime::format_duration(limit);
    StoreError::unavailable(format!("the store did not answer within {limit}"))
}

/// A task that ends when this is dropped.
pub(crate) struct Task<T = ()>(pub(crate) JoinHandle<T>);

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_task_that_panics_starts_again_until_it_ends() {
        let mut starts = 0;
        let task = || {
            starts += 1;
            async move { assert!(starts > 2, "a planted panic") }
        };
        super::supervise("test", task).await;
        assert_eq!(starts, 3);
    }
}
