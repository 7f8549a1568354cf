//! One call: which of its keys it asks for next, and when it gives up.
//!
//! A call waits for one key at a time, in key order, and never while it holds a later one, so no
//! two calls deadlock. Between waits it tries a *window* of keys at once without queueing, and gives
//! back those from the first that was taken. Uncontended, any number of keys cost one round trip.
//! The window starts at one after a wait and doubles, so contended keys cost linear work too.
//!
//! Calls that try several keys once could each get some and all give up. So such a call gives up
//! only when it is refused while it holds nothing: first it gives everything back, and tries the
//! refused key alone. Whoever has that key then either wins, or gives up later. The last one wins.

use std::{ops::Range, time::Duration};

use smallvec::{SmallVec, smallvec};

use super::{
    Admission, CallId, News, Refusal, Serial, Terms,
    claim::Claim,
    lines::{Change, Lines, Obstacle, Place, Update},
};
use crate::store::{Key, Moment, Owner};

/// What a call wants.
pub(crate) struct Ask {
    /// In order. With none, the call is only counted, so that a shutdown waits for it.
    pub(crate) keys: SmallVec<[Key; 1]>,
    pub(crate) terms: Terms,
    /// For how much longer its caller will wait.
    pub(crate) wait: Duration,
    /// Whether it may share a claim with other calls.
    pub(crate) hand_off: bool,
    /// Whether a running body needs it in order to finish.
    pub(crate) nested: bool,
}

pub(super) struct Call {
    pub(super) id: CallId,
    /// One per key.
    slots: SmallVec<[Slot; 1]>,
    /// How many claims it has given back that the store has yet to answer for.
    removals: usize,
    state: State,
}

#[derive(Clone, Copy)]
enum Slot {
    Empty,
    Waiting(Place),
    Held(Place, Serial),
}

enum State {
    Taking(Box<Taking>),
    Holding,
    /// It has given everything back, and has this news once the store has answered.
    Leaving(Option<Box<(usize, Refusal)>>),
}

/// A call on its way to holding all its keys.
struct Taking {
    ask: Ask,
    began: Moment,
    tokens: SmallVec<[u64; 1]>,
    /// The keys that it is asking for, or is about to.
    window: Range<usize>,
    /// How many of those are neither granted nor refused.
    undecided: usize,
    /// The first of those that was refused, and who has it.
    refused: Option<(usize, Option<Owner>)>,
    /// When it gave keys back, if it has not asked again since.
    gave_back: Option<Moment>,
    /// How often it has tried once for several keys and got only some.
    splits: u32,
    /// Whether its `wait` is over.
    gave_up: bool,
}

impl Call {
    pub(super) fn new(id: CallId, ask: Ask, now: Moment) -> Self {
        let count = ask.keys.len();
        let taking = Taking {
            gave_up: !ask.terms.queue,
            ask,
            began: now,
            tokens: smallvec![0; count],
            window: 0..count,
            undecided: 0,
            refused: None,
            gave_back: None,
            splits: 0,
        };
        let state = State::Taking(Box::new(taking));
        Self { id, slots: smallvec![Slot::Empty; count], removals: 0, state }
    }

    pub(super) fn start(&mut self, admission: Admission, lines: &mut Lines) {
        self.check_admission(admission, lines);
        self.ask(Duration::ZERO, lines);
    }

    pub(super) fn check_admission(&mut self, only: Admission, lines: &mut Lines) {
        let State::Taking(taking) = &self.state else { return };
        if only == Admission::Nobody || only == Admission::Nested && !taking.ask.nested {
            let index = self.waiting().next().map_or(0, |(index, _)| index);
            self.refuse(index, Refusal::ShuttingDown, lines);
        }
    }

    pub(super) fn give_up(&mut self, lines: &mut Lines) {
        let State::Taking(taking) = &mut self.state else { return };
        taking.gave_up = true;
        let obstructed = self.waiting().find_map(|(index, at)| Some((index, lines.obstacle(at)?)));
        if let Some((index, obstacle)) = obstructed {
            self.refuse(index, obstacle.refusal, lines);
        }
    }

    pub(super) fn leave(&mut self, lines: &mut Lines) {
        if self.is_active() {
            self.give_back(0, lines);
            self.state = State::Leaving(None);
        }
    }

    /// Takes in what has happened to one of its keys.
    pub(super) fn update(&mut self, update: Update, lines: &mut Lines) -> Option<News> {
        let Update::Key { index, place, change } = update else {
            self.removals -= 1;
            return None;
        };
        // The key may have been given back since.
        if self.slots[index].place() != Some(place) {
            return None;
        }
        match (change, &mut self.state) {
            (Change::Granted { claim, token }, State::Taking(taking)) => {
                (self.slots[index], taking.tokens[index]) = (Slot::Held(place, claim), token);
                taking.undecided -= 1;
                None
            }
            (Change::Taken(holder), State::Taking(taking)) => {
                if taking.refused.as_ref().is_none_or(|(first, _)| index < *first) {
                    taking.refused = Some((index, holder));
                }
                taking.undecided -= 1;
                self.vacate(index, lines);
                None
            }
            (Change::Obstructed(Obstacle { refusal, lasts }), State::Taking(taking)) => {
                let is_hopeless = taking.gave_up || taking.began + taking.ask.wait <= lasts;
                if !is_hopeless {
                    return Some(News::Stalled);
                }
                self.refuse(index, refusal, lines);
                None
            }
            (Change::Lost(key, loss), state) => {
                // A call that has yet to get all its keys must start over.
                if let State::Taking(_) = state {
                    self.leave(lines);
                }
                Some(News::Lost(Some(key), loss))
            }
            (Change::Renewal(key, renewal), _) => Some(News::Renewal(key, renewal)),
            _ => None,
        }
    }

