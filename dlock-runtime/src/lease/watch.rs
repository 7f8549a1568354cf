//! Polls a future only while its lease is good.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tracing::Span;
use triomphe::Arc;

use super::{
    OnLost,
    ambient::{Ambient, Entered},
    hold::Hold,
};
use crate::{
    driver::Ending,
    error::{LockError, Loss},
};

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
    Watched { future, span, watch: Watch { hold, role, ambient: Ambient::of(hold), alarm: None } }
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
}

/// One poll. While this lives, the hold is ambient and no key that it relies on is given back.
struct Polling<'w, 'a> {
    hold: &'a Hold,
    /// Which pins it has to take out, if any.
    pinned: Option<Role>,
    alarm: &'w mut Option<BoxFuture<'a, LockError>>,
    _ambient: Entered<'w>,
}

impl<'a> Watch<'a> {
    fn enter(&mut self) -> Result<Polling<'_, 'a>, Box<LockError>> {
        let Self { hold, role, ref mut ambient, ref mut alarm } = *self;
        let is_start = role == Role::Body && alarm.is_none();
        let entered = ambient.enter();
        // A poll inside its source's own is covered by that one's pins.
        let is_covered = role == Role::Body && hold.relies_only_on(entered.outer());
        let is_pinned =
            !is_covered && if role == Role::Body { hold.pin_sources() } else { hold.pin() };
        let polling = Polling { hold, pinned: is_pinned.then_some(role), alarm, _ambient: entered };
        match hold.ending() {
            // Whatever `on_lost` says, no body begins on a lease that has ended.
            Some(ending) if is_start || stops(hold, &ending) => Err(hold.error(&ending).into()),
            _ if !is_pinned && !is_covered => Err(hold.error(&Loss::Released.into()).into()),
            _ => Ok(polling),
        }
    }
}

impl Polling<'_, '_> {
    /// Whether what the poll gave may stand.
    fn verdict(&mut self, ready: bool, cx: &mut Context<'_>) -> Result<(), Box<LockError>> {
        let hold = self.hold;
        if ready {
            return hold.check().map_err(Box::new);
        }
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(hold.ended(|it| stops(hold, it))));
        match alarm.as_mut().poll(cx) {
            Poll::Ready(error) => Err(error.into()),
            Poll::Pending => Ok(()),
        }
    }
}

impl Drop for Polling<'_, '_> {
    fn drop(&mut self) {
        match self.pinned {
            Some(Role::Body) => self.hold.unpin_sources(),
            Some(Role::Helper) => self.hold.unpin(),
            None => {}
        }
    }
}

fn stops(hold: &Hold, ending: &Ending) -> bool {
    hold.on_lost == OnLost::Cancel || ending.is_firm()
}
