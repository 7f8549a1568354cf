//! What operators ask of a site.

use std::sync::Arc;

use redis::{Value, cmd};

use super::{
    connection::timed,
    heartbeat,
    link::RedisLink,
    reply::Answers,
    script::{KEY_FIELD, MAX_OPS, Op, Verb},
    settings::Address,
    site::Site,
};
use crate::store::{Answer, ClaimId, Key, Record, Scan, StoreError};

pub(super) struct Admin {
    pub(super) site: Arc<Site>,
}

impl Admin {
    pub(super) fn new(site: Arc<Site>) -> Self {
        Self { site }
    }

    /// Runs `ops`, which share a shard.
    async fn run(&self, shard: usize, ops: &[Op]) -> Result<Answers, StoreError> {
        self.with_link(shard, |mut link, _| async move { Ok(link.call(shard, ops).await?.answers) })
            .await
    }

    /// Does `work` on the shared connection, and again on a new one if that has gone stale.
    async fn with_link<T, F>(
        &self,
        shard: usize,
        work: impl Fn(RedisLink, Address) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let address = self.site.seat(shard)?.address;
        let on = |link| timed(&address, &self.site.settings, work(link, address.clone()));
        match on(RedisLink::new(self.site.clone())).await {
            Err(_) => on(RedisLink::fresh(self.site.clone())).await,
            done => done,
        }
    }

    /// The claims of each of `keys`, which share a shard.
    pub(super) async fn inspect(&self, keys: &[Key]) -> Result<Vec<Vec<Record>>, StoreError> {
        let mut queues = vec![Vec::new(); keys.len()];
        for (keys, queues) in keys.chunks(MAX_OPS).zip(queues.chunks_mut(MAX_OPS)) {
            let ops: Vec<_> = keys.iter().cloned().map(Op::inspect).collect();
            for (index, record) in self.run(self.site.shard_of(&keys[0]), &ops).await?.records {
                queues[index].push(record);
            }
        }
        // Reclaims are stored in the order of their arrival.
        queues.iter_mut().for_each(|queue: &mut Vec<Record>| queue.sort_by_key(|r| r.claim.ticket));
        Ok(queues)
    }

    pub(super) async fn revoke(&self, key: &Key, id: ClaimId) -> Result<bool, StoreError> {
        let op = Op::bare(Verb::Revoke, key.clone(), id);
        let answers = self.run(self.site.shard_of(key), &[op]).await?;
        Ok(matches!(answers.each[..], [Answer::Revoked]))
    }

    /// One step of `HSCAN` over a shard: the next cursor, and the keys that start with `prefix`.
    pub(super) async fn keys(
        &self,
        shard: usize,
        prefix: &str,
        cursor: u64,
        limit: usize,
    ) -> Result<(u64, Vec<Key>), StoreError> {
        let mut pattern = vec![KEY_FIELD];
        pattern.extend(prefix.bytes().flat_map(|byte| [b'\\', byte]));
        pattern.push(b'*');
        let mut scan = cmd("HSCAN");
        scan.arg(&self.site.shards[shard].hash).arg(cursor).arg("MATCH").arg(pattern);
        scan.arg("COUNT").arg(limit.clamp(1, 2000));
        let (cursor, page): (u64, Vec<Value>) = self
            .with_link(shard, |mut link, address| {
                let scan = &scan;
                async move { link.plain(&address, scan).await }
            })
            .await?;
        let keys = page.iter().step_by(2).filter_map(|field| match field {
            Value::BulkString(field) => Some(Key::from(str::from_utf8(field.get(1..)?).ok()?)),
            _ => None,
        });
        Ok((cursor, keys.collect()))
    }

    /// Reads on from the cursor until it has about `limit` keys, or has done its share of work.
    pub(super) async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        let shards = self.site.shards.len();
        let (mut shard, mut at) = read_cursor(cursor, shards)?;
        let mut scan = Scan::default();
        for _ in 0..64 {
            let keys;
            (at, keys) =
                self.keys(shard, prefix, at, limit.saturating_sub(scan.queues.len())).await?;
            let queues = self.inspect(&keys).await?;
            scan.queues.extend(keys.into_iter().zip(queues).filter(|(_, queue)| !queue.is_empty()));
            shard += usize::from(at == 0);
            if shard == shards || scan.queues.len() >= limit.min(10_000) {
                break;
            }
        }
        scan.cursor = (shard < shards).then(|| format!("{shard}-{at}"));
        Ok(scan)
    }

    pub(super) async fn health(&self) -> Result<(), StoreError> {
        heartbeat::survey(&self.site)
            .await
            .into_iter()
            .try_for_each(|outcome| outcome?.recovering.map_or(Ok(()), |(why, _)| Err(why)))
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
