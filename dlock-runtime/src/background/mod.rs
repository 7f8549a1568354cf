//! dlock's own thread, which renews and cleans up whatever the program's runtimes are doing.

pub(crate) mod process;
pub(crate) mod report;

use std::{cell::Cell, future, io, panic::AssertUnwindSafe, thread, time::Duration};

use futures_util::FutureExt;
use once_cell::sync::OnceCell;
use tokio::{
    runtime::{Builder, Handle},
    task::JoinHandle,
};

pub use self::report::log;
pub(crate) use self::report::{report, shielded};

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// The runtime on that thread, started on first use.
pub(crate) fn runtime() -> io::Result<&'static Handle> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    HANDLE.get_or_try_init(|| {
        process::watch_for_fork();
        let divert = || shielded(report::divert_this_thread);
        let handle = start("dlock", Builder::new_current_thread().on_thread_unpark(divert))?;
        handle.spawn(async move {
            IS_BACKGROUND.set(true);
            divert();
        });
        Ok(handle)
    })
}

/// Builds `runtime`, and runs it for good on a new thread.
pub(crate) fn start(name: &str, runtime: &mut Builder) -> io::Result<Handle> {
    let fail = |error| io::Error::other(format!("can't start the {name} thread: {error}"));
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

/// Whether this is dlock's own thread, which sends the renewals.
#[must_use]
pub fn is_background() -> bool {
    IS_BACKGROUND.get()
}

/// Runs `task` to its end, and starts it again whenever it panics.
pub async fn supervise<F: Future>(name: &'static str, mut task: impl FnMut() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        report(move || tracing::error!(target: "dlock", "the {name} task panicked, and restarts"));
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A spawned task that ends when this is dropped.
#[derive(Debug)]
pub struct Task<T = ()>(pub JoinHandle<T>);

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
