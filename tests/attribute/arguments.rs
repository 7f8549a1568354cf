//! Each argument reaches the lock.

use std::{io, time::Duration};

use dlock_runtime::{Lease, LockError, Loss, configure, distributed_lock};
use tokio::{join, time::Instant};

use crate::{Log, Result, is_taken, on_memory, sleep};

/// Defines a function that sleeps under the key "k".
macro_rules! sleeper {
    ($name:ident($($params:tt)*), $($args:tt)*) => {
        #[distributed_lock(key = "k", $($args)*)]
        async fn $name(seconds: u64, $($params)*) -> Result {
            sleep(seconds).await;
            Ok(())
        }
    };
}

fn waited(result: Result) -> Duration {
    match result.unwrap_err() {
        LockError::Busy { waited, .. } => waited,
        error => panic!("{error}"),
    }
}

fn loss(result: Result) -> Loss {
    match result.unwrap_err() {
        LockError::Lost { reason, .. } => reason,
        error => panic!("{error}"),
    }
}

/// The whole seconds that `future` takes on the paused clock.
async fn seconds(future: impl Future) -> u64 {
    let start = Instant::now();
    future.await;
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn calls_joined_in_one_task_take_turns_and_nested_ones_re_enter() {
    sleeper!(plain(),);
    #[distributed_lock(key = "k")]
    async fn outer() -> Result<u64> {
        Ok(seconds(async { assert_eq!(join!(plain(1), plain(1)), (Ok(()), Ok(()))) }).await)
    }
    on_memory(async |_| {
        assert_eq!(seconds(async { join!(plain(1), plain(1)) }).await, 2);
        assert_eq!(outer().await, Ok(2));
        assert!(!is_taken("k").await);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn durations_are_literals_in_any_case_or_expressions() {
    sleeper!(default(),);
    sleeper!(by_ttl(), ttl = " 1M 30S ");
    sleeper!(by_wait(), wait = "1500 ms");
    sleeper!(computed(ttl: Duration), ttl = ttl / 2);
    on_memory(async |memory| {
        let _rival = memory.hold("k");
        assert_eq!(waited(default(0).await).as_secs(), 60);
        assert_eq!(waited(by_ttl(0).await).as_secs(), 180);
        assert_eq!(waited(by_wait(0).await).as_millis(), 1500);
        assert_eq!(waited(computed(0, Duration::from_secs(4)).await).as_secs(), 4);
        assert!(matches!(computed(0, Duration::ZERO).await, Err(LockError::Config { .. })));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_runtime_accepts_the_extremes_that_compile() {
    sleeper!(least(), ttl = "100ms", wait = "0s", max_hold = "1ms", min_hold = "1ms");
    sleeper!(most(), ttl = "24h", wait = "365days", max_hold = "365days", min_hold = "365days");
    on_memory(async |_| {
        assert!(!matches!(least(0).await, Err(LockError::Config { .. })));
        assert_eq!(most(0).await, Ok(()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn forever_outlasts_the_default_wait() {
    sleeper!(patient(), wait = " Forever ");
    on_memory(async |_| assert_eq!(join!(patient(200), patient(0)), (Ok(()), Ok(())))).await;
}

#[tokio::test(start_paused = true)]
async fn on_busy_is_lazy_and_has_the_arguments() {
    #[distributed_lock(key = "k", wait = "0s", on_busy = { log.note("busy"); Ok(name + &part) })]
    async fn call(name: String, (part, _): (String, u8), log: &Log) -> Result<String> {
        Ok(name)
    }
    on_memory(async |memory| {
        let log = Log::default();
        assert_eq!(call("a".into(), ("b".into(), 0), &log).await.unwrap(), "a");
        assert_eq!(log.take(), [""; 0]);
        let _rival = memory.hold("k");
        assert_eq!(call("a".into(), ("b".into(), 0), &log).await.unwrap(), "ab");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn on_busy_catches_neither_a_nested_busy_nor_another_error() {
    sleeper!(inner(),);
    #[distributed_lock(key = "outer", on_busy = Ok(()))]
    async fn outer() -> Result {
        inner(0).await
    }
    on_memory(async |memory| {
        let _rival = memory.hold("k");
        assert_eq!(outer().await.unwrap_err().key(), "k");
        memory.set_unavailable(true);
        assert!(matches!(outer().await, Err(LockError::Unavailable { .. })));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn on_error_serves_any_return_type_before_and_after_the_body() {
    #[distributed_lock(key = "k", max_hold = "5s", on_error = |it| format!("{id} {}", it.body_ran()))]
    async fn text(id: u64) -> String {
        sleep(id).await;
        "done".into()
    }
    #[distributed_lock(key = "k", on_error = drop)]
    async fn unit(log: &Log) {
        log.note("ran");
    }
    on_memory(async |memory| {
        assert_eq!([text(1).await, text(9).await], ["done", "9 true"]);
        let (_rival, log) = (memory.hold("k"), Log::default());
        assert_eq!(text(1).await, "1 false");
        unit(&log).await;
        assert_eq!(log.take(), [""; 0]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn errors_convert_into_anyhow_and_io() {
    #[distributed_lock(key = "k")]
    async fn any() -> anyhow::Result<u8> {
        Ok("7".parse()?)
    }
    #[distributed_lock(key = "k")]
    async fn io() -> io::Result<()> {
        Ok(())
    }
    on_memory(async |memory| {
        assert_eq!(any().await.unwrap(), 7);
        let _rival = memory.hold("k");
        assert!(any().await.unwrap_err().is::<LockError>());
        assert_eq!(io().await.unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_and_max_hold_end_the_body() {
    sleeper!(renewed(), ttl = "5s");
    sleeper!(fixed(), ttl = "5s", renew = false);
    sleeper!(limited(), max_hold = "5s");
    on_memory(async |_| {
        assert_eq!(renewed(20).await, Ok(()));
        assert_eq!(loss(fixed(20).await), Loss::NotRenewed);
        assert_eq!(loss(limited(20).await), Loss::MaxHold);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn on_lost_decides_whether_the_body_goes_on() {
    sleeper!(cancel(), on_lost = "cancel");
    sleeper!(finish(), on_lost = " FINISH");
    on_memory(async |memory| {
        let lose = async || {
            sleep(1).await;
            assert!(memory.lose("k"));
        };
        assert_eq!(seconds(async { loss(join!(cancel(9), lose()).0) }).await, 1);
        assert_eq!(seconds(async { loss(join!(finish(9), lose()).0) }).await, 9);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn min_hold_keeps_the_key_only_after_a_success() {
    #[distributed_lock(key = "a", min_hold = "1m")]
    async fn job(result: io::Result<()>) -> io::Result<()> {
        result
    }
    #[distributed_lock(key = "b", min_hold = "1m", on_error = |_| Err(()))]
    async fn handled(result: Result<(), ()>) -> Result<(), ()> {
        result
    }
    #[distributed_lock(key = "c", min_hold = "1m", on_error = |_| None)]
    async fn plain() -> Option<()> {
        None
    }
    on_memory(async |_| {
        assert!(job(Err(io::Error::other("no"))).await.is_err() && !is_taken("a").await);
        assert!(job(Ok(())).await.is_ok() && is_taken("a").await);
        assert!(handled(Err(())).await.is_err() && !is_taken("b").await);
        assert!(handled(Ok(())).await.is_ok() && is_taken("b").await);
        assert!(plain().await.is_none() && is_taken("c").await);
        sleep(61).await;
        assert!(job(Ok(())).await.is_ok());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn readers_share_and_permits_count() {
    sleeper!(read(), mode = "Shared");
    sleeper!(two(), permits = 2);
    sleeper!(some(limit: u32), permits = limit);
    on_memory(async |_| {
        assert_eq!(seconds(async { join!(read(5), read(5), read(5)) }).await, 5);
        assert_eq!(seconds(async { join!(two(5), two(5), two(5)) }).await, 10);
        assert_eq!(seconds(async { join!(some(5, 1), some(5, 1), some(5, 1)) }).await, 15);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_fair_lock_is_never_passed_within_the_process() {
    #[distributed_lock(key = "k", fair = true)]
    async fn passes(#[lease] lease: Lease) -> Result<u64> {
        tokio::task::yield_now().await;
        Ok(lease.token() % 1024)
    }
    on_memory(async |_| assert_eq!(join!(passes(), passes()), (Ok(0), Ok(0)))).await;
}

#[tokio::test(start_paused = true)]
async fn the_backend_is_a_name_in_any_case_or_a_constant() {
    const SECOND: &str = "b";
    sleeper!(first(), backend = " A ", wait = "0s");
    sleeper!(second(), backend = SECOND, wait = "0s");
    let config = configure().backend("a", "memory://attribute-a").backend("b", "memory://");
    let registry = config.connect().await.unwrap();
    let _rival = registry.backend("a").unwrap().memory().unwrap().hold("k");
    assert!(matches!(registry.scope(first(0)).await, Err(LockError::Busy { .. })));
    assert_eq!(registry.scope(second(0)).await, Ok(()));
}
