//! What a store's answers and events do to claims.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{
    PASS_BITS, Refusal, Terms,
    claim::{Claim, Lease, Phase, Serial},
    lane::Route,
    state::State,
    timer::{REPEAT, backoff},
};
use crate::{
    Loss,
    report::log,
    site::Source,
    store::{
        self, Action, Answer, Front, Key, Live, Mode, Moment, Owner, Request, StoreError,
        StoreErrorKind, Trust, grant,
    },
};

/// How often a waiter asks, in case a wake-up was lost.
const POLL: Duration = Duration::from_millis(750);

/// A ticket is below this, so that its tokens fit an `i64`.
const TICKETS: u64 = 1 << (63 - PASS_BITS);

/// What a front means for the claims behind it.
struct Outlook {
    holder: Option<Owner>,
    permits: Option<NonZeroU32>,
    /// When the first of the holders expires, unless renewed.
    expiry: Duration,
}

impl State {
    /// Takes in the outcome of a batch that was sent at `sent`.
    pub(super) fn answered(
        &mut self,
        batch: &[Request],
        outcome: Result<Vec<Answer>, StoreError>,
        sent: Moment,
        route: &Route,
    ) {
        let answers = outcome.unwrap_or_else(|error| vec![Answer::Failed(error); batch.len()]);
        self.log_outage(&answers);
        let mut queued = Vec::new();
        for (request, answer) in batch.iter().zip(answers) {
            let front = self.answer(request, answer, sent, route);
            queued.extend(front.map(|front| (request.id.serial, front)));
        }
        // Fronts come second, so that each is read once for all the claims that it admits.
        let mut outlooks = HashMap::default();
        for (serial, front) in &queued {
            let outlook = outlooks.entry(Arc::as_ptr(front)).or_insert_with(|| {
                self.admit(front);
                Outlook::new(front)
            });
            self.wait(*serial, outlook, route);
        }
    }

    /// Notes that `batch` went unanswered and is being sent again.
    pub(super) fn doubt(&mut self, batch: &[Request]) {
        for request in batch.iter().filter(|it| matches!(it.action, Action::Append { .. })) {
            self.claims.entry(request.id.serial).and_modify(|claim| claim.doubtful = true);
        }
    }

    /// Grants this driver's claims among the holders of `front`.
    pub(super) fn admit(&mut self, front: &[store::Claim]) {
        for holder in holders(front) {
            if holder.id.client == self.client
                && let Some(claim) = self.claims.get_mut(&holder.id.serial)
            {
                claim.admitted = Some(holder.ticket);
                self.grant_if_admitted(holder.id.serial);
            }
        }
    }

    /// Returns the front that a waiting claim was answered with.
    fn answer(
        &mut self,
        request: &Request,
        answer: Answer,
        sent: Moment,
        route: &Route,
    ) -> Option<Front> {
        let serial = request.id.serial;
        let Some(claim) = self.claims.get_mut(&serial) else {
            self.adopt(request, &answer, route);
            return None;
        };
        claim.unanswered = false;
        if let Action::Append { .. } = request.action {
            claim.appending = false;
            claim.doubtful |= matches!(answer, Answer::Failed(_));
        }
        if let (Phase::Held, Action::Renew { .. }) = (claim.phase, &request.action) {
            // It is sealed, and the renewal came behind the commit that removed it.
            if claim.line.is_none() && matches!(answer, Answer::Gone) {
                self.forget(serial);
                return None;
            }
            if cfg!(feature = "metrics") {
                self.effects.renewals.push((claim.terms.site, matches!(answer, Answer::Live(_))));
            }
        }
        match (claim.phase, &request.action, answer) {
            (Phase::Leaving | Phase::Left, action, answer) => {
                self.leaving(serial, action, &answer, route);
            }
            // A request from an earlier phase tells nothing that the current one won't.
            (Phase::Asking, Action::Append { .. }, answer)
            | (Phase::Waiting, Action::Wait { .. }, answer)
            | (Phase::Held, Action::Renew { .. }, answer) => match answer {
                Answer::Live(live) if live.ticket >= TICKETS => {
                    let why = "the store's tickets have reached 2^53, and no longer fit a token";
                    self.failed(serial, StoreError::permanent(why), route);
                }
                Answer::Live(live) => return self.live(serial, live, sent, route),
                Answer::Refused(holder) => self.refused(serial, holder, route),
                Answer::Gone => self.discard(serial, Loss::Gone, route),
                Answer::Revoked => self.discard(serial, Loss::Revoked, route),
                Answer::Failed(error) => self.failed(serial, error, route),
            },
            _ => {}
        }
        None
    }

