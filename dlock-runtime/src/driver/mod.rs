//! Gets claims from a store, keeps them alive, and gives them back.
//!
//! One mutex guards a backend's [`State`], which does no I/O. Callers change it and return, so
//! cancelling one can't tear a request. The store is reached only by [trips](trip), which
//! carry whatever has queued in a [lane] as one batch.
//!
//! - A [`Tenure`] is one call's hold on its keys.
//! - A [line] is the calls in this process that wait behind one claim.
//! - A [claim] is owned from before its first request until its removal is confirmed.
//!
//! A caller's requests go through a lane on its own runtime, which saves two thread switches.
//! Every claim also has a timer on dlock's thread, which renews it and repeats whatever goes
//! unanswered, so nothing depends on the caller's runtime making progress.

mod answer;
mod backlog;
mod claim;
mod flush;
mod lane;
mod line;
mod listener;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod seal;
mod state;
mod tenure;
mod timer;
mod trip;
mod worker;

use std::{mem, ops::Deref, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};

use self::{lane::Route, listener::Ear, state::State};
pub(crate) use self::{
    line::{Admission, PASS_BITS, Refusal, Terms},
    tenure::{Progress, Tenure},
    worker::Errand,
};
use crate::{
    BackendConfig, Loss, backends, keeper, process,
    report::{self, shielded},
    site::Site,
    store::{Events, Key, Moment, Placement, Profile, Setup, Store, StoreError},
};

/// Stores bound their own start-up, which may include a recovery period. This catches the rest.
const START_LIMIT: Duration = Duration::from_secs(600);

/// One backend's claims, and the tasks that serve them.
pub(crate) struct Driver {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) profile: Profile,
    /// How long a caller waits for one answer.
    pub(crate) timeout: Duration,
    pub(crate) keeper: &'static Handle,
    state: Mutex<State>,
    /// Wakes the timer task.
    alarm: Notify,
    /// Wakes a shutdown that waits for calls to end.
    drained: Notify,
    _ear: Arc<Ear>,
}

/// Once this is dropped, the driver's tasks end when they have nothing left to remove.
pub(crate) struct Running(Arc<Driver>);

impl Deref for Running {
    type Target = Arc<Driver>;

    fn deref(&self) -> &Arc<Driver> {
        &self.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !process::is_fork() {
            self.state.lock().retired = Some(Moment::now());
            self.alarm.notify_one();
        }
    }
}

impl Driver {
    pub(crate) async fn start(
        name: &str,
        namespace: &str,
        config: BackendConfig,
    ) -> Result<Running, StoreError> {
        let config = config.read_timeout()?;
        let client = getrandom::u64().map_err(StoreError::unavailable)?;
        let ear = Arc::new(Ear::default());
        let events = Events { client, listener: Arc::<Ear>::downgrade(&ear) };
        let setup = Setup {
            name: name.into(),
            namespace: namespace.into(),
            config: config.clone(),
            events,
        };
        let store = keeper::run(START_LIMIT, backends::connect(setup)).await?;
        let usual = store.profile();
        let timeout = config.timeout.unwrap_or(usual.timeout);
        let driver = Arc::new(Self {
            profile: Profile { timeout: config.deadline(usual.timeout), ..usual },
            timeout,
            keeper: keeper::runtime()?,
            state: Mutex::new(State::new(name, client, Arc::clone(&store), timeout)),
            store,
            alarm: Notify::new(),
            drained: Notify::new(),
            _ear: Arc::clone(&ear),
        });
        ear.attach(&driver);
        flush::at_exit(&driver);
        let timed = Arc::clone(&driver);
        driver.keeper.spawn(keeper::supervise("timer", move || timer::run(Arc::clone(&timed))));
        Ok(Running(driver))
    }

