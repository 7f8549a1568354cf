//! Queues of requests, one per runtime and partition of the store.

use std::{
    mem,
    task::{Poll, Waker},
    time::Duration,
};

use tokio::runtime::{self, Handle};

use super::{
    backlog::{Backlog, Class},
    claim::{Phase, Serial},
    state::State,
    trip::Channel,
};
use crate::store::{ClaimId, Key, Moment, Placement, Request};

/// The most workers in a lane on dlock's thread, where more start while the others are stuck.
const MOST_WORKERS: usize = 8;
/// How long all of a lane's workers must have been busy to count as stuck.
const STUCK: Duration = Duration::from_millis(10);

/// The runtime that sends a request: the caller's, or dlock's own.
#[derive(Clone)]
pub(super) struct Route(pub(super) Option<Handle>);

impl Route {
    pub(super) const KEEPER: Self = Self(None);

    pub(super) fn current() -> Self {
        Self(Handle::try_current().ok())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LaneId {
    runtime: Option<runtime::Id>,
    partition: usize,
}

/// A worker's place.
pub(super) struct Post {
    pub(super) lane: LaneId,
    pub(super) worker: u64,
    pub(super) route: Route,
}

/// A batch that counts as sent, with the lane's channel if it had one to spare.
pub(super) struct Load {
    pub(super) batch: Vec<Request>,
    pub(super) sent: Moment,
    pub(super) lane: LaneId,
    pub(super) route: Route,
    pub(super) channel: Option<Channel>,
}

/// Whether the caller that is changing the state will carry a batch itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Offer {
    None,
    Open,
    Taken(LaneId),
}

pub(super) struct Lane {
    route: Route,
    backlog: Backlog,
    workers: usize,
    idle: Vec<(u64, Waker)>,
    /// The one that worked most recently is last, so that a lone caller keeps to one link.
    channels: Vec<Channel>,
    trips: usize,
    /// Whether the last batch had one caller's requests, so that there may be none to share with.
    sparse: bool,
    /// Whether a worker is already on its way to take a batch.
    called: bool,
    last_batch: Moment,
}

impl State {
    /// Queues a claim's request, and schedules its repetition.
    pub(super) fn send(&mut self, serial: Serial, route: &Route) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        let runtime = route.0.as_ref().map(Handle::id);
        let id = LaneId { runtime, partition: self.store.partition(&claim.key) };
        let lane = self.lanes.entry(id).or_insert_with(|| Lane {
            route: route.clone(),
            backlog: Backlog::default(),
            workers: 0,
            idle: Vec::new(),
            channels: Vec::new(),
            trips: 0,
            sparse: true,
            called: false,
            last_batch: self.now,
        });
        if claim.queued.replace(id) != Some(id) {
            let apart = self.profile.removals_apart && claim.alone && claim.keep.is_none();
            let class = match claim.phase {
                Phase::Held => Class::Urgent,
                Phase::Leaving if apart => Class::Apart,
                _ => Class::Ordinary,
            };
            lane.backlog.push(serial, class);
        }
        (claim.unanswered, claim.from_keeper) = (true, runtime.is_none());
        let repeat = self.now + claim.patience();
        self.schedule(serial, repeat);
        self.call_worker(id, false);
    }

    /// Sends a claim's request from dlock's thread. If it has just failed there, it goes over a
    /// caller's link instead: the server may be taking no new connections.
    pub(super) fn repeat(&mut self, serial: Serial) {
        let Some(claim) = self.claims.get(&serial) else { return };
        let patience = claim.patience();
        let lane = claim.queued.and_then(|lane| self.lanes.get(&lane));
        if lane.is_some_and(|lane| self.now < lane.last_batch + patience / 2) {
            // It is only in a backlog, and that is moving.
            return self.schedule(serial, self.now + patience);
        }
        let failed_here = claim.from_keeper && claim.failures > 0 && !claim.unanswered;
        let detour = failed_here.then(|| self.connected_route(&claim.key)).flatten();
        self.resend(serial, &detour.unwrap_or(Route::KEEPER));
    }

    /// Sends a claim's request, on a fresh link if the last went unanswered.
    pub(super) fn resend(&mut self, serial: Serial, route: &Route) {
        let overdue = self.claims.get(&serial).is_some_and(|claim| claim.unanswered);
        self.send(serial, route);
        if let Some(lane) = self.claims.get(&serial).and_then(|claim| claim.queued) {
            self.call_worker(lane, overdue);
        }
    }

    /// One of the callers' runtimes that have an idle link to the server of `key`.
    fn connected_route(&self, key: &Key) -> Option<Route> {
        let partition = self.store.partition(key);
        let lanes = self.lanes.iter().filter(|(id, lane)| {
            id.runtime.is_some()
                && id.partition == partition
                && lane.channels.last().is_some_and(Channel::has_link)
        });
        fastrand::choice(lanes.collect::<Vec<_>>()).map(|(_, lane)| lane.route.clone())
    }

