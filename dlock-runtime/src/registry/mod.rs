//! The connected backends of a program, by name.

mod backend;
mod global;
mod queue;
mod shutdown;
mod start;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod transactions;

use std::{borrow::Cow, fmt, future::poll_fn, pin::pin, sync::Arc};

use futures_util::future::try_join_all;

pub use self::{
    backend::Backend,
    global::{registry, shutdown},
    queue::{ClaimInfo, Page, Queue},
};
use crate::{
    BackendConfig, Config, LockError, driver::Running, lease::ambient::Ambient, signal::Signal,
};

/// A set of connected backends. Cheap to clone.
///
/// Most programs [install](Config::install) one and never name it. Tests
/// [connect](Config::connect) their own and run in its [`scope`](Self::scope), so that they share
/// nothing. Its connections close when the last clone and the last lock taken through it are gone.
#[derive(Clone)]
pub struct Registry(
    /// The installed one is borrowed, so that calls on all cores don't contend for its count.
    Cow<'static, Arc<Inner>>,
);

struct Inner {
    config: Config,
    drivers: Vec<Running>,
    /// Per name, what its transactions share.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    databases: std::sync::OnceLock<Vec<Option<Arc<crate::transaction::Database>>>>,
    /// Configured names, then aliases, then the fallback. Several may share a driver.
    names: Vec<Name>,
    default: Option<usize>,
    fallback: Option<usize>,
    stopping: Signal,
    /// Raised when a shutdown's grace period is over.
    cancelled: Signal,
}

#[derive(Clone)]
struct Name {
    text: String,
    driver: usize,
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), expect(dead_code))]
    config: BackendConfig,
}

impl Registry {
    /// Runs `future` with this registry in place of the installed one. Tasks that it spawns need a
    /// scope of their own.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (mut ambient, future) = (Ambient::new(Some(self.clone()), None), future.into_future());
        async move {
            let mut future = pin!(future);
            poll_fn(|cx| {
                ambient.hold = Ambient::current().1;
                ambient.around(|| future.as_mut().poll(cx))
            })
            .await
        }
    }

    /// The backend of this name, for inspection.
    ///
    /// # Errors
    ///
    /// `Config` if there is none.
    pub fn backend(&self, name: &str) -> Result<Backend, LockError> {
        self.clone().resolve(Some(name)).map_err(|reason| LockError::config("", name, reason))
    }

    /// Succeeds if every backend could grant a free key now: a readiness probe.
    ///
    /// # Errors
    ///
    /// The first failure of [`Backend::health`].
    pub async fn health(&self) -> Result<(), LockError> {
        let first_names = (0..self.0.drivers.len())
            .filter_map(|driver| self.0.names.iter().position(|name| name.driver == driver));
        let backends: Vec<_> = first_names.map(|name| self.clone().at(name)).collect();
        try_join_all(backends.iter().map(Backend::health)).await.map(drop)
    }

    /// The backend that a call names, or the reason why there is none.
    #[inline]
    pub(crate) fn resolve(self, name: Option<&str>) -> Result<Backend, String> {
        let Inner { names, default, fallback, .. } = &**self.0;
        let found = match name.map(str::trim) {
            Some(name) => names.iter().position(|known| known.text.eq_ignore_ascii_case(name)),
            None => *default,
        };
        match found.or(*fallback) {
            Some(found) => Ok(self.at(found)),
            None => Err(self.0.config.why_missing(name)),
        }
    }

    #[cfg(any(feature = "redis", feature = "postgres", feature = "mysql", feature = "sqlite"))]
    pub(crate) fn namespace(&self) -> &str {
        &self.0.config.namespace
    }

    pub(crate) fn stopping(&self) -> &Signal {
        &self.0.stopping
    }

    #[inline]
    pub(crate) fn cancelled(&self) -> &Signal {
        &self.0.cancelled
    }

    fn at(self, name: usize) -> Backend {
        Backend { registry: self, name }
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registry").field(&self.0.config).finish()
    }
}