    /// Asks for `keys`, which become the next slots of `tenure`. The caller waits until `deadline`.
    pub(crate) fn ask<'a>(
        self: &Arc<Self>,
        tenure: &Arc<Tenure>,
        keys: impl Iterator<Item = &'a Key>,
        terms: Terms,
        deadline: Moment,
    ) -> Errand {
        let route = self.route();
        self.errand(|state| {
            state.open(tenure);
            keys.for_each(|key| state.join(tenure, key, terms, deadline, &route));
        })
    }

    /// Why `slot` is still waiting, unless it no longer is.
    pub(crate) fn obstacle(self: &Arc<Self>, tenure: &Tenure, slot: usize) -> Option<Refusal> {
        self.with(|state| state.obstacle(tenure, slot))
    }

    /// Gives back the slots from `first` on. [`Tenure::settled`] waits for the store's answer.
    pub(crate) fn give_back(self: &Arc<Self>, tenure: &Arc<Tenure>, first: usize) {
        let route = self.route();
        self.with(|state| state.give_back(tenure, first, &route));
    }

    /// Gives back everything. Unless the caller will wait for the answer, its runtime may be
    /// about to stop, so the requests go from dlock's thread.
    pub(crate) fn leave(self: &Arc<Self>, tenure: &Arc<Tenure>, awaited: bool) -> Errand {
        let route = if awaited { self.route() } else { Route::KEEPER };
        self.errand(|state| {
            state.give_back(tenure, 0, &route);
            state.close(tenure);
        })
    }

    /// Ends `tenure` if one of its leases has lapsed by `now`.
    #[inline]
    pub(crate) fn verify(self: &Arc<Self>, tenure: &Tenure, now: Moment) {
        if now >= tenure.safe_until() && !tenure.signal.is_raised() {
            self.with(|state| state.verify(tenure));
        }
    }

    /// The earliest that a lease of `tenure` ends, if no renewal succeeds from now on.
    pub(crate) fn lease_end(self: &Arc<Self>, tenure: &Tenure) -> Moment {
        self.with(|state| state.verify(tenure));
        tenure.safe_until()
    }

    /// Stops renewing `tenure`. Its claims stay until it leaves or they expire.
    pub(crate) fn forfeit(self: &Arc<Self>, tenure: &Tenure, loss: Loss) {
        self.with(|state| tenure.claims().into_iter().for_each(|claim| state.lose(claim, loss)));
    }

    /// Has the store keep the claim in `slot` until `until`, even once it is given back.
    pub(crate) fn keep(self: &Arc<Self>, tenure: &Tenure, slot: usize, until: Moment) {
        self.with(|state| state.keep(tenure, slot, until));
    }

    /// Refuses the waiting and future calls that `admission` leaves out.
    pub(crate) fn admit_only(self: &Arc<Self>, admission: Admission) {
        self.with(|state| state.admit_only(admission));
    }

    /// Stops renewing everything.
    pub(crate) fn forfeit_all(self: &Arc<Self>) {
        self.with(|state| {
            state.serials().into_iter().for_each(|at| state.lose(at, Loss::Shutdown))
        });
    }

    /// After [`admit_only`](Self::admit_only), waits until every call has left.
    pub(crate) async fn calls_ended(&self) {
        loop {
            let changed = self.drained.notified();
            if !self.has_calls() {
                return;
            }
            changed.await;
        }
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.state.lock().tenures > 0
    }

    fn errand(self: &Arc<Self>, change: impl FnOnce(&mut State)) -> Errand {
        Errand::new(self, self.with(|state| state.offering(change)))
    }

    fn route(&self) -> Route {
        match self.profile.placement {
            Placement::Caller => Route::current(),
            Placement::Keeper | Placement::Inline => Route::KEEPER,
        }
    }

    /// Changes the state, and then, with its mutex free, wakes and starts what the change asked.
    fn with<R>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> R) -> R {
        let now = Moment::now();
        let mut state = self.state.lock();
        state.now = state.now.max(now);
        let result = change(&mut state);
        let inline = state.take_inline();
        let drained = state.admission != Admission::All && state.tenures == 0;
        let (effects, now) = (mem::take(&mut state.effects), state.now);
        drop(state);

        effects.lost.iter().for_each(|tenure| tenure.signal.wake());
        effects.wakers.into_iter().for_each(|waker| shielded(|| waker.wake()));
        effects.spawns.into_iter().for_each(|post| worker::spawn(self, post));
        if effects.alarm {
            self.alarm.notify_one();
        }
        if drained {
            shielded(|| self.drained.notify_waiters());
        }
        if !effects.renewals.is_empty() {
            count(effects.renewals);
        }
        if !inline.is_empty() {
            trip::apply_inline(self, &inline, now);
        }
        result
    }
}

/// Records how renewals went, though never on the thread that has more of them to send.
fn count(renewals: Vec<(&'static Site, bool)>) {
    let record = || renewals.into_iter().for_each(|(site, ok)| site.meters().renewed(ok));
    if keeper::is_current() { report::later(record) } else { record() }
}
