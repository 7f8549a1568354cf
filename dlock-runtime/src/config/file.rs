//! Settings as they sit in an application's own file.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{BackendConfig, Config};
use crate::store::Tls;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default)]
struct ConfigTable {
    namespace: Option<String>,
    backends: Option<Backends>,
    default: Option<String>,
    aliases: BTreeMap<String, String>,
    unused: Vec<String>,
    fallback: Option<BackendConfig>,
}

/// Keeps a name that is given twice, for the start-up check to refuse.
struct Backends(Vec<(String, BackendConfig)>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BackendTable {
    url: String,
    timeout: Option<String>,
    tls: Option<Tls>,
    table: Option<String>,
    create_tables: Option<bool>,
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let table = ConfigTable::deserialize(from)?;
        let mut config = Self { fallback: table.fallback, ..Self::default() };
        config = table.namespace.into_iter().fold(config, Self::namespace);
        config = table.default.into_iter().fold(config, Self::default_backend);
        config = table.unused.into_iter().fold(config, Self::unused);
        config = table.aliases.into_iter().fold(config, |it, (name, to)| it.alias(name, to));
        let backends = table.backends.into_iter().flat_map(|backends| backends.0);
        Ok(backends.fold(config, |it, (name, backend)| it.backend(name, backend)))
    }
}

impl<'de> Deserialize<'de> for Backends {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Names;

        impl<'de> Visitor<'de> for Names {
            type Value = Backends;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table of backends by name")
            }

            // serde's own message would quote the text, which is likely a URL with a password.
            fn visit_str<E: de::Error>(self, _: &str) -> Result<Backends, E> {
                Err(E::invalid_type(de::Unexpected::Other("a string"), &self))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Backends, A::Error> {
                let entries = std::iter::from_fn(|| map.next_entry().transpose());
                entries.collect::<Result<_, _>>().map(Backends)
            }
        }

        from.deserialize_any(Names)
    }
}

impl<'de> Deserialize<'de> for BackendConfig {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct UrlOrTable;

        impl<'de> Visitor<'de> for UrlOrTable {
            type Value = BackendConfig;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL, or a table with `url`")
            }

            fn visit_str<E: de::Error>(self, url: &str) -> Result<BackendConfig, E> {
                Ok(BackendConfig::new(url))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<BackendConfig, A::Error> {
                let BackendTable { url, timeout, tls, table, create_tables } =
                    BackendTable::deserialize(MapAccessDeserializer::new(map))?;
                let timeout = timeout.map(|text| humantime::parse_duration(&text.to_lowercase()));
                let timeout = timeout.transpose().map_err(|_| {
                    de::Error::custom(r#"`timeout` must be a duration, such as "500ms""#)
                })?;
                let mut config = BackendConfig { table, create_tables, ..BackendConfig::new(url) };
                (config.endpoint.timeout, config.endpoint.tls) = (timeout, tls);
                Ok(config)
            }
        }

        from.deserialize_any(UrlOrTable)
    }
}
