//! One call's hold on its keys, and its place in the call chain.
//!
//! Each key is either claimed from the store, or entered through a hold further up the chain, its
//! source. Every held key has a gate that calls nested in its body pass through, so that two of
//! them joined together still exclude each other.

use std::{
    iter,
    pin::Pin,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::{OptionFuture, select_all};
use smallvec::SmallVec;
use tokio::sync::futures::Notified;

use super::gate::{Gate, Share};
use crate::{
    Backend, LockError, Loss, OnLost,
    driver::{Errand, Tenure},
    process,
    signal::{Ending, Signal},
    site::Site,
    store::{Key, Mode, Moment},
};

/// The bit of [`Hold::state`] above the count of polls in progress.
const ENDED: usize = 1 << (usize::BITS - 1);

pub(crate) struct Hold {
    pub(crate) backend: Backend,
    pub(crate) site: &'static Site,
    pub(crate) mode: Mode,
    pub(crate) on_lost: OnLost,
    /// Whether its body runs in a transaction of dlock's.
    pub(crate) transaction: bool,
    /// One per key, in order.
    pub(crate) parts: SmallVec<[Part; 1]>,
    /// `None` if every key was re-entered.
    pub(crate) tenure: Option<Arc<Tenure>>,
    /// The innermost hold around this call.
    pub(crate) parent: Option<triomphe::Arc<Hold>>,
    /// The depths of the holds that its re-entered keys come from.
    pub(crate) sources: SmallVec<[u32; 4]>,
    /// The first of its own time limits. Boxed, since few have one.
    pub(crate) limit: Option<Box<(Moment, Loss)>>,
    pub(crate) signal: Signal,
    /// Whether anything in its body has asked to hear of a shutdown.
    pub(crate) heeds_shutdown: AtomicBool,
    /// Counts the polls of its helpers and nested calls that are in progress, on any thread. Its
    /// keys are freed by whoever finds it ended with none left.
    pub(crate) state: AtomicUsize,
}

pub(crate) struct Part {
    pub(crate) key: Key,
    pub(crate) token: AtomicU64,
    pub(crate) origin: Origin,
    pub(crate) gate: Gate,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Not taken yet, or never, under the optimistic strategy.
    None,
    /// This slot of the tenure.
    Claim(u32),
    Gate(Entry),
}

/// A share of the gate of a part further up the chain.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// How many holds lie between.
    pub(crate) depth: u32,
    pub(crate) part: u32,
    pub(crate) share: Share,
}

impl Part {
    #[inline]
    pub(crate) fn new(key: Key) -> Self {
        Self { key, token: AtomicU64::new(0), origin: Origin::None, gate: Gate::default() }
    }

    pub(crate) fn token(&self) -> u64 {
        self.token.load(SeqCst)
    }

    /// Whether the key is not taken. A running body with such a key is an optimistic attempt.
    pub(crate) fn is_unclaimed(&self) -> bool {
        matches!(self.origin, Origin::None)
    }
}

impl Hold {
    #[inline]
    pub(crate) fn find(&self, key: &str) -> Option<usize> {
        self.parts.binary_search_by(|part| part.key.as_str().cmp(key)).ok()
    }

