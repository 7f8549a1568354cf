//! Checks the tables at start-up, and creates them if they are missing.

use super::{
    batch::Batch,
    database::Database,
    dialect::Call,
    fault::Cause,
    reply::Fields,
    template::{FORMAT, no_holes},
};
use crate::store::{Endpoint, StoreError};

/// Succeeds if the tables are in this format and the user may lock with them. Nothing that exists
/// is changed.
pub(super) async fn prepare(database: &Database, create: bool) -> Result<(), StoreError> {
    let mut found = format(database).await;
    let missing =
        found.as_ref().map_or_else(|error| Cause::Missing.is_behind(error), Option::is_none);
    if missing && create {
        // The script's last act is to write the version. If that is there afterwards, it does not
        // matter whose script did it, or what this one tripped over in the race.
        let script = database.tables.schema(database.tables.dialect.schema);
        let created = database.chore(Call::Text(&script)).await;
        found = format(database).await;
        if !matches!(found, Ok(Some(_))) {
            created?;
        }
    }
    match found? {
        Some(FORMAT) => {}
        Some(other) => {
            return Err(StoreError::config(format_args!(
                "the tables are in format {other} and this version of dlock knows format {FORMAT}; \
                 upgrade dlock to a newer version, or choose another `table`"
            )));
        }
        None => {
            return Err(StoreError::config(
                "dlock's tables are incomplete; run all of the SQL that `dlock schema` prints",
            ));
        }
    }
    database.run(database.tables.dialect.rights, no_holes).await?;
    database.chore(Call::Queues(&Batch::new(Vec::new()))).await?;
    Ok(())
}

/// Adds the server's address to the failure to reach it.
pub(super) fn locate(endpoint: &Endpoint, error: StoreError) -> StoreError {
    use url::{Position, Url};

    match Url::parse(endpoint.place()) {
        Ok(url) if !error.is_config() => {
            let place = &url[Position::BeforeHost..Position::AfterPath];
            StoreError::unavailable(format_args!("can't use the database at {place}: {error}"))
                .caused_by(error)
        }
        _ => error,
    }
}

async fn format(database: &Database) -> Result<Option<i64>, StoreError> {
    let reply = database.run(include_str!("format.sql"), no_holes).await?;
    reply.lines().next().map(|line| Fields::of(line).number()).transpose()
}
