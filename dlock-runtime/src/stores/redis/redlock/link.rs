//! Puts a batch to all nodes at once, and answers at the quorum.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    nodes::Nodes,
    run_off::{Next, RunOff, Vote},
    vote::{self, Verdict},
    worker::{Ballot, Ballots, Worker},
};
use crate::{
    store::{Answer, Link, Moment, Request, StoreError, async_trait, back_off},
    stores::redis::{
        reply::Outcome,
        script::{Op, Verb},
    },
};

/// How long a split vote, or the undoing of one, waits for the rest of the nodes.
const GRACE: Duration = Duration::from_millis(250);

pub(super) struct Majority {
    nodes: Arc<Nodes>,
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
        let mut todo: Vec<_> = batch.iter().map(Op::from).enumerate().collect();
        todo.sort_by_key(|(_, op)| !matches!(op.verb, Verb::Remove(_)));
        for (_, op) in todo.iter_mut().filter(|(_, op)| matches!(op.verb, Verb::Append(Some(_)))) {
            op.verb = Verb::Want;
        }
        let (mut answers, mut run_offs) = (vec![Answer::Gone; batch.len()], HashMap::default());
        for number in 1.. {
            let asked = Moment::now();
            let (round, verdicts) = self.vote(&todo).await;
            // In a run-off: for how many rounds like this one to let others go first.
            let (mut next, mut lost, mut yields) = (Vec::new(), Vec::new(), None);
            for (at, ((index, op), verdict)) in todo.into_iter().zip(verdicts).enumerate() {
                match verdict {
                    Verdict::Next(verb) => next.push((index, Op { verb, ..op })),
                    Verdict::Final(answer) => {
                        if op.is_append() && !matches!(answer, Answer::Live(_)) {
                            lost.push(at);
                        }
                        if batch[index].tries_once && matches!(answer, Answer::Refused(_)) {
                            let new = || RunOff::new(self.workers.len(), asked);
                            let run_off = run_offs.entry(index).or_insert_with(new);
                            let step = run_off.count(op.id, &round.votes(at), Moment::now());
                            if step != Next::GiveUp {
                                yields = yields.max(Some(2 * u32::from(step == Next::AskLater)));
                                next.push((index, op));
                            }
                        }
                        answers[index] = answer;
                    }
                }
            }
            let is_sound = round.check();
            if !lost.is_empty() {
                Box::pin(round.undo(lost, self.workers.clone())).await;
            }
            // The connections may only be stale, and the driver tries a new link at once.
            is_sound?;
            if let Some(rounds) = yields {
                let pause = (Moment::now().since(asked) * rounds).min(GRACE * 2);
                sleep(pause + back_off(number, [1, 64], fastrand::u64(..))).await;
            }
            todo = next;
            if todo.is_empty() {
                break;
            }
        }
        Ok(answers)
    }
}

impl Majority {
    /// Spawns its workers on the current runtime.
    pub(super) fn new(nodes: Arc<Nodes>) -> Self {
        let workers = nodes.all.iter().enumerate().map(|(at, node)| Worker::spawn(at, &node.site));
        Self { workers: workers.collect(), nodes }
    }

    async fn vote(&self, todo: &[(usize, Op)]) -> (Round, Vec<Verdict>) {
        // A node that missed the token's round has the claim under another ticket.
        let ops = todo.iter().map(|(_, op)| match op.verb {
            Verb::Renew(ticket) => op.with(Verb::Settle(ticket)),
            _ => op.clone(),
        });
        let ((sender, ballots), nodes) = (mpsc::unbounded_channel(), self.workers.len());
        let outcomes = self.workers.iter().map(|_| None).collect();
        let mut round = Round { ops: ops.collect(), ballots, outcomes };
        let proposal = self.nodes.propose(todo.len());
        self.workers.iter().for_each(|worker| worker.send(round.ops.clone(), proposal, &sender));
        drop(sender);

        let (mut patient, mut grace, mut trust) = (true, None, None);
        loop {
            let mut pending = (0..nodes).filter(|&node| round.outcomes[node].is_none());
            if nodes - pending.clone().count() < vote::majority(nodes) {
                round.receive(&self.nodes).await;
                continue;
            }
            let verbs = todo.iter().map(|(_, op)| op.verb).enumerate();
            let verdicts =
                verbs.map(|(at, verb)| vote::decide(verb, &round.answers(at), patient, &mut trust));
            match verdicts.collect() {
                Some(verdicts) => return (round, verdicts),
                None if !patient => round.receive(&self.nodes).await,
                None if pending.all(|node| self.nodes.is_silent(node)) => patient = false,
                None => {
                    let end = *grace.get_or_insert_with(|| Instant::now() + GRACE);
                    patient = timeout_at(end, round.receive(&self.nodes)).await.is_ok();
                }
            }
        }
    }
}

