//! The life of a claim, as this process sees it.

use std::{sync::Arc, time::Duration};

use super::{
    Tenure, Terms,
    lane::{LaneId, Offer, Route},
    state::State,
};
use crate::{
    Loss,
    report::log,
    signal::Ending,
    store::{Action, ClaimId, Key, Mode, Moment, Request, Ticket, Trust},
};

/// The longest lease of a claim that is still waiting, so that dead waiters go soon.
const WAITING_LEASE: Duration = Duration::from_secs(3);

/// The [`ClaimId::serial`] of one of this driver's claims.
pub(super) type Serial = u64;

/// Phases only move down this list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its append has had no answer.
    Asking,
    /// It is in the queue.
    Waiting,
    /// A call holds the key through it.
    Held,
    /// Its lease has ended, but its call may still be running. It stays until that stops or the
    /// store would expire it.
    Lost,
    /// Its caller waits for its removal to be answered.
    Leaving,
    /// Its removal was tried. It is tried again until that is known to be final.
    Left,
}

pub(super) struct Claim {
    pub(super) key: Key,
    pub(super) terms: Terms,
    pub(super) phase: Phase,
    /// Until it is lost, leaving or sealed.
    pub(super) line: Option<usize>,
    /// The holder, or whoever waits for the removal.
    pub(super) tenure: Option<Arc<Tenure>>,
    pub(super) ticket: Ticket,
    /// The ticket with which it was seen among the holders. That can precede its append's answer.
    pub(super) admitted: Option<Ticket>,
    pub(super) lease: Lease,
    pub(super) granted: Moment,
    /// Whether it was first in its queue from the start, and no claim of this line follows it.
    pub(super) alone: bool,
    pub(super) passes: u16,
    pub(super) keep: Option<Moment>,
    pub(super) warned: bool,

    /// The lane whose next batch will carry its request.
    pub(super) queued: Option<LaneId>,
    /// Whether its last request went from dlock's thread.
    pub(super) from_keeper: bool,
    /// When its caller stops waiting for the answer to its append or its removal.
    pub(super) answer_by: Moment,
    /// When a request that could extend it was last sent. `None` if the store can't have it.
    pub(super) sent: Option<Moment>,
    /// Whether a request is awaiting its answer.
    pub(super) unanswered: bool,
    /// Whether an append is in flight, which a removal must not overtake.
    pub(super) appending: bool,
    /// Whether an append went unanswered, and so may yet arrive after the removal.
    pub(super) doubtful: bool,
    pub(super) failures: u8,
    /// When to send its next request.
    pub(super) next: Moment,
    /// Its entry in the timers.
    pub(super) timer: Moment,
}

/// The store's latest promise about a claim.
pub(super) struct Lease {
    /// When the request that it answered was sent.
    pub(super) from: Moment,
    pub(super) length: Duration,
    pub(super) trust: Option<Trust>,
    /// Whether it is a holder's lease, rather than a waiter's.
    pub(super) full: bool,
}

impl Lease {
    /// The soonest that the store might expire the claim.
    pub(super) fn expiry(&self) -> Moment {
        self.from.lease_end(self.length)
    }
}

impl Claim {
    pub(super) fn lease_end(&self) -> Moment {
        let expiry = self.lease.expiry();
        self.lease.trust.as_ref().map_or(expiry, |trust| expiry.min(trust.until()))
    }

    pub(super) fn waiting_lease(&self) -> Duration {
        self.terms.ttl.min(WAITING_LEASE)
    }

    /// The request that its phase calls for, noted as sent. Building it this late means that a
    /// call cancelled while queued costs the store nothing.
    pub(super) fn request(&mut self, id: ClaimId, now: Moment) -> Option<Request> {
        let Terms { site, mode, ttl, queue, .. } = self.terms;
        let (ticket, lease) = (self.ticket, self.waiting_lease());
        let action = match self.phase {
            Phase::Asking => {
                self.doubtful |= std::mem::replace(&mut self.appending, true);
                // A reader or permit that tries once may be admitted behind others.
                Action::Append { waiting: (queue || mode != Mode::Exclusive).then_some(lease) }
            }
            Phase::Waiting => Action::Wait { ticket, lease },
            Phase::Held => Action::Renew { ticket },
            Phase::Lost => return None,
            Phase::Leaving | Phase::Left => {
                self.doubtful |= std::mem::take(&mut self.appending);
                let keep = self.keep.map(|until| until.since(now));
                Action::Remove { keep: keep.filter(|keep| keep.as_millis() > 0) }
            }
        };
        if !matches!(action, Action::Remove { .. }) {
            self.sent = Some(now);
        }
        let (key, owner) = (self.key.clone(), site.owner().clone());
        Some(Request { key, id, mode, owner, ttl, tries_once: !queue, action })
    }

    pub(super) fn new(key: Key, terms: Terms, line: Option<usize>, now: Moment) -> Box<Self> {
        Box::new(Self {
            key,
            terms,
            phase: Phase::Asking,
            line,
            tenure: None,
            ticket: 0,
            admitted: None,
            lease: Lease { from: now, length: Duration::ZERO, trust: None, full: false },
            granted: now,
            alone: false,
            passes: 0,
            keep: None,
            warned: false,
            queued: None,
            from_keeper: false,
            answer_by: Moment::NEVER,
            sent: None,
            unanswered: false,
            appending: false,
            doubtful: false,
            failures: 0,
            next: Moment::NEVER,
            timer: Moment::NEVER,
        })
    }
}

