//! Metrics. Labels come from the site, never from a key's value, so their number is bounded.

use metrics::{Key, Label, Level, Metadata, with_recorder};

use super::{Facts, Measure};
use crate::background::shielded;

const METADATA: Metadata<'static> = Metadata::new("dlock", Level::INFO, None);

/// A site's metric keys, built once so that recording allocates nothing.
pub(super) struct Meters {
    wait: Key,
    hold: Key,
    calls: [Key; 6],
    renewals: [Key; 2],
}

impl Meters {
    pub(super) fn new(facts: &Facts) -> Self {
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
            renewals: ["failed", "ok"].map(|outcome| key("dlock_renewals_total", Some(outcome))),
        }
    }

    pub(super) fn record(&self, measure: Measure) {
        let time =
            |key, span| with_recorder(|to| to.register_histogram(key, &METADATA)).record(span);
        let count = |key| with_recorder(|to| to.register_counter(key, &METADATA)).increment(1);
        shielded(|| match measure {
            Measure::Waited(span) => time(&self.wait, span),
            Measure::Held(span) => time(&self.hold, span),
            Measure::Ended(outcome) => count(&self.calls[outcome as usize]),
            Measure::Renewed(ok) => count(&self.renewals[usize::from(ok)]),
        });
    }
}
