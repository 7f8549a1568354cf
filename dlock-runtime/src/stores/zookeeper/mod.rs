//! ZooKeeper: a claim is an ephemeral sequential node, its ticket is the zxid that created it, and
//! its lease is its session.
//!
//! Everything runs on dlock's thread. [`layout`] gives the stored format, [`tenure`] the lease
//! arithmetic, and [`queue`] what a waiter watches.

mod admin;
mod batch;
mod dial;
mod follow;
mod job;
mod kept;
mod layout;
mod namespace;
mod queue;
mod session;
mod tenure;
#[cfg(feature = "tls")]
mod tls;
mod wire;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use zookeeper_client::Error;

use self::{
    dial::Servers,
    layout::{Digest, SHARDS},
    session::{Own, Place, Session},
    wire::Wire,
};
use crate::store::{
    Action, Answer, Fairness, Finding, Key, Link, Moment, Placement, Profile, Record, Request,
    Scan, Setup, Store, StoreError, Ticket, async_trait,
};

/// The default `ttl`. Operators' requests share its session, if the server allows it.
const USUAL_TTL: Duration = dlock_macros::limit!(DEFAULT_TTL);

/// Every step ends by itself, since a connection breaks after two seconds of silence.
pub(super) async fn connect(setup: Setup) -> Result<Arc<dyn Store>, StoreError> {
    let servers = Arc::new(Servers::new(setup)?);
    // On a busy server, the shortest session may expire before it has opened.
    let shortest = async { Ok(servers.shortest().await.ok()) };
    let (_, usual) = tokio::try_join!(shortest, servers.clamp(USUAL_TTL))?;
    let store = ZooKeeper { servers, usual, sessions: Arc::default() };
    store.check_ttl(usual).await?;
    Ok(Arc::new(store))
}

#[derive(Clone)]
struct ZooKeeper {
    servers: Arc<Servers>,
    /// The timeout nearest to [`USUAL_TTL`] that the server gives.
    usual: Duration,
    sessions: Arc<Mutex<Vec<Arc<Session>>>>,
}

impl ZooKeeper {
    /// The session for new claims with `ttl`.
    fn session(&self, ttl: Duration) -> Arc<Session> {
        let ttl = Duration::from_millis(ttl.as_nanos().div_ceil(1_000_000) as u64);
        let mut sessions = self.sessions.lock();
        sessions.retain(|session| !session.has_ended());
        if let Some(open) = sessions.iter().find(|open| open.ttl == ttl && open.has_room()) {
            return open.clone();
        }
        let session = Session::start(self.servers.clone(), ttl);
        sessions.push(session.clone());
        session
    }

    /// The session that has the request's claim, or is to get it.
    fn route(&self, request: &Request) -> Option<Arc<Session>> {
        let has = |session: &&Arc<Session>| session.state.lock().claims.contains_key(&request.id);
        let owner = self.sessions.lock().iter().find(has).cloned();
        if owner.is_some() || !matches!(request.action, Action::Append { .. }) {
            return owner;
        }
        let own = Own { key: Digest::of(&request.key), place: Place::Nowhere, busy: false };
        let session = self.session(request.ttl);
        session.state.lock().claims.insert(request.id, own);
        Some(session)
    }

    async fn ask<T>(
        &self,
        ask: impl AsyncFnOnce(&Wire) -> Result<T, Error>,
    ) -> Result<T, StoreError> {
        let session = self.session(self.usual);
        session.state.lock().used = Moment::now();
        ask(&*session.wire().await?).await.map_err(|error| session.fault(error))
    }
}

#[async_trait]
impl Store for ZooKeeper {
    fn profile(&self) -> Profile {
        Profile {
            placement: Placement::Background,
            links: 4,
            // With the longest keys, a batch stays under the default `jute.maxbuffer`.
            batch: 256,
            timeout: Duration::from_secs(5),
            expires: false,
            fairness: Fairness::Default,
            ..Profile::default()
        }
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(self.clone())
    }

    async fn check_ttl(&self, ttl: Duration) -> Result<(), StoreError> {
        // Start-up has no driver to repeat a request that a slow disk has held up.
        match self.session(ttl).wire().await {
            Err(error) if !error.is_config() => self.session(ttl).wire().await.map(drop),
            opened => opened.map(drop),
        }
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        self.ask(async |wire| admin::inspect(wire, key).await).await
    }

    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        let first = cursor.map_or(Some(0), |cursor| cursor.trim().parse().ok());
        let first = first.filter(|first| *first < SHARDS).ok_or_else(|| {
            StoreError::config("the cursor is not one of this backend's; pass the last page's")
        })?;
        self.ask(async |wire| admin::scan(wire, prefix, first, limit).await).await
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        self.ask(async |wire| admin::revoke(wire, key, ticket).await).await
    }

    async fn health(&self) -> Result<(), StoreError> {
        self.ask(admin::health).await
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        let (bounds, hosts) = (self.servers.bounds().await?, self.servers.hosts.len());
        self.ask(async |wire| admin::diagnose(wire, bounds, hosts).await).await
    }
}

#[async_trait]
impl Link for ZooKeeper {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let handed = Moment::now();
        let mut answers = vec![Answer::Gone; batch.len()];
        let mut shares: Vec<(Arc<Session>, Vec<usize>)> = Vec::new();
        for (index, request) in batch.iter().enumerate() {
            let Some(session) = self.route(request) else { continue };
            match shares.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &session)) {
                Some((_, indices)) => indices.push(index),
                None => shares.push((session, vec![index])),
            }
        }

        // One session's silent server must not cost another session its leases.
        let shortest = shares.iter().map(|(session, _)| session.ttl).min().unwrap_or_default();
        let deadline = (shares.len() > 1).then(|| Instant::now() + shortest / 4);
        // The tasks outlive this future, so a batch is never torn.
        let spawn = |(session, indices): (Arc<Session>, Vec<usize>)| {
            let requests = indices.iter().map(|&index| batch[index].clone()).collect();
            (indices, tokio::spawn(session.apply(requests, handed)))
        };
        let slow = || Answer::Failed(StoreError::unavailable("ZooKeeper is slow to answer"));
        for (indices, task) in shares.into_iter().map(spawn).collect::<Vec<(Vec<_>, _)>>() {
            let done = match deadline {
                Some(deadline) => timeout_at(deadline, task).await.ok(),
                None => Some(task.await),
            };
            let mut done = done.and_then(Result::ok).unwrap_or_default().into_iter();
            for index in indices {
                answers[index] = done.next().unwrap_or_else(slow);
            }
        }
        Ok(answers)
    }
}
