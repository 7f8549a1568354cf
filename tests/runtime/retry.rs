//! `safe_to_retry` is true only if no locked body has run.

use std::{cell::Cell, future::pending, time::Duration};

use dlock_runtime::{Lock, LockError};

use crate::{SECOND, connect};

#[tokio::test]
async fn a_refusal_is_safe_to_retry_unless_it_comes_from_inside_a_body() {
    let (registry, memory) = connect().await;
    let _rival = memory.hold("busy");
    let refusals = async || {
        let lock = |key| Lock::new(key).registry(&registry).wait(Duration::ZERO);
        let mut errors = vec![registry.backend("missing").unwrap_err()];
        for lock in [lock("busy"), lock(""), lock("free").ttl(Duration::ZERO)] {
            errors.push(lock.acquire().await.unwrap_err());
        }
        memory.set_unavailable(true);
        errors.push(lock("free").acquire().await.unwrap_err());
        memory.set_unavailable(false);
        errors
    };
    assert!(refusals().await.iter().all(LockError::safe_to_retry));
    let nested = Lock::new("outer").registry(&registry).run(|_| refusals()).await.unwrap();
    assert!(nested.iter().all(|error| !error.safe_to_retry() && !error.body_ran()), "{nested:?}");
}

#[tokio::test]
async fn a_lost_lock_is_not_safe_to_retry() {
    let (registry, memory) = connect().await;
    let lost = Lock::new("k").registry(&registry).run(async |_| memory.lose("k")).await;
    assert!(!lost.unwrap_err().safe_to_retry());
}

#[tokio::test(start_paused = true)]
async fn a_campaign_is_safe_to_retry_only_before_its_first_term() {
    let (registry, memory) = connect().await;
    let (lock, rival) = (Lock::new("k").registry(&registry).wait(SECOND), Cell::new(None));
    let deposed = async |_| {
        rival.set(Some(memory.hold("k")));
        memory.lose("k");
        pending::<()>().await;
    };
    for safe in [false, true] {
        let error = lock.clone().lead(&deposed).await.unwrap_err();
        assert!(matches!(error, LockError::Busy { .. }) && error.safe_to_retry() == safe);
    }
}
