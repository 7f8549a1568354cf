//! One hash of claims, and what this client knows of it.

use std::time::Duration;

use bytes::BufMut;
use parking_lot::Mutex;
use smol_str::SmolStr;

use super::{
    reply::{Marker, Reply},
    settings::{Kind, Settings},
};
use crate::store::{Moment, Ticket, Trust};

pub(super) struct Shard {
    pub(super) hash: String,
    /// Never held across an await, so a blocked runtime can't keep it.
    pub(super) known: Mutex<Knowledge>,
}

/// All but `ticket` and `recovery` are about the greatest epoch seen.
#[derive(Default)]
pub(super) struct Knowledge {
    /// 0 before the first answer.
    pub(super) epoch: u64,
    pub(super) server: SmolStr,
    pub(super) ticket: Ticket,
    pub(super) recovery: Duration,
    trust: Option<Trust>,
    /// The latest reading of the server's clock.
    pub(super) clock: Reading,
    /// A reading that the next confirmation of the primary will vouch for.
    unvouched: Reading,
    horizon: u64,
    /// Where the next sweep starts.
    cursor: u64,
    /// When this client last got a lease here, and until when it may have any.
    leased: Moment,
    pub(super) in_use_until: Moment,
}

/// The server's clock showed `time` before `at`.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub(super) time: u64,
    pub(super) at: Moment,
}

impl Shard {
    pub(super) fn new(hash: String, recovery: Duration) -> Self {
        Self { hash, known: Mutex::new(Knowledge { recovery, ..Knowledge::default() }) }
    }
}

impl Knowledge {
    /// What the script is told, as `lua/marker.lua` describes it. Only a server that can be deposed
    /// gets a horizon.
    pub(super) fn encode(&self, settings: &Settings, proposal: Ticket, sweeps: bool) -> Vec<u8> {
        let may_be_deposed = matches!(settings.kind, Kind::Sentinel { .. } | Kind::Cluster);
        let horizon = if may_be_deposed { self.horizon as f64 } else { -1.0 };
        let mut bytes = Vec::with_capacity(256);
        [self.epoch, self.ticket, proposal].iter().for_each(|it| bytes.put_f64(*it as f64));
        bytes.put_f64(horizon);
        bytes.put_f64(self.recovery.as_micros() as f64);
        bytes.put_u8(settings.strict.into());
        if sweeps {
            bytes.put_slice(self.cursor.to_string().as_bytes());
        }
        bytes
    }

    pub(super) fn begin_epoch(&mut self, marker: &Marker) {
        (self.epoch, self.server) = (marker.epoch, marker.server.clone());
        (self.recovery, self.trust) = (marker.recovery, None);
        (self.horizon, self.unvouched.time) = (0, 0);
    }

    /// Takes in the reply to a request that was `sent` to a server last `confirmed` as the primary,
    /// and that asked for leases of up to `lease`.
    pub(super) fn learn(
        &mut self,
        reply: &Reply,
        sent: Moment,
        confirmed: Moment,
        lease: Duration,
    ) {
        let now = Moment::now();
        self.ticket = self.ticket.max(reply.highest);
        if reply.now != 0 {
            self.clock = Reading { time: reply.now, at: now };
            if self.unvouched.at <= confirmed {
                self.vouch(self.epoch, self.unvouched.time);
                self.unvouched = self.clock;
            }
        }
        if !lease.is_zero() {
            (self.leased, self.in_use_until) = (now, self.in_use_until.max(now + lease));
        }
        if let Some((cursor, is_empty)) = reply.swept {
            self.cursor = cursor;
            if is_empty && self.leased < sent {
                self.in_use_until = now;
            }
        }
    }

    /// The trust in this epoch, given that it was the current one at `seen`.
    ///
    /// The next epoch began after that, and grants nothing for the recovery period. So until then
    /// this one's word is good, even if nobody can reach this client.
    pub(super) fn trust(&mut self, seen: Moment) -> Trust {
        let until = seen.lease_end(self.recovery);
        let trust = self.trust.take().filter(|trust| trust.extend(until));
        self.trust.insert(trust.unwrap_or_else(|| Trust::new(until))).clone()
    }

    /// Moves the horizon to `time`, after which the server was confirmed as the primary.
    ///
    /// A deposed primary can't see that a holder has moved on to its successor and renews there.
    /// If it let that claim expire, it would grant the key to a client that has yet to hear of the
    /// failover. So a holder's claim expires only if it ran out before the horizon: by then there
    /// was no successor to reclaim from, and the lease was over.
    pub(super) fn vouch(&mut self, epoch: u64, time: u64) {
        if self.epoch == epoch {
            self.horizon = self.horizon.max(time);
        }
    }
}
