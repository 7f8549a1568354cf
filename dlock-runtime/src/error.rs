//! Why a locked call did not give its body's result.

use std::{error::Error, fmt, io, time::Duration};

use crate::{
    lease::ambient::in_body,
    store::{Owner, StoreError, StoreErrorKind},
};

/// Why a locked call did not give its body's result.
///
/// Every variant names the key and the backend. Either is empty where there is none, as in a
/// start-up error. [`safe_to_retry`](Self::safe_to_retry) says whether any work may have been done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockError {
    /// Another held the key for all of `wait`. The body never ran.
    #[non_exhaustive]
    Busy {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// Who was first in the queue, if the store said.
        holder: Option<Owner>,
        /// How long the call was allowed to wait.
        waited: Duration,
        #[doc(hidden)]
        after_body: bool,
    },
    /// The store did not answer, or could grant nothing, for all of `wait`. The body never ran.
    #[non_exhaustive]
    Unavailable {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// The last failure.
        reason: String,
        #[doc(hidden)]
        after_body: bool,
    },
    /// The call could only have waited for itself. The body never ran.
    #[non_exhaustive]
    Deadlock {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// What waits for what.
        reason: String,
        #[doc(hidden)]
        after_body: bool,
    },
    /// A key is empty or too long, or there are too many or none. The body never ran.
    #[non_exhaustive]
    InvalidKey {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// What is wrong with it.
        reason: String,
        #[doc(hidden)]
        after_body: bool,
    },
    /// A setting is wrong. The body never ran.
    #[non_exhaustive]
    Config {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// What is wrong, and the fix.
        reason: String,
        #[doc(hidden)]
        after_body: bool,
    },
    /// [`shutdown`](crate::shutdown) has begun. The body never ran, unless it is a leader's, which
    /// was dropped.
    #[non_exhaustive]
    ShuttingDown {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        #[doc(hidden)]
        after_body: bool,
    },
    /// The lease ended before the body did. The body ran in part or in whole.
    #[non_exhaustive]
    Lost {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// What ended the lease.
        reason: Loss,
    },
    /// Every optimistic attempt lost to another writer, and was rolled back.
    #[non_exhaustive]
    Conflict {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// What got in the way.
        reason: String,
    },
    /// The body's transaction may or may not have committed. It is not run again.
    #[non_exhaustive]
    CommitUnknown {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// Why no answer came.
        reason: String,
    },
    /// The database refused to commit the body's transaction, so none of it took effect.
    #[non_exhaustive]
    CommitRefused {
        /// The key.
        key: String,
        /// The backend's name.
        backend: String,
        /// The database's reason.
        reason: String,
    },
}

/// What ended a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// It ran out before a renewal was confirmed.
    Expired,
    /// The store no longer has the claim.
    Gone,
    /// An operator revoked it.
    Revoked,
    /// The body outlasted `max_hold`.
    MaxHold,
    /// The body outlasted the one `ttl` of `renew = false`.
    NotRenewed,
    /// The grace period of a shutdown ended.
    Shutdown,
    /// The call that held it has returned.
    Released,
    /// A fenced write found that a newer token has written.
    Fenced,
    /// This process is a forked copy of the one that holds it.
    Forked,
}

impl LockError {
    /// The key, or `""`.
    #[must_use]
    pub fn key(&self) -> &str {
        self.subject().0
    }

    /// The backend's name, or `""`.
    #[must_use]
    pub fn backend(&self) -> &str {
        self.subject().1
    }

    /// Whether any of this call's own body may have run. A leader's may have, whatever the error.
    ///
    /// An error that a body passes on with `?` is a nested call's. To decide whether to try again,
    /// use [`safe_to_retry`](Self::safe_to_retry).
    #[must_use]
    pub fn body_ran(&self) -> bool {
        matches!(
            self,
            Self::Lost { .. }
                | Self::Conflict { .. }
                | Self::CommitUnknown { .. }
                | Self::CommitRefused { .. }
        )
    }

    /// Whether no locked body has run: neither this call's, nor one that it was nested in.
    ///
    /// Trying again then repeats no work, though it may fail the same way. Code that runs beside a
    /// [`Guard`](crate::Guard), or in a task spawned outside [`Lease::scope`](crate::Lease::scope),
    /// is not nested.
    #[must_use]
    pub fn safe_to_retry(&self) -> bool {
        self.clone().after_body().is_some_and(|after_body| !*after_body)
    }

    /// The same error, from a call that comes after a locked body has run.
    pub(crate) fn following_a_body(mut self) -> Self {
        if let Some(after_body) = self.after_body() {
            *after_body = true;
        }
        self
    }

