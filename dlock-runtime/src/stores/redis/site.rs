//! The shards of a namespace, and which server has each.

use std::{collections::BTreeMap, future, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    server::Server,
    settings::{Address, DEFAULT_RECOVERY, Kind, Settings},
    shard::Shard,
    topology::{Census, Seat, cluster},
};
use crate::store::{Key, Moment, StoreError};

/// One server, one service of a group of Sentinels, one cluster, or one node of a Redlock.
pub(super) struct Site {
    pub(super) settings: Arc<Settings>,
    pub(super) shards: Vec<Shard>,
    /// Says which server has each shard, where there is a vote on that.
    pub(super) census: Option<Census>,
    /// The server, where there is none.
    pub(super) address: Address,
    /// Signalled when a shard turns out to have begun a new epoch.
    pub(super) data_lost: Notify,
    /// An idle connection to each server, for whichever task on dlock's thread is next. Start-up
    /// opens it and the heartbeat keeps it alive, so a renewal needs no new one.
    pub(super) shared: Mutex<HashMap<Address, Server>>,
}

impl Site {
    pub(super) fn new(settings: &Arc<Settings>, address: &Address) -> Arc<Self> {
        let (names, has_vote) = match settings.kind {
            Kind::Single => (vec!["locks".to_owned()], false),
            Kind::Redlock => (vec!["redlock".to_owned()], false),
            Kind::Sentinel { .. } => (vec!["locks".to_owned()], true),
            Kind::Cluster => {
                (cluster::TAGS.iter().map(|it| format!("locks:{{{it}}}")).collect(), true)
            }
        };
        let recovery = settings.recovery.unwrap_or(DEFAULT_RECOVERY);
        let shard = |name| Shard::new(format!("{}{name}", settings.prefix), recovery);
        Arc::new(Self {
            settings: settings.clone(),
            shards: names.iter().map(shard).collect(),
            census: has_vote.then(|| Census::new(settings.clone(), names.len())),
            address: address.clone(),
            data_lost: Notify::new(),
            shared: Mutex::default(),
        })
    }

    pub(super) fn shard_of(&self, key: &Key) -> usize {
        if self.shards.len() == 1 { 0 } else { cluster::shard_of(key) }
    }

    /// The server that has `shard`, unless that was confirmed too long ago to grant anything.
    pub(super) fn seat(&self, shard: usize) -> Result<Seat, StoreError> {
        let Some(census) = &self.census else {
            return Ok(Seat { address: self.address.clone(), confirmed: Moment::NEVER });
        };
        let recovery = self.shards[shard].known.lock().recovery;
        let is_recent = |seat: &Seat| Moment::now() < seat.confirmed.lease_end(recovery);
        census.seat(shard).filter(is_recent).ok_or_else(|| census.doubt())
    }

    /// The shards of each server.
    pub(super) fn servers(&self) -> Vec<(Address, Vec<usize>)> {
        let mut servers = BTreeMap::<_, Vec<_>>::new();
        for shard in 0..self.shards.len() {
            _ = self.seat(shard).map(|seat| servers.entry(seat.address).or_default().push(shard));
        }
        servers.into_iter().collect()
    }

    /// Has the voters asked again, if there are any.
    pub(super) fn recount(&self) {
        self.census.iter().for_each(Census::ask);
    }

    /// Ends when another server than `address` has `shard`.
    pub(super) async fn moved(&self, shard: usize, address: &Address) -> StoreError {
        let Some(census) = &self.census else { return future::pending().await };
        census.until(shard, |seat| seat.address != *address).await;
        address.unavailable("it is no longer the primary")
    }

    /// The time between heartbeats. Three of them fit in a new server's short recovery period.
    pub(super) fn pulse(&self) -> Duration {
        (self.shards[0].known.lock().recovery / 6).min(Duration::from_millis(333))
    }
}
