//! One call's hold on its keys, shared between the caller and the driver.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Errand, Refusal, claim::Serial, state::State};
use crate::{Loss, signal::Signal, store::Moment};

pub(crate) struct Tenure {
    /// Raised when any of its leases ends.
    pub(crate) signal: Signal,
    /// No lease ends before this. It lags behind renewals, so past it the driver must be asked.
    safe_until: AtomicU64,
    /// Taken after the driver's mutex, never before.
    pub(super) inner: Mutex<Inner>,
}

#[derive(Default)]
pub(super) struct Inner {
    /// One per key asked for, in order.
    pub(super) slots: SmallVec<[Slot; 1]>,
    pub(super) waker: Option<Waker>,
    /// Removals that have had no answer.
    pub(super) removals: u32,
    /// Its `max_hold`, and when that is over. Boxed, since few have one.
    pub(super) limit: Option<Box<(Duration, Moment)>>,
    open: bool,
}

pub(super) enum Slot {
    /// In a line. `stalled` once something is known to be in the way.
    Seated {
        line: usize,
        seat: u64,
        stalled: bool,
    },
    Granted {
        claim: Serial,
        token: u64,
    },
    Refused(Refusal),
}

/// How far a request for keys has come.
pub(crate) enum Progress {
    /// The store has yet to answer, which takes a bounded time.
    Asking,
    /// Something is in the way, so the caller's `wait` applies.
    Stalled,
    Granted(u64),
    Refused(Refusal),
}

impl Tenure {
    pub(crate) fn new() -> Self {
        Self {
            signal: Signal::default(),
            safe_until: AtomicU64::new(u64::MAX),
            inner: Mutex::default(),
        }
    }

    /// The state of `slot`. While it is open, the task hears of changes, and of a loss.
    pub(crate) fn progress(
        &self,
        slot: usize,
        errand: &mut Errand,
        cx: &mut Context<'_>,
    ) -> Progress {
        errand.poll(self, cx);
        let mut inner = self.inner.lock();
        let progress = match inner.slots[slot] {
            Slot::Granted { token, .. } => return Progress::Granted(token),
            Slot::Refused(ref refusal) => return Progress::Refused(refusal.clone()),
            Slot::Seated { stalled: true, .. } => Progress::Stalled,
            Slot::Seated { stalled: false, .. } => Progress::Asking,
        };
        inner.waker = Some(cx.waker().clone());
        progress
    }

    /// Waits until the store has answered, or failed to, for all that was given back.
    pub(crate) fn settled(self: Arc<Self>) -> impl Future<Output = ()> {
        self.until(Errand::default(), |inner| inner.removals == 0)
    }

    /// Waits until the call has left, and then as [`settled`](Self::settled).
    pub(crate) fn left(self: Arc<Self>, errand: Errand) -> impl Future<Output = ()> {
        self.until(errand, |inner| !inner.open && inner.removals == 0)
    }

    pub(super) fn is_overdue(&self, now: Moment) -> bool {
        self.inner.lock().limit.as_ref().is_some_and(|limit| now >= limit.1)
    }

    #[inline]
    pub(crate) fn safe_until(&self) -> Moment {
        Moment(self.safe_until.load(SeqCst))
    }

    pub(super) fn bound_by(&self, lease_end: Moment) {
        self.safe_until.fetch_min(lease_end.0, SeqCst);
    }

    pub(super) fn claims(&self) -> SmallVec<[Serial; 1]> {
        self.inner.lock().slots.iter().filter_map(Slot::claim).collect()
    }

    fn until(
        self: Arc<Self>,
        mut errand: Errand,
        done: impl Fn(&Inner) -> bool,
    ) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            errand.poll(&self, cx);
            let mut inner = self.inner.lock();
            if done(&inner) {
                return Poll::Ready(());
            }
            inner.waker = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

impl Slot {
    fn claim(&self) -> Option<Serial> {
        if let Self::Granted { claim, .. } = *self { Some(claim) } else { None }
    }
}

impl State {
    /// Changes `tenure` and wakes its caller.
    pub(super) fn update(&mut self, tenure: &Tenure, change: impl FnOnce(&mut Inner)) {
        let mut inner = tenure.inner.lock();
        change(&mut inner);
        self.effects.wakers.extend(inner.waker.take());
    }

    pub(super) fn open(&mut self, tenure: &Tenure, max_hold: Option<Duration>) {
        let mut inner = tenure.inner.lock();
        inner.limit = max_hold.map(|span| Box::new((span, Moment::NEVER)));
        self.tenures += usize::from(!std::mem::replace(&mut inner.open, true));
    }

    pub(super) fn close(&mut self, tenure: &Tenure) {
        let mut was_open = false;
        self.update(tenure, |inner| was_open = std::mem::take(&mut inner.open));
        self.tenures -= usize::from(was_open);
    }

    /// Brings `safe_until` up to date, or ends the tenure.
    pub(super) fn verify(&mut self, tenure: &Tenure) {
        // The wait for the mutex counts against the lease.
        self.now = Moment::now();
        let mut safe_until = Moment::NEVER;
        for serial in tenure.claims() {
            let lease_end = self.claims.get(&serial).map_or(self.now, |claim| claim.lease_end());
            if lease_end <= self.now {
                self.lose(serial, Loss::Expired);
            }
            safe_until = safe_until.min(lease_end);
        }
        tenure.safe_until.store(safe_until.0, SeqCst);
    }

    pub(super) fn keep(&mut self, tenure: &Tenure, slot: usize, until: Moment) {
        let serial = tenure.inner.lock().slots.get(slot).and_then(Slot::claim);
        if let Some(claim) = serial.and_then(|serial| self.claims.get_mut(&serial)) {
            claim.keep = claim.keep.max(Some(until));
        }
    }
}
