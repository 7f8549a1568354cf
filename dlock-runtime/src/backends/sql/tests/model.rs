//! Holds each dialect to the store contract: seeded batches against a model of the queues.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use fastrand::Rng;

use super::{LONG, open, remove};
use crate::store::{Action, Answer, ClaimId, Key, Mode, Owner, Record, Request, Ticket, grant};

const WAITING: Duration = Duration::from_secs(300);
/// Has expired by the next batch.
const BRIEF: Duration = Duration::from_millis(1);
const KEYS: [&str; 6] = ["a", "A", "a ", "a\0", "á", "'\\$${json}"];

#[derive(Clone, Debug)]
struct Modelled {
    request: Request,
    /// 0 until the store has said.
    ticket: Ticket,
    lease: Duration,
    kept: bool,
    revoked: bool,
}

#[derive(Default)]
struct Model {
    queues: BTreeMap<Key, Vec<Modelled>>,
    last: BTreeMap<Key, Ticket>,
    /// Recent appends with their tickets, to ask about whether they are still there or not.
    past: Vec<(Request, Ticket)>,
}

impl Model {
    fn request(&self, rng: &mut Rng, serial: u64) -> Request {
        let mut lease = |long| if rng.u8(..5) == 0 { BRIEF } else { long };
        let (ttl, waiting, keep) = (lease(LONG), lease(WAITING), lease(BRIEF));
        let append = Action::Append { waiting: (rng.u8(..4) > 0).then_some(waiting) };
        let live: Vec<_> = self.queues.values().flatten().collect();
        let known = match rng.u8(..10) {
            0..3 => None,
            3 => rng.choice(self.past.iter().rev().take(20).collect::<Vec<_>>()).cloned(),
            _ => rng.choice(live).map(|claim| (claim.request.clone(), claim.ticket)),
        };
        let Some((request, ticket)) = known else {
            let permit = Mode::Permit(NonZeroU32::new(2).unwrap());
            return Request {
                key: KEYS[rng.usize(..KEYS.len())].into(),
                id: ClaimId { client: u64::MAX - serial % 2, serial },
                mode: [Mode::Exclusive, Mode::Shared, permit][rng.usize(..3)],
                owner: Owner::from_stored(&format!("{serial} host f'\\é")),
                ttl,
                tries_once: false,
                action: append,
            };
        };
        let action = match rng.u8(..10) {
            0 => append,
            1 => Action::Wait { ticket, lease: WAITING },
            2 => Action::Wait { ticket: ticket - 1, lease: WAITING },
            3 | 4 => Action::Renew { ticket },
            5 => Action::Remove { keep: Some(if rng.u8(..3) == 0 { WAITING } else { keep }) },
            _ => Action::Remove { keep: None },
        };
        Request { action, ..request }
    }

    /// What an uncontended caller of `key` would ask next.
    fn calm_request(&self, rng: &mut Rng, serial: u64, key: &str) -> Option<Request> {
        match self.queues.get(&key.into()).map_or(&[][..], |queue| queue) {
            [] => Some(Request { key: key.into(), ..Self::default().request(rng, serial) }),
            queue => queue.iter().rfind(|claim| !claim.kept).map(|claim| remove(&claim.request)),
        }
    }

    fn apply(&mut self, request: &Request) {
        let queue = self.queues.entry(request.key.clone()).or_default();
        let place = queue.iter().position(|claim| claim.request.id == request.id);
        let Some(place) = place else {
            if let Action::Append { waiting } = request.action
                && let Some(lease) = if queue.is_empty() { Some(request.ttl) } else { waiting }
            {
                let request = request.clone();
                queue.push(Modelled { request, ticket: 0, lease, kept: false, revoked: false });
            }
            return;
        };
        let claim = &mut queue[place];
        let lease = match request.action {
            _ if claim.kept => return,
            Action::Remove { keep: Some(keep) } if !claim.revoked => {
                return (claim.kept, claim.lease) = (true, keep);
            }
            Action::Remove { .. } => return drop(queue.remove(place)),
            _ if claim.revoked => return,
            Action::Append { .. } if place == 0 => request.ttl,
            Action::Append { waiting } => waiting.unwrap_or_default(),
            Action::Wait { ticket, lease } if ticket == claim.ticket => lease,
            Action::Renew { ticket } if ticket == claim.ticket => request.ttl,
            _ => return,
        };
        claim.lease = claim.lease.max(lease);
    }

