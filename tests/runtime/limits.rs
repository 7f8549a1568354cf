use std::{future::pending, time::Duration};

use dlock_runtime::{Lock, LockError, Loss, OnLost};
use tokio::time::{Instant, sleep};

use crate::{SECOND, connect, is_free, loss};

#[tokio::test(start_paused = true)]
async fn max_hold_ends_even_a_body_that_may_finish() {
    let (registry, _) = connect().await;
    let lock = Lock::new("k").registry(&registry).max_hold(5 * SECOND).on_lost(OnLost::Finish);
    let start = Instant::now();
    assert_eq!(loss(lock.run(|_| pending::<()>()).await), Loss::MaxHold);
    assert_eq!(start.elapsed(), 5 * SECOND);
    assert!(is_free(&registry, "k").await);
}

#[tokio::test]
async fn max_hold_frees_the_key_of_a_body_that_blocks_its_runtime() {
    let (registry, _) = connect().await;
    let lock = Lock::new("k").registry(&registry).ttl(SECOND);
    let rival = lock.clone().wait(20 * SECOND);
    let result = lock.max_hold(SECOND / 10).run(async |_| {
        let runtime = || tokio::runtime::Runtime::new().unwrap();
        std::thread::spawn(move || runtime().block_on(rival.run(async |_| ())))
            .join()
            .unwrap()
            .unwrap();
    });
    assert_eq!(loss(result.await), Loss::MaxHold);
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_lasts_one_ttl() {
    let (registry, _) = connect().await;
    let lock = Lock::new("k").registry(&registry).ttl(60 * SECOND).renew(false);
    assert_eq!(lock.clone().run(|_| sleep(59 * SECOND)).await, Ok(()));
    assert_eq!(loss(lock.run(|_| sleep(61 * SECOND)).await), Loss::NotRenewed);
}

#[tokio::test(start_paused = true)]
async fn min_hold_counts_from_the_grant_and_only_after_success() {
    let (registry, _) = connect().await;
    let lock = Lock::new("job").registry(&registry).min_hold(60 * SECOND);
    let failed = lock.clone().try_run(async |_| Err::<(), _>(std::io::Error::other("no"))).await;
    assert!(failed.is_err() && is_free(&registry, "job").await);

    lock.clone().run(|_| sleep(20 * SECOND)).await.unwrap();
    sleep(39 * SECOND).await;
    assert!(matches!(lock.clone().acquire().await, Err(LockError::Busy { .. })));
    sleep(2 * SECOND).await;
    lock.run(async |_| ()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_nested_min_hold_outlasts_its_caller() {
    let (registry, _) = connect().await;
    let nested = Lock::new("job").min_hold(60 * SECOND).run(async |_| ());
    Lock::new("job").registry(&registry).run(|_| nested).await.unwrap().unwrap();
    assert!(!is_free(&registry, "job").await);
}

#[tokio::test]
async fn remaining_is_within_ttl_and_zero_at_the_end() {
    let (registry, _) = connect().await;
    let guard = Lock::new("k").registry(&registry).ttl(60 * SECOND).acquire().await.unwrap();
    let lease = guard.lease().clone();
    assert!((30 * SECOND..60 * SECOND).contains(&lease.remaining()));
    guard.release().await.unwrap();
    assert_eq!(lease.remaining(), Duration::ZERO);
}

#[tokio::test]
async fn senseless_settings_are_refused_before_the_body() {
    let (registry, _) = connect().await;
    let lock = || Lock::new("k").registry(&registry);
    for (lock, cause) in [
        (lock().ttl(Duration::ZERO), "`ttl` is 0s; it must be from 100ms to 1day"),
        (lock().ttl(Duration::MAX), "`ttl`"),
        (lock().wait(Duration::MAX / 2), "`wait`"),
        (lock().max_hold(Duration::ZERO), "`max_hold`"),
        (lock().min_hold(Duration::MAX), "`min_hold`"),
        (lock().permits(0), "at least 1"),
        (lock().permits(2).shared(), "not both"),
        (Lock::all(0..).registry(&registry), "at most 10000 keys"),
        (Lock::all([""; 0]).registry(&registry), "list of keys is empty"),
    ] {
        let error = lock.run(async |_| unreachable!()).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn max_hold_frees_a_grant_that_is_never_polled() {
    let (registry, memory) = connect().await;
    let (lock, rival) = (Lock::new("k").registry(&registry).ttl(SECOND), memory.hold("k"));
    let mut parked = Box::pin(lock.clone().max_hold(SECOND / 10).acquire());
    assert!(futures_util::FutureExt::now_or_never(&mut parked).is_none());
    drop(rival);
    lock.wait(20 * SECOND).run(async |_| ()).await.unwrap();
}

#[tokio::test]
async fn a_fixed_lease_that_is_not_collected_goes_back_and_its_call_queues_again() {
    let (registry, memory) = connect().await;
    let (lock, rival) = (Lock::new("k").registry(&registry).ttl(SECOND / 5), memory.hold("k"));
    let mut parked = Box::pin(lock.clone().renew(false).wait(SECOND / 10).run(async |_| ()));
    assert!(futures_util::FutureExt::now_or_never(&mut parked).is_none());
    drop(rival);
    lock.wait(20 * SECOND).run(async |_| ()).await.unwrap();
    assert_eq!(parked.await, Ok(()));
}
