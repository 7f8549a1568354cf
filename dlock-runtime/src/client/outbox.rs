//! Where one layer leaves what it has to say to the next.

use std::collections::VecDeque;

use super::SPARE;

/// A queue that is emptied after every event.
pub(super) struct Outbox<T>(pub(super) VecDeque<T>);

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Outbox<T> {
    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        if self.0.is_empty() {
            // Back to the start of its buffer, which is likely to be in this core's cache.
            self.0.clear();
            self.0.shrink_to(SPARE);
        }
        self.0.push_back(item);
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<T> {
        self.0.pop_front()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