    fn live(&mut self, serial: Serial, live: Live, sent: Moment, route: &Route) -> Option<Front> {
        let now = self.now;
        let claim = self.claims.get_mut(&serial)?;
        let asking = claim.phase == Phase::Asking;
        // A lapsed lease never comes back: its body may have been told that it ended.
        if !asking && (now >= claim.lease_end() || live.ticket != claim.ticket) {
            self.discard(serial, Loss::Expired, route);
            return None;
        }
        claim.failures = 0;
        let first = live.front.is_none();
        let ample = live.lease >= claim.terms.ttl || live.lease > claim.waiting_lease();
        let full = claim.phase == Phase::Held || (asking && first) || (ample && claim.terms.renew);
        if !asking && !Trust::same(&claim.lease.trust, &live.trust) {
            claim.admitted = None;
        }
        if claim.phase == Phase::Held && claim.lease.full && !claim.terms.renew {
            claim.lease.trust = live.trust;
        } else if sent >= claim.lease.from {
            claim.lease = Lease { from: sent, length: live.lease, trust: live.trust, full };
        }
        if claim.phase == Phase::Held {
            self.schedule_renewal(serial);
            return None;
        }
        (claim.phase, claim.ticket) = (Phase::Waiting, live.ticket);
        if first {
            (claim.admitted, claim.alone) = (Some(live.ticket), asking);
        }
        let (line, admitted) = (claim.line?, claim.admitted == Some(live.ticket));
        if !admitted {
            return live.front;
        }
        if !self.grant_if_admitted(serial) {
            let slow = "the store's grant came too late to use; raise `ttl`";
            self.stall(line, Refusal::Store(StoreError::unavailable(slow)));
        }
        None
    }

    /// A claim is in the queue, and may be behind the holders.
    fn wait(&mut self, serial: Serial, outlook: &Outlook, route: &Route) {
        let Some(claim) = self.claims.get(&serial).filter(|it| it.phase == Phase::Waiting) else {
            return;
        };
        let Some(line) = claim.line else { return };
        let busy = Refusal::Busy(outlook.holder.clone());
        if let (Mode::Permit(mine), Some(theirs)) = (claim.terms.mode, outlook.permits)
            && mine != theirs
        {
            let error = StoreError::config(format!(
                "this call has `permits = {mine}` and the key's holders have {theirs}; use one \
                 number everywhere"
            ));
            self.refuse(line, &Refusal::Store(error), |_| true, route);
        } else if claim.terms.queue {
            let poll = claim.lease.from + POLL.min(claim.lease.length / 3);
            self.schedule(serial, poll.min(self.now + outlook.expiry));
            self.stall(line, busy);
        } else {
            self.refuse(line, &busy, |_| true, route);
        }
    }

