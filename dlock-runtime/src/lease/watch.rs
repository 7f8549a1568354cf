//! Polls a future only while its lease is good.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tracing::Span;
use triomphe::Arc;

use super::{ambient::Ambient, hold::Hold};
use crate::{LockError, Loss, OnLost, signal::Ending};

/// What a watched future is to its hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The body, which is dropped before the hold ends.
    Body,
    /// A future in the lease's scope, which may be mid-poll on another thread when it ends.
    Helper,
}

/// Runs `future` under `hold`. Its output counts only if the lease outlasted it.
pub(crate) fn watch<'a, F: Future>(
    hold: &'a Arc<Hold>,
    future: Pin<&'a mut F>,
    role: Role,
    span: Option<&'a Span>,
) -> Watched<'a, F> {
    let ambient = Ambient::new(None, Some(Arc::clone(hold)));
    Watched { future, span, watch: Watch { hold, role, ambient, alarm: None, pinned: false } }
}

/// A future under a lease.
pub struct Watched<'a, F> {
    future: Pin<&'a mut F>,
    span: Option<&'a Span>,
    watch: Watch<'a>,
}

impl<F: Future> Future for Watched<'_, F> {
    type Output = Result<F::Output, LockError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { future, span, watch } = self.get_mut();
        let _span = span.map(Span::enter);
        let mut polling = watch.enter().map_err(|error| *error)?;
        let polled = future.as_mut().poll(cx);
        polling.verdict(polled.is_ready(), cx).map_err(|error| *error)?;
        polled.map(Ok)
    }
}

/// The part of [`watch`] that is compiled once rather than per body.
struct Watch<'a> {
    hold: &'a Hold,
    role: Role,
    ambient: Ambient,
    /// Wakes the task when the future must stop. Made when the future first waits.
    alarm: Option<BoxFuture<'a, LockError>>,
    /// Whether the poll in progress has pins to take out.
    pinned: bool,
}

/// One poll. While this lives, the hold is ambient and no key that it relies on is given back.
struct Polling<'w, 'a>(&'w mut Watch<'a>);

impl<'a> Watch<'a> {
    fn enter(&mut self) -> Result<Polling<'_, 'a>, Box<LockError>> {
        let (hold, role, first) = (self.hold, self.role, self.alarm.is_none());
        self.ambient.enter();
        let polling = Polling(self);
        // A poll inside its source's own is covered by that one's pins.
        let covered = role == Role::Body && hold.relies_only_on(polling.0.ambient.hold.as_deref());
        polling.0.pinned =
            !covered && if role == Role::Body { hold.pin_sources() } else { hold.pin() };
        // Whatever `on_lost` says, no body begins on a lease that has ended.
        if let Some(ending) = hold.ending()
            && (stops(hold, &ending) || role == Role::Body && first)
        {
            return Err(lost(hold, &ending));
        }
        if !covered && !polling.0.pinned {
            return Err(lost(hold, &Loss::Released.into()));
        }
        Ok(polling)
    }
}

impl Polling<'_, '_> {
    /// Whether what the poll gave may stand.
    fn verdict(&mut self, ready: bool, cx: &mut Context<'_>) -> Result<(), Box<LockError>> {
        let Watch { hold, ref mut alarm, .. } = *self.0;
        if ready {
            return hold.ending().map_or(Ok(()), |ending| Err(lost(hold, &ending)));
        }
        let alarm = alarm.get_or_insert_with(|| Box::pin(hold.ended(|it| stops(hold, it))));
        match alarm.as_mut().poll(cx) {
            Poll::Ready(error) => Err(error.into()),
            Poll::Pending => Ok(()),
        }
    }
}

impl Drop for Polling<'_, '_> {
    fn drop(&mut self) {
        let Watch { hold, role, ambient, pinned, .. } = self.0;
        ambient.leave();
        match role {
            _ if !*pinned => {}
            Role::Body => hold.unpin_sources(),
            Role::Helper => hold.unpin(),
        }
    }
}

fn stops(hold: &Hold, ending: &Ending) -> bool {
    hold.on_lost == OnLost::Cancel || ending.is_firm()
}

#[cold]
fn lost(hold: &Hold, ending: &Ending) -> Box<LockError> {
    hold.error(ending).into()
}
