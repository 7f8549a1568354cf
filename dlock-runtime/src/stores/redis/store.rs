//! The store for one server, a Sentinel service or a cluster.

use std::{slice, sync::Arc};

use tokio::task::JoinSet;

use super::{
    admin::Admin, diagnose, link::RedisLink, script::MAX_OPS, settings::Settings, site::Site, start,
};
use crate::store::{
    Finding, Key, Link, Profile, Record, Scan, Setup, Severity, Store, StoreError, Ticket,
    async_trait,
};

pub(super) struct Redis {
    admin: Admin,
    /// Aborted on drop.
    _tasks: JoinSet<()>,
}

impl Redis {
    pub(super) async fn open(setup: &Setup, settings: &Arc<Settings>) -> Result<Self, StoreError> {
        let site = Site::new(&setup.name, &setup.namespace, settings, 0);
        let mut tasks = JoinSet::new();
        start::tasks(&site, &setup.events, &mut tasks).await;
        start::contact(&site).await?;
        Ok(Self { admin: Admin::new(site), _tasks: tasks })
    }
}

#[async_trait]
impl Store for Redis {
    fn profile(&self) -> Profile {
        // With two batches in flight the server waits while the client reads the answers to one.
        let timeout = self.admin.site.settings.timeout;
        Profile { links: 3, batch: MAX_OPS, timeout, ..Profile::default() }
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(RedisLink::new(self.admin.site.clone()))
    }

    fn partition(&self, key: &Key) -> usize {
        let site = &self.admin.site;
        match site.census() {
            Some(census) if site.shards.len() > 1 => census.group(site.shard_of(key)),
            _ => 0,
        }
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        Ok(self.admin.inspect(slice::from_ref(key)).await?.concat())
    }

    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        self.admin.scan(prefix, cursor, limit).await
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        match self.inspect(key).await?.iter().find(|record| record.claim.ticket == ticket) {
            Some(record) => self.admin.revoke(key, record.claim.id).await,
            None => Ok(false),
        }
    }

    async fn health(&self) -> Result<(), StoreError> {
        self.admin.health().await
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(diagnose::site(&self.admin.site, Severity::Problem).await)
    }
}
