//! What all links know about the nodes together.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    store::{Events, Moment, StoreError, Ticket, Trust},
    stores::redis::{shard::Knowledge, site::Site},
};

/// The nodes that granted or renewed a claim, each with its epoch.
pub(super) type Quorum = SmallVec<[(usize, u64); 3]>;

pub(super) struct Nodes {
    pub(super) sites: Vec<Arc<Site>>,
    /// A quorum is trusted for as long as all of its nodes are.
    trusted: Mutex<HashMap<Quorum, Trust>>,
    proposed: AtomicU64,
}

impl Nodes {
    pub(super) fn new(sites: Vec<Arc<Site>>) -> Self {
        Self { sites, trusted: Mutex::default(), proposed: AtomicU64::new(0) }
    }

    fn known<T>(&self, node: usize, read: impl FnOnce(&Knowledge) -> T) -> T {
        self.sites[node].shards[0].known(read)
    }

    /// The first of `count` tickets that no node is likely to have passed: the time on the fastest
    /// clock. If a majority takes it, the token is on a majority after one round trip.
    pub(super) fn propose(&self, count: usize) -> Ticket {
        let now = Moment::now();
        let floor = |known: &Knowledge| {
            let elapsed = if known.epoch == 0 { Duration::ZERO } else { now.since(known.clock.at) };
            (known.clock.time + elapsed.as_micros() as u64).max(known.ticket + 1)
        };
        let floor = (0..self.sites.len()).map(|node| self.known(node, floor)).max().unwrap_or(1);
        let last = self
            .proposed
            .fetch_update(Relaxed, Relaxed, |last| Some(last.max(floor) + count as u64));
        last.unwrap_or_default().max(floor)
    }

    /// Whether `node` has missed a few heartbeats.
    pub(super) fn is_silent(&self, node: usize) -> bool {
        let missed = self.sites[node].pulse() * 3;
        self.known(node, |known| known.clock.at + missed < Moment::now())
    }

    /// Fails if two of `nodes` have turned out to be one server.
    pub(super) fn distinct(&self, nodes: impl Iterator<Item = usize>) -> Result<(), StoreError> {
        let mut seen = HashMap::default();
        for node in nodes {
            let server = self.known(node, |known| known.server.clone());
            if let Some(first) = seen.insert(server.clone(), node).filter(|_| !server.is_empty()) {
                let hosts = &self.sites[node].settings.hosts;
                return Err(StoreError::config(format_args!(
                    "the URL names one server twice, as {} and {}; Redlock needs independent ones",
                    hosts[first], hosts[node]
                )));
            }
        }
        Ok(())
    }

    pub(super) fn trust(&self, quorum: &Quorum) -> Result<Trust, StoreError> {
        let until = self.until(quorum);
        let mut trusted = self.trusted.lock();
        if let Some(trust) = trusted.get(quorum).filter(|trust| trust.extend(until)) {
            return Ok(trust.clone());
        }
        self.distinct(quorum.iter().map(|(node, _)| *node))?;
        if until <= Moment::now() {
            return Err(StoreError::unavailable("a Redlock node has lost data meanwhile"));
        }
        let trust = Trust::new(until);
        trusted.insert(quorum.clone(), trust.clone());
        Ok(trust)
    }

    fn until(&self, quorum: &Quorum) -> Moment {
        let ends = quorum.iter().map(|&(node, epoch)| {
            self.known(node, |known| {
                Some(known.trust.as_ref().filter(|_| known.epoch == epoch)?.until())
            })
        });
        ends.min().flatten().unwrap_or(Moment(0))
    }

    /// Passes the nodes' trust on to their quorums. When a node falls silent its quorums start to
    /// run out, so every claim is renewed by another. Never returns.
    pub(super) async fn watch(self: Arc<Self>, events: Events) {
        let mut silent = vec![false; self.sites.len()];
        loop {
            let pulse = self.sites.iter().map(|site| site.pulse()).min().unwrap_or_default();
            tokio::time::sleep(pulse / 2).await;
            self.trusted.lock().retain(|quorum, trust| trust.extend(self.until(quorum)));
            let now: Vec<_> = (0..silent.len()).map(|node| self.is_silent(node)).collect();
            if now != silent {
                events.recheck();
            }
            silent = now;
        }
    }
}
