//! The application's own pool.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use futures_util::{FutureExt, future::join_all};
use sqlx::PgConnection;

use super::{
    Error, Outcome, SECOND,
    db::{self, Client, Db, Sql},
    fails,
};

on!(postgres pgbouncer mysql mysql_snapshot => [
    a_call_dropped_at_any_point_leaves_a_pool_of_one_clean,
    every_ending_gives_the_connection_back_as_it_was,
    twenty_holders_make_progress_on_a_pool_of_two,
    an_exhausted_pool_is_unavailable_and_frees_the_key,
    backends_with_one_url_keep_their_own_pools,
    a_call_that_is_parked_before_its_body_gives_its_key_back,
]);

async fn on_pool<C: Sql>(db: &Db<C>, size: u32) -> (Client, sqlx::Pool<C::Database>) {
    db.start().await;
    let pool = db.pool(size);
    (Client::connect(db.config().pool(pool.clone())).await, pool)
}

/// The next borrower's settings, and what it can see of uncommitted work.
async fn borrow<C: Sql>(db: &Db<C>, pool: &sqlx::Pool<C::Database>) -> (Vec<i64>, i64) {
    let mut connection = pool.acquire().await.unwrap();
    assert!(!connection.is_in_transaction());
    let settings = connection.run(C::SETTINGS).await.unwrap();
    let cents = db.read(&mut connection, 0).await.unwrap();
    connection.run("BEGIN; COMMIT").await.unwrap();
    (settings, cents)
}

async fn a_call_dropped_at_any_point_leaves_a_pool_of_one_clean<C: Sql>(db: &Db<C>) {
    // The delay makes each round trip an await point.
    let (relayed, relay) = db.relayed();
    let (client, pool) = on_pool(&relayed, 1).await;
    relay.delay(SECOND / 500);
    let (settings, _) = borrow(db, &pool).await;
    let body = async |tx: &mut C, _| {
        db.add(tx, 0, 1).await?;
        db.add(tx, 0, 1).await
    };
    for optimistic in [false, true] {
        for polls in 1.. {
            let finished = {
                let lock = client.lock(0);
                let mut call = pin!(async {
                    if optimistic { lock.optimistic(1, body).await } else { lock.row(body).await }
                });
                let mut left = polls;
                poll_fn(|cx| match call.as_mut().poll(cx) {
                    Poll::Pending if left > 1 => {
                        left -= 1;
                        Poll::Pending
                    }
                    polled => Poll::Ready(polled.map(Outcome::unwrap).is_ready()),
                })
                .await
            };
            let (now, cents) = borrow(db, &pool).await;
            assert_eq!((&now, cents % 2), (&settings, 0), "after {polls} polls");
            // Well before a lease could run out.
            client.lock(0).wait(15 * SECOND).run(async |_| ()).await.unwrap();
            if finished {
                assert!(polls > 4);
                break;
            }
        }
    }
    let panicking = client.lock(0).row(async |tx: &mut C, _| -> Outcome {
        db.add(tx, 0, 1).await?;
        panic!("in the body");
    });
    assert!(std::panic::AssertUnwindSafe(panicking).catch_unwind().await.is_err());
    let (now, cents) = borrow(db, &pool).await;
    assert_eq!((now, cents % 2), (settings, 0));
}

async fn every_ending_gives_the_connection_back_as_it_was<C: Sql>(db: &Db<C>) {
    let ((client, pool), rival) = (on_pool(db, 1).await, db.client().await);
    let session = async || pool.acquire().await.unwrap().run(C::SESSION).await.unwrap();
    let ((settings, _), before) = (borrow(db, &pool).await, session().await);
    for (ending, cents) in [("commit", 102), ("decline", 102), ("conflict", 102)] {
        let body = async |tx: &mut C, _| {
            db.add(tx, 0, 1).await?;
            match ending {
                "decline" => Err(Error::Declined),
                "conflict" => Ok(rival.lock(0).wait(Duration::ZERO).run(async |_| ()).await?),
                _ => Ok(()),
            }
        };
        assert_eq!(client.lock(0).row(body).await.is_ok(), ending == "commit");
        assert_eq!(borrow(db, &pool).await.0, settings, "{ending}");
        assert_eq!(client.lock(0).optimistic(0, body).await.is_ok(), ending == "commit");
        assert_eq!(borrow(db, &pool).await, (settings.clone(), cents), "{ending}");
    }
    // A pooler hands out any session.
    assert!(db.url == db::pgbouncer().url || session().await == before);
}

async fn twenty_holders_make_progress_on_a_pool_of_two<C: Sql>(db: &Db<C>) {
    let (client, _pool) = on_pool(db, 2).await;
    let calls = (0..20).map(async |n| {
        let (lock, body) =
            (client.all(&[n % 4, 4 + n]), async |tx: &mut C, _| db.add(tx, n % 4, 1).await);
        if n % 3 == 0 { lock.optimistic(3, body).await } else { lock.row(body).await }
    });
    join_all(calls).await.into_iter().for_each(Outcome::unwrap);
    assert_eq!(db.cents().await, [105; 4]);
}

async fn an_exhausted_pool_is_unavailable_and_frees_the_key<C: Sql>(db: &Db<C>) {
    let (client, pool) = on_pool(db, 1).await;
    let _borrowed = pool.acquire().await.unwrap();
    let lock = client.lock(0).wait(Duration::ZERO);
    fails!(lock.clone().row(async |tx, _| db.add(tx, 0, 1).await).await, Unavailable { .. });
    lock.run(async |_| ()).await.unwrap();
}

#[test]
fn dlock_s_own_pool_serves_one_runtime_after_another() {
    let db = db::postgres();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (client, idle) = (runtime().block_on(db.start()), runtime());
    let add = || client.lock(0).row(async |tx: &mut PgConnection, _| db.add(tx, 0, 1).await);
    idle.block_on(add()).unwrap();
    runtime().block_on(add()).unwrap();
    runtime().block_on(add()).unwrap();
    assert_eq!(idle.block_on(db.cents())[0], 103);
}

async fn backends_with_one_url_keep_their_own_pools<C: Sql>(db: &Db<C>) {
    let (open, closed) = (db.pool(1), db.pool(1));
    let config = dlock_runtime::configure().backend("a", db.config().pool(open));
    let config = config.backend("b", db.config().pool(closed.clone()));
    let client = Client(config.connect().await.unwrap());
    closed.close().await;
    let row = |backend| client.lock(0).backend(backend).row(async |_: &mut C, _| Outcome::Ok(()));
    fails!(row("b").await, Config { .. });
    // The two still share their locks.
    client.lock(0).backend("b").run(|_| row("a")).await.unwrap().unwrap();
}

async fn a_call_that_is_parked_before_its_body_gives_its_key_back<C: Sql>(db: &Db<C>) {
    let ((client, pool), rival) = (on_pool(db, 1).await, db.client().await);
    let only_connection = pool.acquire().await.unwrap();
    let lock = client.lock(0).ttl(2 * SECOND).wait(20 * SECOND);
    let mut parked = Box::pin(lock.row(async |tx: &mut C, _| db.add(tx, 0, 1).await));
    assert!(tokio::time::timeout(SECOND, &mut parked).await.is_err());
    rival.lock(0).wait(10 * SECOND).run(async |_| drop(only_connection)).await.unwrap();
    parked.await.unwrap();
    assert_eq!(db.cents().await[0], 101);
}
