use std::future::pending;

use dlock_runtime::{Lock, LockError, Loss, OnLost};
use tokio::time::{Instant, sleep};

use crate::{SECOND, connect, is_free, loss};

#[tokio::test(start_paused = true)]
async fn bodies_wind_down_and_may_re_enter_while_waiters_are_refused() {
    let (registry, _) = connect().await;
    let lock = Lock::new("k").registry(&registry);
    let holder = lock.clone().run(async |lease| {
        lease.stopping().await;
        Lock::new("k").run(|_| sleep(2 * SECOND)).await
    });
    let start = Instant::now();
    let (holder, waiter, ()) =
        tokio::join!(biased; holder, lock.clone().acquire(), registry.shutdown(10 * SECOND));
    assert_eq!((holder, start.elapsed()), (Ok(Ok(())), 2 * SECOND));
    assert!(matches!(waiter, Err(LockError::ShuttingDown { .. })));
    assert!(matches!(lock.acquire().await, Err(LockError::ShuttingDown { .. })));
    assert!(matches!(registry.health().await, Err(LockError::ShuttingDown { .. })));
}

#[tokio::test(start_paused = true)]
async fn the_end_of_grace_cancels_bodies_and_frees_only_what_stopped() {
    let (registry, _) = connect().await;
    let guard = Lock::new("guard").registry(&registry).acquire().await.unwrap();
    let hung = Lock::new("body").registry(&registry).on_lost(OnLost::Finish);
    let (hung, ()) = tokio::join!(biased; hung.run(|_| pending::<()>()), registry.shutdown(SECOND));
    assert_eq!(loss(hung), Loss::Shutdown);
    assert!(is_free(&registry, "body").await);
    assert!(!guard.lease().is_held() && !is_free(&registry, "guard").await);
}

#[tokio::test(start_paused = true)]
async fn a_running_body_waits_for_and_takes_new_keys_during_the_grace() {
    let (registry, memory) = connect().await;
    let rival = memory.hold("stock");
    let order = Lock::new("order").registry(&registry).run(async |lease| {
        let stock = Lock::new("stock").run(async |_| ());
        let freed = async {
            lease.stopping().await;
            sleep(SECOND).await;
            drop(rival);
        };
        tokio::join!(stock, freed).0?;
        Lock::new("ledger").run(async |_| ()).await
    });
    let (order, ()) = tokio::join!(biased; order, registry.shutdown(20 * SECOND));
    assert_eq!(order, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_listens_and_goes_on_is_stopped_at_the_end_of_the_grace() {
    let (registry, _) = connect().await;
    let leader = Lock::new("k").registry(&registry).lead(async |_| {
        // A nested call listens on the leader's behalf.
        Lock::new("k").run(async |lease| lease.stopping().await).await.unwrap();
        pending::<()>().await;
    });
    let start = Instant::now();
    let (leader, ()) = tokio::join!(biased; leader, registry.shutdown(20 * SECOND));
    assert_eq!((loss(leader), start.elapsed()), (Loss::Shutdown, 20 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn only_a_min_hold_makes_shutdown_outwait_the_timeout() {
    for (min_hold, waits) in [(None, 2..3), (Some(3600 * SECOND), 25..30)] {
        let (registry, memory) = connect().await;
        let lock = min_hold.into_iter().fold(Lock::new("k").registry(&registry), Lock::min_hold);
        lock.run(async |_| memory.set_unavailable(true)).await.unwrap();
        let start = Instant::now();
        registry.shutdown(SECOND).await;
        assert!(waits.contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
    }
}
