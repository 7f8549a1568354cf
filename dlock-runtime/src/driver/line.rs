//! Calls in this process that wait behind one claim, and the hand-off among them.
//!
//! Every call sits in a line, most often alone. Plain exclusive calls from one site share a line
//! per key, and pass its claim on for a short turn without asking the store. Then the claim goes
//! back and the line joins the store's queue afresh, so other processes get their turn.

use std::{
    collections::VecDeque, hash::BuildHasher, num::NonZeroU64, ptr, sync::Arc, time::Duration,
};

use smallvec::SmallVec;

use super::{
    Tenure,
    claim::{Phase, Serial},
    lane::Route,
    state::State,
    tenure::Slot,
};
use crate::{
    site::Site,
    store::{Key, Mode, Moment, Owner, StoreError},
};

/// A token is the ticket followed by this many bits that count the passes.
pub(crate) const PASS_BITS: u32 = 10;
/// How long after its grant a claim may still be passed on.
const TURN: Duration = Duration::from_millis(4);

/// What a call asks of each of its keys.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) site: &'static Site,
    pub(crate) mode: Mode,
    pub(crate) ttl: Duration,
    /// Whether to wait behind others, rather than be refused.
    pub(crate) queue: bool,
    pub(crate) renew: bool,
    /// Whether the call may share a line.
    pub(crate) hand_off: bool,
    /// Whether a very long hold is the point, as for a leader.
    pub(crate) standing: bool,
    /// Whether a running body makes the call, and so needs it in order to finish.
    pub(crate) nested: bool,
}

/// Which calls may take keys. A shutdown moves down this list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Admission {
    All,
    Nested,
    Nobody,
}

impl Admission {
    fn refuses(self, nested: bool) -> bool {
        self == Self::Nobody || self == Self::Nested && !nested
    }
}

/// Why a call does not have a key.
#[derive(Clone)]
pub(crate) enum Refusal {
    Busy(Option<Owner>),
    Store(StoreError),
    ShuttingDown,
}

/// Sharing a line takes the same site too, so that a claim's owner names whoever holds it.
#[derive(PartialEq, Eq, Hash)]
struct LineName<'a>(&'a Key, Duration, usize);

impl<'a> LineName<'a> {
    fn new(key: &'a Key, terms: Terms) -> Self {
        Self(key, terms.ttl, ptr::from_ref(terms.site).addr())
    }
}

pub(super) struct Line {
    pub(super) claim: Serial,
    /// Ordered by number.
    pub(super) seats: VecDeque<Seat>,
    /// The latest news of what is in the way.
    obstacle: Option<Refusal>,
    /// Its entry in the open lines, if it has one.
    listed: Option<NonZeroU64>,
}

pub(super) struct Seat {
    number: u64,
    tenure: Arc<Tenure>,
    slot: usize,
    pub(super) deadline: Moment,
    nested: bool,
}

impl State {
    /// Seats `tenure` for `key`, in a new slot.
    pub(super) fn join(
        &mut self,
        tenure: &Arc<Tenure>,
        key: &Key,
        terms: Terms,
        deadline: Moment,
        route: &Route,
    ) {
        if self.admission.refuses(terms.nested) {
            return tenure.inner.lock().slots.push(Slot::Refused(Refusal::ShuttingDown));
        }
        let line = self.line_for(key, terms, route);
        let number = self.number();
        let Line { seats, obstacle, .. } = &mut self.lines[line];
        let slots = &mut tenure.inner.lock().slots;
        let (slot, nested) = (slots.len(), terms.nested);
        seats.push_back(Seat { number, tenure: Arc::clone(tenure), slot, deadline, nested });
        slots.push(Slot::Seated { line, seat: number, stalled: obstacle.is_some() });
    }

    /// The open line that a call may share, or else a new one with its claim sent.
    fn line_for(&mut self, key: &Key, terms: Terms, route: &Route) -> usize {
        let (name, vacant) = (LineName::new(key, terms), self.lines.vacant_key());
        let hash = || NonZeroU64::new(self.open_lines.hasher().hash_one(&name));
        let mut listed = terms.hand_off.then(hash).flatten();
        let line = listed.map_or(vacant, |hash| *self.open_lines.entry(hash).or_insert(vacant));
        if line != vacant {
            let claim = self.claims.get(&self.lines[line].claim);
            if claim.is_some_and(|claim| LineName::new(&claim.key, claim.terms) == name) {
                return line;
            }
            // Another name has this hash, so the call waits by itself.
            listed = None;
        }
        let claim = self.new_claim(key.clone(), terms, vacant);
        self.lines.insert(Line {
            claim,
            seats: VecDeque::with_capacity(1),
            obstacle: None,
            listed,
        });
        self.send(claim, route);
        vacant
    }

    /// Gives the granted claim of `line` to its first seat.
    pub(super) fn hand_over(&mut self, line: usize) {
        let Line { claim: serial, ref mut seats, .. } = self.lines[line];
        let (Some(seat), Some(claim)) = (seats.pop_front(), self.claims.get_mut(&serial)) else {
            return;
        };
        if seats.is_empty() {
            // Most held locks have no waiter, and need no room for one.
            *seats = VecDeque::new();
        }
        let token = claim.ticket << PASS_BITS | u64::from(claim.passes);
        let news = (claim.passes == 0).then(|| claim.terms.site.owner().clone());
        seat.tenure.bound_by(claim.lease_end());
        claim.tenure = Some(Arc::clone(&seat.tenure));
        let now = self.now;
        self.update(&seat.tenure, |inner| {
            inner.slots[seat.slot] = Slot::Granted { claim: serial, token };
            inner.stage.prompt(now);
        });
        if news.is_some() {
            self.stall(line, Refusal::Busy(news));
        }
    }

