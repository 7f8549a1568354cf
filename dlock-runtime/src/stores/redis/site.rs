//! The shards of a namespace, and which server has each.

use std::{future, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    connection::about,
    server::Server,
    settings::{Address, DEFAULT_RECOVERY, Kind, Settings},
    shard::Shard,
    topology::{Census, Seat, cluster},
};
use crate::store::{Key, Moment, StoreError};

/// One server, one service of a group of Sentinels, one cluster, or one node of a Redlock.
pub(super) struct Site {
    /// The backend's name.
    pub(super) name: String,
    /// What the namespace's keys and channels start with.
    pub(super) prefix: String,
    pub(super) settings: Arc<Settings>,
    pub(super) shards: Vec<Shard>,
    primaries: Primaries,
    /// Signalled when a shard turns out to have begun a new epoch.
    pub(super) data_lost: Notify,
    /// An idle connection to each server, for whichever task on dlock's thread is next. Start-up
    /// opens it and the heartbeat keeps it alive, so a renewal needs no new one.
    pub(super) shared: Mutex<HashMap<Address, Server>>,
}

enum Primaries {
    Fixed(Address),
    Elected(Census),
}

impl Site {
    /// `host` is the server's place in the URL, where one server is the whole site.
    pub(super) fn new(
        name: &str,
        namespace: &str,
        settings: &Arc<Settings>,
        host: usize,
    ) -> Arc<Self> {
        let prefix = format!("dlock:{namespace}:");
        let hashes = match settings.kind {
            Kind::Cluster => {
                cluster::TAGS.iter().map(|tag| format!("{prefix}locks:{{{tag}}}")).collect()
            }
            Kind::Redlock => vec![format!("{prefix}redlock")],
            Kind::Single | Kind::Sentinel { .. } => vec![format!("{prefix}locks")],
        };
        let primaries = match settings.kind {
            Kind::Single | Kind::Redlock => Primaries::Fixed(settings.hosts[host].clone()),
            _ => Primaries::Elected(Census::new(settings.clone(), hashes.len())),
        };
        let recovery = settings.recovery.unwrap_or(DEFAULT_RECOVERY);
        Arc::new(Self {
            name: name.to_owned(),
            prefix,
            settings: settings.clone(),
            shards: hashes.into_iter().map(|hash| Shard::new(hash, recovery)).collect(),
            primaries,
            data_lost: Notify::new(),
            shared: Mutex::default(),
        })
    }

    pub(super) fn census(&self) -> Option<&Census> {
        match &self.primaries {
            Primaries::Fixed(_) => None,
            Primaries::Elected(census) => Some(census),
        }
    }

    pub(super) fn shard_of(&self, key: &Key) -> usize {
        if self.shards.len() == 1 { 0 } else { cluster::shard_of(key) }
    }

    /// The server that has `shard`, unless that was confirmed too long ago to grant anything.
    pub(super) fn seat(&self, shard: usize) -> Result<Seat, StoreError> {
        let census = match &self.primaries {
            Primaries::Elected(census) => census,
            Primaries::Fixed(address) => {
                return Ok(Seat { address: address.clone(), confirmed: Moment::NEVER });
            }
        };
        let recovery = self.shards[shard].known(|known| known.recovery);
        let seat = census.seat(shard);
        seat.filter(|seat| Moment::now() < seat.confirmed.lease_end(recovery))
            .ok_or_else(|| census.doubt())
    }

    /// The shards of each server.
    pub(super) fn servers(&self) -> Vec<(Address, Vec<usize>)> {
        let mut servers: Vec<(Address, Vec<usize>)> = Vec::new();
        for shard in 0..self.shards.len() {
            let Ok(Seat { address, .. }) = self.seat(shard) else { continue };
            match servers.iter_mut().find(|(known, _)| *known == address) {
                Some((_, shards)) => shards.push(shard),
                None => servers.push((address, vec![shard])),
            }
        }
        servers
    }

    /// Ends when another server than `address` has `shard`.
    pub(super) async fn moved(&self, shard: usize, address: &Address) -> StoreError {
        let Some(census) = self.census() else { return future::pending().await };
        census.until(shard, |seat| seat.address != *address).await;
        StoreError::unavailable(about(address, "it is no longer the primary"))
    }

    /// The time between heartbeats. Three of them fit in a new server's short recovery period.
    pub(super) fn pulse(&self) -> Duration {
        (self.shards[0].known(|known| known.recovery) / 6).min(Duration::from_millis(333))
    }
}