impl Round {
    /// Takes in one node's outcome. A server that has two names votes only once.
    async fn receive(&mut self, nodes: &Nodes) {
        let (node, outcome) = self.ballots.recv().await.unwrap_or_else(|| {
            let node = self.outcomes.iter().position(Option::is_none).unwrap_or_default();
            (node, Err(StoreError::unavailable("the runtime is shutting down")))
        });
        let voters =
            (0..self.outcomes.len()).filter(|&it| matches!(self.outcomes[it], Some(Ok(_))));
        let outcome = nodes.check_distinct(node, voters).and(outcome);
        self.outcomes[node] = Some(outcome.map_err(Answer::Failed));
    }

    fn answers(&self, at: usize) -> SmallVec<Option<&Answer>, 5> {
        let answers = self.outcomes.iter().map(|outcome| match outcome.as_ref()? {
            Ok(outcome) => outcome.answers.get(at),
            Err(failed) => Some(failed),
        });
        answers.collect()
    }

    fn votes(&self, at: usize) -> SmallVec<Vote, 5> {
        let vote = |outcome: &Option<Result<Outcome, Answer>>| {
            let Outcome { rivals, answers, .. } = outcome.as_ref()?.as_ref().ok()?;
            let rival = rivals.iter().find(|(index, _)| *index == at);
            let granted = matches!(answers[at], Answer::Live(_)).then_some(Vote::For);
            rival.map(|(_, rival)| Vote::Against(*rival)).or(granted)
        };
        self.outcomes.iter().map(|outcome| vote(outcome).unwrap_or(Vote::Unheard)).collect()
    }

    /// Fails if too many nodes failed as a whole to leave a majority.
    fn check(&self) -> Result<(), StoreError> {
        let errors = self.outcomes.iter().filter_map(|outcome| match outcome {
            Some(Err(Answer::Failed(error))) => Some(error),
            _ => None,
        });
        let (errors, nodes): (Vec<_>, _) = (errors.collect(), self.outcomes.len());
        let is_quorate = nodes - errors.len() >= vote::majority(nodes);
        is_quorate.ok_or_else(|| vote::no_majority(nodes, 0, &errors))
    }

    /// Takes back the `lost` appends from the nodes that granted them, now or later.
    async fn undo(self, lost: Vec<usize>, workers: Vec<Worker>) {
        let Self { ops, mut ballots, outcomes } = self;
        let undo = move |node: usize, outcome: Option<Outcome>, done: &Ballots| {
            let undos = lost.iter().filter_map(|&at| match &outcome.as_ref()?.answers[at] {
                Answer::Live(live) => Some(ops[at].with(Verb::Undo(live.ticket))),
                _ => None,
            });
            let undos: Arc<[Op]> = undos.collect();
            if !undos.is_empty() {
                workers[node].send(undos, 0, done);
            }
        };
        let (done, mut undone) = mpsc::unbounded_channel();
        for (node, outcome) in outcomes.into_iter().enumerate() {
            undo(node, outcome.and_then(Result::ok), &done);
        }
        drop(done);
        tokio::spawn(async move {
            while let Some((node, outcome)) = ballots.recv().await {
                undo(node, outcome.ok(), &mpsc::unbounded_channel().0);
            }
        });
        // The caller may exit as soon as it hears that the key is busy.
        let _ = timeout(GRACE, async { while undone.recv().await.is_some() {} }).await;
    }
}