    /// Records what is in the way, and has the callers start counting their `wait`.
    pub(super) fn stall(&mut self, line: usize, obstacle: Refusal) {
        let line = &mut self.lines[line];
        if line.obstacle.replace(obstacle).is_some() {
            return;
        }
        for seat in &line.seats {
            if let Slot::Seated { stalled, .. } = &mut seat.tenure.inner.lock().slots[seat.slot] {
                *stalled = true;
            }
            self.effects.wakers.extend(seat.tenure.waker.take());
        }
    }

    pub(super) fn obstacle(&self, tenure: &Tenure, slot: usize) -> Option<Refusal> {
        let Slot::Seated { line, .. } = tenure.inner.lock().slots[slot] else { return None };
        self.lines[line].obstacle.clone()
    }

    /// Refuses the `chosen` seats of `line`.
    pub(super) fn refuse(
        &mut self,
        line: usize,
        refusal: &Refusal,
        chosen: impl Fn(&Seat) -> bool,
        via: &Route,
    ) {
        let seats = &mut self.lines[line].seats;
        let (refused, patient) = seats.drain(..).partition(chosen);
        *seats = patient;
        // First, so that a refused caller finds the removal pending and can wait for it.
        if let Some(last) = refused.back() {
            self.withdraw_if_unwanted(line, &last.tenure, via);
        }
        for seat in refused {
            self.update(&seat.tenure, |inner| {
                inner.slots[seat.slot] = Slot::Refused(refusal.clone());
            });
        }
    }

    pub(super) fn admit_only(&mut self, admission: Admission) {
        self.admission = self.admission.max(admission);
        let left_out = |seat: &Seat| admission.refuses(seat.nested);
        for line in self.lines.iter().map(|(line, _)| line).collect::<Vec<_>>() {
            self.refuse(line, &Refusal::ShuttingDown, left_out, &Route::KEEPER);
        }
    }

    pub(super) fn give_back(&mut self, tenure: &Arc<Tenure>, first: usize, route: &Route) {
        let slots: SmallVec<[Slot; 1]> = {
            let slots = &mut tenure.inner.lock().slots;
            slots.drain(first.min(slots.len())..).collect()
        };
        self.vacate(slots, tenure, route);
    }

    pub(super) fn vacate(
        &mut self,
        slots: SmallVec<[Slot; 1]>,
        tenure: &Arc<Tenure>,
        route: &Route,
    ) {
        for slot in slots {
            match slot {
                Slot::Granted { claim, .. } => self.release(claim, tenure, route),
                Slot::Seated { line, seat, .. } => {
                    let seats = &mut self.lines[line].seats;
                    if let Ok(place) = seats.binary_search_by_key(&seat, |seat| seat.number) {
                        seats.remove(place);
                    }
                    self.withdraw_if_unwanted(line, tenure, route);
                }
                Slot::Refused(_) | Slot::TakenBack => {}
            }
        }
    }

    fn withdraw_if_unwanted(&mut self, line: usize, last: &Arc<Tenure>, route: &Route) {
        let Line { claim, ref seats, .. } = self.lines[line];
        if seats.is_empty() && self.claims.get(&claim).is_some_and(|it| it.phase != Phase::Held) {
            self.remove(claim, Some(last), route);
        }
    }

    /// Passes a claim to the next seat while its turn lasts, and otherwise removes it.
    fn release(&mut self, serial: Serial, holder: &Arc<Tenure>, route: &Route) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        if let Some(line) = claim.line
            && !self.lines[line].seats.is_empty()
            && claim.keep.is_none()
            && claim.passes + 1 < 1 << PASS_BITS
            && self.now < claim.lease_end().min(claim.granted + TURN)
        {
            claim.passes += 1;
            return self.hand_over(line);
        }
        self.remove(serial, Some(holder), route);
    }

    /// Parts a claim from its line. Seats that remain get a new claim, which is returned unsent.
    pub(super) fn detach(&mut self, serial: Serial) -> Option<Serial> {
        let claim = self.claims.get_mut(&serial)?;
        let (line, terms) = (claim.line.take()?, claim.terms);
        if self.lines[line].seats.is_empty() {
            if let Some(hash) = self.lines.remove(line).listed {
                self.open_lines.remove(&hash);
            }
            return None;
        }
        let key = claim.key.clone();
        let successor = self.new_claim(key, terms, line);
        self.lines[line].claim = successor;
        Some(successor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{configure, site::Source};

    #[tokio::test]
    async fn names_with_one_hash_share_no_line() {
        let registry = configure().backend("main", "memory://").connect().await.unwrap();
        let store = Arc::clone(&registry.backend("main").unwrap().driver().store);
        let mut state = State::new("main", 1, store, Duration::MAX);
        let terms = Terms {
            site: Source::Label("test").site(),
            mode: Mode::Exclusive,
            ttl: Duration::from_secs(1),
            queue: true,
            renew: true,
            hand_off: true,
            standing: false,
            nested: false,
        };
        let [a, b] = ["a", "b"].map(Key::from);
        let line = state.line_for(&a, terms, &Route::KEEPER);
        let hash = state.open_lines.hasher().hash_one(LineName::new(&b, terms));
        state.open_lines.insert(NonZeroU64::new(hash).unwrap(), line);
        assert_ne!(state.line_for(&b, terms, &Route::KEEPER), line);
        assert_eq!(state.line_for(&a, terms, &Route::KEEPER), line);
    }
}
