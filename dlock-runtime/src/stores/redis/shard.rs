//! One hash of claims, and what this client knows of it.

use std::time::Duration;

use parking_lot::Mutex;
use smol_str::SmolStr;

use super::{marker::Marker, reply::Reply, script::Context};
use crate::store::{Moment, Ticket, Trust};

/// The mutex is never held across an await, so a blocked runtime can't keep it.
pub(super) struct Shard {
    pub(super) hash: String,
    knowledge: Mutex<Knowledge>,
}

/// All but `ticket` and `recovery` are about the greatest epoch seen.
#[derive(Clone)]
pub(super) struct Knowledge {
    /// 0 before the first answer.
    pub(super) epoch: u64,
    pub(super) server: SmolStr,
    pub(super) ticket: Ticket,
    pub(super) recovery: Duration,
    pub(super) trust: Option<Trust>,
    /// The latest reading of the server's clock.
    pub(super) clock: Reading,
    /// A reading that the next confirmation of the primary will vouch for.
    unvouched: Reading,
    horizon: u64,
    cursor: u64,
    /// When this client last got a lease here, and until when it may have any.
    leased: (Moment, Moment),
}

/// The server's clock showed `time` before `at`.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) time: u64,
    pub(super) at: Moment,
}

/// When the facts behind a reply were last known to hold.
pub(super) struct Evidence<'a> {
    pub(super) marker: &'a Marker,
    /// The request was sent.
    pub(super) sent: Moment,
    /// The marker named this server's incarnation.
    pub(super) verified: Moment,
    /// This server was the primary.
    pub(super) confirmed: Moment,
    /// The longest lease asked for.
    pub(super) lease: Duration,
}

/// What a reply meant.
pub(super) struct Lesson {
    pub(super) trust: Trust,
    /// The epoch that it ended, which is 0 for the first reply.
    pub(super) ended: Option<u64>,
}

impl Shard {
    pub(super) fn new(hash: String, recovery: Duration) -> Self {
        let never = Reading { time: 0, at: Moment(0) };
        let knowledge = Knowledge {
            epoch: 0,
            server: SmolStr::default(),
            ticket: 0,
            recovery,
            trust: None,
            clock: never,
            unvouched: never,
            horizon: 0,
            cursor: 0,
            leased: (Moment(0), Moment(0)),
        };
        Self { hash, knowledge: Mutex::new(knowledge) }
    }

    pub(super) fn known<T>(&self, read: impl FnOnce(&Knowledge) -> T) -> T {
        read(&self.knowledge.lock())
    }

    /// Whether this client may have a claim here.
    pub(super) fn in_use(&self) -> bool {
        Moment::now() < self.knowledge.lock().leased.1
    }

    /// What to tell the script, were the server one that can be deposed and a sweep due.
    pub(super) fn context(&self) -> Context {
        self.known(|known| Context {
            epoch: known.epoch,
            ticket: known.ticket,
            proposal: 0,
            horizon: Some(known.horizon),
            recovery: known.recovery,
            strict: false,
            sweep: Some(known.cursor),
        })
    }

    /// Takes in a reply, unless its epoch is over.
    ///
    /// The next epoch began after the evidence was gathered, and grants nothing for the recovery
    /// period. So until then this one's word is good, even if nobody can reach this client.
    pub(super) fn learn(&self, reply: &Reply, evidence: &Evidence<'_>) -> Option<Lesson> {
        let Evidence { marker, sent, verified, confirmed, lease } = *evidence;
        let now = Moment::now();
        let mut known = self.knowledge.lock();
        if marker.epoch < known.epoch {
            return None;
        }
        let ended = (marker.epoch > known.epoch).then_some(known.epoch);
        if ended.is_some() {
            (known.epoch, known.server) = (marker.epoch, marker.server.clone());
            (known.recovery, known.trust) = (marker.recovery, None);
            (known.horizon, known.unvouched.time) = (0, 0);
        }
        known.ticket = known.ticket.max(reply.highest);
        if reply.now != 0 {
            known.clock = Reading { time: reply.now, at: now };
            if known.unvouched.at <= confirmed {
                known.horizon = known.horizon.max(known.unvouched.time);
                known.unvouched = known.clock;
            }
        }
        if !lease.is_zero() {
            known.leased = (now, known.leased.1.max(now + lease));
        }
        if let Some((cursor, empty)) = reply.swept {
            known.cursor = cursor;
            if empty && known.leased.0 < sent {
                known.leased.1 = now;
            }
        }
        let until = verified.min(confirmed).lease_end(known.recovery);
        let trust = known.trust.take().filter(|trust| trust.extend(until));
        let trust = known.trust.insert(trust.unwrap_or_else(|| Trust::new(until))).clone();
        Some(Lesson { trust, ended })
    }

    /// Moves the horizon to `time`, after which the server was confirmed as the primary.
    ///
    /// A deposed primary can't see that a holder has moved on to its successor and renews there.
    /// If it let that claim expire, it would grant the key to a client that has yet to hear of the
    /// failover. So a holder's claim expires only if it ran out before the horizon: by then there
    /// was no successor to reclaim from, and the lease was over.
    pub(super) fn vouch(&self, epoch: u64, time: u64) {
        let mut known = self.knowledge.lock();
        if known.epoch == epoch {
            known.horizon = known.horizon.max(time);
        }
    }
}
