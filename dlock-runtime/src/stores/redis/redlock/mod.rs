//! Redlock: a claim holds its key while a majority of independent servers has it.
//!
//! Each node is a site of its own, with its own marker and recovery, and never queues a claim.
//! A node that has lost data sits out its recovery period, so restarts can't erode a quorum.

mod link;
mod nodes;
mod run_off;
mod vote;
mod worker;

use std::{slice, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{
    task::JoinSet,
    time::{Instant, timeout_at},
};

use self::{link::Majority, nodes::Nodes};
use super::{
    admin::{Admin, read_cursor},
    diagnose,
    script::MAX_OPS,
    settings::Settings,
    site::Site,
    start,
};
use crate::store::{
    Fairness, Finding, Key, Link, Profile, Record, Scan, Setup, Severity, Store, StoreError,
    StoreErrorKind, Ticket, async_trait, supervise,
};

/// How long an operator's question waits for the rest of the nodes, once a majority has answered.
const STRAGGLERS: Duration = Duration::from_millis(250);

pub(super) struct Redlock {
    nodes: Arc<Nodes>,
    admins: Vec<Admin>,
    /// Aborted on drop.
    _tasks: JoinSet<()>,
}

impl Redlock {
    pub(super) async fn open(setup: &Setup, settings: &Arc<Settings>) -> Result<Self, StoreError> {
        let sites = (0..settings.hosts.len())
            .map(|host| Site::new(&setup.name, &setup.namespace, settings, host));
        let nodes = Arc::new(Nodes::new(sites.collect()));
        let mut tasks = JoinSet::new();
        for site in &nodes.sites {
            start::tasks(site, &setup.events, &mut tasks).await;
        }
        let (watched, events) = (nodes.clone(), setup.events.clone());
        tasks.spawn(supervise("quorum", move || watched.clone().watch(events.clone())));
        let admins = nodes.sites.iter().cloned().map(Admin::new).collect();
        let store = Self { nodes, admins, _tasks: tasks };
        store.ask(|admin| start::contact(&admin.site)).await?;
        store.nodes.distinct(0..store.admins.len())?;
        Ok(store)
    }

    /// How long one node may take.
    fn timeout(&self) -> Duration {
        self.nodes.sites[0].settings.timeout
    }

    /// The answers of a majority, and of every other node that isn't far behind it. A wrong
    /// setting on any node is an error, since it would go unnoticed until the node is needed.
    async fn ask<'a, T, F>(
        &'a self,
        question: impl Fn(&'a Admin) -> F,
    ) -> Result<Vec<T>, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let needed = vote::majority(self.admins.len());
        let mut asked: FuturesUnordered<_> = self.admins.iter().map(question).collect();
        let (mut answers, mut errors) = (Vec::new(), Vec::new());
        let mut end = Instant::now() + self.timeout() * 3;
        while let Ok(Some(answer)) = timeout_at(end, asked.next()).await {
            match answer {
                Ok(answer) => answers.push(answer),
                Err(error) if error.kind() == StoreErrorKind::Config => return Err(error),
                Err(error) => errors.push(error),
            }
            if answers.len() >= needed {
                end = end.min(Instant::now() + STRAGGLERS);
            }
        }
        if answers.len() < needed {
            let errors: Vec<_> = errors.iter().collect();
            return Err(vote::no_majority(self.admins.len(), needed - answers.len(), &errors));
        }
        Ok(answers)
    }

    /// By key: the claims that a majority may have, each as most nodes describe it.
    async fn claims(&self, keys: &[Key]) -> Result<Vec<Vec<Record>>, StoreError> {
        let answers = self.ask(|admin| admin.inspect(keys)).await?;
        let unheard = self.admins.len() - answers.len();
        let queues = (0..keys.len()).map(|key| {
            let mut all: Vec<_> = answers.iter().flat_map(|queues| &queues[key]).collect();
            all.sort_by_key(|record| record.claim.id);
            let claims = all.chunk_by(|a, b| a.claim.id == b.claim.id);
            let claims =
                claims.filter(|copies| copies.len() + unheard >= vote::majority(self.admins.len()));
            let claims = claims.filter_map(|copies| {
                let votes =
                    |ticket| copies.iter().filter(|copy| copy.claim.ticket == ticket).count();
                let record = copies
                    .iter()
                    .max_by_key(|copy| (votes(copy.claim.ticket), copy.claim.ticket))?;
                Some(Record {
                    revoked: copies.iter().any(|copy| copy.revoked),
                    ..(*record).clone()
                })
            });
            let mut claims: Vec<_> = claims.collect();
            claims.sort_by_key(|record| record.claim.ticket);
            claims
        });
        Ok(queues.collect())
    }
}