impl State {
    pub(super) fn new_claim(&mut self, key: Key, terms: Terms, line: usize) -> Serial {
        let serial = self.number();
        let mut claim = Claim::new(key, terms, Some(line), self.now);
        claim.answer_by = self.now + self.timeout;
        self.claims.insert(serial, claim);
        serial
    }

    /// Grants a waiting claim if it has been admitted and enough of its lease is left to renew it.
    pub(super) fn grant_if_admitted(&mut self, serial: Serial) -> bool {
        let now = self.now;
        let Some(claim) = self.claims.get_mut(&serial) else { return false };
        let Some(line) = claim.line else { return false };
        if claim.phase != Phase::Waiting || claim.admitted != Some(claim.ticket) {
            return false;
        }
        if now >= claim.lease_end() || now + claim.lease.length / 3 >= claim.lease.expiry() {
            self.send(serial, &Route::KEEPER);
            return false;
        }
        claim.phase = Phase::Held;
        claim.granted = now;
        let full = claim.lease.full;
        self.hand_over(line);
        if full {
            self.schedule_renewal(serial);
        } else {
            self.send(serial, &Route::KEEPER);
        }
        true
    }

    pub(super) fn schedule_renewal(&mut self, serial: Serial) {
        let Some(Claim { terms, lease, .. }) = self.claims.get(&serial).map(|it| &**it) else {
            return;
        };
        let next = if terms.renew { lease.from.renewal(lease.length) } else { Moment::NEVER };
        self.schedule(serial, next);
    }

    /// Ends a held claim's lease. The rest of its line queues anew.
    pub(super) fn lose(&mut self, serial: Serial, loss: Loss) {
        let Some(claim) = self.claims.get_mut(&serial).filter(|it| it.phase == Phase::Held) else {
            return;
        };
        let fixed = !claim.terms.renew && claim.lease.full && self.now >= claim.lease.expiry();
        let loss = if fixed && loss == Loss::Expired { Loss::NotRenewed } else { loss };
        claim.phase = Phase::Lost;
        let (key, backend) = (claim.key.clone(), self.name.clone());
        let function = claim.terms.site.facts.function;
        log!(warn, ?key, backend, function, "lock lost: {loss}");
        let expiry = claim.lease.expiry();
        if let Some(tenure) = claim.tenure.clone() {
            tenure.signal.set(Ending { loss, key: Some(claim.key.clone()) });
            self.effects.wakers.extend(tenure.waker.take());
            self.effects.lost.push(tenure);
        }
        self.schedule(serial, expiry);
        if let Some(successor) = self.detach(serial) {
            self.send(successor, &Route::KEEPER);
        }
    }

    /// A claim can't be relied on any more: a holder has lost, and a waiter rejoins at the back.
    pub(super) fn discard(&mut self, serial: Serial, loss: Loss, route: &Route) {
        match self.claims.get(&serial).map(|claim| claim.phase) {
            Some(Phase::Held) => self.lose(serial, loss),
            Some(Phase::Asking | Phase::Waiting) => self.remove(serial, None, route),
            _ => {}
        }
    }

    /// Starts taking a claim out of the store. The rest of its line queues anew, in the same batch.
    pub(super) fn remove(&mut self, serial: Serial, awaiter: Option<&Arc<Tenure>>, route: &Route) {
        let successor = self.detach(serial);
        // Others wait for this batch, so it must not depend on one caller being polled.
        if successor.is_some() && self.offer == Offer::Open {
            self.offer = Offer::None;
        }
        if let Some(claim) = self.claims.get_mut(&serial)
            && !matches!(claim.phase, Phase::Leaving | Phase::Left)
        {
            if claim.sent.is_none() {
                self.forget(serial);
            } else {
                (claim.phase, claim.failures) = (Phase::Leaving, 0);
                claim.alone &= successor.is_none();
                claim.tenure = awaiter.cloned();
                awaiter.inspect(|tenure| tenure.inner.lock().removals += 1);
                claim.answer_by = self.now + self.timeout;
                match (claim.appending, claim.next) {
                    (true, next) => self.schedule(serial, next),
                    (false, _) => self.send(serial, route),
                }
            }
        }
        if let Some(successor) = successor {
            self.send(successor, route);
        }
    }

    /// Lets whoever waits for a claim's removal go on, whatever its outcome.
    pub(super) fn settle(&mut self, serial: Serial) {
        let Some(claim) = self.claims.get_mut(&serial) else { return };
        if claim.phase == Phase::Leaving {
            claim.phase = Phase::Left;
            if let Some(tenure) = claim.tenure.take() {
                self.update(&tenure, |inner| inner.removals -= 1);
            }
        }
    }

    /// Drops a claim that has no line and that the store does not have.
    pub(super) fn forget(&mut self, serial: Serial) {
        self.settle(serial);
        let Some(claim) = self.claims.remove(&serial) else { return };
        self.timers.remove(&(claim.timer, serial));
        self.unlist_refused(&claim.key, serial);
    }
}
