//! Puts a batch to all nodes at once, and answers at the quorum.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    nodes::{Nodes, Quorum},
    run_off::{Next, RunOff, Vote},
    vote::{self, Verdict},
    worker::{Ballot, Worker},
};
use crate::{
    store::{Answer, Link, Live, Moment, Request, StoreError, Trust, async_trait},
    stores::redis::{
        link::Outcome,
        script::{Op, Verb},
    },
};

/// How long a split vote, or the undoing of one, waits for the rest of the nodes.
const GRACE: Duration = Duration::from_millis(250);

pub(super) struct Majority {
    nodes: Arc<Nodes>,
    /// Spawned on first use, on the runtime that uses the link.
    workers: Vec<Worker>,
}

/// One batch on its way round the nodes.
struct Round {
    ops: Arc<[Op]>,
    ballots: mpsc::UnboundedReceiver<Ballot>,
    /// By node.
    outcomes: Vec<Option<Result<Outcome, Answer>>>,
}

#[async_trait]
impl Link for Majority {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        if self.workers.is_empty() {
            let sites = self.nodes.sites.iter().enumerate();
            self.workers = sites.map(|(node, site)| Worker::spawn(node, site)).collect();
        }
        let mut todo: Vec<_> = batch.iter().map(Op::from).enumerate().collect();
        todo.sort_by_key(|(_, op)| !matches!(op.verb, Verb::Remove(_)));
        for (_, op) in todo.iter_mut().filter(|(_, op)| matches!(op.verb, Verb::Append(Some(_)))) {
            op.verb = Verb::Want;
        }
        let mut answers = vec![Answer::Gone; batch.len()];
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(1));
        let pauses = pauses.with_max_delay(Duration::from_millis(64)).with_jitter();
        let mut pauses = pauses.without_max_times().build();
        let mut run_offs = HashMap::default();
        while !todo.is_empty() {
            let asked = Moment::now();
            let (round, verdicts) = self.vote(&todo).await;
            let mut trusted = None;
            // In a run-off: for how many rounds like this one to let others go first.
            let (mut next, mut lost, mut yields) = (Vec::new(), Vec::new(), None);
            for (at, ((index, op), verdict)) in todo.into_iter().zip(verdicts).enumerate() {
                answers[index] = match verdict {
                    Verdict::Next(verb) => {
                        next.push((index, Op { verb, ..op }));
                        continue;
                    }
                    Verdict::Held(ticket) => self
                        .trust(round.quorum(at), &mut trusted)
                        .map_or_else(Answer::Failed, |trust| {
                            Answer::Live(Live {
                                ticket,
                                lease: op.lease,
                                front: None,
                                trust: Some(trust),
                            })
                        }),
                    Verdict::Final(answer) => answer,
                };
                if !matches!(answers[index], Answer::Live(_)) && op.is_append() {
                    lost.push(at);
                    if batch[index].tries_once && matches!(answers[index], Answer::Refused(_)) {
                        let new = || RunOff::new(self.workers.len(), asked);
                        let run_off = run_offs.entry(index).or_insert_with(new);
                        let rounds = match run_off.count(op.id, &round.votes(at), Moment::now()) {
                            Next::GiveUp => continue,
                            Next::AskFirst => 0,
                            Next::AskLater => 2,
                        };
                        yields = yields.max(Some(rounds));
                        next.push((index, op));
                    }
                }
            }
            let broken = round.broken();
            if !lost.is_empty() {
                Box::pin(round.undo(lost, self.workers.clone())).await;
            }
            // The connections may only be stale, and the driver tries a new link at once.
            if let Some(error) = broken {
                return Err(error);
            }
            if let Some(rounds) = yields {
                let pause = (Moment::now().since(asked) * rounds).min(GRACE * 2);
                sleep(pause + pauses.next().unwrap_or_default()).await;
            }
            todo = next;
        }
        Ok(answers)
    }
}

impl Majority {
    pub(super) fn new(nodes: Arc<Nodes>) -> Self {
        Self { nodes, workers: Vec::new() }
    }

    async fn vote(&self, todo: &[(usize, Op)]) -> (Round, Vec<Verdict>) {
        // A node that missed the token's round has the claim under another ticket.
        let ops = todo.iter().map(|(_, op)| match op.verb {
            Verb::Renew(ticket) => op.with(Verb::Settle(ticket)),
            _ => op.clone(),
        });
        let (sender, ballots) = mpsc::unbounded_channel();
        let outcomes = self.workers.iter().map(|_| None).collect();
        let mut round = Round { ops: ops.collect(), ballots, outcomes };
        let proposal = self.nodes.propose(todo.len());
        self.workers.iter().for_each(|worker| worker.send(round.ops.clone(), proposal, &sender));
        drop(sender);

        let (mut patient, mut grace) = (true, None);
        loop {
            let pending =
                || (0..round.outcomes.len()).filter(|&node| round.outcomes[node].is_none());
            let quorate =
                self.workers.len() - pending().count() >= vote::majority(self.workers.len());
            if quorate {
                let decide = |(at, (_, op)): (usize, &(usize, Op))| {
                    vote::decide(op.verb, &round.answers(at), patient)
                };
                if let Some(verdicts) = todo.iter().enumerate().map(decide).collect() {
                    return (round, verdicts);
                }
                if patient && pending().all(|node| self.nodes.is_silent(node)) {
                    patient = false;
                    continue;
                }
            }
            if quorate && patient {
                let end = *grace.get_or_insert_with(|| Instant::now() + GRACE);
                patient = timeout_at(end, round.receive()).await.is_ok();
            } else {
                round.receive().await;
            }
        }
    }

