//! Gets the last releases to the store before the process ends.

use std::{
    sync::{Arc, Once, Weak, mpsc},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Driver;
use crate::{
    background::{process, report, shielded},
    store::{Placement, StoreError},
};

/// The longest that an exit is held up, unless a `min_hold` has yet to be stored.
const AT_EXIT: Duration = Duration::from_secs(1);
/// How often pending releases are sent again. Their own pauses are too long for that limit.
const RESEND: Duration = Duration::from_millis(100);

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

impl Driver {
    /// Waits until the store has heard of every release. It gets `timeout`, or for a `min_hold` the
    /// rest of the lease.
    pub(crate) async fn flush(self: Arc<Self>) -> Result<(), StoreError> {
        let limit = self.time_to_keep().max(self.timeout);
        timeout(limit, self.releases_answered()).await.map_err(|_| StoreError::timed_out(limit))
    }

    fn time_to_keep(self: &Arc<Self>) -> Duration {
        self.with(|client| client.claims().time_to_keep())
    }

    async fn releases_answered(self: &Arc<Self>) {
        let mut pause = Duration::from_millis(1);
        while self.with(|client| client.claims().has_pending_release()) {
            if pause == RESEND {
                self.with(|client| client.claims().resend_releases());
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
        let Ok(background) = super::background() else { return };
        let drivers: Vec<_> = DRIVERS.lock().iter().filter_map(Weak::upgrade).collect();
        let limits: Vec<_> = drivers.iter().map(|it| it.time_to_keep().max(AT_EXIT)).collect();
        let longest = limits.iter().copied().fold(AT_EXIT, Duration::max);
        let (flushed, done) = mpsc::channel();
        background.spawn(async move {
            let releases = drivers.iter().zip(limits);
            join_all(releases.map(|(it, limit)| timeout(limit, it.releases_answered()))).await;
            _ = timeout(AT_EXIT, report::delivered()).await;
            flushed.send(())
        });
        _ = done.recv_timeout(longest);
    });
}
