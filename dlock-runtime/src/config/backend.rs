//! One backend's settings.

use std::{any::Any, error::Error, fmt, ops::RangeInclusive, sync::Arc, time::Duration};

use super::{Credentials, Tls, credentials::Provider};
use crate::store::{Connect, StoreError};

const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(3600);

/// Where a backend is and how to reach it. A URL converts into one.
///
/// With the `serde` feature it deserialises from a URL, or from a table with `url` and any of
/// `timeout`, `tls`, `table` and `create_tables`. Its `Debug` output shows only the URL's scheme.
#[derive(Clone, Default)]
pub struct BackendConfig {
    pub(crate) url: String,
    pub(crate) timeout: Option<Duration>,
    pub(crate) tls: Option<Tls>,
    pub(crate) table: Option<String>,
    pub(crate) create_tables: Option<bool>,
    pub(crate) credentials: Option<Provider>,
    pub(crate) pool: Option<Arc<dyn Any + Send + Sync>>,
    /// The address of what the clones of that pool share.
    pub(super) pool_identity: usize,
    pub(crate) custom: Option<Arc<dyn Connect>>,
}

impl BackendConfig {
    /// The backend at `url`. Spaces around it and the letter case of its scheme don't matter.
    pub fn new(url: impl AsRef<str>) -> Self {
        let url = url.as_ref().trim();
        let url = match url.split_once(':') {
            Some((scheme, rest)) => format!("{}:{rest}", scheme.to_ascii_lowercase()),
            None => url.to_owned(),
        };
        Self { url, ..Self::default() }
    }

    /// A backend of your own: see [`store`](crate::store).
    pub fn custom(connect: impl Connect) -> Self {
        Self { custom: Some(Arc::new(connect)), ..Self::default() }
    }

    /// How long the store may take to answer: 10 ms to an hour. In a URL it is `?timeout=500ms`.
    ///
    /// A call gives up within the longer of this and its `wait`, and a release adds at most this
    /// much. The default is 2 seconds; 2.5 on Redlock, 4 on SQLite and 5 on ZooKeeper.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Connects over TLS, verifying the server. Needs the `tls` feature.
    #[must_use]
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Asks `fetch` for a user and password before each new connection, in place of the URL's.
    ///
    /// It runs on a thread and a tokio runtime that are kept for callbacks. If it has not answered
    /// after half a second, renewals use its last answer until it does.
    #[must_use]
    pub fn credentials<F, Fut, E>(mut self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        self.credentials = Some(Provider::new(fetch));
        self
    }

    /// SQL only: what dlock's table names start with. The default is `dlock`.
    #[must_use]
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.table = Some(name.into());
        self
    }

    /// SQL only: whether to create missing tables. The default is `true`.
    #[must_use]
    pub fn create_tables(mut self, create: bool) -> Self {
        self.create_tables = Some(create);
        self
    }

    /// The pool that `row` and `optimistic` bodies take their transactions from. It must reach
    /// the same database as the URL. Without it, dlock opens a pool for them.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    #[must_use]
    pub fn pool<DB: sqlx::Database>(mut self, pool: sqlx::Pool<DB>) -> Self {
        self.pool_identity = std::ptr::from_ref(pool.options()).addr();
        self.pool = Some(Arc::new(pool));
        self
    }

    /// What the [`credentials`](Self::credentials) callback gives now, if there is one.
    ///
    /// # Errors
    ///
    /// The callback's, as a failure that may pass.
    pub async fn fetch_credentials(&self) -> Result<Option<Credentials>, StoreError> {
        match &self.credentials {
            Some(provider) => provider.fetch().await.map(Some),
            None => Ok(None),
        }
    }

    /// The URL's scheme, or nothing if what stands there could be anything else, a password too.
    pub(crate) fn scheme(&self) -> &str {
        let scheme = self.url.split_once(':').map_or("", |(scheme, rest)| {
            if rest.starts_with("//") || scheme == "sqlite" { scheme } else { "" }
        });
        if scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c)) {
            scheme
        } else {
            ""
        }
    }

    /// Moves the URL's `timeout` option, which every scheme has, to its field, and checks that.
    pub(crate) fn read_timeout(mut self) -> Result<Self, StoreError> {
        let wrong = || {
            StoreError::config("`timeout` must be a duration from 10ms to 1h, such as timeout=2s")
        };
        let url = std::mem::take(&mut self.url);
        let (place, query) = url.split_once('?').unwrap_or((&url, ""));
        let mut others = Vec::new();
        for option in query.split('&') {
            let decoded = form_urlencoded::parse(option.as_bytes()).next();
            let Some((_, value)) =
                decoded.filter(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))
            else {
                others.push(option);
                continue;
            };
            let timeout = humantime::parse_duration(&value.to_lowercase()).map_err(|_| wrong())?;
            if self.timeout.replace(timeout).is_some() {
                return Err(StoreError::config("`timeout` is given twice; keep one"));
            }
        }
        let others = others.join("&");
        self.url = if others.is_empty() { place.to_owned() } else { format!("{place}?{others}") };
        match self.timeout {
            Some(timeout) if !TIMEOUTS.contains(&timeout) => Err(wrong()),
            _ => Ok(self),
        }
    }

    /// The deadline for a step that usually gets `usual`. A short `timeout` hurries only callers:
    /// it must not keep a slow login or a renewal from ever finishing.
    pub(crate) fn deadline(&self, usual: Duration) -> Duration {
        usual.max(self.timeout.unwrap_or_default())
    }

    /// Whether both reach one store in one way, so that they can share their locks.
    pub(crate) fn same_store(&self, other: &Self) -> bool {
        let custom = |config: &Self| config.custom.as_ref().map(|it| Arc::as_ptr(it).addr());
        custom(self) == custom(other)
            && (&self.url, &self.tls, &self.table) == (&other.url, &other.tls, &other.table)
            && (self.timeout, self.create_tables) == (other.timeout, other.create_tables)
            && self.credentials == other.credentials
    }

    pub(crate) fn same_as(&self, other: &Self) -> bool {
        self.same_store(other) && self.pool_identity == other.pool_identity
    }
}

impl fmt::Debug for BackendConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackendConfig").field("scheme", &self.scheme()).finish_non_exhaustive()
    }
}

impl From<&str> for BackendConfig {
    fn from(url: &str) -> Self {
        Self::new(url)
    }
}

impl From<String> for BackendConfig {
    fn from(url: String) -> Self {
        Self::new(url)
    }
}

impl From<&String> for BackendConfig {
    fn from(url: &String) -> Self {
        Self::new(url)
    }
}
