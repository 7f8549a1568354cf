//! What inspection shows.

use std::time::Duration;

use crate::store::{Key, Mode, PASS_BITS, Record, Scan, grant};

/// Who holds a key and who waits for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The key.
    pub key: String,
    /// Its holders, oldest first.
    pub holders: Vec<ClaimInfo>,
    /// Its waiters, next first.
    pub waiters: Vec<ClaimInfo>,
}

/// A holder or a waiter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimInfo {
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// The annotated function, or the label of the [`Lock`](crate::Lock).
    pub function: String,
    /// How it shares the key.
    pub mode: Mode,
    /// Its token. A task that was handed the lock within its process has one up to 1,023 higher;
    /// [`revoke`](crate::Backend::revoke) takes either.
    pub token: u64,
    /// How long ago it asked.
    pub age: Duration,
    /// How long until it expires unless renewed, if the store knows.
    pub left: Option<Duration>,
    /// Whether its body has ended and the key is only being kept for `min_hold`.
    pub kept: bool,
    /// Whether it has been revoked.
    pub revoked: bool,
}

/// One page of [`Backend::list`](crate::Backend::list).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The keys on this page.
    pub queues: Vec<Queue>,
    /// Where the next page starts, or `None` at the end.
    pub cursor: Option<String>,
}

impl Queue {
    pub(super) fn new(key: &Key, records: Vec<Record>) -> Self {
        let held = grant::holders(records.iter().map(|record| record.claim.mode));
        let mut holders: Vec<_> = records.into_iter().map(ClaimInfo::new).collect();
        Self { key: key.to_string(), waiters: holders.split_off(held), holders }
    }
}

impl ClaimInfo {
    fn new(Record { claim, age, kept, revoked }: Record) -> Self {
        let owner = claim.owner.as_ref();
        Self {
            host: owner.map_or("", |owner| owner.host()).to_owned(),
            pid: owner.map_or(0, |owner| owner.pid()),
            function: owner.map_or("", |owner| owner.function()).to_owned(),
            mode: claim.mode,
            token: claim.ticket << PASS_BITS,
            age,
            left: claim.left,
            kept,
            revoked,
        }
    }
}

impl Page {
    pub(super) fn new(Scan { queues, cursor }: Scan) -> Self {
        let queues = queues.into_iter().map(|(key, records)| Queue::new(&key, records));
        Self { queues: queues.collect(), cursor }
    }
}
