//! What dlock hears of its process: that it has forked, and that it is exiting.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Why a forked child can't lock.
pub(crate) const FORKED: &str = "this process was forked after dlock had started, so it has its \
    parent's claims and none of dlock's threads; fork first, and call `install()` in each process";

static IS_FORK: AtomicBool = AtomicBool::new(false);

/// Whether this process is a copy of the one that called [`watch_for_fork`].
#[inline]
pub(crate) fn is_fork() -> bool {
    IS_FORK.load(Relaxed)
}

/// Asking for the process id instead would cost every poll a system call.
#[cfg(unix)]
#[expect(unsafe_code, reason = "neither std nor rustix wraps the call")]
pub(crate) fn watch_for_fork() {
    extern "C" fn in_child() {
        IS_FORK.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// Has `hook` called when `main` returns or [`std::process::exit`] is called.
#[cfg(unix)]
#[expect(unsafe_code, reason = "neither std nor rustix wraps the call")]
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook is a safe function, and lives for as long as the program.
    unsafe { libc::atexit(hook) };
}

#[cfg(not(unix))]
pub(crate) fn watch_for_fork() {}

#[cfg(not(unix))]
pub(crate) fn at_exit(_: extern "C" fn()) {}
