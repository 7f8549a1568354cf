//! The store, and the messages on their way to it and back.

use std::{sync::Arc, time::Duration};

use super::{
    process::{Happening, Process},
    world::{Scene, Step, Weather, millis},
};
use crate::store::{Action, Answer, Model, Moment, Request, StoreError, Trust};

/// How long a link waits for an answer.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);

/// A batch from one process.
#[derive(Clone, Debug)]
pub(super) struct Message {
    pub(super) process: usize,
    /// Tells its answer from any other.
    pub(super) number: u64,
    pub(super) batch: Arc<[Request]>,
    /// The trust that its answers carry, if the store gives any.
    pub(super) trust: Option<Trust>,
}

pub(super) struct Network {
    pub(super) model: Model,
    /// Whether the store keeps waiters, or refuses them as Redlock does.
    pub(super) queues: bool,
    pub(super) down_until: Moment,
}

/// The delays after which copies of a message arrive: usually one, and short.
pub(super) fn arrivals(scene: &mut Scene) -> Vec<Duration> {
    let (soon, late) = (scene.up_to(millis(3)), scene.up_to(millis(4000)).mul_f64(scene.rng.f64()));
    match scene.is_unlucky().then(|| scene.rng.u8(..3)) {
        None => vec![soon],
        Some(0) => vec![],
        Some(1) => vec![late],
        Some(_) => vec![soon, late],
    }
}

impl Network {
    pub(super) fn new(scene: &mut Scene) -> Self {
        Self { model: Model::default(), queues: scene.rng.u8(..8) > 0, down_until: Moment(0) }
    }

    /// Applies a batch, and sends its answers and any wake-ups.
    pub(super) fn deliver(&mut self, message: Message, processes: &[Process], scene: &mut Scene) {
        let Message { process, number, batch, trust } = message;
        let mut batch = batch.to_vec();
        for request in batch.iter_mut().filter(|_| !self.queues) {
            if let Action::Append { waiting } = &mut request.action {
                *waiting = None;
            }
        }
        let mut answers = match scene.now < self.down_until {
            true => vec![Answer::Failed(StoreError::unavailable("down")); batch.len()],
            false => self.model.apply(&batch, scene.now),
        };
        for answer in &mut answers {
            if let Answer::Live(live) = answer {
                live.trust = trust.clone();
            }
        }
        for delay in arrivals(scene) {
            scene.after(delay, Step::At(process, Happening::Answered(number, answers.clone())));
        }

        let mut news = Vec::new();
        for front in self.model.take_fronts() {
            let is_listed =
                |it: &usize| front.iter().any(|claim| claim.id.client == processes[*it].id);
            news.extend(
                (0..processes.len())
                    .filter(is_listed)
                    .map(|it| (it, Happening::Front(front.clone()))),
            );
        }
        for freed in
            batch.iter().filter(|it| !self.queues && matches!(it.action, Action::Remove { .. }))
        {
            news.extend((0..processes.len()).map(|it| (it, Happening::Freed(freed.key.clone()))));
        }
        for (process, happening) in news {
            for delay in if scene.weather == Weather::Silent { Vec::new() } else { arrivals(scene) }
            {
                scene.after(delay, Step::At(process, happening.clone()));
            }
        }
    }

    pub(super) fn revoke_one(&mut self, scene: &mut Scene) {
        let key = scene.key();
        if let Some(record) = scene.rng.choice(self.model.inspect(&key, scene.now)) {
            self.model.revoke(&key, record.claim.ticket, scene.now);
        }
    }
}
