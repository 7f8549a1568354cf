//! Counts a call's `wait`.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{Backend, store::Moment};

/// A deadline on the caller's clock. Most calls never wait, so it reads that clock and sets a
/// timer only when it has to.
pub(super) struct Patience {
    pub(super) wait: Duration,
    started: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Patience {
    pub(super) fn new(wait: Duration) -> Self {
        Self { wait, started: None, timer: None }
    }

    /// Starts the count if it has not started, and gives its end on the driver's clock.
    pub(super) fn start(&mut self, now: Moment) -> Moment {
        match self.started {
            Some(started) => now + self.wait.saturating_sub(started.elapsed()),
            None => {
                self.started = Some(Instant::now());
                now + self.wait
            }
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.started.is_some_and(|started| started.elapsed() >= self.wait)
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>, backend: &Backend) -> Poll<()> {
        if self.wait.is_zero() {
            return Poll::Ready(());
        }
        let started = *self.started.get_or_insert_with(Instant::now);
        let Some(deadline) = started.checked_add(self.wait) else { return Poll::Pending };
        let timer = self.timer.get_or_insert_with(|| {
            let runtime = backend.runtime();
            let _context = runtime.enter();
            Box::pin(sleep_until(deadline))
        });
        timer.as_mut().poll(cx)
    }
}

/// Sleeps for `span`, with or without a runtime.
pub(super) async fn pause(backend: &Backend, span: Duration) {
    let mut patience = Patience::new(span);
    poll_fn(|cx| patience.poll(cx, backend)).await;
}
