//! One batch on its way to the store and back.

use std::{
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{Either, select},
};
use tokio::time::{Instant, Sleep, sleep};

use super::{
    Driver,
    lane::{Load, Route},
};
use crate::{
    keeper, process,
    store::{Answer, Link, Moment, Request, StoreError},
};

/// A link with its deadline, kept by a lane between trips.
pub(super) struct Channel {
    link: Option<Box<dyn Link>>,
    /// Moving one timer later is much cheaper than setting a new one per batch.
    deadline: Pin<Box<Sleep>>,
    timeout: Duration,
}

impl Channel {
    pub(super) fn has_link(&self) -> bool {
        self.link.is_some()
    }
}

/// Reports its batch as failed if it is dropped, which happens when its runtime stops.
pub(super) struct Trip {
    driver: Arc<Driver>,
    load: Load,
}

impl Trip {
    pub(super) fn new(driver: &Arc<Driver>, load: Load) -> Self {
        Self { driver: Arc::clone(driver), load }
    }

    pub(super) async fn run(mut self) {
        let Self { driver, load: Load { batch, channel, .. } } = &mut self;
        let usual = driver.profile.timeout;
        let Channel { link, deadline, timeout } = channel.get_or_insert_with(|| Channel {
            link: None,
            deadline: Box::pin(sleep(usual)),
            timeout: usual,
        });
        deadline.as_mut().reset(Instant::now() + *timeout);
        let used = link.take();
        let exchange = async {
            // A link that fails after a rest was most likely closed meanwhile.
            if let Some(mut used) = used {
                if let Ok(answers) = apply(&mut *used, batch).await {
                    return Ok((used, answers));
                }
                driver.with(|state| state.doubt(batch));
            }
            let mut fresh = driver.store.link();
            apply(&mut *fresh, batch).await.map(|answers| (fresh, answers))
        };
        // An overloaded store may need longer to connect than the deadline, and would then never be
        // reached. The deadline doubles twice and starts over, so a dead link is still given up soon.
        let (outcome, longer) = match select(pin!(exchange), deadline.as_mut()).await {
            Either::Left((outcome, _)) => (outcome, false),
            Either::Right(_) => (Err(keeper::silence(*timeout)), *timeout < usual * 4),
        };
        *timeout = if longer { *timeout * 2 } else { usual };
        let outcome = outcome.map(|(good, answers)| {
            *link = Some(good);
            answers
        });
        self.end(outcome);
    }

    fn end(&mut self, outcome: Result<Vec<Answer>, StoreError>) {
        let Load { batch, sent, lane, route, channel } = &mut self.load;
        self.driver.with(|state| {
            state.returned(*lane, channel);
            state.answered(batch, outcome, *sent, route);
        });
        batch.clear();
    }
}

impl Drop for Trip {
    fn drop(&mut self) {
        if !self.load.batch.is_empty() && !process::is_fork() {
            (self.load.route, self.load.channel) = (Route::KEEPER, None);
            self.end(Err(StoreError::unavailable("the runtime that sent the request has stopped")));
        }
    }
}

pub(super) fn apply_inline(driver: &Arc<Driver>, batch: &[Request], sent: Moment) {
    let outcome = apply(&mut *driver.store.link(), batch).now_or_never();
    let outcome = outcome.unwrap_or_else(|| Err(StoreError::config("an inline store waited")));
    driver.with(|state| state.answered(batch, outcome, sent, &Route::KEEPER));
}

async fn apply(link: &mut dyn Link, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
    let applied = AssertUnwindSafe(link.apply(batch)).catch_unwind().await;
    let answers = applied.map_err(|_| StoreError::unavailable("the store's client panicked"))??;
    if answers.len() != batch.len() {
        return Err(StoreError::unavailable("the store did not answer each request once"));
    }
    Ok(answers)
}
