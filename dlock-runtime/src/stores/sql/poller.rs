//! Finds out when this client's waiting claims are admitted.
//!
//! One task reads the fronts of the keys that have waiters, all in one call that writes nothing.
//! Where the database can push, it reads only the keys that it is told about. Otherwise it polls:
//! often while queues move, and less and less while they don't.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    mem,
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    batch::{self, Batch, Op, Step},
    database::Database,
    dialect::Call,
    reply::Reading,
};
use crate::store::{
    Action, Answer, Claim, ClaimId, Events, Moment, Request, StoreError, grant::holding, supervise,
};

const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const PRUNE_EVERY: Duration = Duration::from_secs(5);
const KEYS_PER_READ: usize = 512;

/// This client's waiting claims.
pub(super) struct Poller {
    events: Events,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    keys: HashMap<Vec<u8>, Waiters>,
    /// Keys that the database has said to look at.
    hinted: HashSet<Vec<u8>>,
    /// Whether hints can be relied on.
    pushed: bool,
    pruned: Moment,
}

#[derive(Default)]
struct Waiters {
    /// When each claim expires, in case its removal is never answered.
    until: HashMap<ClaimId, Moment>,
    depth: i64,
}

impl Poller {
    pub(super) fn new(events: Events) -> Self {
        let (keys, hinted) = Default::default();
        let state = State { keys, hinted, pushed: false, pruned: Moment::now() };
        Self { events, state: Mutex::new(state), changed: Notify::new() }
    }

    /// How much of the queue of `name` to read for its waiters: 0 if there are none.
    pub(super) fn depth(&self, name: &[u8]) -> i64 {
        self.state.lock().keys.get(name).map_or(0, |waiters| waiters.depth)
    }

    /// Notes which of the `answered` claims of one key now wait, and reports `front` if it admits
    /// another that did.
    pub(super) fn update<'a>(
        &self,
        name: &[u8],
        answered: impl Iterator<Item = (&'a Request, &'a Answer)>,
        front: &[Claim],
    ) {
        let last_admitted = holding(front).last().map_or(0, |claim| claim.ticket);
        let (now, mut joined) = (Moment::now(), false);
        let mut state = self.state.lock();
        let waiters = state.keys.entry(name.to_vec()).or_default();
        for (request, answer) in answered {
            match (answer, &request.action) {
                (Answer::Live(live), Action::Append { .. } | Action::Wait { .. })
                    if live.ticket > last_admitted =>
                {
                    joined |= waiters.until.insert(request.id, now + live.lease).is_none();
                    waiters.depth = waiters.depth.max(batch::depth(request.mode));
                }
                _ => drop(waiters.until.remove(&request.id)),
            }
        }
        let admitted = state.admit(name, front);
        joined &= !state.pushed;
        drop(state);
        if admitted {
            self.events.front(front);
        }
        if joined {
            self.changed.notify_one();
        }
    }

    /// The keys to read next, and whether to go on reading without a hint.
    fn due(&self, everything: bool) -> (Vec<Step<'static>>, bool) {
        let mut state = self.state.lock();
        let mut names = mem::take(&mut state.hinted);
        if state.pruned + PRUNE_EVERY < Moment::now() {
            state.prune();
        }
        if everything || !state.pushed {
            names.extend(state.keys.keys().cloned());
        }
        // A hint can overtake the answer that makes its claim a waiter.
        let step = |name: Vec<u8>| {
            let depth = state.keys.get(&name).map_or(2, |waiters| waiters.depth);
            Step { depth, ..Step::on(name, Op::Pass) }
        };
        let mut steps: Vec<_> = names.into_iter().map(step).collect();
        steps.sort_by(|a, b| a.name.cmp(&b.name));
        (steps, !state.pushed && !state.keys.is_empty())
    }

    /// Reads and reports fronts. Returns a digest of who holds the keys.
    async fn read(&self, database: &Database, mut steps: Vec<Step<'_>>) -> Result<u64, StoreError> {
        let mut digest = foldhash::fast::FixedState::default().build_hasher();
        while !steps.is_empty() {
            let batch = Batch::new(steps.split_off(steps.len().saturating_sub(KEYS_PER_READ)));
            let mut reading = Reading::parse(&database.chore(Call::Read(&batch)).await?)?;
            let fronts = database.fronts(None, &batch, &mut reading).await?;
            for (index, step) in batch.steps.iter().enumerate() {
                let Some(front) = fronts.get(&index) else { continue };
                front.first().map(|claim| claim.ticket).hash(&mut digest);
                self.state.lock().admit(&step.name, front);
                if holding(front).iter().any(|claim| claim.id.client == self.events.client()) {
                    self.events.front(front);
                }
            }
        }
        Ok(digest.finish())
    }
}

/// For a dialect that can push.
#[cfg(feature = "postgres")]
impl Poller {
    pub(super) fn client(&self) -> u64 {
        self.events.client()
    }

    /// Says that the front of `name` may have changed.
    pub(super) fn hint(&self, name: Vec<u8>) {
        self.state.lock().hinted.insert(name);
        self.changed.notify_one();
    }

    /// Says whether every change will be hinted from now on. Returns what was said before.
    pub(super) fn set_pushed(&self, pushed: bool) -> bool {
        let state = &mut *self.state.lock();
        if state.pushed != pushed {
            state.hinted.extend(state.keys.keys().cloned());
            self.changed.notify_one();
        }
        mem::replace(&mut state.pushed, pushed)
    }
}

impl State {
    /// Forgets the waiters that have expired.
    fn prune(&mut self) {
        self.pruned = Moment::now();
        self.keys.retain(|_, waiters| {
            waiters.until.retain(|_, until| *until > self.pruned);
            !waiters.until.is_empty()
        });
    }

    /// Forgets the waiters of `name` that `front` admits. Returns whether there were any.
    fn admit(&mut self, name: &[u8], front: &[Claim]) -> bool {
        let Some(waiters) = self.keys.get_mut(name) else { return false };
        let before = waiters.until.len();
        for claim in holding(front) {
            waiters.until.remove(&claim.id);
        }
        let after = waiters.until.len();
        if after == 0 {
            self.keys.remove(name);
        }
        after < before
    }
}

/// Runs for as long as the store is open. A client that never waits never listens.
pub(super) async fn run(database: Arc<Database>, poller: Arc<Poller>) {
    poller.changed.notified().await;
    let follow = || async {
        tokio::select! {
            _ = database.server.listen(&database, &poller) => {}
            _ = poll(&database, &poller) => {}
        }
    };
    supervise("wake-up", follow).await;
}

async fn poll(database: &Database, poller: &Poller) -> ! {
    let (mut moved, mut seen, mut everything) = (Moment::now(), 0, false);
    loop {
        let started = Moment::now();
        let (steps, polling) = poller.due(mem::take(&mut everything));
        match poller.read(database, steps).await {
            Ok(digest) if mem::replace(&mut seen, digest) != digest => moved = started,
            Ok(_) => {}
            Err(error) => {
                database.log("looking for freed locks", &error);
                everything = true;
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            }
        }
        if !polling {
            let _ = timeout(PRUNE_EVERY, poller.changed.notified()).await;
            continue;
        }
        // However many keys there are, polling takes at most half of one connection's time.
        let now = Moment::now();
        sleep(now.since(started).clamp(SHORTEST_PAUSE, PAUSE_AFTER_FAILURE)).await;
        let rest = (now.since(moved) / 8).min(LONGEST_PAUSE);
        if rest > SHORTEST_PAUSE * 2 {
            let _ = timeout(rest, poller.changed.notified()).await;
        }
    }
}
