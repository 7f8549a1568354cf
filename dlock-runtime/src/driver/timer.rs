//! What happens to a claim as time passes: renewal, repetition and expiry.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};

use super::{
    Driver, Refusal,
    claim::{Claim, Phase, Serial},
    lane::Route,
    state::State,
};
use crate::{Loss, keeper, report::log, store::Moment};

/// The longest that a request goes unanswered before it is sent again on another link.
pub(super) const REPEAT: Duration = Duration::from_secs(1);
/// How long a driver that nobody uses any more goes on trying to remove its claims. It tries to
/// store a `min_hold` for as long as the lease lasts.
const LINGER: Duration = Duration::from_secs(5);
/// A hold of this many times its `ttl` is logged.
const LONG_HOLD: u32 = 10;
/// How many timers fire before callers get a turn at the mutex.
const BURST: usize = 512;

/// The pause after this many failures in a row: 5 ms to half a second.
pub(super) fn backoff(failures: u8) -> Duration {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(5))
        .with_max_delay(Duration::from_millis(250))
        .with_jitter()
        .without_max_times();
    pauses.build().nth(usize::from(failures.clamp(1, 8) - 1)).unwrap_or(REPEAT)
}

/// The driver's task on dlock's thread.
pub(super) async fn run(driver: Arc<Driver>) {
    while let Some(alarm) = driver.with(State::fire) {
        let pause = alarm.since(Moment::now());
        if pause.is_zero() {
            tokio::task::yield_now().await;
        } else if alarm == Moment::NEVER {
            driver.alarm.notified().await;
        } else {
            // tokio's clock stands still during a suspend, so no sleep is long.
            _ = tokio::time::timeout(pause.min(REPEAT), driver.alarm.notified()).await;
        }
    }
}

impl Claim {
    /// How long to give a request. A renewal must get several tries within one lease.
    pub(super) fn patience(&self) -> Duration {
        match self.phase {
            Phase::Waiting | Phase::Held => (self.lease.length / 8).min(REPEAT),
            _ => REPEAT,
        }
    }
}

impl State {
    /// Sets when a claim next sends a request.
    ///
    /// Timers only ever move earlier. One that fires too soon is set again then, so a short hold
    /// costs one insertion and one removal, and does not wake dlock's thread.
    pub(super) fn schedule(&mut self, serial: Serial, next: Moment) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        claim.next = next;
        let due = match claim.phase {
            Phase::Waiting | Phase::Held => next.min(claim.lease_end()),
            Phase::Asking | Phase::Leaving if self.now < claim.answer_by => {
                next.min(claim.answer_by)
            }
            _ => next,
        };
        if due >= claim.timer {
            return;
        }
        if claim.timer != Moment::NEVER {
            self.timers.remove(&(claim.timer, serial));
        }
        claim.timer = due;
        self.timers.insert((due, serial));
        if due < self.alarm {
            (self.alarm, self.effects.alarm) = (due, true);
        }
    }

    /// Schedules a claim's next request after a failed one.
    pub(super) fn back_off(&mut self, serial: Serial) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        claim.failures = claim.failures.saturating_add(1);
        let pause = backoff(claim.failures).min(claim.patience());
        self.schedule(serial, self.now + pause);
    }

    /// Sends every claim's request now.
    pub(super) fn recheck(&mut self) {
        for serial in self.serials() {
            if self.claims.get(&serial).is_some_and(|it| it.phase != Phase::Lost && !it.appending) {
                self.send(serial, &Route::KEEPER);
            }
        }
    }

    /// Attends to the claims that are due. Returns when to come back, or `None` at the end.
    fn fire(&mut self) -> Option<Moment> {
        self.alarm = Moment(0);
        for _ in 0..BURST {
            let Some(&(due, serial)) = self.timers.first() else { break };
            if due > self.now {
                break;
            }
            self.timers.pop_first();
            self.attend(serial);
        }
        self.shrink();
        self.alarm = self.timers.first().map_or(Moment::NEVER, |&(due, _)| due);
        if let Some(retired) = self.retired
            && (self.claims.is_empty() || self.now >= retired + LINGER)
            && self.last_chance_to_keep().is_none_or(|chance| self.now >= chance)
        {
            self.close_lanes();
            return None;
        }
        Some(self.alarm)
    }

    fn attend(&mut self, serial: Serial) {
        let now = self.now;
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        claim.timer = Moment::NEVER;
        let (ttl, late) = (claim.terms.ttl, now >= claim.answer_by);
        match (claim.phase, claim.tenure.clone(), claim.line) {
            (Phase::Held, Some(tenure), _) => self.take_back_if_parked(&tenure, ttl),
            // Behind a backlog, its own request may not fail for a long time.
            (Phase::Asking, _, Some(line)) if claim.unanswered => {
                let silence = late.then(|| keeper::silence(self.timeout));
                if let Some(error) = self.failure.clone().or(silence) {
                    self.stall(line, Refusal::Store(error));
                }
            }
            (Phase::Leaving, ..) if late => self.settle(serial),
            _ => {}
        }
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        if matches!(claim.phase, Phase::Waiting | Phase::Held) && now >= claim.lease_end() {
            return self.discard(serial, Loss::Expired, &Route::KEEPER);
        }
        let next = claim.next;
        if now < next {
            return self.schedule(serial, next);
        }
        match claim.phase {
            // Some stores would keep it for as long as this process lives.
            Phase::Lost => return self.remove(serial, None, &Route::KEEPER),
            Phase::Held if claim.tenure.as_ref().is_some_and(|tenure| tenure.is_overdue(now)) => {
                return self.lose(serial, Loss::MaxHold);
            }
            Phase::Held => warn_if_long(claim, &self.name, now),
            Phase::Left if self.profile.expires && claim.failures > 0 => {
                let expired = claim.sent.map(|sent| sent + claim.terms.ttl + self.profile.timeout);
                if expired.max(claim.keep).is_none_or(|pointless| now >= pointless) {
                    return self.forget(serial);
                }
            }
            _ => {}
        }
        self.repeat(serial);
    }
}

fn warn_if_long(claim: &mut Claim, backend: &str, now: Moment) {
    let held = now.since(claim.granted);
    if !claim.warned && !claim.terms.standing && held > claim.terms.ttl * LONG_HOLD {
        claim.warned = true;
        let (key, backend) = (claim.key.clone(), backend.to_owned());
        let (function, seconds) = (claim.terms.site.facts.function, held.as_secs());
        log!(
            warn,
            ?key,
            backend,
            function,
            seconds,
            "lock held for over {LONG_HOLD} times its ttl; if the body can hang, set `max_hold`",
        );
    }
}
