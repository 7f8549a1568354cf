//! A request's way through a session, from being taken on to being answered.

use std::sync::Arc;

use foldhash::HashMap;
use zookeeper_client::Error;

use super::{
    layout::{Digest, Node},
    queue::Queue,
    session::{Own, Place, Session},
    wire::Wire,
};
use crate::store::{Action, Answer, Live, Moment, Request, StoreError};

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) key: Digest,
    pub(super) place: Place,
    /// Whether another write has reserved its claim. Such jobs are applied apart from others, so
    /// that nothing waits for a claim while it has one reserved.
    pub(super) follows: bool,
    pub(super) answer: Option<Answer>,
}

impl Job {
    pub(super) fn writes(&self) -> bool {
        matches!(self.request.action, Action::Append { .. } | Action::Remove { .. })
    }

    pub(super) fn gone(&mut self) {
        self.place = Place::Nowhere;
        self.answer = Some(match self.request.action {
            Action::Append { .. } => Answer::Failed(vanished()),
            _ => Answer::Gone,
        });
    }
}

impl Session {
    /// Takes on a request, unless its claim is gone. A write reserves its claim until
    /// [`apply`](Self::apply) ends, so that no repeat or removal overtakes it.
    pub(super) fn admit(&self, request: &Request) -> Option<Job> {
        let mut state = self.state.lock();
        state.used = Moment::now();
        let new = || Own { key: Digest::of(&request.key), place: Place::Nowhere, busy: false };
        let own = state.claims.entry(request.id).or_insert_with(new);
        let follows = match (&request.action, own.place) {
            (_, Place::Kept) => return None,
            (Action::Wait { ticket, .. } | Action::Renew { ticket }, place) => {
                (place == Place::At(*ticket)).then_some(false)?
            }
            _ => std::mem::replace(&mut own.busy, true),
        };
        Some(Job {
            request: request.clone(),
            key: own.key,
            place: own.place,
            follows,
            answer: None,
        })
    }

    /// Reserves the jobs' claims once all are free. An append never brings back a removed claim.
    async fn await_turn(&self, jobs: &mut [Job]) {
        loop {
            let turn = self.turn.notified();
            {
                let claims = &mut self.state.lock().claims;
                if !jobs.iter().any(|job| claims.get(&job.request.id).is_some_and(|own| own.busy)) {
                    for job in jobs {
                        match claims.get_mut(&job.request.id).filter(|own| own.place != Place::Kept)
                        {
                            Some(own) => {
                                (own.busy, job.place, job.follows) = (true, own.place, false)
                            }
                            None => job.gone(),
                        }
                    }
                    return;
                }
            }
            turn.await;
        }
    }

    /// Must run to its end. `handed` is when the link got the batch.
    pub(super) async fn apply(self: Arc<Self>, mut jobs: Vec<Job>, handed: Moment) -> Vec<Answer> {
        if jobs.iter().any(|job| job.follows) {
            self.await_turn(&mut jobs).await;
        }
        let outcome = match self.wire().await {
            Ok(wire) => match self.exchange(&wire, &mut jobs).await {
                Ok(()) if !self.has_ended() => Ok(wire),
                Ok(()) => Err(self.fault(Error::SessionExpired)),
                Err(error) => Err(self.fault(error)),
            },
            Err(error) => Err(error),
        };
        if let Ok(wire) = &outcome {
            self.answer(wire, &mut jobs, handed);
        }
        let failed = || Answer::Failed(outcome.clone().err().unwrap_or_else(vanished));
        self.turn.notify_waiters();
        let mut state = self.state.lock();
        let answers = jobs.into_iter().map(|job| {
            if job.follows {
                // Its claim was gone, so it reserved nothing.
            } else if job.writes() && job.place == Place::Nowhere {
                state.claims.remove(&job.request.id);
            } else if job.writes()
                && let Some(own) = state.claims.get_mut(&job.request.id)
            {
                (own.place, own.busy) = (job.place, false);
            }
            job.answer.unwrap_or_else(failed)
        });
        answers.collect()
    }

    pub(super) fn adopt(&self, job: &mut Job, node: Node) {
        job.place = Place::At(node.claim.ticket);
        let state = &mut *self.state.lock();
        state.generations += 1;
        let queue = state.queues.entry(job.key).or_insert_with(|| Queue::new(state.generations));
        let entry = queue.learn(node);
        (entry.mine, entry.watch) = (true, None);
    }

    /// Lets go of a claim. Unless it is surely `gone`, it may have been kept, and stays in view.
    pub(super) fn disown(self: &Arc<Self>, wire: &Arc<Wire>, job: &mut Job, gone: bool) {
        if let Place::At(ticket) = job.place {
            self.view(job.key, |queue| match queue.get(ticket) {
                Some(entry) if !gone => {
                    (entry.mine, entry.waiting) = (false, false);
                    queue.stale = true;
                }
                _ => queue.forget(ticket),
            });
            self.stir(wire, job.key);
        }
        job.gone();
    }

    /// Answers for the claims that are in their queues.
    fn answer(&self, wire: &Wire, jobs: &mut [Job], handed: Moment) {
        let (lease, now) = (wire.tenure.lock().lease(handed), wire.now());
        let client = self.shared.events.client();
        let mut fronts = HashMap::default();
        for job in jobs.iter_mut().filter(|job| job.answer.is_none()) {
            let Place::At(ticket) = job.place else { continue };
            let front = self.view(job.key, |queue| {
                queue.get(ticket)?;
                if matches!(job.request.action, Action::Renew { .. }) {
                    return Some(None);
                }
                let front = fronts.entry(job.key).or_insert_with(|| queue.front(client, now));
                let (holds, first) = Queue::standing(front, ticket);
                queue.get(ticket)?.waiting = !holds;
                Some((!first).then(|| front.clone()))
            });
            job.answer = match front.flatten() {
                Some(front) => Some(Answer::Live(Live::new(ticket, lease, front))),
                None if job.writes() => None,
                None => Some(Answer::Gone),
            };
        }
    }
}

fn vanished() -> StoreError {
    StoreError::unavailable("ZooKeeper didn't take the claim, or has lost it")
}
