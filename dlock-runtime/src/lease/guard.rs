//! Owns a held lock, and gives it back.

use std::{
    fmt,
    pin::{Pin, pin},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tracing::Span;
use triomphe::{Arc, UniqueArc};

use super::{
    Lease,
    hold::Hold,
    watch::{Role, Watched, watch},
};
use crate::{LockError, Loss, keeper::Task, observe::Outcome, store::Moment};

/// A held lock, for code that can't be a closure. It is renewed until released or dropped.
///
/// Prefer [`Lock::run`](crate::Lock::run). A guard can't stop the code around it when the lease is
/// lost, and calls made beside it are rivals, not nested calls. [`Lease::scope`] gives both.
///
/// # Cancel safety
///
/// Dropping a guard releases the lock in the background, on any thread, with or without a runtime.
///
/// # Examples
///
/// ```
/// use dlock_runtime::{Lock, configure};
///
/// # #[tokio::main] async fn main() -> Result<(), dlock_runtime::LockError> {
/// configure().backend("main", "memory://").install().await?;
/// let guard = Lock::new("order:7").acquire().await?;
/// println!("writing with token {}", guard.lease().token());
/// guard.release().await?;
/// # Ok(()) }
/// ```
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    lease: Lease,
    /// When it was granted, until that is recorded. A re-entry is not measured.
    granted: Option<Moment>,
    extras: Option<Box<Extras>>,
}

/// What most guards do without.
struct Extras {
    /// When `min_hold` is over.
    keep_until: Option<Instant>,
    span: Span,
    _limits: Option<Task>,
}

/// The time limits of a hold, counted from its grant.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Limits {
    pub(crate) min_hold: Option<Duration>,
    pub(crate) max_hold: Option<Duration>,
    /// The one `ttl` of `renew = false`.
    pub(crate) fixed: Option<Duration>,
}

impl Guard {
    #[inline]
    pub(crate) fn new(hold: UniqueArc<Hold>, limits: Limits, granted: Option<Moment>) -> Self {
        let span = granted.map_or_else(Span::none, |_| span(&hold));
        let (hold, extras) = if span.is_none() && limits == Limits::default() {
            (hold.shareable(), None)
        } else {
            Extras::add(hold, limits, span)
        };
        Self { lease: Lease(hold), granted, extras }
    }

    /// The lease.
    #[must_use]
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Releases the lock and waits for the store to hear of it. A release that fails is retried in
    /// the background. Counts as success for `min_hold`, which dropping does not.
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] if the lease had already ended.
    pub async fn release(self) -> Result<(), LockError> {
        let held = self.lease.0.check();
        self.finish(held.as_ref().map(|()| true)).await;
        held
    }

    /// Runs `body` under the lease, as [`Lock::run`](crate::Lock::run) does, and then releases.
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] if the lease ended before the body did.
    pub fn run<F: Future>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        Self::run_body(body, self, |_| true)
    }

    /// `body` comes first so that it is dropped first, even if this is never polled.
    pub(crate) async fn run_body<F: Future>(
        body: F,
        guard: Self,
        succeeded: impl FnOnce(&F::Output) -> bool,
    ) -> Result<F::Output, LockError> {
        let result = guard.watch(pin!(body)).await;
        let verdict = result.as_ref().map(succeeded);
        guard.finish(verdict).await;
        result
    }

    /// Runs `body` under the lease without releasing. The caller drops it before the guard.
    pub(crate) fn watch<'a, F: Future>(&'a self, body: Pin<&'a mut F>) -> Watched<'a, F> {
        watch(&self.lease.0, body, Role::Body, self.extras.as_ref().map(|extras| &extras.span))
    }

    /// Releases, after a body that succeeded or not, or that ended with an error of dlock's.
    #[inline]
    pub(crate) fn finish(mut self, verdict: Result<bool, &LockError>) -> impl Future + use<> {
        let hold = &mut self.lease.0;
        let keep_until = self.extras.as_ref().and_then(|extras| extras.keep_until);
        if let (Ok(true), Some(until)) = (verdict, keep_until) {
            hold.keep(until.saturating_duration_since(Instant::now()));
        }
        let errand = match Arc::get_mut(hold) {
            Some(hold) => hold.end_alone(),
            None => hold.end(true),
        };
        let left = hold.claims().cloned().map(|tenure| tenure.left(errand));
        self.record(verdict.map_or_else(Outcome::of, |_| Outcome::Released));
        OptionFuture::from(left)
    }

    fn record(&mut self, outcome: Outcome) {
        if let Some(granted) = self.granted.take() {
            let meters = self.lease.0.site.meters();
            meters.held(Moment::now().since(granted));
            meters.ended(outcome);
        }
    }
}

impl Extras {
    fn add(
        mut hold: UniqueArc<Hold>,
        limits: Limits,
        span: Span,
    ) -> (Arc<Hold>, Option<Box<Self>>) {
        let mut ends = Vec::new();
        ends.extend(limits.max_hold.map(|span| (span, Loss::MaxHold)));
        ends.extend(limits.fixed.map(|span| (span, Loss::NotRenewed)));
        ends.sort_by_key(|(span, _)| *span);
        hold.limit = ends.first().map(|&(span, loss)| Box::new((Moment::now() + span, loss)));
        let hold = hold.shareable();
        let keep_until = limits.min_hold.map(|span| Instant::now() + span);
        let _limits = (!ends.is_empty()).then(|| time_out(&hold, ends));
        (hold, Some(Box::new(Self { keep_until, span, _limits })))
    }
}

fn span(hold: &Hold) -> Span {
    let (first, backend) = (&hold.parts[0], hold.backend.name());
    let (key, token) = (first.key.as_str(), first.token());
    tracing::debug_span!(target: "dlock", "dlock.hold", ?key, backend, token)
}

/// Ends `hold` at each of its limits, on the caller's clock so that paused time works.
fn time_out(hold: &Arc<Hold>, ends: Vec<(Duration, Loss)>) -> Task {
    let (start, hold) = (Instant::now(), Arc::clone(hold));
    Task(hold.backend.runtime().spawn(async move {
        for (span, loss) in ends {
            sleep_until(start + span).await;
            hold.time_out(loss);
        }
    }))
}

impl Drop for Guard {
    fn drop(&mut self) {
        let hold = &self.lease.0;
        if !hold.has_ended() {
            hold.end(false);
            self.record(Outcome::Dropped);
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.lease).finish()
    }
}
