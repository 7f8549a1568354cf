use std::{future::pending, sync::mpsc, time::Duration};

use dlock_runtime::{Lock, LockError, Loss, configure};
use tokio::task::LocalSet;

use crate::{Room, SECOND, connect, is_free, loss};

fn once(key: &str) -> Lock {
    Lock::new(key).wait(Duration::ZERO)
}

#[tokio::test(start_paused = true)]
async fn joined_nested_calls_exclude_each_other_unless_all_read() {
    let (registry, _) = connect().await;
    for (nested, most) in [(Lock::new("k"), 1), (Lock::new("k").shared(), 2)] {
        let room = Room::default();
        let call = || nested.clone().run(|_| room.visit(SECOND));
        let both = Lock::new("k").registry(&registry).run(async |_| tokio::join!(call(), call()));
        assert_eq!(both.await, Ok((Ok(()), Ok(()))));
        assert_eq!(room.most(), most);
    }
}

#[tokio::test]
async fn a_nested_call_takes_only_the_keys_it_lacks() {
    let (registry, memory) = connect().await;
    let outer = Lock::new("b").registry(&registry).run(async |outer| {
        let inner = Lock::all(["c", "b", "a"]).run(async |inner| inner.token_for("b")).await;
        assert_eq!(inner, Ok(Some(outer.token())));
        assert!(is_free(&registry, "a").await && !is_free(&registry, "b").await);

        memory.set_unavailable(true);
        assert_eq!(once("b").run(async |inner| inner.token()).await, Ok(outer.token()));
        memory.set_unavailable(false);
    });
    outer.await.unwrap();
}

#[tokio::test]
async fn an_upgrade_is_a_deadlock_that_names_both_functions() {
    let (registry, _) = connect().await;
    let lock = || Lock::new("k").registry(&registry).label("outer");
    for outer in [lock().shared(), lock().permits(2)] {
        let inner = Lock::new("k").label("inner").run(async |_| ());
        let error = outer.run(|_| inner).await.unwrap().unwrap_err();
        assert!(matches!(error, LockError::Deadlock { .. }));
        assert!(["`inner`", "`outer`"].iter().all(|name| error.to_string().contains(name)));
    }
}

#[tokio::test]
async fn an_alias_re_enters_and_another_backend_does_not() {
    let config = configure().backend("a", "memory://").alias("also", "a");
    let registry = config.backend("b", "memory://other").connect().await.unwrap();
    let _rival = registry.backend("b").unwrap().memory().unwrap().hold("k");
    let nested = async |_| {
        (
            once("k").backend("also").run(async |_| ()).await,
            once("k").backend("b").run(async |_| ()).await,
        )
    };
    let results = Lock::new("k").registry(&registry).backend("a").run(nested).await.unwrap();
    assert!(matches!(results, (Ok(()), Err(LockError::Busy { .. }))), "{results:?}");
}

#[tokio::test]
async fn a_task_polled_inside_the_body_is_still_a_rival() {
    let (registry, _) = connect().await;
    let call = Lock::new("k").registry(&registry).run(async |_| {
        let local = LocalSet::new();
        local.run_until(local.spawn_local(once("k").run(async |_| ()))).await.unwrap()
    });
    assert!(matches!(call.await, Ok(Err(LockError::Busy { .. }))));
}

#[tokio::test]
async fn a_scoped_task_and_an_escaped_guard_end_with_the_call() {
    let (registry, _) = connect().await;
    let call = Lock::new("k").registry(&registry).run(async |lease| {
        let task = tokio::spawn(lease.scope(pending::<()>()));
        tokio::task::yield_now().await;
        (task, Lock::new("k").acquire().await.unwrap())
    });
    let (task, guard) = call.await.unwrap();
    assert_eq!(loss(task.await.unwrap()), Loss::Released);
    assert_eq!(loss(guard.release().await), Loss::Released);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_key_is_not_freed_while_a_scoped_task_is_mid_poll() {
    let (registry, _) = connect().await;
    let (entered, inside) = tokio::sync::oneshot::channel();
    let (resume, paused) = mpsc::channel();
    let guard = Lock::new("k").registry(&registry).acquire().await.unwrap();
    let task = tokio::spawn(guard.lease().scope(async move {
        entered.send(()).unwrap();
        paused.recv().unwrap()
    }));
    inside.await.unwrap();
    drop(guard);
    assert!(!is_free(&registry, "k").await);
    resume.send(()).unwrap();
    assert_eq!(loss(task.await.unwrap()), Loss::Released);
    assert!(is_free(&registry, "k").await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_key_is_not_freed_while_the_body_of_an_escaped_guard_is_mid_poll() {
    let (registry, _) = connect().await;
    let (entered, inside) = tokio::sync::oneshot::channel();
    let (resume, paused) = mpsc::channel();
    let outer = Lock::new("k").registry(&registry).acquire().await.unwrap();
    let escaped = outer.lease().scope(Lock::new("k").acquire()).await.unwrap().unwrap();
    let task = tokio::spawn(escaped.run(async move {
        entered.send(()).unwrap();
        paused.recv().unwrap()
    }));
    inside.await.unwrap();
    drop(outer);
    assert!(!is_free(&registry, "k").await);
    resume.send(()).unwrap();
    assert_eq!(loss(task.await.unwrap()), Loss::Released);
    assert!(is_free(&registry, "k").await);
}

#[tokio::test]
async fn a_cancelled_nested_call_leaves_the_gate_open() {
    let (registry, _) = connect().await;
    let call = Lock::new("k").registry(&registry).run(async |_| {
        let hung = Lock::new("k").run(|_| pending::<()>());
        assert!(futures_util::FutureExt::now_or_never(hung).is_none());
        once("k").run(async |_| ()).await
    });
    assert_eq!(call.await, Ok(Ok(())));
}

#[tokio::test]
async fn no_nested_call_starts_on_a_lost_lease() {
    let (registry, memory) = connect().await;
    let lock = Lock::new("k").registry(&registry).on_lost(dlock_runtime::OnLost::Finish);
    let call = lock.clone().run(async |_| {
        memory.lose("k");
        assert_eq!(loss(lock.clone().run(async |_| unreachable!()).await), Loss::Gone);
        assert_eq!(loss(lock.clone().acquire().await), Loss::Gone);
    });
    assert_eq!(loss(call.await), Loss::Gone);
}
