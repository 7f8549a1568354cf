//! Fences in PostgreSQL, MySQL and SQLite.

use std::time::Duration;

use dlock_runtime::{Fences, Lease, Lock, LockError};
use dlock_testkit::Sqlite;
use futures_util::future::join_all;
use sqlx::{MySqlConnection, PgConnection, SqliteConnection};
use tokio::time::timeout;

use super::{assert_config, assert_fenced, memory, old_and_new};
use crate::transaction::{
    Outcome,
    db::{self, MYSQL, POSTGRES, Run},
    fails,
};

macro_rules! everywhere {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn postgres() {
                $test::<PgConnection>(&POSTGRES.url(), &format!("f{}", &stringify!($test)[..30])).await;
            }

            #[tokio::test]
            async fn mysql() {
                $test::<MySqlConnection>(&MYSQL.url(), &format!("f{}", &stringify!($test)[..30])).await;
            }

            #[tokio::test]
            async fn sqlite() {
                let file = Sqlite::start();
                $test::<SqliteConnection>(&format!("{}?mode=rwc", file.url()), "f").await;
            }
        }
    )*};
}

everywhere!(
    one_newer_key_among_many_refuses_the_write,
    a_newer_holder_waits_for_an_older_transaction,
    a_rolled_back_or_unrelated_write_fences_nobody,
    misuse_and_newer_formats_are_named_and_change_nothing,
);

trait Store: Run<Database: sqlx::Database<Connection = Self>> {}

impl<C: Run<Database: sqlx::Database<Connection = C>>> Store for C {}

/// Creates the table from four connections at once.
async fn set_up<C: Store>(url: &str, table: &str) -> (Fences, C) {
    let fences = Fences::named(table);
    let create = async |_| fences.create(&mut C::connect(url).await.unwrap()).await.unwrap();
    join_all((0..4).map(create)).await;
    (fences, C::connect(url).await.unwrap())
}

async fn write<C: Store>(fences: &Fences, lease: &Lease, on: &mut C) -> Result<(), LockError> {
    let mut tx = on.begin().await.unwrap();
    fences.check(lease, &mut tx).await?;
    tx.commit().await.unwrap();
    Ok(())
}

async fn one_newer_key_among_many_refuses_the_write<C: Store>(url: &str, table: &str) {
    let (fences, mut connection) = set_up::<C>(url, table).await;
    let keys: Vec<_> =
        (0..1200).map(|n| format!("{}'é\\{{names}}; {n}", ["a", "B"][n % 2])).collect();
    let (old, new) = old_and_new(&memory("shop").await, &keys, &keys[998]).await;
    write(&fences, old.lease(), &mut connection).await.unwrap();
    write(&fences, new.lease(), &mut connection).await.unwrap();
    assert_fenced(write(&fences, old.lease(), &mut connection).await, &keys[998]);
    write(&fences, new.lease(), &mut connection).await.unwrap();
}

async fn a_newer_holder_waits_for_an_older_transaction<C: Store>(url: &str, table: &str) {
    let (fences, mut first) = set_up::<C>(url, table).await;
    let (old, new) = old_and_new(&memory("shop").await, &["k".into()], "k").await;
    write(&fences, old.lease(), &mut first).await.unwrap();
    let mut tx = first.begin().await.unwrap();
    fences.check(old.lease(), &mut tx).await.unwrap();
    let mut second = C::connect(url).await.unwrap();
    let mut newer = Box::pin(write(&fences, new.lease(), &mut second));
    assert!(timeout(Duration::from_millis(300), &mut newer).await.is_err());
    tx.commit().await.unwrap();
    newer.await.unwrap();
    assert_fenced(write(&fences, old.lease(), &mut first).await, "k");
}

async fn a_rolled_back_or_unrelated_write_fences_nobody<C: Store>(url: &str, table: &str) {
    let (fences, mut connection) = set_up::<C>(url, table).await;
    let registry = memory("shop").await;
    let (old, new) = old_and_new(&registry, &["k".into()], "k").await;
    fences.check(new.lease(), &mut connection.begin().await.unwrap()).await.unwrap();
    let (_, elsewhere) = old_and_new(&memory("other").await, &["k".into()], "k").await;
    write(&fences, elsewhere.lease(), &mut connection).await.unwrap();
    for key in ["K", "k "] {
        let (_, neighbour) = old_and_new(&registry, &[key.into()], key).await;
        write(&fences, neighbour.lease(), &mut connection).await.unwrap();
    }
    write(&fences, old.lease(), &mut connection).await.unwrap();
}

async fn misuse_and_newer_formats_are_named_and_change_nothing<C: Store>(url: &str, table: &str) {
    let (fences, mut connection) = set_up::<C>(url, table).await;
    let lock = Lock::new("k").registry(&memory("shop").await);
    for lock in [lock.clone().shared(), lock.clone().permits(2)] {
        let guard = lock.acquire().await.unwrap();
        assert_config(write(&fences, guard.lease(), &mut connection).await, "exclusive");
    }
    let guard = lock.acquire().await.unwrap();
    let lease = guard.lease();
    for _ in 0..100 {
        drop(connection.begin().await.unwrap());
        assert_config(fences.check(lease, &mut connection).await, "`begin`");
    }
    assert_config(fences.create(&mut connection.begin().await.unwrap()).await, "outside");
    assert_config(write(&Fences::named("absent"), lease, &mut connection).await, "Fences::create");
    assert_config(write(&Fences::named("a; --"), lease, &mut connection).await, "table name");

    write(&fences, lease, &mut connection).await.unwrap();
    connection.run(format!("UPDATE {table}_fences SET format = 2, token = 0")).await.unwrap();
    assert_config(write(&fences, lease, &mut connection).await, "format 2");
    assert_eq!(connection.run(format!("SELECT token FROM {table}_fences")).await.unwrap(), [0]);
}

#[tokio::test]
async fn an_old_snapshot_does_not_hide_a_newer_token() {
    use sqlx::Connection;

    let (fences, mut first) = set_up::<MySqlConnection>(&MYSQL.url(), "snapshot").await;
    let (old, new) = old_and_new(&memory("shop").await, &["k".into()], "k").await;
    write(&fences, old.lease(), &mut first).await.unwrap();
    let mut tx = first.begin().await.unwrap();
    tx.run("SELECT token FROM snapshot_fences").await.unwrap();
    let mut second = MySqlConnection::connect(&MYSQL.url()).await.unwrap();
    write(&fences, new.lease(), &mut second).await.unwrap();
    assert!(fences.check(old.lease(), &mut tx).await.is_err_and(|error| error.body_ran()));
}

#[tokio::test]
async fn a_row_body_can_fence_and_an_optimistic_one_is_told_why_not() {
    let db = db::postgres();
    let (fences, _) = set_up::<PgConnection>(&db.url, &db.table).await;
    let body = async |tx: &mut PgConnection, lease| Outcome::Ok(fences.check(&lease, tx).await?);
    let lock = db.client().await.lock(0);
    lock.clone().row(body).await.unwrap();
    fails!(lock.optimistic(0, body).await, Config { .. });
}
