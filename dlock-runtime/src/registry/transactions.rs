//! Finds a backend's side of the `row` and `optimistic` strategies.

use std::sync::Arc;

use super::{Backend, Registry};
use crate::{LockError, lock::NO_TRANSACTIONS, transaction::Database};

impl Registry {
    /// Checks each backend's `pool`. Names with the same settings share a database.
    pub(super) async fn open_databases(&self) -> Result<(), LockError> {
        let (names, mut databases) = (&self.0.names, Vec::<Option<Arc<Database>>>::new());
        for name in names {
            let twin = names.iter().zip(&databases).find(|(it, _)| it.config.same_as(&name.config));
            let database = match twin {
                Some((_, database)) => Ok(database.clone()),
                None => Database::open(&self.0.drivers[name.driver], &name.config).await,
            };
            databases.push(database.map_err(|it| LockError::from_store("", &name.text, &it))?);
        }
        self.0.databases.get_or_init(|| databases);
        Ok(())
    }
}

impl Backend {
    /// Its database, if that is of the kind that a transaction's type names, or the reason why not.
    pub(crate) fn database(&self, kind: &str) -> Result<&Arc<Database>, String> {
        let database = self.registry.0.databases.get().and_then(|all| all[self.name].as_ref());
        let database = database.ok_or(NO_TRANSACTIONS)?;
        database.serve(kind).map(|()| database)
    }
}
