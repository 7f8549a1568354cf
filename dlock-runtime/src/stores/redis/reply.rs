//! What the script returns. `lua/requests.lua` describes the bytes.

use std::time::Duration;

use bytes::Buf;
use foldhash::{HashMap, HashMapExt};
use redis::Value;
use smol_str::SmolStr;

use super::{
    script::{Op, Verb},
    settings::Address,
};
use crate::store::{
    Answer, Claim, ClaimId, Front, Key, Live, Mode, Owner, Record, StoreError, Ticket, Trust,
};

const GONE: u8 = 0;
const HELD: u8 = 1;
const QUEUED: u8 = 2;
const REFUSED: u8 = 3;
const REVOKED: u8 = 4;
const RECOVERING: u8 = 5;
const CLAIM: u8 = 6;
const OVERDUE: u8 = 7;

/// Bits of a claim's state.
const IS_KEPT: u8 = 2;
const IS_REVOKED: u8 = 4;

/// What one run of the script returned.
#[derive(Default)]
pub(super) struct Reply {
    /// The ticket of each append that has no answer of its own.
    ticket: Ticket,
    pub(super) highest: Ticket,
    /// The server's time in microseconds, or 0 if it didn't say.
    pub(super) now: u64,
    /// Present if the script verified it.
    pub(super) marker: Option<Marker>,
    answers: Vec<u8>,
    /// After a sweep: where the next starts, and whether the shard has no claims.
    pub(super) swept: Option<(u64, bool)>,
    /// After a `Scan`: the next cursor, and each field followed by its value.
    page: Option<(u64, Vec<Vec<u8>>)>,
}

/// Names one append of a claim.
pub(super) type Rival = (ClaimId, Ticket);

/// What one run of the script did.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) epoch: u64,
    /// Why the shard grants nothing, and whether that is only because it is new.
    pub(super) recovering: Option<StoreError>,
    pub(super) is_new: bool,
    /// By operation.
    pub(super) answers: Vec<Answer>,
    /// What each `Inspect` found.
    pub(super) records: Vec<(usize, Record)>,
    /// The next cursor of a `Scan`, and the keys that it found.
    pub(super) page: (u64, Vec<Key>),
    /// The first claim in the way of each operation that was refused.
    pub(super) rivals: Vec<(usize, Rival)>,
    /// The server's time, if a claim in the way has expired by then but not by the horizon.
    pub(super) overdue: Option<u64>,
}

impl Reply {
    pub(super) fn parse(value: Value) -> Option<Self> {
        type Parts<Page> = (Ticket, Ticket, u64, Option<String>, Vec<u8>, String, i64, Page);
        if let Value::Int(ticket) = value {
            let ticket = ticket.try_into().ok()?;
            return Some(Self { ticket, highest: ticket, ..Self::default() });
        }
        let (ticket, highest, now, marker, answers, cursor, fields, page): Parts<_> =
            redis::from_redis_value(value).ok()?;
        let marker = if let Some(text) = marker { Some(Marker::parse(text)?) } else { None };
        let swept = cursor.parse().ok().map(|cursor| (cursor, fields <= 0));
        Some(Self { ticket, highest, now, marker, answers, swept, page })
    }

    /// Completes `outcome` with what became of `ops`.
    pub(super) fn answer(
        &self,
        ops: &[Op],
        trust: &Trust,
        mut outcome: Outcome,
    ) -> Option<Outcome> {
        let live = |ticket, lease, front| {
            Answer::Live(Live { ticket, lease, front, trust: Some(trust.clone()) })
        };
        let usual = |op: &Op| op.is_append().then(|| live(self.ticket, op.lease, None));
        outcome.answers = ops.iter().map(|op| usual(op).unwrap_or(Answer::Gone)).collect();
        if let Some((cursor, fields)) = &self.page {
            let keys = fields.iter().step_by(2).filter_map(|it| str::from_utf8(it.get(1..)?).ok());
            outcome.page = (*cursor, keys.map(Key::from).collect());
        }
        let mut fronts: HashMap<&Key, Front> = HashMap::new();
        let mut bytes = &self.answers[..];
        while !bytes.is_empty() {
            let index = usize::from(bytes.try_get_u16().ok()?);
            let op = ops.get(index)?;
            let code = bytes.try_get_u8().ok()?;
            let ticket = bytes.try_get_f64().ok()? as u64;
            let span = Duration::from_micros(bytes.try_get_f64().ok()? as u64);
            outcome.answers[index] = match code {
                GONE => Answer::Gone,
                HELD => live(ticket, span, None),
                QUEUED => live(ticket, span, Some(fronts.get(&op.key)?.clone())),
                REFUSED => {
                    let first = fronts.get(&op.key).map(|front| &front[0]);
                    outcome.rivals.extend(first.map(|claim| (index, (claim.id, claim.ticket))));
                    Answer::Refused(first.and_then(|claim| claim.owner.clone()))
                }
                REVOKED => Answer::Revoked,
                RECOVERING => Answer::Failed(outcome.recovering.clone()?),
                CLAIM => {
                    let record = self.record(&mut bytes, ticket, span)?;
                    if op.verb == Verb::Inspect {
                        outcome.records.push((index, record));
                    } else {
                        fronts.insert(&op.key, [record.claim].into());
                    }
                    continue;
                }
                OVERDUE => {
                    outcome.overdue = Some(self.now);
                    continue;
                }
                _ => return None,
            };
        }
        Some(outcome)
    }

    fn record(&self, bytes: &mut &[u8], ticket: Ticket, left: Duration) -> Option<Record> {
        let state = bytes.try_get_u8().ok()?;
        let (id, mode) = id_and_mode(bytes)?;
        let length = bytes.try_get_u8().ok()?;
        let owner = String::from_utf8_lossy(bytes.split_off(..usize::from(length))?);
        let owner = Some(Owner::from_stored(&owner));
        Some(Record {
            claim: Claim { id, ticket, mode, owner, left: Some(left) },
            // A ticket is the time of its append.
            age: Duration::from_micros(self.now.saturating_sub(ticket)),
            kept: state & IS_KEPT != 0,
            revoked: state & IS_REVOKED != 0,
        })
    }
}

fn id_and_mode(bytes: &mut &[u8]) -> Option<(ClaimId, Mode)> {
    let id = ClaimId::from_u128(bytes.try_get_u128().ok()?);
    Some((id, Mode::from_code(bytes.try_get_f64().ok()? as i64)?))
}

/// The claims that a wake-up message says have become holders of one key.
pub(super) fn admitted(mut bytes: &[u8]) -> Option<Vec<Claim>> {
    let mut claims = Vec::new();
    while !bytes.is_empty() {
        let (id, mode) = id_and_mode(&mut bytes)?;
        claims.push(Claim::new(id, bytes.try_get_f64().ok()? as u64, mode));
    }
    Some(claims)
}

/// The field of a shard that says which history its claims belong to: see `lua/marker.lua`.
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
