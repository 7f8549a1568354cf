//! The field of a shard that says which history its claims belong to.

use std::time::Duration;

use smol_str::SmolStr;

use super::settings::Address;
use crate::store::StoreError;

/// A marker, as `lua/marker.lua` writes it.
#[derive(Clone, Debug)]
pub(super) struct Marker {
    pub(super) text: String,
    pub(super) epoch: u64,
    /// When the recovery period ends, in microseconds on the server's clock.
    opens: u64,
    pub(super) recovery: Duration,
    cause: SmolStr,
    /// The server's `run_id`.
    pub(super) server: SmolStr,
}

impl Marker {
    pub(super) fn parse(text: String) -> Option<Self> {
        let words: Vec<_> = text.split(' ').collect();
        let ["1", epoch, opens, recovery, cause, server, _] = words[..] else { return None };
        Some(Self {
            epoch: epoch.parse().ok()?,
            opens: opens.parse().ok()?,
            recovery: Duration::from_micros(recovery.parse().ok()?),
            cause: cause.into(),
            server: server.into(),
            text,
        })
    }

    /// Whether the server looked brand-new, so that the period is the short one.
    pub(super) fn is_new(&self) -> bool {
        self.cause == "new"
    }

    /// Why the shard grants nothing at `now`, if it doesn't.
    pub(super) fn recovering(&self, now: u64, address: &Address) -> Option<StoreError> {
        let left = Duration::from_millis(self.opens.checked_sub(now)?.div_ceil(1000));
        let cause = match &*self.cause {
            "new" => "it is new, or has lost its data",
            "strict" => "it is new, or has lost its data, and `strict` is set",
            "wiped" => "it has lost its data to a restart, flush or eviction",
            "rewound" => "its data has gone back to an earlier state",
            _ => "it may have lost data in a restart, failover or resharding",
        };
        let why = format!(
            "{cause}, so it is in recovery and grants nothing for another {} while holders \
             reclaim their locks",
            humantime::format_duration(left)
        );
        (!left.is_zero()).then(|| StoreError::recovering(left, address.about(why)))
    }
}
