//! The steps from a [`Lock`] to a [`Guard`].

use std::sync::atomic::{AtomicBool, AtomicUsize};

use smallvec::SmallVec;
use tracing::Instrument;
use triomphe::{Arc, UniqueArc};

use super::{
    Lock,
    claim::claim_rest,
    patience::Patience,
    reenter::{Blocked, is_reentry, reenter, try_reenter},
};
use crate::{
    Backend, Guard, LockError, Loss, Registry,
    driver::Terms,
    lease::{
        Limits,
        ambient::Ambient,
        hold::{Hold, Part},
    },
    observe::Outcome,
    process,
    report::shielded,
    signal::Signal,
    store::{Fairness, Mode, Moment},
};

/// What a lock is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Lease,
    Leader,
    /// A transaction under claims.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
    Row,
    /// A transaction under no claims. Keys that are not re-entered get no token.
    Optimistic,
}

impl Purpose {
    pub(super) fn has_transaction(self) -> bool {
        matches!(self, Self::Row | Self::Optimistic)
    }
}

impl Lock {
    /// The lock's backend, and the innermost hold around the call.
    #[inline]
    pub(crate) fn locate(&self) -> Result<(Backend, Option<Arc<Hold>>), LockError> {
        let (scoped, parent) = Ambient::current();
        let name = self.backend.as_deref().or(self.source.backend());
        let config = |reason| LockError::config(self.first_key(), name.unwrap_or_default(), reason);
        if process::is_fork() {
            return Err(config(process::FORKED.to_owned()));
        }
        let registry = self.registry.clone().or(scoped).map_or_else(Registry::installed, Ok);
        Ok((registry.and_then(|registry| registry.resolve(name)).map_err(config)?, parent))
    }

    pub(crate) async fn take(&self, purpose: Purpose) -> Result<Guard, LockError> {
        // Boxed, so that a running body does not carry the room that waiting took.
        let waiting = {
            match self.approach(purpose).map_err(|error| self.refused(error))? {
                (hold, _) if is_reentry(&hold) => return Ok(Guard::new(hold, self.limits(), None)),
                (hold, blocked) => Box::pin(self.wait_for(hold, blocked, purpose)),
            }
        };
        waiting.await.map_err(|error| self.refused(error))
    }

    /// Checks the lock, and goes as far as it can without waiting.
    #[inline(always)]
    fn approach(&self, purpose: Purpose) -> Result<(UniqueArc<Hold>, Option<Blocked>), LockError> {
        let (backend, parent) = self.locate()?;
        let mode = self.check(&backend, purpose)?;
        let mut hold = UniqueArc::new(Hold {
            mode,
            backend,
            site: self.source.site(),
            on_lost: self.on_lost,
            transaction: purpose.has_transaction(),
            parts: match &self.keys[..] {
                [key] => [Part::new(key.clone())].into(),
                keys => keys.iter().cloned().map(Part::new).collect(),
            },
            tenure: None,
            parent,
            sources: SmallVec::new(),
            limit: None,
            signal: Signal::default(),
            heeds_shutdown: AtomicBool::new(false),
            state: AtomicUsize::new(0),
        });
        let blocked = if hold.parent.is_some() { try_reenter(&mut hold, 0)? } else { None };
        Ok((hold, blocked))
    }

    /// Starts over if a grant is lost before it can be used, for as long as the call may wait.
    /// If it went back because the call was not polled, that wait starts over too.
    async fn wait_for(
        &self,
        mut hold: UniqueArc<Hold>,
        mut blocked: Option<Blocked>,
        purpose: Purpose,
    ) -> Result<Guard, LockError> {
        let mut patience = Patience::new(self.patience(purpose));
        loop {
            reenter(&mut hold, blocked, &mut patience).await?;
            if is_reentry(&hold) {
                return Ok(Guard::new(hold, self.limits(), None));
            }

            let (began, terms) = (Moment::now(), self.terms(&hold, purpose));
            let (key, backend) = (self.first_key(), hold.backend.name());
            let function = terms.site.facts.function;
            let span = tracing::debug_span!(target: "dlock", "dlock.wait", ?key, backend, function);
            let claims = purpose != Purpose::Optimistic;
            let result =
                claim_rest(&mut hold, terms, claims, &mut patience, began).instrument(span).await;
            let granted = Moment::now();
            terms.site.meters().waited(granted.since(began));
            result?;

            if let Some(tenure) = &hold.tenure {
                self.max_hold.inspect(|limit| tenure.limit(granted + *limit));
                tenure.collect();
            }
            let Some(ending) = hold.ending_by(granted) else {
                return Ok(Guard::new(hold, self.limits(), Some(granted)));
            };
            hold.check_sources()?;
            if ending.loss == Loss::Released {
                patience = Patience::new(patience.wait);
            } else if patience.is_over() {
                let reason = format!("the lock was lost before the body began: {}", ending.loss);
                return Err(LockError::unavailable(self.first_key(), hold.backend.name(), reason));
            }
            drop(hold);
            (hold, blocked) = self.approach(purpose)?;
        }
    }

    #[cold]
    fn refused(&self, error: LockError) -> LockError {
        shielded(|| tracing::debug!(target: "dlock", "{error}"));
        self.source.site().meters().ended(Outcome::of(&error));
        error
    }

    #[inline]
    fn limits(&self) -> Limits {
        let fixed = (!self.renew).then_some(self.ttl);
        Limits { min_hold: self.min_hold, max_hold: self.max_hold, fixed }
    }

    fn terms(&self, hold: &Hold, purpose: Purpose) -> Terms {
        let fair = self.fair.unwrap_or(hold.backend.driver().profile.fairness == Fairness::Default);
        let plain = hold.mode == Mode::Exclusive && self.renew && self.min_hold.is_none();
        Terms {
            site: hold.site,
            mode: hold.mode,
            ttl: self.ttl,
            queue: true,
            renew: self.renew,
            hand_off: plain && !fair,
            standing: purpose == Purpose::Leader,
            nested: purpose != Purpose::Leader
                && (self.has_run || hold.ancestors().next().is_some()),
        }
    }
}
