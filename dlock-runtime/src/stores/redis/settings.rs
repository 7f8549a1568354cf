//! What a Redis URL says.

use std::{fmt, time::Duration};

use smol_str::SmolStr;

use crate::{
    store::{Credentials, Endpoint, StoreError},
    stores::is_secure,
};

/// The recovery period of a namespace whose first client names none.
pub(super) const DEFAULT_RECOVERY: Duration = Duration::from_secs(15);

/// Where one server listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) host: SmolStr,
    pub(super) port: u16,
}

impl Address {
    /// Reads `host:port` as servers write it. They leave out a host that is `origin`'s.
    pub(super) fn announced(text: &str, origin: &Self) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let host = if host.is_empty() { origin.host.clone() } else { host.into() };
        Some(Self { host, port: port.parse().ok()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// How the servers of a URL work together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Single,
    Sentinel { service: String },
    Cluster,
    Redlock,
}

/// A URL, checked.
pub(super) struct Settings {
    pub(super) kind: Kind,
    pub(super) hosts: Vec<Address>,
    pub(super) database: u32,
    pub(super) sentinel_login: Option<Credentials>,
    pub(super) recovery: Option<Duration>,
    pub(super) strict: bool,
    /// How long a server may take to answer, connecting included.
    pub(super) timeout: Duration,
    pub(super) secure: bool,
    pub(super) endpoint: Endpoint,
}

impl Settings {
    /// Errors quote no value from the URL, since any of it may be a misplaced password.
    pub(super) fn parse(endpoint: Endpoint) -> Result<Self, StoreError> {
        let scheme = endpoint.scheme();
        let sentinel = scheme.ends_with("+sentinel");
        let (options, path) = (endpoint.options()?, endpoint.path()?);
        let hosts = endpoint.hosts(if sentinel { 26379 } else { 6379 })?;
        let (kind, database) = if sentinel {
            let (service, database) = path.split_once('/').unwrap_or((&path, ""));
            (Kind::Sentinel { service: service.to_owned() }, database)
        } else if scheme.ends_with("+cluster") {
            (Kind::Cluster, &*path)
        } else if scheme.starts_with("redlock") {
            (Kind::Redlock, &*path)
        } else {
            (Kind::Single, &*path)
        };
        let database = if database.is_empty() { Ok(0) } else { database.parse() };
        let hosts = hosts.iter().map(|(host, port)| Address { host: host.into(), port: *port });
        let mut settings = Self {
            kind,
            hosts: hosts.collect(),
            database: database.map_err(|_| {
                StoreError::config("the URL's path must end in a database number, such as /0")
            })?,
            sentinel_login: None,
            recovery: None,
            strict: false,
            timeout: endpoint.deadline(Duration::from_secs(2)),
            secure: is_secure(&endpoint),
            endpoint,
        };
        settings.read_options(&options)?;
        settings.fault().map_or(Ok(settings), |fault| Err(StoreError::config(fault)))
    }

    fn read_options(&mut self, options: &[(String, String)]) -> Result<(), StoreError> {
        let sentinel = matches!(self.kind, Kind::Sentinel { .. });
        let (mut user, mut password) = (None, None);
        for (index, (name, value)) in options.iter().enumerate() {
            let word = value.trim().to_ascii_lowercase();
            let fault = match name.as_str() {
                _ if options[..index].iter().any(|(earlier, _)| earlier == name) => {
                    "is given twice; keep one"
                }
                "recovery" => {
                    let range = Duration::from_secs(1)..=Duration::from_secs(3600);
                    self.recovery = humantime::parse_duration(&word)
                        .ok()
                        .filter(|period| range.contains(period));
                    if self.recovery.is_some() {
                        continue;
                    }
                    "must be a duration from 1s to 1h, such as recovery=15s"
                }
                "strict" if matches!(&*word, "" | "true" | "false") => {
                    self.strict = word != "false";
                    continue;
                }
                "strict" => "must be true or false",
                "sentinel_username" if sentinel => {
                    user = Some(value.clone());
                    continue;
                }
                "sentinel_password" if sentinel => {
                    password = Some(value.clone());
                    continue;
                }
                _ if sentinel => {
                    "is unknown; use timeout, recovery, strict, sentinel_username or sentinel_password"
                }
                _ => "is unknown; use timeout, recovery or strict",
            };
            return Err(StoreError::config(format!("the URL option {name:?} {fault}")));
        }
        if user.is_some() && password.is_none() {
            return Err(StoreError::config("sentinel_username needs a sentinel_password"));
        }
        self.sentinel_login = password.map(|password| Credentials { user, password });
        Ok(())
    }

    fn fault(&self) -> Option<&'static str> {
        let hosts = &self.hosts;
        Some(match &self.kind {
            _ if (1..hosts.len()).any(|index| hosts[..index].contains(&hosts[index])) => {
                "the URL names one server twice; name each once"
            }
            Kind::Single if hosts.len() > 1 => {
                "redis:// takes one server; for several use redis+sentinel://, redis+cluster:// \
                 or redlock://"
            }
            Kind::Sentinel { service } if service.is_empty() => {
                "the URL names no service; write redis+sentinel://host:port,host:port/service"
            }
            Kind::Cluster if self.database != 0 => {
                "a cluster has only database 0; remove the URL's path"
            }
            Kind::Redlock if hosts.len() < 3 => {
                "Redlock needs at least three independent servers; name more, or use redis://"
            }
            _ => return None,
        })
    }
}