#[async_trait]
impl Store for Redlock {
    fn profile(&self) -> Profile {
        Profile {
            // Proposed tickets must reach the nodes in order.
            links: 1,
            batch: MAX_OPS,
            // Longer than a node gets, so that the error can name the nodes.
            timeout: self.timeout() + Duration::from_millis(500),
            fairness: Fairness::Unsupported,
            permits: false,
            ..Profile::default()
        }
    }

    fn link(&self) -> Box<dyn Link> {
        Box::new(Majority::new(self.nodes.clone()))
    }

    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError> {
        Ok(self.claims(slice::from_ref(key)).await?.concat())
    }

    /// Walks the nodes in turn, since their cursors differ, and lists a key at the first that has
    /// it. It stops once every majority includes a node that it has walked.
    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError> {
        let walked = self.admins.len() - vote::majority(self.admins.len()) + 1;
        let (node, at) = read_cursor(cursor, self.admins.len())?;
        let mut scan = Scan::default();
        let mut next = 0;
        if self.nodes.is_silent(node) {
            // Skipping it is sound only while a majority answers.
            self.claims(&[Key::from(prefix)]).await?;
        } else {
            let keys;
            (next, keys) = self.admins[node].keys(0, prefix, at, limit).await?;
            let earlier = (0..node).filter(|&other| !self.nodes.is_silent(other));
            let listed = join_all(earlier.map(|other| self.admins[other].inspect(&keys))).await;
            let listed = listed.into_iter().collect::<Result<Vec<_>, _>>()?;
            let new = |key: &usize| listed.iter().all(|queues| queues[*key].is_empty());
            let keys: Vec<_> = (0..keys.len()).filter(new).map(|key| keys[key].clone()).collect();
            let queues = self.claims(&keys).await?;
            scan.queues = keys.into_iter().zip(queues).filter(|(_, q)| !q.is_empty()).collect();
        }
        let done = (0..=node).filter(|&node| !self.nodes.is_silent(node)).count() >= walked;
        scan.cursor = match next {
            0 if done || node + 1 == self.admins.len() => None,
            0 => Some(format!("{}-0", node + 1)),
            _ => Some(format!("{node}-{next}")),
        };
        Ok(scan)
    }

    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError> {
        let records = self.inspect(key).await?;
        let Some(record) = records.iter().find(|record| record.claim.ticket == ticket) else {
            return Ok(false);
        };
        let answers = self.ask(|admin| admin.revoke(key, record.claim.id)).await?;
        Ok(answers.contains(&true))
    }

    async fn health(&self) -> Result<(), StoreError> {
        self.ask(Admin::health).await.map(drop)
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        let nodes = self.nodes.sites.iter().map(|site| diagnose::site(site, Severity::Warning));
        let (nodes, health) = tokio::join!(join_all(nodes), self.health());
        let mut findings = nodes.concat();
        findings.push(match health {
            Ok(()) => Finding::new(Severity::Ok, "majority", "a majority of the nodes can grant"),
            Err(error) => Finding::new(Severity::Problem, "majority", error.to_string()),
        });
        Ok(findings)
    }
}
