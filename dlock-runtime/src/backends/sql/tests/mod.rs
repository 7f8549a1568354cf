//! Tests of the store with no driver above it, on real databases. Without one, nothing retries or
//! polls, so a missing wake-up or a stuck lock is a failure and not a delay.

mod model;
#[cfg(feature = "mysql")]
mod short_cuts;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod stalls;

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::timeout};

use crate::{
    BackendConfig,
    store::{
        Action, Answer, Claim, ClaimId, Events, Key, Listener, Mode, Owner, Request, Setup, Store,
    },
};

const LONG: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(20);

struct Ear(mpsc::UnboundedSender<Vec<ClaimId>>);

impl Listener for Ear {
    fn front(&self, front: &[Claim]) {
        let _ = self.0.send(front.iter().map(|claim| claim.id).collect());
    }
    fn retry(&self, _: &Key) {}
    fn lost(&self, _: ClaimId) {}
    fn recheck(&self) {}
}

/// The fronts that a store reports.
struct Heard {
    fronts: mpsc::UnboundedReceiver<Vec<ClaimId>>,
    _ear: Arc<Ear>,
}

impl Heard {
    async fn front_with(&mut self, id: ClaimId) -> Vec<ClaimId> {
        loop {
            let front = timeout(PATIENCE, self.fronts.recv()).await.expect("a wake-up").unwrap();
            if front.contains(&id) {
                return front;
            }
        }
    }
}

async fn open(url: &str, client: u64) -> (Arc<dyn Store>, Heard) {
    let (sender, fronts) = mpsc::unbounded_channel();
    let ear = Arc::new(Ear(sender));
    let events = Events { client, listener: Arc::<Ear>::downgrade(&ear) };
    let (name, namespace, config) = ("sql".into(), "test".into(), BackendConfig::new(url));
    let store = super::connect(Setup { name, namespace, config, events }).await.unwrap();
    (store, Heard { fronts, _ear: ear })
}

fn append(key: &str, mode: Mode, client: u64, serial: u64) -> Request {
    let (id, owner) = (ClaimId { client, serial }, Owner::from_stored(&"o".repeat(255)));
    let action = Action::Append { waiting: Some(LONG) };
    Request { key: key.into(), id, mode, owner, ttl: LONG, tries_once: false, action }
}

fn remove(request: &Request) -> Request {
    Request { action: Action::Remove { keep: None }, ..request.clone() }
}

/// `meanwhile` runs each time that the waiters are parked.
async fn wakes_those_admitted(url: &str, mut meanwhile: impl AsyncFnMut(u64)) {
    let ((near, mut heard_near), (far, mut heard_far)) = (open(url, 1).await, open(url, 2).await);
    let (mut near, mut far) = (near.link(), (far.link(), far));
    let permit = Mode::Permit(2.try_into().unwrap());
    // The last round has more readers than the first read of a front takes in.
    let rounds = [(Mode::Exclusive, 1), (Mode::Exclusive, 1), (permit, 2), (Mode::Shared, 1100)];
    for (round, (mode, count)) in (0..).zip(rounds) {
        let (key, serial) = (format!("woken {round}"), round * 10_000);
        let holder = append(&key, Mode::Exclusive, 1, serial);
        near.apply(std::slice::from_ref(&holder)).await.unwrap();
        let waiters: Vec<_> = (0..count).map(|n| append(&key, mode, 2, serial + n)).collect();
        for batch in waiters.chunks(512) {
            far.0.apply(batch).await.unwrap();
        }
        let last = append(&key, Mode::Exclusive, 1, serial + 1);
        let answers = near.apply(std::slice::from_ref(&last)).await.unwrap();
        assert!(matches!(&answers[0], Answer::Live(live) if live.front.is_some()));
        meanwhile(round).await;

        near.apply(&[remove(&holder)]).await.unwrap();
        let ids: Vec<_> = waiters.iter().map(|waiter| waiter.id).collect();
        assert!(heard_far.front_with(ids[0]).await.starts_with(&ids));
        for batch in waiters.chunks(512) {
            far.0.apply(&batch.iter().map(remove).collect::<Vec<_>>()).await.unwrap();
        }
        while heard_near.front_with(last.id).await != [last.id] {}
    }
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use dlock_testkit::Sqlite;

    #[tokio::test]
    async fn keeps_the_store_contract() {
        super::model::follows_the_model(&Sqlite::start().url()).await;
    }

    #[tokio::test]
    async fn a_release_is_reported_to_those_it_admits() {
        super::wakes_those_admitted(&Sqlite::start().url(), async |_| {}).await;
    }
}

#[cfg(feature = "postgres")]
mod postgres {
    use std::time::Duration;

    use dlock_testkit::{PgBouncer, Postgres};

    #[tokio::test]
    async fn keeps_the_store_contract() {
        super::model::follows_the_model(&Postgres::start().url()).await;
    }

    #[tokio::test]
    async fn a_release_is_reported_to_those_it_admits_also_after_the_listener_is_cut() {
        let server = Postgres::start();
        let listeners = "FROM pg_stat_activity WHERE query LIKE 'LISTEN%'";
        let meanwhile = async |round| {
            let both_listen = async {
                while server.sql(&format!("SELECT count(*) {listeners}")).trim() != "2" {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::time::timeout(super::PATIENCE, both_listen).await.expect("listeners");
            if round == 1 {
                server.sql(&format!("SELECT pg_terminate_backend(pid) {listeners}"));
            }
        };
        super::wakes_those_admitted(&server.url(), meanwhile).await;
    }

    #[tokio::test]
    async fn a_password_login_gets_through_on_a_busy_runtime() {
        let server = Postgres::start();
        server.sql("CREATE USER app SUPERUSER PASSWORD 'pw'");
        tokio::spawn(async {
            loop {
                std::thread::sleep(Duration::from_millis(8));
                tokio::task::yield_now().await;
            }
        });
        let (store, _) = super::open(&server.url().replace("postgres@", "app:pw@"), 1).await;
        store.health().await.unwrap();
    }

    #[tokio::test]
    async fn a_release_is_reported_to_those_it_admits_behind_a_pooler() {
        let server = Postgres::start();
        super::wakes_those_admitted(&PgBouncer::start(&server).url(), async |_| {}).await;
    }

    #[tokio::test]
    async fn a_client_that_stops_in_a_batch_holds_no_row() {
        let server = Postgres::start();
        super::stalls::a_stopped_client_holds_no_row::<sqlx::PgConnection>(&server.url()).await;
    }
}

#[cfg(feature = "mysql")]
mod mysql {
    use dlock_testkit::MySql;

    #[tokio::test]
    async fn keeps_the_store_contract() {
        super::model::follows_the_model(&MySql::start().url()).await;
    }

    #[tokio::test]
    async fn a_release_is_reported_to_those_it_admits() {
        super::wakes_those_admitted(&MySql::start().url(), async |_| {}).await;
    }

    #[tokio::test]
    async fn a_client_that_stops_in_a_batch_holds_no_row() {
        let server = MySql::start();
        super::stalls::a_stopped_client_holds_no_row::<sqlx::MySqlConnection>(&server.url()).await;
    }
}
