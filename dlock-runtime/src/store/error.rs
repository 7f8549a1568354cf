//! Why a store could not do what it was asked.

use std::{error::Error, fmt, sync::Arc, time::Duration};

/// A store's failure. Its text reaches users and logs, so it names the cause and the fix, and
/// never holds a password.
#[derive(Clone, Debug)]
pub struct StoreError(Box<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    kind: StoreErrorKind,
    message: Arc<str>,
    permanent: bool,
    cause: Option<Arc<dyn Error + Send + Sync>>,
}

/// What a [`StoreError`] means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// It may pass. Calls retry for as long as they may wait.
    Unavailable,
    /// The store grants nothing for this long. Calls that can't wait for that fail at once.
    Recovering(Duration),
    /// Somebody has to change a setting. This fails start-up. Later it counts as an outage, since
    /// a password, a right or a table that has worked may be back in a moment, unless it is
    /// [permanent](StoreError::permanent).
    Config,
}

impl StoreError {
    /// A failure that may pass.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::Unavailable, &message)
    }

    /// The store grants nothing for `left`. The message says why and for how long.
    pub fn recovering(left: Duration, message: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::Recovering(left), &message)
    }

    /// A failure that only a change of settings will end.
    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::Config, &message)
    }

    /// A [`config`](Self::config) failure that no wait will end, such as a `ttl` that the store
    /// can't give or data in a newer format. Calls fail at once; renewals still retry.
    pub fn permanent(message: impl fmt::Display) -> Self {
        let mut error = Self::config(message);
        error.0.permanent = true;
        error
    }

    /// The store has not answered within `limit`.
    #[must_use]
    pub fn timed_out(limit: Duration) -> Self {
        let limit = humantime::format_duration(limit);
        Self::unavailable(format_args!("the store did not answer within {limit}"))
    }

    /// Keeps `cause` as the [`source`](Error::source). It must not hold a password either.
    #[must_use]
    pub fn caused_by(mut self, cause: impl Error + Send + Sync + 'static) -> Self {
        self.0.cause = Some(Arc::new(cause));
        self
    }

    /// Whether its kind is [`Config`](StoreErrorKind::Config).
    #[must_use]
    pub fn is_config(&self) -> bool {
        self.0.kind == StoreErrorKind::Config
    }

    /// For how long the store grants nothing, if it is [recovering](Self::recovering).
    #[must_use]
    pub fn recovery_left(&self) -> Option<Duration> {
        if let StoreErrorKind::Recovering(left) = self.0.kind { Some(left) } else { None }
    }

    /// Whether it was made with [`permanent`](Self::permanent).
    #[must_use]
    pub fn is_permanent(&self) -> bool {
        self.0.permanent
    }

    /// What this means on a backend that has worked: see [`StoreErrorKind::Config`].
    #[must_use]
    pub fn after_start_up(mut self) -> Self {
        if self.is_config() && !self.0.permanent {
            self.0.kind = StoreErrorKind::Unavailable;
        }
        self
    }

    fn new(kind: StoreErrorKind, message: &dyn fmt::Display) -> Self {
        let message = message.to_string().into();
        Self(Box::new(Inner { kind, message, permanent: false, cause: None }))
    }

    /// What this means for the caller.
    #[must_use]
    pub fn kind(&self) -> StoreErrorKind {
        self.0.kind
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.cause.as_deref()?)
    }
}