    /// Takes the next step, if what it was waiting for has happened.
    pub(super) fn advance(&mut self, lines: &mut Lines) -> Option<News> {
        let (count, now) = (self.slots.len(), lines.claims.now());
        let taking = match &mut self.state {
            State::Leaving(refusal) if self.removals == 0 => {
                return Some(refusal.take().map_or(News::Left, News::Refused));
            }
            State::Taking(taking) if taking.undecided == 0 => taking,
            _ => return None,
        };
        let (waits, window) = (taking.ask.terms.queue, taking.window.clone());
        if let Some((index, holder)) = taking.refused.take() {
            let may_retry = match waits {
                true => !taking.gave_up,
                false => window.len() > 1 && now < taking.began + lines.claims.cx.settings.timeout,
            };
            if may_retry {
                (taking.window, taking.gave_back) = (index..index + 1, Some(now));
                self.give_back(if waits { index } else { 0 }, lines);
            } else {
                self.refuse(index, Refusal::Busy(holder), lines);
            }
            self.advance(lines)
        } else if let Some(gave_back) = taking.gave_back {
            // Until the store has answered, its own claims may be in its way.
            if self.removals > 0 {
                return None;
            }
            taking.gave_back = None;
            // Rivals that keep in step would split the keys for ever.
            let longest = now.since(gave_back) * 4 * taking.splits;
            taking.splits += u32::from(!waits);
            self.ask(longest.mul_f64(lines.claims.cx.random.f64()), lines);
            None
        } else if window.end == count && (waits || window.start == 0) {
            let tokens = std::mem::take(&mut taking.tokens);
            self.state = State::Holding;
            Some(News::Granted { tokens, until: self.lease_end(lines) })
        } else {
            let doubled = window.end..count.min(window.end + 2 * window.len());
            taking.window = if waits { doubled } else { 0..count };
            self.ask(Duration::ZERO, lines);
            None
        }
    }

    pub(super) fn is_active(&self) -> bool {
        !matches!(self.state, State::Leaving(_))
    }

    /// The claim through which it holds the key at `index`.
    pub(super) fn claim(&self, index: usize) -> Option<Serial> {
        if let Slot::Held(_, claim) = self.slots.get(index)? { Some(*claim) } else { None }
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = Serial> {
        (0..self.slots.len()).filter_map(|index| self.claim(index))
    }

    pub(super) fn lease_end(&self, lines: &mut Lines) -> Moment {
        let ends =
            self.claims().map(|it| lines.claims.change(it, Claim::verify).unwrap_or_default());
        ends.fold(Moment::NEVER, Ord::min)
    }

    pub(super) fn seal(&self, lines: &mut Lines) -> bool {
        self.slots.iter().all(|slot| slot.place().is_some_and(|place| lines.seal(place)))
    }

    /// Asks for the keys in its window that it lacks, after `pause`.
    fn ask(&mut self, pause: Duration, lines: &mut Lines) {
        let State::Taking(taking) = &mut self.state else { return };
        let Taking { ask, window, undecided, .. } = &mut **taking;
        let terms = Terms { queue: ask.terms.queue && window.len() == 1, ..ask.terms };
        for index in window.clone() {
            if let Slot::Empty = self.slots[index] {
                let (key, is_open) = (&ask.keys[index], terms.queue && ask.hand_off);
                let place = lines.join(self.id, index, key, terms, is_open, pause);
                self.slots[index] = Slot::Waiting(place);
                *undecided += 1;
            }
        }
    }

    /// Ends the call. If a key is busy the store is answering, so the caller hears only once the
    /// other keys are free again.
    fn refuse(&mut self, index: usize, refusal: Refusal, lines: &mut Lines) {
        self.give_back(0, lines);
        if !matches!(refusal, Refusal::Busy(_)) {
            self.removals = 0;
        }
        self.state = State::Leaving(Some(Box::new((index, refusal))));
    }

    fn give_back(&mut self, first: usize, lines: &mut Lines) {
        (first..self.slots.len()).for_each(|index| self.vacate(index, lines));
    }

    fn vacate(&mut self, index: usize, lines: &mut Lines) {
        let claim = self.claim(index);
        if let Some(place) = std::mem::replace(&mut self.slots[index], Slot::Empty).place() {
            self.removals += usize::from(lines.leave(self.id, place, claim));
        }
    }

    fn waiting(&self) -> impl Iterator<Item = (usize, Place)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| match slot {
            Slot::Waiting(place) => Some((index, *place)),
            _ => None,
        })
    }
}

impl Slot {
    fn place(self) -> Option<Place> {
        match self {
            Self::Empty => None,
            Self::Waiting(place) | Self::Held(place, _) => Some(place),
        }
    }
}
