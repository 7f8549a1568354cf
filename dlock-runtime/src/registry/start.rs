//! Connects a configuration, and checks the program's attributes against it.

use std::{borrow::Cow, sync::Arc};

use futures_util::future::try_join_all;

use super::{Inner, Name, Registry};
use crate::{
    BackendConfig, Config, LockError,
    driver::Driver,
    lock::Needs,
    signal::Signal,
    site::{Attribute, Facts},
    store::StoreErrorKind,
};

/// What errors call the backend that serves every name left over.
const FALLBACK: &str = "(fallback)";

impl Config {
    /// Connects to every backend, and gives a registry without installing it.
    ///
    /// Names with the same settings, pools aside, share their connections, and their locks re-enter
    /// each other.
    ///
    /// # Errors
    ///
    /// `Config` for a wrong setting, URL or password; `Unavailable` for a server out of reach.
    pub async fn connect(self) -> Result<Registry, LockError> {
        self.check()?;
        let named = self.backends.iter().map(|(name, backend)| (name.as_str(), backend));
        let mut distinct: Vec<(&str, &BackendConfig)> = Vec::new();
        let mut names = Vec::new();
        for (name, backend) in named.chain(self.fallback.iter().map(|it| (FALLBACK, it))) {
            let known = distinct.iter().position(|(_, other)| other.same_store(backend));
            let driver = known.unwrap_or(distinct.len());
            names.push(Name { text: name.to_owned(), driver, config: backend.clone() });
            distinct.extend(known.is_none().then_some((name, backend)));
        }
        let fallback = self.fallback.as_ref().map(|_| self.backends.len());
        let position = |names: &[Name], name: &str| {
            let found = names.iter().position(|known| known.text == name).or(fallback);
            found.ok_or_else(|| LockError::config("", name, self.why_missing(Some(name))))
        };
        for (alias, existing) in &self.aliases {
            names.push(Name { text: alias.clone(), ..names[position(&names, existing)?].clone() });
        }
        let default = match &self.default {
            Some(name) => Some(position(&names, name)?),
            None => (self.backends.len() == 1).then_some(0),
        };

        let starts = distinct.iter().map(|&(name, backend)| async {
            let driver = Driver::start(name, &self.namespace, backend.clone()).await;
            driver.map_err(|error| LockError::from_store("", name, &error))
        });
        let inner = Inner {
            drivers: try_join_all(starts).await?,
            #[cfg(any(feature = "postgres", feature = "mysql"))]
            databases: std::sync::OnceLock::new(),
            config: self.clone(),
            names,
            default,
            fallback,
            stopping: Signal::default(),
            cancelled: Signal::default(),
        };
        let registry = Registry(Cow::Owned(Arc::new(inner)));
        #[cfg(any(feature = "postgres", feature = "mysql"))]
        registry.open_databases().await?;
        Ok(registry)
    }
}

impl Registry {
    /// Checks that each attribute in the program has a backend here that can do what it asks.
    /// [`Config::install`] does this.
    ///
    /// # Errors
    ///
    /// `Config`, naming the function, file and line of each attribute that fails.
    pub async fn check_attributes(&self) -> Result<(), LockError> {
        let mut all: Vec<_> = inventory::iter::<Attribute>().map(|it| &*it.0.facts).collect();
        all.sort_by_key(|facts| (facts.file, facts.line));
        let mut faults = Vec::new();
        for facts in all {
            if let Some(fault) = self.fault(facts).await? {
                let Facts { function, file, line, backend, .. } = facts;
                faults.push((backend, format!("`{function}` at {file}:{line}: {fault}")));
            }
        }
        let Some(&(backend, _)) = faults.first() else { return Ok(()) };
        let faults: Vec<_> = faults.into_iter().map(|(_, fault)| fault).collect();
        Err(LockError::config("", backend.unwrap_or_default(), faults.join("\n")))
    }

    async fn fault(&self, facts: &Facts) -> Result<Option<String>, LockError> {
        if facts.backend.is_some_and(|name| self.0.config.is_unused(name)) {
            return Ok(None);
        }
        let backend = match self.clone().resolve(facts.backend) {
            Ok(backend) => backend,
            Err(reason) => return Ok(Some(reason)),
        };
        let transactions = facts.database.is_some();
        let needs = Needs { fair: facts.fair, permits: facts.permits, transactions };
        if let Some(reason) = needs.unmet_by(&backend.driver().profile) {
            return Ok(Some(reason.to_owned()));
        }
        #[cfg(any(feature = "postgres", feature = "mysql"))]
        if let Some(Err(reason)) = facts.database.map(|kind| backend.database(kind)) {
            return Ok(Some(reason));
        }
        let Some(ttl) = facts.ttl else { return Ok(None) };
        match backend.ask(move |store| async move { store.check_ttl(ttl).await }).await {
            Err(error) if error.kind() == StoreErrorKind::Config => Ok(Some(error.to_string())),
            Err(error) => Err(LockError::from_store("", backend.name(), &error)),
            Ok(()) => Ok(None),
        }
    }
}
