//! Holders that stop, and connections that die.

use std::{env, future::pending, pin::pin, time::Duration};

use dlock_testkit::{Child, child};
use sqlx::{MySqlConnection, PgConnection};
use tokio::{sync::Notify, time::timeout};

use super::{
    Error, Outcome, SECOND,
    db::{Client, Db, Sql},
    fails,
};

on!(all => [
    a_paused_row_holder_frees_its_rows_and_commits_nothing,
    a_paused_optimistic_body_frees_its_rows_and_commits_nothing,
    a_cut_off_holder_frees_its_rows,
]);

mod direct {
    use super::*;

    on!(postgres mysql => [a_killed_connection_frees_nothing_early, dead_idle_connections_are_replaced, timeout_bounds_a_begin_and_a_rollback]);
}

/// Far less than a database's own time-outs, and enough for a loaded machine.
const PROMPTLY: Duration = Duration::from_secs(15);

#[tokio::test]
#[ignore = "the main function of a child process"]
async fn holder() {
    async fn hold<C: Sql>(db: Db<C>, optimistic: bool) {
        let lock = db.client().await.lock(0).ttl(2 * SECOND);
        let body = async |tx: &mut C, _| {
            db.add(tx, 0, 1000).await?;
            child::say("holding");
            child::lines().next();
            Outcome::Ok(())
        };
        let outcome =
            if optimistic { lock.optimistic(0, body).await } else { lock.row(body).await };
        child::say(format!("{outcome:?}"));
    }
    let [url, table, strategy] = ["URL", "TABLE", "STRATEGY"].map(|name| env::var(name).unwrap());
    if url.starts_with("mysql") {
        hold(Db::<MySqlConnection>::at(url, table), strategy == "optimistic").await;
    } else {
        hold(Db::<PgConnection>::at(url, table), strategy == "optimistic").await;
    }
}

/// The successor takes no transaction of dlock's, so it has nothing but the account to wait for.
async fn paused<C: Sql>(db: &Db<C>, strategy: &str, told: &str) {
    let client = db.start().await;
    client.lock(1).row(async |tx, _| db.read(tx, 1).await).await.unwrap();
    let env = [("URL", &*db.url), ("TABLE", &db.table), ("STRATEGY", strategy)];
    let mut holder = Child::test("transaction::faults::holder", &env);
    assert_eq!(holder.recv(), "holding");
    holder.freeze();
    let next = client.lock(0).run(async |_| db.sql("UPDATE {t} SET cents = cents + 1").await);
    timeout(PROMPTLY, next).await.unwrap().unwrap();
    holder.thaw();
    holder.send("go");
    let outcome = holder.recv();
    assert!(outcome.contains(told), "{outcome}");
    assert_eq!(db.cents().await[0], 101);
}

async fn a_paused_row_holder_frees_its_rows_and_commits_nothing<C: Sql>(db: &Db<C>) {
    paused(db, "row", "Lost").await;
}

async fn a_paused_optimistic_body_frees_its_rows_and_commits_nothing<C: Sql>(db: &Db<C>) {
    paused(db, "optimistic", "Conflict").await;
}

async fn a_cut_off_holder_frees_its_rows<C: Sql>(db: &Db<C>) {
    let (rival, (relayed, relay)) = (db.start().await, db.relayed());
    let hung = relayed.client().await.lock(0).ttl(2 * SECOND).row(async |tx: &mut C, _| {
        db.add(tx, 0, 1000).await?;
        relay.black_hole();
        pending::<Outcome>().await
    });
    super::fails!(hung.await, Lost { .. });
    rival.lock(0).wait(PROMPTLY).row(async |tx, _| db.add(tx, 0, 1).await).await.unwrap();
    assert_eq!(db.cents().await[0], 101);
}

async fn a_killed_connection_frees_nothing_early<C: Sql>(db: &Db<C>) {
    let (client, rival) = (db.start().await, db.client().await);
    let (killed, tried) = (Notify::new(), Notify::new());
    let holder = client.lock(0).row(async |tx: &mut C, _| {
        db.add(tx, 0, 1).await?;
        db.sql(&C::KILL.replace("{}", &tx.run(C::SESSION).await?[0].to_string())).await;
        killed.notify_one();
        tried.notified().await;
        Outcome::Ok(())
    });
    let next = async {
        killed.notified().await;
        let next = rival.lock(0).wait(SECOND).row(async |tx, _| db.add(tx, 0, 10).await).await;
        tried.notify_one();
        next
    };
    let (holder, next) = tokio::join!(holder, next);
    super::fails!(holder, CommitUnknown { .. });
    super::fails!(next, Busy { .. });
    assert_eq!(db.cents().await[0], 100);
}

async fn dead_idle_connections_are_replaced<C: Sql>(db: &Db<C>) {
    let (_, (relayed, relay)) = (db.start().await, db.relayed());
    let client: Client = relayed.client().await;
    for _ in 0..3 {
        let calls = (0..4).map(async |id| {
            client.lock(id).optimistic(0, async |tx, _| db.add(tx, id, 1).await).await.unwrap();
        });
        futures_util::future::join_all(calls).await;
        relay.reset();
    }
    assert_eq!(db.cents().await, [103; 4]);
}

/// A session that is never idle escapes the server's time-out.
#[tokio::test]
async fn an_optimistic_body_that_is_cut_off_mid_statement_frees_its_rows() {
    use super::db::Run;

    let db = super::db::postgres();
    let (rival, (relayed, relay)) = (db.start().await, db.relayed());
    let lock = relayed.client().await.lock(0).ttl(3 * SECOND);
    let hung = lock.optimistic(0, async |tx: &mut PgConnection, _| {
        db.add(tx, 0, 1000).await?;
        let cut = async {
            tokio::time::sleep(SECOND).await;
            relay.black_hole();
        };
        Outcome::Ok(tokio::join!(tx.run(PgConnection::HANG), cut).0?)
    });
    super::fails!(hung.await, Conflict { .. });
    let next = rival.lock(0).row(async |tx, _| db.add(tx, 0, 1).await);
    timeout(PROMPTLY, next).await.unwrap().unwrap();
    assert_eq!(db.cents().await[0], 101);
}

async fn timeout_bounds_a_begin_and_a_rollback<C: Sql>(db: &Db<C>) {
    db.start().await;
    let (relayed, relay) = db.relayed();
    let client = Client::connect(relayed.config().timeout(SECOND / 5)).await;
    // Less than any default deadline.
    let soon = SECOND * 18 / 10;
    let frozen = Notify::new();
    let mut declined = pin!(client.lock(0).row(async |_: &mut C, _| {
        relay.black_hole();
        frozen.notify_one();
        Err::<(), _>(Error::Declined)
    }));
    tokio::select! {
        outcome = &mut declined => panic!("{outcome:?}"),
        () = frozen.notified() => {}
    }
    assert!(matches!(timeout(soon, declined).await, Ok(Err(Error::Declined))));
    let begin = client.lock(1).wait(Duration::ZERO).optimistic(0, async |_: &mut C, _| Ok(()));
    fails!(timeout(soon, begin).await.unwrap(), Unavailable { .. });
}
