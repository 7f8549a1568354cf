//! Refuses a lock that makes no sense, or that its backend can't serve.

use std::{num::NonZeroU32, ops::RangeInclusive, time::Duration};

use dlock_macros::limit;
use humantime::format_duration;

use super::{Lock, Purpose};
use crate::{
    error::{LockError, error},
    registry::{Backend, lacks},
    store::Mode,
};

impl Lock {
    /// The key that errors name.
    pub(crate) fn first_key(&self) -> &str {
        self.keys.first().map_or("", |key| key)
    }

    /// How long the call may wait. `Duration::MAX` is for ever.
    pub(crate) fn patience(&self, purpose: Purpose) -> Duration {
        self.wait.unwrap_or_else(|| match (purpose, self.min_hold) {
            (Purpose::Leader, _) => Duration::MAX,
            (_, Some(_)) => Duration::ZERO,
            (_, None) => self.ttl.saturating_mul(2),
        })
    }

    /// The lock's mode, if all is in order.
    #[inline]
    pub(super) fn check(&self, backend: &Backend, purpose: Purpose) -> Result<Mode, LockError> {
        self.check_keys(backend)?;
        let config = |reason| backend.subject(self.first_key()).config(reason);
        let (profile, is_fair) = (&backend.driver().profile, self.fair == Some(true));
        if let Some(reason) =
            lacks(profile, is_fair, self.permits.is_some(), purpose.has_transaction())
        {
            return Err(config(reason.to_owned()));
        }
        self.check_durations().map_err(config)?;
        self.mode(purpose).map_err(|reason| config(reason.to_owned()))
    }

    #[inline]
    pub(super) fn check_keys(&self, backend: &Backend) -> Result<(), LockError> {
        let fault = match self.keys.len() {
            0 => Some(("", "the list of keys is empty; give at least one".to_owned())),
            1..=Self::MAX_KEYS => self.keys.iter().find_map(|key| Some((&**key, key.fault()?))),
            _ => Some((
                self.first_key(),
                format!("one lock takes at most {} keys; lock a coarser key", Self::MAX_KEYS),
            )),
        };
        let Some((key, reason)) = fault else { return Ok(()) };
        Err(error!(backend.subject(key), InvalidKey, reason: reason))
    }

    #[inline]
    fn check_durations(&self) -> Result<(), String> {
        let within = |name: &str, value: Option<Duration>, range: &RangeInclusive<Duration>| {
            let outside = value.filter(|value| !range.contains(value));
            outside.map_or(Ok(()), |value| Err(out_of_range(name, value, range)))
        };
        within("ttl", Some(self.ttl), &limit!(TTL))?;
        within("wait", self.wait.filter(|wait| *wait != Duration::MAX), &limit!(WAIT))?;
        within("max_hold", self.max_hold, &limit!(HOLD))?;
        within("min_hold", self.min_hold, &limit!(HOLD))
    }

    #[inline]
    fn mode(&self, purpose: Purpose) -> Result<Mode, &'static str> {
        let mode = match (self.shared, self.permits.map(NonZeroU32::new)) {
            (false, None) => Mode::Exclusive,
            (true, None) => Mode::Shared,
            (false, Some(Some(permits))) => Mode::Permit(permits),
            (false, Some(None)) => return Err("`permits` is 0; it must be at least 1"),
            (true, Some(_)) => return Err("a lock is shared or has `permits`, not both"),
        };
        if mode == Mode::Shared && self.min_hold.is_some() {
            Err("`min_hold` keeps no reader out of a shared lock; remove one of them")
        } else if mode != Mode::Exclusive && purpose != Purpose::Lease {
            Err("a leader or a transaction holds its key alone; remove `shared` and `permits`")
        } else if self.min_hold.is_some()
            && matches!(purpose, Purpose::Leader | Purpose::Optimistic)
        {
            Err("`min_hold` does not go with a leader or the optimistic strategy; remove it")
        } else {
            Ok(mode)
        }
    }
}

#[cold]
fn out_of_range(name: &str, value: Duration, range: &RangeInclusive<Duration>) -> String {
    let [value, least, most] = [value, *range.start(), *range.end()].map(describe);
    format!("`{name}` is {value}; it must be from {least} to {most}")
}

/// Whole days are spelt as days, where `humantime` would use months of 30.44.
fn describe(span: Duration) -> String {
    match span.as_secs() / (24 * 60 * 60) {
        days @ 2.. => format!("{days} days"),
        _ => format_duration(span).to_string(),
    }
}
