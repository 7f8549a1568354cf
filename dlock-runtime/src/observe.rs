//! Metrics. Labels come from the site, never from a key's value, so their number is bounded.

use crate::LockError;
pub(crate) use imp::Meters;

/// How a call ended.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Released,
    Dropped,
    Lost,
    Busy,
    Unavailable,
    Refused,
}

impl Outcome {
    pub(crate) fn of(error: &LockError) -> Self {
        match error {
            LockError::Busy { .. } => Self::Busy,
            LockError::Unavailable { .. } => Self::Unavailable,
            LockError::Lost { .. } => Self::Lost,
            _ => Self::Refused,
        }
    }
}

#[cfg(feature = "metrics")]
mod imp {
    use std::time::Duration;

    use metrics::{Key, Label, Level, Metadata, with_recorder};

    use super::Outcome;
    use crate::{report::shielded, site::Facts};

    const METADATA: Metadata<'static> = Metadata::new("dlock", Level::INFO, None);

    /// A site's metric keys, built once so that recording allocates nothing.
    pub(crate) struct Meters {
        wait: Key,
        hold: Key,
        calls: [Key; 6],
        renewals: [Key; 2],
    }

    impl Meters {
        pub(crate) fn new(facts: &Facts) -> Self {
            let key = |name: &'static str, outcome: Option<&'static str>| {
                let site = [("function", facts.function), ("key", facts.template)];
                let labels = site.into_iter().chain(outcome.map(|outcome| ("outcome", outcome)));
                let labels: Vec<_> = labels.map(|(name, value)| Label::new(name, value)).collect();
                Key::from_parts(name, labels)
            };
            Self {
                wait: key("dlock_wait_seconds", None),
                hold: key("dlock_hold_seconds", None),
                calls: ["released", "dropped", "lost", "busy", "unavailable", "refused"]
                    .map(|outcome| key("dlock_calls_total", Some(outcome))),
                renewals: ["failed", "ok"]
                    .map(|outcome| key("dlock_renewals_total", Some(outcome))),
            }
        }

        pub(crate) fn waited(&self, time: Duration) {
            measure(&self.wait, time);
        }

        pub(crate) fn held(&self, time: Duration) {
            measure(&self.hold, time);
        }

        pub(crate) fn ended(&self, outcome: Outcome) {
            count(&self.calls[outcome as usize]);
        }

        pub(crate) fn renewed(&self, ok: bool) {
            count(&self.renewals[usize::from(ok)]);
        }
    }

    fn measure(key: &Key, time: Duration) {
        shielded(|| with_recorder(|to| to.register_histogram(key, &METADATA)).record(time));
    }

    fn count(key: &Key) {
        shielded(|| with_recorder(|to| to.register_counter(key, &METADATA)).increment(1));
    }
}

#[cfg(not(feature = "metrics"))]
mod imp {
    use std::time::Duration;

    use super::Outcome;
    use crate::site::Facts;

    pub(crate) struct Meters;

    impl Meters {
        pub(crate) fn new(_: &Facts) -> Self {
            Self
        }

        pub(crate) fn waited(&self, _: Duration) {}

        pub(crate) fn held(&self, _: Duration) {}

        pub(crate) fn ended(&self, _: Outcome) {}

        pub(crate) fn renewed(&self, _: bool) {}
    }
}