    fn call_worker(&mut self, id: LaneId, overdue: bool) {
        let Some(lane) = self.lanes.get_mut(&id).filter(|lane| !lane.called) else { return };
        let stuck = overdue && self.now > lane.last_batch + STUCK;
        let room = if stuck { MOST_WORKERS } else { 1 }.max(self.profile.links);
        // A lane needs a worker in any case, to notice when its runtime stops.
        let quiet = lane.sparse && lane.trips == 0 && lane.workers > 0;
        if self.offer == Offer::Open && quiet && id.runtime.is_some() {
            (lane.called, self.offer) = (true, Offer::Taken(id));
        } else if let Some((_, waker)) = lane.idle.pop() {
            lane.called = true;
            self.effects.wakers.push(waker);
        } else if lane.workers < room && self.profile.placement != Placement::Inline {
            (lane.called, lane.workers) = (true, lane.workers + 1);
            let route = lane.route.clone();
            let worker = self.number();
            self.effects.spawns.push(Post { lane: id, worker, route });
        }
    }

    /// A worker's next batch, or `None` to end it.
    pub(super) fn next_load(&mut self, post: &Post, waker: &Waker) -> Poll<Option<Load>> {
        let Some(lane) = self.lanes.get_mut(&post.lane) else { return Poll::Ready(None) };
        lane.idle.retain(|(worker, _)| *worker != post.worker);
        if let Some(load) = self.load(post.lane) {
            return Poll::Ready(Some(load));
        }
        let Some(lane) = self.lanes.get_mut(&post.lane) else { return Poll::Ready(None) };
        if lane.workers > self.profile.links && !lane.idle.is_empty() {
            lane.workers -= 1;
            return Poll::Ready(None);
        }
        lane.idle.push((post.worker, waker.clone()));
        Poll::Pending
    }

    /// Makes `change`, and returns its requests if their lane is quiet, for the caller to carry.
    pub(super) fn offering(&mut self, change: impl FnOnce(&mut Self)) -> Option<Load> {
        self.offer = Offer::Open;
        change(self);
        let Offer::Taken(id) = mem::replace(&mut self.offer, Offer::None) else { return None };
        self.load(id)
    }

    /// A trip has ended. Its channel is left with the caller if the lane has enough.
    pub(super) fn returned(&mut self, id: LaneId, channel: &mut Option<Channel>) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.trips = lane.trips.saturating_sub(1);
        let room = lane.channels.len() < self.profile.links + usize::from(id.runtime.is_some());
        match channel.take_if(|_| room) {
            Some(channel) if channel.has_link() => lane.channels.push(channel),
            Some(channel) => lane.channels.insert(0, channel),
            None => {}
        }
    }

    fn load(&mut self, id: LaneId) -> Option<Load> {
        let mut batch = Vec::new();
        self.fill(id, &mut batch, self.profile.batch);
        let lane = self.lanes.get_mut(&id)?;
        lane.called = false;
        if batch.is_empty() {
            return None;
        }
        (lane.last_batch, lane.sparse, lane.trips) = (self.now, batch.len() == 1, lane.trips + 1);
        let (route, channel) = (lane.route.clone(), lane.channels.pop());
        if !lane.backlog.is_empty() {
            self.call_worker(id, false);
        }
        Some(Load { batch, sent: self.now, lane: id, route, channel })
    }

    /// All that is queued, if the store is driven without workers.
    pub(super) fn take_inline(&mut self) -> Vec<Request> {
        let mut batch = Vec::new();
        if self.profile.placement == Placement::Inline {
            self.fill(LaneId { runtime: None, partition: 0 }, &mut batch, usize::MAX);
        }
        batch
    }

    fn fill(&mut self, id: LaneId, batch: &mut Vec<Request>, most: usize) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        while batch.is_empty() && !lane.backlog.is_empty() {
            batch.reserve(most.min(lane.backlog.start_batch()));
            while batch.len() < most.max(1)
                && let Some(serial) = lane.backlog.pop()
            {
                // An entry is stale if its claim has since gone, or moved to another lane.
                if let Some(claim) = self.claims.get_mut(&serial)
                    && claim.queued.take_if(|queued| *queued == id).is_some()
                {
                    batch.extend(claim.request(ClaimId { client: self.client, serial }, self.now));
                }
            }
        }
    }

    /// A lane's runtime has stopped, so dlock's thread takes over its requests.
    pub(super) fn close_lane(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.remove(&id) else { return };
        self.effects.closed.extend(lane.channels);
        self.effects.wakers.extend(lane.idle.into_iter().map(|(_, waker)| waker));
        for serial in lane.backlog.into_serials() {
            let claim = self.claims.get_mut(&serial);
            if claim.is_some_and(|claim| claim.queued.take_if(|queued| *queued == id).is_some()) {
                self.send(serial, &Route::KEEPER);
            }
        }
    }

    pub(super) fn close_lanes(&mut self) {
        self.claims.clear();
        for id in self.lanes.keys().copied().collect::<Vec<_>>() {
            self.close_lane(id);
        }
    }
}
