//! One link's task for one node, which lets the link move on without the slowest.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use tokio::sync::mpsc;

use crate::{
    store::{StoreError, Ticket},
    stores::redis::{
        connection::timed,
        link::{Call, RedisLink},
        reply::Outcome,
        script::{Op, Verb},
        site::Site,
    },
};

/// How many batches a node may fall behind before it misses some.
const BACKLOG: usize = 256;

/// A node's number, and what it did with a job.
pub(super) type Ballot = (usize, Result<Outcome, StoreError>);
pub(super) type Ballots = mpsc::UnboundedSender<Ballot>;

struct Job {
    ops: Arc<[Op]>,
    proposal: Ticket,
    ballots: Ballots,
}

/// Sends jobs in order and at most once. It finishes its backlog after the last clone is dropped.
#[derive(Clone)]
pub(super) struct Worker {
    node: usize,
    site: Arc<Site>,
    jobs: mpsc::Sender<Job>,
}

impl Worker {
    pub(super) fn spawn(node: usize, site: &Arc<Site>) -> Self {
        let (jobs, backlog) = mpsc::channel(BACKLOG);
        tokio::spawn(work(node, site.clone(), backlog));
        Self { node, site: site.clone(), jobs }
    }

    pub(super) fn send(&self, ops: Arc<[Op]>, proposal: Ticket, ballots: &Ballots) {
        if self.jobs.try_send(Job { ops, proposal, ballots: ballots.clone() }).is_err() {
            let behind = self.site.address.unavailable("it has fallen behind");
            drop(ballots.send((self.node, Err(behind))));
        }
    }
}

async fn work(node: usize, site: Arc<Site>, mut backlog: mpsc::Receiver<Job>) {
    let (mut link, mut jobs) = (RedisLink::new(site.clone()), Vec::new());
    let mut failed = false;
    while backlog.recv_many(&mut jobs, BACKLOG).await > 0 {
        if failed || jobs.len() > BACKLOG / 2 {
            // The removal that goes with a late append may be among the jobs that were missed.
            for job in jobs.iter_mut().filter(|job| job.ballots.is_closed()) {
                let removals =
                    job.ops.iter().filter(|op| matches!(op.verb, Verb::Remove(_) | Verb::Undo(_)));
                job.ops = removals.cloned().collect();
            }
            jobs.retain(|job| !job.ops.is_empty());
        }
        let calls = jobs.iter().map(|job| Call { shard: 0, ops: &job.ops, proposal: job.proposal });
        let calls: Vec<_> = calls.collect();
        let run = AssertUnwindSafe(timed(&site.address, &site.settings, link.run(&calls)));
        let panicked = |_| Err(site.address.unavailable("its client panicked"));
        let outcomes = run.catch_unwind().await.unwrap_or_else(panicked);
        failed = outcomes.is_err();
        let outcomes = outcomes.unwrap_or_else(|error| {
            link = RedisLink::new(site.clone());
            jobs.iter().map(|_| Err(error.clone())).collect()
        });
        for (job, outcome) in jobs.drain(..).zip(outcomes) {
            drop(job.ballots.send((node, outcome)));
        }
    }
}