    fn check(&mut self, request: &Request, answer: &Answer) {
        let queue = self.queues.get_mut(&request.key).unwrap();
        let context = format!("{request:?}\n{answer:?}\n{queue:#?}");
        let admitted = grant::holders(queue.iter().map(|claim| claim.request.mode));
        let ids: Vec<_> = queue.iter().map(|claim| claim.request.id).collect();
        let head = queue.first().map(|claim| claim.request.owner.clone());
        let claim = queue.iter_mut().find(|claim| claim.request.id == request.id);
        let claim = claim.filter(|claim| match request.action {
            Action::Wait { ticket, .. } | Action::Renew { ticket } => ticket == claim.ticket,
            Action::Append { .. } => true,
            Action::Remove { .. } => false,
        });
        let appends = matches!(request.action, Action::Append { .. });
        match (claim, answer) {
            (None, Answer::Refused(owner)) if appends => assert_eq!(owner, &head, "{context}"),
            (None, Answer::Gone) if !appends => {}
            (Some(Modelled { kept: true, .. }), Answer::Gone) => {}
            (Some(Modelled { revoked: true, .. }), Answer::Revoked) => {}
            (Some(claim @ Modelled { kept: false, revoked: false, .. }), Answer::Live(live)) => {
                if claim.ticket == 0 {
                    let last = self.last.insert(request.key.clone(), live.ticket);
                    assert!(last < Some(live.ticket) && live.ticket < 1 << 53, "{context}");
                    assert_eq!(live.lease, claim.lease, "{context}");
                    claim.ticket = live.ticket;
                    self.past.push((request.clone(), live.ticket));
                }
                assert!(live.ticket == claim.ticket && live.lease <= claim.lease, "{context}");
                match (&live.front, &request.action) {
                    (_, Action::Renew { .. }) => assert_eq!(live.lease, request.ttl, "{context}"),
                    (None, _) => assert_eq!(ids[0], request.id, "{context}"),
                    (Some(front), _) => {
                        let front: Vec<_> = front.iter().map(|claim| claim.id).collect();
                        assert!(front.len() >= admitted && ids.starts_with(&front), "{context}");
                        assert_ne!(ids[0], request.id, "{context}");
                    }
                }
            }
            _ => panic!("{context}"),
        }
    }
}

/// The later rounds are mostly calm, since a link may take short cuts after a run of those.
pub(super) async fn follows_the_model(url: &str) {
    let (store, _) = open(url, u64::MAX).await;
    let (mut model, mut rng, mut links) =
        (Model::default(), Rng::with_seed(1), [store.link(), store.link()]);
    for round in 0..1600 {
        let (mut batch, mut serials) = (Vec::<Request>::new(), round * 16..);
        let (wild, link) = match round {
            ..400 => (rng.usize(1..8), rng.usize(..2)),
            _ => (if round % 24 == 0 { rng.usize(1..4) } else { 0 }, 0),
        };
        for serial in serials.by_ref().take(wild) {
            let request = model.request(&mut rng, serial);
            if batch.iter().all(|other| other.id != request.id) {
                batch.push(request);
            }
        }
        let share = rng.u8(1..=4);
        for (key, serial) in KEYS.into_iter().zip(serials).filter(|_| round >= 400) {
            if rng.u8(..4) < share && batch.iter().all(|other| &*other.key != key) {
                batch.extend(model.calm_request(&mut rng, serial, key));
            }
        }
        let answers = links[link].apply(&batch).await.unwrap();
        let removals_first = |request: &&Request| !matches!(request.action, Action::Remove { .. });
        let mut ordered: Vec<_> = batch.iter().collect();
        ordered.sort_by_key(removals_first);
        ordered.into_iter().for_each(|request| model.apply(request));
        batch.iter().zip(&answers).for_each(|(request, answer)| model.check(request, answer));

        tokio::time::sleep(BRIEF * 3).await;
        model.queues.values_mut().for_each(|queue| queue.retain(|claim| claim.lease > BRIEF));
        let (key, queue) = rng.choice(&mut model.queues).unwrap();
        let stored = store.inspect(key).await.unwrap();
        for (Record { claim, .. }, Modelled { request, lease, .. }) in stored.iter().zip(&*queue) {
            let asked = (request.mode, Some(&request.owner));
            assert_eq!((claim.mode, claim.owner.as_ref()), asked, "round {round}");
            let left = claim.left.unwrap();
            assert!(left <= *lease && left + WAITING > *lease, "round {round}: {left:?} {lease:?}");
        }
        let stored = stored.iter().map(|it| (it.claim.id, it.claim.ticket, it.kept, it.revoked));
        let expected = queue.iter().map(|it| (it.request.id, it.ticket, it.kept, it.revoked));
        assert_eq!(stored.collect::<Vec<_>>(), expected.collect::<Vec<_>>(), "round {round}");
        if let Some(claim) =
            queue.first_mut().filter(|claim| claim.kept || wild > 0 && rng.u8(..8) == 0)
        {
            assert!(store.revoke(key, claim.ticket).await.unwrap());
            claim.revoked = true;
            queue.retain(|claim| !(claim.kept && claim.revoked));
        }
    }
}
