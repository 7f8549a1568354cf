//! The claims whose requests wait in a lane, and which of them go next.

use std::collections::VecDeque;

use super::claim::Serial;

/// How many batches in a row may leave out the other class.
const LONGEST_RUN: u8 = 3;

/// Requests of one class go in order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Class {
    /// Renewals, which go in any batch and must not wait behind others.
    Urgent,
    #[default]
    Ordinary,
    /// Removals that share no batch with the ordinary requests.
    Apart,
}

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

    /// Starts a batch of the larger class, unless that would starve the other. Gives its size.
    pub(super) fn start_batch(&mut self) -> usize {
        let [urgent, ordinary, apart] = self.queues.each_ref().map(VecDeque::len);
        let contested = ordinary > 0 && apart > 0;
        let goes_apart = match contested && self.run >= LONGEST_RUN {
            true => self.class != Class::Apart,
            false => apart >= ordinary,
        };
        let (class, size) =
            if goes_apart { (Class::Apart, apart) } else { (Class::Ordinary, ordinary) };
        let earlier = if class == self.class { self.run } else { 0 };
        (self.class, self.run) = (class, if contested { earlier + 1 } else { 0 });
        urgent + size
    }

    /// The next of the batch that was started.
    pub(super) fn pop(&mut self) -> Option<Serial> {
        let urgent = self.queues[Class::Urgent as usize].pop_front();
        urgent.or_else(|| self.queues[self.class as usize].pop_front())
    }

    pub(super) fn into_serials(self) -> impl Iterator<Item = Serial> {
        self.queues.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, *};

    #[test]
    fn the_smaller_class_waits_for_a_few_batches_at_most_and_a_renewal_for_none() {
        for (flood, lone) in [(Ordinary, Apart), (Apart, Ordinary)] {
            let mut backlog = Backlog::default();
            (10..100).for_each(|serial| backlog.push(serial, flood));
            backlog.push(1, lone);
            let batches = (0..=LONGEST_RUN).map(|_| {
                backlog.push(0, Urgent);
                backlog.start_batch();
                assert_eq!(backlog.pop(), Some(0));
                backlog.pop()
            });
            assert_eq!(batches.flatten().collect::<Vec<_>>(), [10, 11, 12, 1]);
        }
    }
}