    fn after_body(&mut self) -> Option<&mut bool> {
        match self {
            Self::Busy { after_body, .. }
            | Self::Unavailable { after_body, .. }
            | Self::Deadlock { after_body, .. }
            | Self::InvalidKey { after_body, .. }
            | Self::Config { after_body, .. }
            | Self::ShuttingDown { after_body, .. } => Some(after_body),
            _ => None,
        }
    }

    fn subject(&self) -> (&str, &str) {
        match self {
            Self::Busy { key, backend, .. }
            | Self::Unavailable { key, backend, .. }
            | Self::Deadlock { key, backend, .. }
            | Self::InvalidKey { key, backend, .. }
            | Self::Config { key, backend, .. }
            | Self::ShuttingDown { key, backend, .. }
            | Self::Lost { key, backend, .. }
            | Self::Conflict { key, backend, .. }
            | Self::CommitUnknown { key, backend, .. }
            | Self::CommitRefused { key, backend, .. } => (key, backend),
        }
    }

    pub(crate) fn busy(key: &str, backend: &str, holder: Option<Owner>, waited: Duration) -> Self {
        let (key, backend) = (key.into(), backend.into());
        Self::Busy { key, backend, holder, waited, after_body: in_body() }
    }

    pub(crate) fn unavailable(key: &str, backend: &str, reason: impl Into<String>) -> Self {
        let (key, backend, reason) = (key.into(), backend.into(), reason.into());
        Self::Unavailable { key, backend, reason, after_body: in_body() }
    }

    pub(crate) fn deadlock(key: &str, backend: &str, reason: String) -> Self {
        Self::Deadlock { key: key.into(), backend: backend.into(), reason, after_body: in_body() }
    }

    pub(crate) fn invalid_key(key: &str, backend: &str, reason: String) -> Self {
        Self::InvalidKey { key: key.into(), backend: backend.into(), reason, after_body: in_body() }
    }

    pub(crate) fn config(key: &str, backend: &str, reason: impl Into<String>) -> Self {
        let (key, backend, reason) = (key.into(), backend.into(), reason.into());
        Self::Config { key, backend, reason, after_body: in_body() }
    }

    pub(crate) fn shutting_down(key: &str, backend: &str) -> Self {
        Self::ShuttingDown { key: key.into(), backend: backend.into(), after_body: in_body() }
    }

    pub(crate) fn from_store(key: &str, backend: &str, error: &StoreError) -> Self {
        match error.kind() {
            StoreErrorKind::Config => Self::config(key, backend, error.to_string()),
            _ => Self::unavailable(key, backend, error.to_string()),
        }
    }
}

impl fmt::Display for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 120;
        let (key, backend) = self.subject();
        f.write_str("lock")?;
        if !key.is_empty() {
            let shown = &key[..key.floor_char_boundary(SHOWN)];
            write!(f, " {shown:?}{}", if key.len() > SHOWN { "..." } else { "" })?;
        }
        if !backend.is_empty() {
            write!(f, "{} backend {backend:?}", if key.is_empty() { "" } else { " on" })?;
        }
        match self {
            Self::Busy { holder, waited, .. } => {
                write!(f, " is busy after {}", humantime::format_duration(*waited))?;
                holder.iter().try_for_each(|holder| write!(f, ": held by {holder}"))
            }
            Self::Unavailable { reason, .. } => write!(f, " is unavailable: {reason}"),
            Self::Deadlock { reason, .. } => write!(f, " would deadlock: {reason}"),
            Self::InvalidKey { reason, .. } => write!(f, " has an invalid key: {reason}"),
            Self::Config { reason, .. } => write!(f, " is misconfigured: {reason}"),
            Self::ShuttingDown { .. } => f.write_str(" was refused: dlock is shutting down"),
            Self::Lost { reason, .. } => write!(f, " was lost: {reason}"),
            Self::Conflict { reason, .. } => write!(f, " had a conflict: {reason}"),
            Self::CommitUnknown { reason, .. } => {
                write!(f, " may or may not have committed: {reason}")
            }
            Self::CommitRefused { reason, .. } => write!(f, " could not commit: {reason}"),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "its lease ran out before the store confirmed a renewal",
            Self::Gone => "the store no longer has its claim",
            Self::Revoked => "it was revoked",
            Self::MaxHold => "the body outlasted `max_hold`",
            Self::NotRenewed => "the body outlasted its `ttl`, and `renew` is off",
            Self::Shutdown => "dlock shut down before the body ended",
            Self::Released => "the call that held it has returned",
            Self::Fenced => "a newer token has written",
            Self::Forked => "it is held by the process that this one was forked from",
        })
    }
}

impl Error for LockError {}

impl From<LockError> for io::Error {
    fn from(error: LockError) -> Self {
        let kind = match error {
            LockError::Busy { .. } => io::ErrorKind::ResourceBusy,
            LockError::Deadlock { .. } => io::ErrorKind::Deadlock,
            LockError::InvalidKey { .. } | LockError::Config { .. } => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
