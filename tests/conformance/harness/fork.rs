//! A worker that forks.

#![expect(unsafe_code, reason = "there is no safe way to fork")]

use std::io::{Read, Write};

use dlock_runtime::configure;
use futures_util::FutureExt;

use super::*;

/// Takes `lock` and forks. Checks that the child has no lease, takes no lock and frees none.
pub(super) async fn while_holding(lock: Lock) -> Result<(), LockError> {
    let guard = lock.clone().acquire().await?;
    let (mut from_child, mut to_parent) = std::io::pipe().unwrap();
    // SAFETY: the child waits for nothing that another thread may have held, and never returns.
    if unsafe { libc::fork() } == 0 {
        let held = guard.lease().is_held();
        let errors = [
            token(lock).now_or_never().and_then(Result::err),
            configure().fallback("memory://").connect().now_or_never().and_then(Result::err),
        ];
        let says_why = |error: &Option<LockError>| matches!(error, Some(LockError::Config { reason, .. }) if reason.contains("fork"));
        let released = guard.release().now_or_never().map(|result| result.is_ok());
        _ = write!(to_parent, "{held} {} {released:?}", errors.iter().all(says_why));
        // SAFETY: this only ends the process.
        unsafe { libc::_exit(0) }
    }
    drop(to_parent);
    let mut report = String::new();
    from_child.read_to_string(&mut report).unwrap();
    assert_eq!(report, "false true Some(false)");
    // Long enough for a renewal to find the claim gone.
    guard.run(sleep(SHORT / 2)).await
}
