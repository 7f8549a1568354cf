//! Gets the last releases to the store before the process ends.

use std::{
    sync::{Arc, Once, Weak, mpsc},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    Driver,
    claim::{Claim, Phase},
    lane::Route,
    state::State,
};
use crate::{
    keeper, process,
    report::{self, shielded},
    store::{Moment, Placement},
};

/// The longest that an exit is held up, unless a `min_hold` has yet to be stored.
const AT_EXIT: Duration = Duration::from_secs(1);
/// How often pending releases are sent again. Their own pauses are too long for that limit.
const RESEND: Duration = Duration::from_millis(100);

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

impl Claim {
    /// Whether it has been given back, and may still be in others' way.
    fn is_pending_release(&self, now: Moment) -> bool {
        match self.phase {
            Phase::Leaving => true,
            Phase::Left => (self.unanswered || self.failures > 0) && now < self.lease.expiry(),
            _ => false,
        }
    }
}

impl State {
    /// Until when the store could still be told of a `min_hold` that it has yet to hear of.
    pub(super) fn last_chance_to_keep(&self) -> Option<Moment> {
        let pending = self.claims.values().filter(|claim| claim.is_pending_release(self.now));
        pending.filter_map(|claim| Some(claim.keep?.min(claim.lease.expiry()))).max()
    }

    fn has_pending_release(&mut self) -> bool {
        self.claims.values().any(|claim| claim.is_pending_release(self.now))
    }

    fn resend_releases(&mut self) {
        for serial in self.serials() {
            if self.claims.get(&serial).is_some_and(|claim| claim.is_pending_release(self.now)) {
                self.resend(serial, &Route::KEEPER);
            }
        }
    }
}

impl Driver {
    /// Waits until the store has heard of every release. It gets `timeout`, or for a `min_hold` the
    /// rest of the lease.
    pub(crate) async fn flush(self: &Arc<Self>) {
        _ = timeout(self.time_to_keep().max(self.timeout), self.releases_answered()).await;
    }

    fn time_to_keep(self: &Arc<Self>) -> Duration {
        let chance = self.with(|state| state.last_chance_to_keep());
        chance.map_or(Duration::ZERO, |chance| chance.since(Moment::now()))
    }

    async fn releases_answered(self: &Arc<Self>) {
        let mut pause = Duration::from_millis(1);
        while self.with(State::has_pending_release) {
            if pause == RESEND {
                self.with(State::resend_releases);
            }
            sleep(pause).await;
            pause = RESEND.min(pause * 2);
        }
    }
}

/// Has a normal exit of the process wait for the releases of `driver`.
pub(super) fn at_exit(driver: &Arc<Driver>) {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| process::at_exit(exiting));
    // Such a store answers at once, and ends with the process.
    if driver.profile.placement != Placement::Inline {
        let mut drivers = DRIVERS.lock();
        drivers.retain(|driver| driver.strong_count() > 0);
        drivers.push(Arc::downgrade(driver));
    }
}

extern "C" fn exiting() {
    shielded(|| {
        let Ok(keeper) = keeper::runtime() else { return };
        let drivers: Vec<_> = DRIVERS.lock().iter().filter_map(Weak::upgrade).collect();
        let limits: Vec<_> = drivers.iter().map(|it| it.time_to_keep().max(AT_EXIT)).collect();
        let longest = limits.iter().copied().fold(AT_EXIT, Duration::max);
        let (flushed, done) = mpsc::channel();
        keeper.spawn(async move {
            let releases = drivers.iter().zip(limits);
            join_all(releases.map(|(it, limit)| timeout(limit, it.releases_answered()))).await;
            _ = timeout(AT_EXIT, report::delivered()).await;
            flushed.send(())
        });
        _ = done.recv_timeout(longest);
    });
}
