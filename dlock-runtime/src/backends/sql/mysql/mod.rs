//! MySQL and MariaDB: the server has the whole of a message before it takes the first lock.

mod session;
mod sql;
mod statements;

use std::sync::Arc;

use sqlx::{
    ConnectOptions,
    mysql::{MySqlConnectOptions, MySqlDatabaseError},
};

use self::{session::MySqlSession, statements::Statements};
use super::{
    Tables,
    dialect::{Dialect, Scripts, Session},
    fault::{self, Cause, Fault},
    server::{self, Grammar},
};
use crate::{
    BackendConfig,
    store::{Profile, StoreError, async_trait},
};

pub(super) static SCRIPTS: Scripts = Scripts {
    schema: include_str!("schema.sql"),
    sweep: include_str!("sweep.sql"),
    rights: concat!(include_str!("../rights.sql"), include_str!("../rights_rows.sql")),
    diagnose: include_str!("diagnose.sql"),
    now: "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', UTC_TIMESTAMP(6))",
    quote: '`',
    from_hex: ["x'", "'"],
    to_hex: ["HEX(", ")"],
};

const GRAMMAR: Grammar<MySqlConnectOptions> = Grammar {
    ca: "sslca",
    modes: ["disabled", "preferred", "verify_ca", "verify_identity"],
    others: &["socket", "charset", "collation", "timezone", "statement-cache-capacity"],
    trust: MySqlConnectOptions::ssl_ca_from_pem,
    identify: |options, cert, key| {
        options.ssl_client_cert_from_pem(cert).ssl_client_key_from_pem(key)
    },
    user: MySqlConnectOptions::username,
    password: MySqlConnectOptions::password,
};

/// How to connect now: with the callback's credentials, and the TLS files as they are.
pub(crate) async fn options(config: &BackendConfig) -> Result<MySqlConnectOptions, StoreError> {
    let (url, verified) = server::url(config, &GRAMMAR)?;
    let options = MySqlConnectOptions::from_url(&url).map_err(|error| fault::explain(&error))?;
    // Managed servers take their short-lived passwords in the clear, inside TLS.
    let options = options.enable_cleartext_plugin(verified);
    GRAMMAR.add_secrets(config, options).await
}

pub(super) fn cause(error: &MySqlDatabaseError) -> Cause {
    match error.number() {
        1213 => Cause::Deadlock,
        1205 | 3572 => Cause::LockTimeout,
        1146 => Cause::Missing,
        1044 | 1142 | 1143 | 1227 => Cause::Rights,
        1045 | 1130 | 1698 | 3159 => Cause::Login,
        1046 | 1049 => Cause::Database,
        1054 | 1064 | 1153 | 1665 => Cause::Setting,
        _ => Cause::Passing,
    }
}

pub(super) struct MySql {
    config: BackendConfig,
    statements: Arc<Statements>,
    /// Without sqlx's cache, a prepared statement costs a round trip more than it saves.
    prepares: bool,
}

impl MySql {
    pub(super) fn new(config: &BackendConfig, tables: &Tables) -> Self {
        let prepares = !url::Url::parse(&config.url).is_ok_and(|url| {
            url.query_pairs().any(|(name, size)| name == "statement-cache-capacity" && size == "0")
        });
        Self { config: config.clone(), statements: Arc::new(Statements::new(tables)), prepares }
    }
}

#[async_trait]
impl Dialect for MySql {
    fn profile(&self) -> Profile {
        Profile { removals_apart: true, transactions: true, ..Profile::default() }
    }

    async fn open(&self) -> Result<Box<dyn Session>, Fault> {
        let options = options(&self.config).await?.disable_statement_logging();
        // The session's script sets all of this.
        let options = options.pipes_as_concat(false).no_engine_substitution(false);
        let mut connection = options.timezone(None).set_names(false).connect().await?;
        sqlx::raw_sql(include_str!("session.sql")).execute(&mut connection).await?;
        Ok(Box::new(MySqlSession::new(connection, self.statements.clone(), self.prepares)))
    }
}