    /// `last` spares most operations of a batch the look-up.
    fn trust(
        &self,
        quorum: Quorum,
        last: &mut Option<(Quorum, Trust)>,
    ) -> Result<Trust, StoreError> {
        if let Some((_, trust)) = last.as_ref().filter(|(same, _)| *same == quorum) {
            return Ok(trust.clone());
        }
        let trust = self.nodes.trust(&quorum)?;
        Ok(last.insert((quorum, trust)).1.clone())
    }
}

impl Round {
    async fn receive(&mut self) {
        match self.ballots.recv().await {
            Some((node, outcome)) => self.outcomes[node] = Some(outcome.map_err(Answer::Failed)),
            None => {
                let ended = Answer::Failed(StoreError::unavailable("the runtime is shutting down"));
                for outcome in &mut self.outcomes {
                    outcome.get_or_insert_with(|| Err(ended.clone()));
                }
            }
        }
    }

    fn answers(&self, at: usize) -> SmallVec<[Option<&Answer>; 5]> {
        let answers = self.outcomes.iter().map(|outcome| match outcome.as_ref()? {
            Ok(outcome) => outcome.answers.each.get(at),
            Err(failed) => Some(failed),
        });
        answers.collect()
    }

    fn votes(&self, at: usize) -> SmallVec<[Vote; 5]> {
        let vote = |outcome: &Option<Result<Outcome, Answer>>| {
            let answers = &outcome.as_ref()?.as_ref().ok()?.answers;
            let rival = answers.rivals.iter().find(|(index, _)| *index == at);
            let granted = matches!(answers.each[at], Answer::Live(_)).then_some(Vote::For);
            rival.map(|(_, rival)| Vote::Against(*rival)).or(granted)
        };
        self.outcomes.iter().map(|outcome| vote(outcome).unwrap_or(Vote::Unheard)).collect()
    }

    fn quorum(&self, at: usize) -> Quorum {
        let members = self.outcomes.iter().enumerate().filter_map(|(node, outcome)| {
            let outcome = outcome.as_ref()?.as_ref().ok()?;
            matches!(outcome.answers.each[at], Answer::Live(_)).then_some((node, outcome.epoch))
        });
        members.take(vote::majority(self.outcomes.len())).collect()
    }

    /// The error, if too many nodes failed as a whole to leave a majority.
    fn broken(&self) -> Option<StoreError> {
        let errors = self.outcomes.iter().filter_map(|outcome| match outcome {
            Some(Err(Answer::Failed(error))) => Some(error),
            _ => None,
        });
        let (errors, nodes): (Vec<_>, _) = (errors.collect(), self.outcomes.len());
        (nodes - errors.len() < vote::majority(nodes)).then(|| vote::no_majority(nodes, 0, &errors))
    }

    /// Takes back the `lost` appends from the nodes that granted them, now or later.
    async fn undo(self, lost: Vec<usize>, workers: Vec<Worker>) {
        let Self { ops, mut ballots, outcomes } = self;
        let (sender, mut undone) = mpsc::unbounded_channel();
        let undo = move |node: usize, outcome: &Outcome, sender: &mpsc::UnboundedSender<Ballot>| {
            let undos = lost.iter().filter_map(|&at| match &outcome.answers.each[at] {
                Answer::Live(live) => Some(ops[at].with(Verb::Undo(live.ticket))),
                _ => None,
            });
            let undos: Arc<[Op]> = undos.collect();
            if !undos.is_empty() {
                workers[node].send(undos, 0, sender);
            }
        };
        for (node, outcome) in outcomes.iter().enumerate() {
            if let Some(Ok(outcome)) = outcome {
                undo(node, outcome, &sender);
            }
        }
        drop(sender);
        tokio::spawn(async move {
            while let Some((node, outcome)) = ballots.recv().await {
                outcome
                    .iter()
                    .for_each(|outcome| undo(node, outcome, &mpsc::unbounded_channel().0));
            }
        });
        // The caller may exit as soon as it hears that the key is busy.
        let _ = timeout(GRACE, async { while undone.recv().await.is_some() {} }).await;
    }
}
