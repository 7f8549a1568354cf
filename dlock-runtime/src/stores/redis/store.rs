//! The store for one site: its start-up, and what operators ask of it.

use std::{slice, sync::Arc, time::Duration};

use tokio::{spawn, time::sleep};

use super::{
    connection::timed,
    diagnose,
    heartbeat::{self, survey},
    link::RedisLink,
    reply::Outcome,
    script::{MAX_OPS, Op, Verb},
    settings::{Address, Settings},
    site::Site,
};
use crate::store::{
    Answer, ClaimId, Finding, Key, Link, Profile, Record, Scan, Severity, Store, StoreError, Task,
    Ticket, async_trait, supervise,
};

pub(super) struct Redis {
    pub(super) site: Arc<Site>,
    _heartbeat: Task,
}

impl Redis {
    /// Starts a site's heartbeat. `address` is its server, where one is the whole site.
    pub(super) fn new(settings: &Arc<Settings>, address: &Address) -> Self {
        let site = Site::new(settings, address);
        let tended = site.clone();
        let heartbeat = supervise("heartbeat", move || heartbeat::run(tended.clone()));
        Self { site, _heartbeat: Task(spawn(heartbeat)) }
    }

    /// Makes first contact, and returns when a new site is ready to grant. A full recovery period
    /// is left for calls to wait out, as is a part of a cluster that is down.
    pub(super) async fn contact(&self) -> Result<(), StoreError> {
        let site = &self.site;
        if let Some(census) = &site.census {
            census.counted().await;
        }
        // First, so that a user who lacks a right stores nothing. Other failures recur below.
        if let Some((address, shards)) = site.servers().first()
            && let Err(error) = diagnose::rights(site, address, shards[0]).await
            && error.is_config()
        {
            return Err(error);
        }
        let outcomes = survey(site).await;
        let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let unreached = errors().next().filter(|_| outcomes.iter().all(Result::is_err));
        if let Some(error) = errors().find(|error| error.is_config()).or(unreached) {
            return Err(error.clone());
        }
        for shard in &site.shards {
            let (asked, stored) = (site.settings.recovery, shard.known.lock().recovery);
            if let Some(asked) = asked.filter(|asked| asked.as_micros() != stored.as_micros()) {
                return Err(StoreError::config(format_args!(
                    "the URL sets a recovery period of {asked:?}, but {} has one of {stored:?} and \
                     all its clients must agree; remove the option, or stop them all and delete \
                     that key",
                    shard.hash
                )));
            }
        }
        let new = outcomes.iter().flatten().filter(|outcome| outcome.is_new);
        let waits = new.filter_map(|outcome| outcome.recovering.as_ref()?.recovery_left());
        if let Some(wait) = waits.max() {
            sleep(wait.min(Duration::from_secs(1))).await;
        }
        Ok(())
    }

    /// Runs `ops` on the shared connection, and again on a new one if that has gone stale.
    async fn run(&self, shard: usize, ops: &[Op]) -> Result<Outcome, StoreError> {
        let (site, address) = (&self.site, self.site.seat(shard)?.address);
        let mut links = [RedisLink::new(site.clone()), RedisLink::fresh(site.clone())];
        match timed(&address, &site.settings, links[0].call(shard, ops)).await {
            Err(_) => timed(&address, &site.settings, links[1].call(shard, ops)).await,
            done => done,
        }
    }

    /// The claims of each of `keys`, which share a shard.
    pub(super) async fn queues(&self, keys: &[Key]) -> Result<Vec<Vec<Record>>, StoreError> {
        let mut queues = vec![Vec::new(); keys.len()];
        for (keys, queues) in keys.chunks(MAX_OPS).zip(queues.chunks_mut(MAX_OPS)) {
            let ops: Vec<_> = keys.iter().map(|key| Op::on(key, Verb::Inspect)).collect();
            for (index, record) in self.run(self.site.shard_of(&keys[0]), &ops).await?.records {
                queues[index].push(record);
            }
        }
        // Reclaims are stored in the order of their arrival.
        queues.iter_mut().for_each(|queue: &mut Vec<Record>| queue.sort_by_key(|r| r.claim.ticket));
        Ok(queues)
    }

    /// Returns whether there was such a claim.
    pub(super) async fn revoke_claim(&self, key: &Key, id: ClaimId) -> Result<bool, StoreError> {
        let op = Op { id, ..Op::on(key, Verb::Revoke) };
        let outcome = self.run(self.site.shard_of(key), &[op]).await?;
        Ok(matches!(outcome.answers[..], [Answer::Revoked]))
    }

    /// One step of `HSCAN` over a shard: the next cursor, and the keys that start with `prefix`.
    pub(super) async fn keys(
        &self,
        (shard, cursor): (usize, u64),
        prefix: &str,
        limit: usize,
    ) -> Result<(u64, Vec<Key>), StoreError> {
        let pattern: String = prefix.chars().flat_map(|it| ['\\', it]).chain(['*']).collect();
        let op = Op::on(&Key::from(&*pattern), Verb::Scan(cursor, limit.clamp(1, 2000)));
        Ok(self.run(shard, &[op]).await?.page)
    }
}

#[async_trait]
impl Store for Redis {
    fn profile(&self) -> Profile {
        // With two batches in flight the server waits while the client reads the answers to one.
        let timeout = self.site.settings.timeout;
        Profile { links: 3, batch: MAX_OPS, timeout, ..Profile::default() }
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(RedisLink::new(self.site.clone()))
    }

    fn partition(&self, key: &Key) -> usize {
        let census = self.site.census.as_ref().filter(|_| self.site.shards.len() > 1);
        census.map_or(0, |census| census.group(self.site.shard_of(key)))
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        Ok(self.queues(slice::from_ref(key)).await?.concat())
    }

    /// Reads on from the cursor until it has about `limit` keys, or has done its share of work.
    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        let (shards, mut queues) = (self.site.shards.len(), Vec::new());
        let (mut shard, mut at) = read_cursor(cursor, shards)?;
        for _ in 0..64 {
            let keys;
            (at, keys) = self.keys((shard, at), prefix, limit - queues.len()).await?;
            let found = self.queues(&keys).await?;
            queues.extend(keys.into_iter().zip(found).filter(|(_, queue)| !queue.is_empty()));
            shard += usize::from(at == 0);
            if shard == shards || queues.len() >= limit {
                break;
            }
        }
        Ok(Scan { queues, cursor: (shard < shards).then(|| format!("{shard}-{at}")) })
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        match self.inspect(key).await?.iter().find(|record| record.claim.ticket == ticket) {
            Some(record) => self.revoke_claim(key, record.claim.id).await,
            None => Ok(false),
        }
    }

    async fn health(&self) -> Result<(), StoreError> {
        survey(&self.site).await.into_iter().try_for_each(|it| it?.recovering.map_or(Ok(()), Err))
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(diagnose::site(&self.site, Severity::Problem).await)
    }
}

/// Reads `part-cursor`, where `part` counts shards or nodes and is below `parts`.
pub(super) fn read_cursor(cursor: Option<&str>, parts: usize) -> Result<(usize, u64), StoreError> {
    let read = |cursor: &str| {
        let (part, at) = cursor.trim().split_once('-')?;
        Some((part.parse().ok().filter(|part| *part < parts)?, at.parse().ok()?))
    };
    cursor.map_or(Some((0, 0)), read).ok_or_else(|| {
        StoreError::config("the cursor is not from this backend; pass the previous page's, or none")
    })
}
