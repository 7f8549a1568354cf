//! The claims whose requests wait in a lane, and which of them go next.

use std::collections::VecDeque;

use crate::client::{Class, Serial};

/// How many batches in a row may leave out the other class.
const LONGEST_RUN: u8 = 3;

/// Requests of one class go in order of arrival. Renewals go first, in any batch. The other two
/// classes share no batch.
#[derive(Default)]
pub(super) struct Backlog {
    /// By class.
    queues: [VecDeque<Serial>; 3],
    /// The class of the latest batch, and how many such have left the other waiting.
    class: Class,
    run: u8,
}

impl Backlog {
    pub(super) fn push(&mut self, serial: Serial, class: Class) {
        self.queues[class as usize].push_back(serial);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    pub(super) fn append(&mut self, other: Self) {
        self.queues.iter_mut().zip(other.queues).for_each(|(own, other)| own.extend(other));
    }

    /// The next batch, of up to `most`. `request` gives none for a claim that is no longer due.
    pub(super) fn batch<R>(
        &mut self,
        most: usize,
        mut request: impl FnMut(Serial) -> Option<R>,
    ) -> Vec<R> {
        let mut batch = Vec::new();
        while batch.is_empty() && !self.is_empty() {
            for class in [Class::Renewal, self.next_class()] {
                let queue = &mut self.queues[class as usize];
                batch.reserve(most.min(queue.len()));
                while batch.len() < most.max(1)
                    && let Some(claim) = queue.pop_front()
                {
                    request(claim).into_iter().for_each(|request| batch.push(request));
                }
            }
        }
        batch
    }

    /// The larger of the two classes, unless that would starve the other.
    fn next_class(&mut self) -> Class {
        let [_, ordinary, removals] = self.queues.each_ref().map(VecDeque::len);
        let contested = ordinary > 0 && removals > 0;
        let removes = match contested && self.run >= LONGEST_RUN {
            true => self.class != Class::LoneRemoval,
            false => removals >= ordinary,
        };
        let class = if removes { Class::LoneRemoval } else { Class::Ordinary };
        let earlier = if class == self.class { self.run } else { 0 };
        (self.class, self.run) = (class, if contested { earlier + 1 } else { 0 });
        class
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, *};

    #[test]
    fn the_smaller_class_waits_for_a_few_batches_at_most_and_a_renewal_for_none() {
        for (flood, lone) in [(Ordinary, LoneRemoval), (LoneRemoval, Ordinary)] {
            let mut backlog = Backlog::default();
            (10..100).for_each(|serial| backlog.push(serial, flood));
            backlog.push(1, lone);
            let batches = (0..=LONGEST_RUN).map(|_| {
                backlog.push(0, Renewal);
                let mut batch = backlog.batch(2, Some).into_iter();
                assert_eq!(batch.next(), Some(0));
                batch.next()
            });
            assert_eq!(batches.flatten().collect::<Vec<_>>(), [10, 11, 12, 1]);
        }
    }
}
