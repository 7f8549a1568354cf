//! One call's hold on its keys, shared between the caller and the driver.

use std::{
    future::poll_fn,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Errand, Refusal, claim::Serial, lane::Route, state::State};
use crate::{Loss, signal::Signal, store::Moment};

pub(crate) struct Tenure {
    /// Raised when any of its leases ends.
    pub(crate) signal: Signal,
    /// No lease ends before this. It lags behind renewals, so past it the driver must be asked.
    safe_until: AtomicU64,
    /// The caller's. Cloning or dropping a waker runs the program's code, so it is under no mutex.
    pub(super) waker: AtomicWaker,
    /// Taken after the driver's mutex, never before.
    pub(super) inner: Mutex<Inner>,
}

#[derive(Default)]
pub(super) struct Inner {
    /// One per key asked for, in order.
    pub(super) slots: SmallVec<[Slot; 1]>,
    /// Removals that have had no answer.
    pub(super) removals: u32,
    pub(super) stage: Stage,
    /// When its `max_hold` is over.
    until: Option<Moment>,
    open: bool,
}

/// Whether the caller has come for its keys.
#[derive(Default)]
pub(super) enum Stage {
    /// Not yet, but it has been polled since it was last woken.
    #[default]
    Waiting,
    /// It was woken at this moment, and has not been polled since.
    Prompted(Moment),
    /// Its body may run.
    Collected,
}

impl Stage {
    pub(super) fn prompt(&mut self, now: Moment) {
        if let Self::Waiting = self {
            *self = Self::Prompted(now);
        }
    }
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
    /// The caller did not come for its keys.
    TakenBack,
}

/// How far a request for keys has come.
pub(crate) enum Progress {
    /// The store has yet to answer, which takes a bounded time.
    Asking,
    /// Something is in the way, so the caller's `wait` applies.
    Stalled,
    Granted(u64),
    Refused(Refusal),
    /// The caller was not polled for so long that all its keys went back.
    TakenBack,
}

impl Tenure {
    pub(crate) fn new() -> Self {
        Self {
            signal: Signal::default(),
            safe_until: AtomicU64::new(u64::MAX),
            waker: AtomicWaker::new(),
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
        let look = || {
            let mut inner = self.inner.lock();
            inner.stage = Stage::Waiting;
            match inner.slots[slot] {
                Slot::Granted { token, .. } => Progress::Granted(token),
                Slot::Refused(ref refusal) => Progress::Refused(refusal.clone()),
                Slot::TakenBack => Progress::TakenBack,
                Slot::Seated { stalled: true, .. } => Progress::Stalled,
                Slot::Seated { stalled: false, .. } => Progress::Asking,
            }
        };
        match look() {
            Progress::Asking | Progress::Stalled => self.waker.register(cx.waker()),
            outcome => return outcome,
        }
        look()
    }

    /// Has renewals stop at `until`.
    pub(crate) fn limit(&self, until: Moment) {
        self.inner.lock().until = Some(until);
    }

    /// Notes that the body is about to start, so the keys are no longer taken back. The caller looks
    /// at the [`signal`](Self::signal) after this.
    pub(crate) fn collect(&self) {
        self.inner.lock().stage = Stage::Collected;
    }

    /// Notes that the caller, though it has its keys, waits for something else before its body.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn still_waiting(&self, cx: &mut Context<'_>) {
        self.inner.lock().stage = Stage::Waiting;
        self.waker.register(cx.waker());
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
        self.inner.lock().until.is_some_and(|until| now >= until)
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
            if !done(&self.inner.lock()) {
                self.waker.register(cx.waker());
                if !done(&self.inner.lock()) {
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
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
        change(&mut tenure.inner.lock());
        self.effects.wakers.extend(tenure.waker.take());
    }

    pub(super) fn open(&mut self, tenure: &Tenure) {
        self.tenures += usize::from(!mem::replace(&mut tenure.inner.lock().open, true));
    }

    /// Prompts a caller that has keys and whose body has not begun. If it has ignored that for most
    /// of `ttl`, it is parked in a `select!` or the like: gives all its keys back.
    pub(super) fn take_back_if_parked(&mut self, tenure: &Arc<Tenure>, ttl: Duration) {
        let slots = {
            let mut inner = tenure.inner.lock();
            inner.stage.prompt(self.now);
            let Stage::Prompted(since) = inner.stage else { return };
            self.effects.wakers.extend(tenure.waker.take());
            // This is asked at each renewal, so the third one finds it.
            if self.now < since + ttl * 3 / 4 {
                return;
            }
            tenure.signal.set(Loss::Released.into());
            inner.slots.iter_mut().map(|slot| mem::replace(slot, Slot::TakenBack)).collect()
        };
        self.vacate(slots, tenure, &Route::KEEPER);
        self.close(tenure);
    }

    pub(super) fn close(&mut self, tenure: &Tenure) {
        let mut was_open = false;
        self.update(tenure, |inner| was_open = mem::take(&mut inner.open));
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