    /// The store would not append a claim.
    fn refused(&mut self, serial: Serial, holder: Option<Owner>, route: &Route) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        let (Phase::Asking, Some(line)) = (claim.phase, claim.line) else { return };
        if !claim.doubtful {
            claim.sent = None;
        }
        if !claim.terms.queue {
            return self.refuse(line, &Refusal::Busy(holder), |_| true, route);
        }
        // The next try has a new id, so that nothing left of this one can be taken for it.
        let (key, failures) = (claim.key.clone(), claim.failures.saturating_add(1));
        let successor = self.detach(serial);
        self.remove(serial, None, route);
        if let Some(successor) = successor {
            self.claims.entry(successor).and_modify(|claim| claim.failures = failures);
            self.refused.entry(key).or_default().push(successor);
            self.schedule(successor, self.now + backoff(failures));
            self.stall(line, Refusal::Busy(holder));
        }
    }

    /// Has the refused claims of `key` ask again now.
    pub(super) fn retry(&mut self, key: &Key) {
        for serial in self.refused.remove(key).unwrap_or_default() {
            if self.claims.get(&serial).is_some_and(|claim| claim.sent.is_none()) {
                self.send(serial, &Route::KEEPER);
            }
        }
    }

    pub(super) fn unlist_refused(&mut self, key: &Key, serial: Serial) {
        if let Some(refused) = self.refused.get_mut(key) {
            refused.retain(|other| *other != serial);
            if refused.is_empty() {
                self.refused.remove(key);
            }
        }
    }

    fn failed(&mut self, serial: Serial, error: StoreError, route: &Route) {
        self.back_off(serial);
        let claim = self.claims.get(&serial).filter(|claim| claim.phase != Phase::Held);
        let Some(line) = claim.and_then(|claim| claim.line) else { return };
        let error = error.after_start_up();
        let hopeless_until = match error.kind() {
            StoreErrorKind::Unavailable => None,
            StoreErrorKind::Recovering(left) => Some(self.now + left),
            StoreErrorKind::Config => Some(Moment::NEVER),
        };
        let refusal = Refusal::Store(error);
        self.stall(line, refusal.clone());
        if let Some(horizon) = hopeless_until {
            self.refuse(line, &refusal, |seat| seat.deadline <= horizon, route);
        }
    }

    fn leaving(&mut self, serial: Serial, action: &Action, answer: &Answer, route: &Route) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        match (action, answer) {
            (Action::Append { .. }, Answer::Refused(_)) if !claim.doubtful => self.forget(serial),
            (Action::Append { .. }, _) => self.send(serial, route),
            (Action::Remove { .. }, Answer::Gone) => {
                claim.failures = 0;
                if std::mem::take(&mut claim.doubtful) && claim.keep.is_none() {
                    self.settle(serial);
                    self.schedule(serial, self.now + REPEAT);
                } else {
                    self.forget(serial);
                }
            }
            (Action::Remove { .. }, _) => {
                self.settle(serial);
                self.back_off(serial);
            }
            // In a store that can lose data, a renewal may have put it back after its removal.
            (Action::Renew { .. }, Answer::Live(_) | Answer::Failed(_)) => {
                claim.doubtful |= claim.lease.trust.is_some();
            }
            _ => {}
        }
    }

    /// A late request may have put back a claim that was removed and forgotten.
    fn adopt(&mut self, request: &Request, answer: &Answer, route: &Route) {
        let (Action::Append { .. } | Action::Renew { .. }, Answer::Live(_) | Answer::Failed(_)) =
            (&request.action, answer)
        else {
            return;
        };
        let terms = Terms {
            site: Source::Label("dlock").site(),
            mode: request.mode,
            ttl: request.ttl,
            queue: false,
            renew: false,
            hand_off: false,
            standing: false,
            nested: false,
        };
        let mut claim = Claim::new(request.key.clone(), terms, None, self.now);
        (claim.sent, claim.doubtful) = (Some(self.now), matches!(answer, Answer::Failed(_)));
        self.claims.insert(request.id.serial, claim);
        self.remove(request.id.serial, None, route);
    }

    fn log_outage(&mut self, answers: &[Answer]) {
        let failure = answers.iter().find_map(|answer| match answer {
            Answer::Failed(error) if !error.is_permanent() => Some(error.clone().after_start_up()),
            _ => None,
        });
        if self.failure.is_some() != failure.is_some() {
            let backend = self.name.clone();
            match failure.clone() {
                Some(error) => log!(warn, backend, "store failed: {error}"),
                None => log!(info, backend, "store answers again"),
            }
        }
        self.failure = failure;
    }
}

fn holders(front: &[store::Claim]) -> &[store::Claim] {
    &front[..grant::holders(front.iter().map(|claim| claim.mode))]
}

impl Outlook {
    fn new(front: &[store::Claim]) -> Self {
        const SOONEST: Duration = Duration::from_millis(5);
        let holders = holders(front);
        let expiry = holders.iter().filter_map(|claim| claim.left).min();
        Self {
            holder: front.first().and_then(|claim| claim.owner.clone()),
            permits: holders.iter().find_map(|claim| match claim.mode {
                Mode::Permit(permits) => Some(permits),
                _ => None,
            }),
            expiry: expiry.unwrap_or(POLL).saturating_add(SOONEST),
        }
    }
}