    /// The holds around this call that have not returned, innermost first, with their depths.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = (u32, &Self)> {
        let chain = iter::successors(self.parent.as_deref(), |hold| hold.parent.as_deref());
        (0..).zip(chain).filter(|(_, hold)| !hold.has_ended())
    }

    /// The hold and the part whose gate `entry` is for.
    #[inline]
    pub(crate) fn source(&self, entry: Entry) -> (&Self, &Part) {
        let source = self.ancestor(entry.depth);
        (source, &source.parts[entry.part as usize])
    }

    /// Notes that part `own` has passed a gate.
    #[inline]
    pub(crate) fn enter(&mut self, own: usize, entry: Entry) {
        let token = self.source(entry).1.token();
        let own = &mut self.parts[own];
        (*own.token.get_mut(), own.origin) = (token, Origin::Gate(entry));
        if !self.sources.contains(&entry.depth) {
            self.sources.push(entry.depth);
        }
    }

    /// Whether all the keys that it re-entered come from `outer`.
    #[inline]
    pub(crate) fn relies_only_on(&self, outer: Option<&Self>) -> bool {
        self.sources().all(|source| outer.is_some_and(|outer| ptr::eq(source, outer)))
    }

    /// Fails if a lease that it re-entered has ended.
    pub(crate) fn check_sources(&self) -> Result<(), LockError> {
        self.sources().try_for_each(Self::check)
    }

    /// What has ended the lease, if anything has.
    #[inline]
    pub(crate) fn ending(&self) -> Option<Ending> {
        self.ending_by(Moment::now())
    }

    #[inline]
    pub(crate) fn ending_by(&self, now: Moment) -> Option<Ending> {
        let cancelled = self.backend.registry.cancelled();
        if process::is_fork() {
            return Some(Loss::Forked.into());
        }
        if self.is_sound(now) && !cancelled.is_raised() {
            return None;
        }
        Ending::prefer(self.ending_at(now), cancelled.get())
    }

    /// The earliest that it could run out.
    pub(crate) fn lease_end(&self) -> Moment {
        let claims = self.claims().map(|tenure| self.backend.driver().lease_end(tenure));
        let sources = self.sources().map(Self::lease_end);
        claims
            .into_iter()
            .chain(sources)
            .chain(self.limit.as_deref().map(|(limit, _)| *limit))
            .fold(Moment::NEVER, Ord::min)
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), LockError> {
        self.ending().map_or(Ok(()), |ending| Err(self.error(&ending)))
    }

    pub(crate) fn error(&self, ending: &Ending) -> LockError {
        let key = ending.key.as_ref().unwrap_or(&self.parts[0].key).to_string();
        LockError::Lost { key, backend: self.backend.name().to_owned(), reason: ending.loss }
    }

    /// Completes at an ending that `counts`.
    pub(crate) async fn ended(&self, counts: impl Fn(&Ending) -> bool) -> LockError {
        loop {
            let (cancelled, own) = (self.backend.registry.cancelled(), &self.signal);
            let claimed = self.tenure.as_ref().map(|tenure| tenure.signal.changed());
            let mut inherited = Vec::new();
            self.sources().for_each(|source| source.listen(&mut inherited));
            let inherited = (!inherited.is_empty()).then(|| select_all(inherited));
            // Every branch listens from before the look at the lease.
            tokio::select! {
                biased;
                () = cancelled.changed() => {}
                () = own.changed() => {}
                Some(()) = OptionFuture::from(claimed) => {}
                Some(_) = OptionFuture::from(inherited) => {}
                Some(ending) = async { self.ending().filter(&counts) } => return self.error(&ending),
            }
        }
    }

    /// Ends the lease at one of its own time limits.
    pub(crate) fn time_out(&self, loss: Loss) {
        self.signal.raise(loss);
        if let Some(tenure) = self.claims() {
            self.backend.driver().forfeit(tenure, loss);
        }
    }

    /// Stops an optimistic attempt, so that its body runs again under claims.
    pub(crate) fn demand_claims(&self) {
        self.signal.raise(Loss::Released);
    }

    /// Whether [`demand_claims`](Self::demand_claims) has stopped it.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn needs_claims(&self) -> bool {
        self.signal.get().is_some_and(|ending| ending.loss == Loss::Released)
    }

    /// Has every key stay taken for `span` from now, whoever claimed it.
    pub(crate) fn keep(&self, span: Duration) {
        let until = Moment::now() + span;
        (0..self.parts.len()).for_each(|part| self.keep_part(part, until));
    }

    /// Keeps the keys from being freed until [`unpin`](Self::unpin). Fails once it has ended.
    pub(crate) fn pin(&self) -> bool {
        let count = |state| (state & ENDED == 0).then(|| state + 1);
        if self.state.fetch_update(SeqCst, SeqCst, count).is_err() {
            return false;
        }
        let pinned = self.pin_sources();
        if !pinned {
            self.count_out();
        }
        pinned
    }

    pub(crate) fn unpin(&self) {
        self.unpin_sources();
        self.count_out();
    }

    pub(crate) fn pin_sources(&self) -> bool {
        let pinned = self.sources().take_while(|source| source.pin()).count();
        if pinned < self.sources.len() {
            self.sources().take(pinned).for_each(Self::unpin);
        }
        pinned == self.sources.len()
    }

    pub(crate) fn unpin_sources(&self) {
        self.sources().for_each(Self::unpin);
    }

    /// Ends the hold, unless it has ended. `awaited` says that the caller will wait for the store
    /// to hear of it.
    pub(crate) fn end(&self, awaited: bool) -> Errand {
        let before = self.state.fetch_or(ENDED, SeqCst);
        if before & ENDED == 0 {
            self.signal.wake();
        }
        if before == 0 { self.free(awaited) } else { Errand::default() }
    }

    /// [`end`](Self::end), for a hold that has not ended and that nobody else can see.
    pub(crate) fn end_alone(&mut self) -> Errand {
        *self.state.get_mut() = ENDED;
        self.free(true)
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.state.load(SeqCst) & ENDED != 0
    }

    /// Its tenure, unless that belongs to the process that this one was forked from.
    #[inline]
    pub(super) fn claims(&self) -> Option<&Arc<Tenure>> {
        self.tenure.as_ref().filter(|_| !process::is_fork())
    }

    #[inline]
    fn ancestor(&self, depth: u32) -> &Self {
        (0..=depth).fold(self, |hold, _| hold.parent.as_deref().expect("a depth within the chain"))
    }

    #[inline]
    fn sources(&self) -> impl Iterator<Item = &Self> {
        self.sources.iter().map(|&depth| self.ancestor(depth))
    }

    fn count_out(&self) {
        let before = self.state.fetch_sub(1, SeqCst);
        if before == ENDED | 1 {
            self.free(false);
        }
    }

    fn free(&self, awaited: bool) -> Errand {
        for own in &self.parts {
            if let Origin::Gate(entry) = own.origin {
                self.source(entry).1.gate.leave(entry.share);
            }
        }
        let leave = |tenure| self.backend.driver().leave(tenure, awaited);
        self.claims().map(leave).unwrap_or_default()
    }

    /// Whether there is plainly no ending, as there is on nearly every poll.
    fn is_sound(&self, now: Moment) -> bool {
        let good = |tenure: &Arc<Tenure>| now < tenure.safe_until() && !tenure.signal.is_raised();
        !self.signal.is_raised()
            && !self.has_ended()
            && self.limit.as_deref().is_none_or(|(limit, _)| now < *limit)
            && self.tenure.as_ref().is_none_or(good)
            && self.sources().all(|source| source.is_sound(now))
    }

    #[cold]
    fn ending_at(&self, now: Moment) -> Option<Ending> {
        let mut ending = self.signal.get();
        if let Some(&(_, loss)) = self.limit.as_deref().filter(|(limit, _)| now >= *limit) {
            ending = Ending::prefer(ending, Some(loss.into()));
        }
        if let Some(tenure) = &self.tenure {
            self.backend.driver().verify(tenure, now);
            ending = Ending::prefer(ending, tenure.signal.get());
        }
        if self.has_ended() {
            ending = Ending::prefer(ending, Some(Loss::Released.into()));
        }
        self.sources().fold(ending, |first, it| Ending::prefer(first, it.ending_at(now)))
    }

    fn listen<'a>(&'a self, changes: &mut Vec<Pin<Box<Notified<'a>>>>) {
        let signals = iter::once(&self.signal).chain(self.tenure.as_ref().map(|it| &it.signal));
        changes.extend(signals.map(|signal| Box::pin(signal.changed())));
        self.sources().for_each(|source| source.listen(changes));
    }

    fn keep_part(&self, part: usize, until: Moment) {
        match (self.parts[part].origin, self.claims()) {
            (Origin::Claim(slot), Some(tenure)) => {
                self.backend.driver().keep(tenure, slot as usize, until);
            }
            (Origin::Gate(entry), _) => self.source(entry).0.keep_part(entry.part as usize, until),
            _ => {}
        }
    }
}

/// Covers a call that fails or is cancelled before it has a guard.
impl Drop for Hold {
    fn drop(&mut self) {
        if *self.state.get_mut() == 0 {
            self.free(false);
        }
    }
}
