//! Tells a key that is held from a vote that was split, for a call that tries only once.
//!
//! Callers that ask together may each win a few nodes, so that nobody has the key. All of them then
//! undo their votes and ask again: the one with the lowest id at once, and the others after it.

use std::time::Duration;

use super::vote::majority;
use crate::{
    store::{ClaimId, Moment},
    stores::redis::reply::Rival,
};

/// A claim that stays on a node for this long is no caller's that is about to undo it.
const SETTLED: Duration = Duration::from_millis(300);
/// How long to go on. A key that changes hands between the nodes' answers never looks held.
const LIMIT: Duration = Duration::from_secs(1);

/// What one node said to an append.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Vote {
    For,
    Against(Rival),
    Unheard,
}

/// What to do about an append that no majority granted.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    GiveUp,
    AskFirst,
    AskLater,
}

/// The lost votes of one append.
pub(super) struct RunOff {
    began: Moment,
    /// By node: its last vote, and since when it has voted so.
    votes: Vec<(Vote, Moment)>,
}

impl RunOff {
    pub(super) fn new(nodes: usize, now: Moment) -> Self {
        Self { began: now, votes: vec![(Vote::Unheard, now); nodes] }
    }

    /// Takes in the `votes` on the claim `id`, by node.
    pub(super) fn count(&mut self, id: ClaimId, votes: &[Vote], now: Moment) -> Next {
        let (mut rivals, mut settled, mut open) = (Vec::new(), 0, 0);
        for (vote, (last, since)) in votes.iter().zip(&mut self.votes) {
            if vote != last && *vote != Vote::Unheard {
                (*last, *since) = (*vote, now);
            }
            match vote {
                Vote::Against(_) if now >= *since + SETTLED => settled += 1,
                Vote::Against(_) | Vote::For => open += 1,
                Vote::Unheard => {}
            }
            if let Vote::Against(rival) = vote {
                rivals.push(*rival);
            }
        }
        let needed = majority(votes.len());
        let holds = |rival| rivals.iter().filter(|other| *other == rival).count() >= needed;
        if rivals.iter().any(holds) || settled > 0 && open < needed || now >= self.began + LIMIT {
            Next::GiveUp
        } else if rivals.iter().all(|(rival, _)| id < *rival) {
            Next::AskFirst
        } else {
            Next::AskLater
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Next::*, Vote::*, *};

    fn against(id: u128, ticket: u64) -> Vote {
        Against((ClaimId::from_u128(id), ticket))
    }

    /// What claim 5 does after each of `rounds`, which are `SETTLED` apart.
    fn run<const N: usize>(rounds: [[Vote; 3]; N]) -> [Next; N] {
        let (mut run_off, mut now) = (RunOff::new(3, Moment(0)), Moment(0));
        rounds.map(|votes| {
            let next = run_off.count(ClaimId::from_u128(5), &votes, now);
            now = now + SETTLED;
            next
        })
    }

    #[test]
    fn a_rival_on_a_majority_holds_the_key() {
        assert_eq!(run([[For, against(7, 1), against(7, 1)]]), [GiveUp]);
    }

    #[test]
    fn after_a_split_vote_the_lowest_id_asks_first() {
        let rounds = [[For, against(6, 1), against(7, 1)], [For, against(4, 2), against(7, 2)]];
        assert_eq!(run(rounds), [AskFirst, AskLater]);
    }

    #[test]
    fn a_rival_that_stays_may_hold_the_key_with_a_node_that_is_down() {
        assert_eq!(run([[For, against(7, 1), Unheard]; 2]), [AskFirst, GiveUp]);
    }

    #[test]
    fn a_dead_callers_claim_on_one_node_ends_no_run_off() {
        let round = |ticket| [For, against(1, 1), against(7, ticket)];
        assert_eq!(run([round(1), round(2)]), [AskLater, AskLater]);
    }
}
