//! The registry that a program installs.

use std::{borrow::Cow, time::Duration};

use once_cell::sync::OnceCell;

use super::Registry;
use crate::{Config, LockError, lease::ambient::Ambient, process};

static INSTALLED: OnceCell<Registry> = OnceCell::new();

impl Config {
    /// Connects, checks every attribute in the program against the backends, and makes them the
    /// ones that locks use. A second call with the same settings, which includes the same pools and
    /// callbacks, succeeds and changes nothing.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect) and [`Registry::check_attributes`], or `Config` if different
    /// settings are already installed.
    pub async fn install(self) -> Result<(), LockError> {
        let installed = match INSTALLED.get().filter(|_| !process::is_fork()) {
            Some(installed) => installed,
            None => {
                let registry = self.clone().connect().await?;
                registry.check_attributes().await?;
                INSTALLED.get_or_init(|| registry)
            }
        };
        if !installed.0.config.same_as(&self) {
            let reason = "different settings are already installed; install once, or use \
                          `connect()` and `scope` for a second set of backends";
            return Err(LockError::config("", "", reason));
        }
        if installed.stopping().is_raised() {
            return Err(LockError::shutting_down("", ""));
        }
        Ok(())
    }
}

impl Registry {
    pub(crate) fn installed() -> Result<Self, String> {
        INSTALLED.get().map(|it| Self(Cow::Borrowed(&it.0))).ok_or_else(|| {
            "no backends are installed; call `dlock_runtime::configure().backend(..).install()` \
             at start-up, or run this in a registry's `scope`"
                .to_owned()
        })
    }
}

/// The registry in scope, or else the installed one.
///
/// # Errors
///
/// `Config` if there is neither.
pub fn registry() -> Result<Registry, LockError> {
    let registry = Ambient::current().0.map_or_else(Registry::installed, Ok);
    registry.map_err(|reason| LockError::config("", "", reason))
}

/// Shuts down the [`registry`], if there is one: see [`Registry::shutdown`].
pub async fn shutdown(grace: Duration) {
    if let Ok(registry) = registry() {
        registry.shutdown(grace).await;
    }
}
