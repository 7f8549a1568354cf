//! Functions that are not `async`, but return a future.

use std::{cell::Cell, future::ready, pin::Pin};

use dlock_runtime::{Lease, distributed_lock};
use futures_util::{FutureExt, future::BoxFuture};

use crate::{Log, Result, is_taken, on_memory, sleep};

#[tokio::test(start_paused = true)]
async fn the_closing_async_block_runs_under_the_lock() {
    #[distributed_lock(key = "k:{id}", wait = "0s", on_busy = Ok(false))]
    fn check(id: &str) -> impl Future<Output = Result<bool>> + Send + use<> {
        let id = id.to_owned();
        async move { Ok(is_taken(&format!("k:{id}")).await) }
    }
    on_memory(async |memory| {
        let call = check(&1.to_string());
        assert!(!is_taken("k:1").await);
        assert_eq!(call.await, Ok(true));

        let _rival = memory.hold("k:1");
        assert_eq!(check("1").await, Ok(false));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_boxed_future_may_have_any_name() {
    type Reply = Pin<Box<dyn Future<Output = Result<bool>>>>;

    #[distributed_lock(key = "k")]
    fn aliased() -> Reply {
        Box::pin(async { Ok(is_taken("k").await) })
    }
    #[distributed_lock(key = "{key}")]
    fn borrowing(key: &str) -> BoxFuture<'_, Result<bool>> {
        async move { Ok(is_taken(key).await) }.boxed()
    }
    on_memory(async |_| assert_eq!((aliased().await, borrowing("k").await), (Ok(true), Ok(true))))
        .await;
}

#[tokio::test(start_paused = true)]
async fn any_other_function_runs_whole_under_the_lock() {
    #[distributed_lock(key = "k", wait = "0s")]
    fn at_once(log: &Log) -> impl Future<Output = Result> {
        log.note("ran");
        let started = ready(Ok(()));
        async move { started.await.inspect(|()| log.note("awaited")) }
    }
    #[distributed_lock(key = "k")]
    fn returning(early: bool) -> BoxFuture<'static, Result<bool>> {
        if early {
            return Box::pin(is_taken("k").map(Ok));
        }
        Box::pin(async { Ok(false) })
    }
    #[distributed_lock(key = "k")]
    fn leased(#[lease] lease: Lease) -> impl Future<Output = Result<bool>> {
        let held = lease.is_held();
        async move { Ok(held) }
    }
    on_memory(async |memory| {
        assert_eq!((returning(true).await, leased().await), (Ok(true), Ok(true)));

        let log = Log::default();
        at_once(&log).await.unwrap();
        let _rival = memory.hold("k");
        at_once(&log).await.unwrap_err();
        assert_eq!(log.take(), ["ran", "awaited"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_builds_its_future_anew_for_each_term() {
    #[distributed_lock(key = "k", leader = true, max_hold = "5s")]
    fn lead(name: String, terms: &mut u8, _: &Cell<u8>) -> impl Future<Output = Result<String>> {
        *terms += 1;
        let (name, seconds) = (name + &terms.to_string(), if *terms == 1 { 9 } else { 0 });
        async move {
            sleep(seconds).await;
            Ok(name)
        }
    }
    on_memory(async |_| {
        assert_eq!(lead("term".into(), &mut 0, &Cell::new(0)).await.unwrap(), "term2");
    })
    .await;
}
