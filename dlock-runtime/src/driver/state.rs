//! Everything that a driver knows. Its methods are spread over the sibling modules by subject.

use std::{collections::BTreeSet, num::NonZeroU64, sync::Arc, task::Waker, time::Duration};

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::{
    Tenure,
    claim::{Claim, Serial},
    lane::{Lane, LaneId, Offer, Post},
    line::{Admission, Line},
    trip::Channel,
};
use crate::{
    site::Site,
    store::{Key, Moment, Profile, Store, StoreError},
};

pub(super) struct State {
    /// The backend's name, for log lines.
    pub(super) name: String,
    pub(super) client: u64,
    pub(super) store: Arc<dyn Store>,
    pub(super) profile: Profile,
    /// How long a caller waits for one answer.
    pub(super) timeout: Duration,
    /// Read once per change. It is never ahead of the clock, and never goes back.
    pub(super) now: Moment,

    pub(super) claims: HashMap<Serial, Box<Claim>>,
    pub(super) lines: Slab<Line>,
    /// The lines that later calls may join, by the hash of their name.
    pub(super) open_lines: HashMap<NonZeroU64, usize>,
    /// Claims that pause after a refusal, by key.
    pub(super) refused: HashMap<Key, Vec<Serial>>,
    pub(super) lanes: HashMap<LaneId, Lane>,
    pub(super) offer: Offer,
    /// One entry per claim, no later than it next needs attention.
    pub(super) timers: BTreeSet<(Moment, Serial)>,
    /// When the timer task will next wake by itself.
    pub(super) alarm: Moment,

    /// The source of serials, seat numbers and worker ids.
    counter: u64,
    /// Calls that have asked and not yet left.
    pub(super) tenures: usize,
    /// How the last batch failed, if it did.
    pub(super) failure: Option<StoreError>,
    pub(super) admission: Admission,
    /// When the registry was dropped.
    pub(super) retired: Option<Moment>,
    pub(super) effects: Effects,
}

/// What must wait until the mutex is free, because it runs code that may want it.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) wakers: SmallVec<[Waker; 4]>,
    pub(super) lost: Vec<Arc<Tenure>>,
    pub(super) spawns: Vec<Post>,
    pub(super) closed: Vec<Channel>,
    /// Whose renewals were answered, and whether well.
    pub(super) renewals: Vec<(&'static Site, bool)>,
    pub(super) alarm: bool,
}

impl State {
    pub(super) fn new(name: &str, client: u64, store: Arc<dyn Store>, timeout: Duration) -> Self {
        Self {
            name: name.to_owned(),
            client,
            profile: store.profile(),
            store,
            timeout,
            now: Moment::now(),
            claims: HashMap::default(),
            lines: Slab::new(),
            open_lines: HashMap::default(),
            refused: HashMap::default(),
            lanes: HashMap::default(),
            offer: Offer::None,
            timers: BTreeSet::new(),
            alarm: Moment::NEVER,
            counter: 0,
            tenures: 0,
            failure: None,
            admission: Admission::All,
            retired: None,
            effects: Effects::default(),
        }
    }

    /// A number greater than all before.
    pub(super) fn number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn serials(&self) -> Vec<Serial> {
        self.claims.keys().copied().collect()
    }

    /// Frees what a burst of claims left allocated.
    pub(super) fn shrink(&mut self) {
        const SPARE: usize = 4096;
        if self.claims.capacity() > SPARE.max(self.claims.len() * 8) {
            self.claims.shrink_to_fit();
            self.open_lines.shrink_to_fit();
            self.lines.shrink_to_fit();
        }
    }
}
