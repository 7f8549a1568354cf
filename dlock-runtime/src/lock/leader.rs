//! Leader election: a lock that is taken again whenever it is lost.

use std::{future::pending, pin::pin, sync::atomic::Ordering::SeqCst};

use super::{Lock, Purpose};
use crate::{
    error::{LockError, Loss, error},
    lease::{Guard, Lease},
    registry::ClaimInfo,
};

impl Lock {
    /// Campaigns for the key, and runs `body` while this process leads.
    ///
    /// If the lease is lost the body is stopped and the campaign starts again, so `body` may be
    /// called many times. When it ends by itself the key is released and its output returned.
    /// Unless [`wait`](Self::wait) is set, each campaign waits for ever, through any outage.
    ///
    /// # Errors
    ///
    /// `ShuttingDown` as soon as [`shutdown`](crate::shutdown) begins: the body is dropped and the
    /// key handed over, unless the body has called [`Lease::stopping`], which gets it the grace
    /// period. Otherwise any [`LockError`] from taking the lock.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlock_runtime::{Lock, configure};
    /// # #[tokio::main] async fn main() -> Result<(), dlock_runtime::LockError> {
    /// # configure().backend("main", "memory://").install().await?;
    /// Lock::new("scheduler")
    ///     .lead(|lease| async move { println!("leading in term {}", lease.token()) })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub async fn lead<F: Future>(
        mut self,
        mut body: impl FnMut(Lease) -> F,
    ) -> Result<F::Output, LockError> {
        loop {
            let guard = self.campaign().await?;
            let (lease, body) = (guard.lease().clone(), &mut body);
            if let Some(result) = reign(async move { body(lease).await }, guard).await {
                return result;
            }
        }
    }

    /// Waits for the next term.
    pub(crate) async fn campaign(&mut self) -> Result<Guard, LockError> {
        match self.take(Purpose::Leader).await {
            Err(error) if self.has_run => Err(error.following_a_body()),
            result => result.inspect(|_| self.has_run = true),
        }
    }

    /// Who holds the key now, or the first key of several. That may change before this returns.
    ///
    /// # Errors
    ///
    /// If the key or backend is wrong, or the store does not answer.
    pub async fn leader(self) -> Result<Option<ClaimInfo>, LockError> {
        let (backend, _) = self.locate()?;
        self.check_keys(&backend)?;
        Ok(backend.inspect(self.first_key()).await?.holders.into_iter().next())
    }
}

/// Runs one term of a leader. `None` means that it was lost, and the campaign should go on.
pub async fn reign<F: Future>(body: F, guard: Guard) -> Option<Result<F::Output, LockError>> {
    let lease = guard.lease().clone();
    let result = {
        let body = pin!(body);
        tokio::select! {
            biased;
            error = dismissed(&lease) => Err(error),
            result = guard.watch(body) => result,
        }
    };
    // Under a caller's lease that has ended, every further term would be lost at once.
    let hopeless = lease.0.check_sources().is_err();
    guard.finish(result.as_ref().map(|_| true)).await;
    match result {
        Err(LockError::Lost { reason, .. }) if reason != Loss::Shutdown && !hopeless => None,
        result => Some(result),
    }
}

/// Completes when a shutdown begins, unless the leader listens for that itself.
async fn dismissed(lease: &Lease) -> LockError {
    lease.0.backend.registry.stopping().await;
    if lease.0.heeds_shutdown.load(SeqCst) {
        pending::<()>().await;
    }
    error!(lease.0.subject(0), ShuttingDown).following_a_body()
}
