//! The program's own code misbehaves where dlock calls it.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Wake, Waker},
};

use dlock_runtime::{Lock, LockError};
use tokio::time::sleep;

use crate::{SECOND, connect, is_free};

#[tokio::test]
async fn a_key_whose_display_fails_is_invalid() {
    let (registry, _) = connect().await;
    let half = fmt::from_fn(|f| f.write_str("order:").and(Err(fmt::Error)));
    let error = Lock::new(half).registry(&registry).acquire().await.unwrap_err();
    assert!(matches!(error, LockError::InvalidKey { reason, .. } if reason.contains("Display")));
}

#[tokio::test]
async fn a_waker_that_panics_harms_no_other_call() {
    struct Panics;

    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("a planted panic");
        }
    }

    let (registry, _) = connect().await;
    let lock = |key| Lock::new(key).registry(&registry).ttl(SECOND).wait_forever();
    let holder = lock("k").acquire().await.unwrap();
    let mut waiter = Box::pin(lock("k").acquire());
    let waker = Waker::from(Arc::new(Panics));
    assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    holder.release().await.unwrap();
    lock("other").run(|_| sleep(2 * SECOND)).await.unwrap();
    drop(waiter);
    assert!(is_free(&registry, "k").await);
}
