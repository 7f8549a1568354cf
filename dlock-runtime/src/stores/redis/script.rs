//! The script's arguments. The files in `lua/` describe the bytes.

use std::time::Duration;

use bytes::BufMut;
use foldhash::{HashMap, HashMapExt};
use once_cell::sync::Lazy;
use redis::{Cmd, RedisWrite};

use crate::store::{Action, ClaimId, Key, Mode, Owner, Request, Ticket};

const SOURCE: &str = concat!(
    include_str!("lua/marker.lua"),
    include_str!("lua/lone.lua"),
    include_str!("lua/queue.lua"),
    include_str!("lua/requests.lua"),
);

static SHA: Lazy<String> = Lazy::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// The most operations in one run of the script.
pub(super) const MAX_OPS: usize = 512;

/// What the field of a key's queue starts with.
pub(super) const KEY_FIELD: u8 = b'k';

/// What the script can do with a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    /// Join the queue with this lease if there is no room, or else be refused.
    Append(Option<Duration>),
    /// Be refused if there is no room, and have the release announced.
    Want,
    Wait(Ticket),
    Renew(Ticket),
    Remove(Option<Duration>),
    /// Renew whatever ticket the claim has, and give it this one.
    Settle(Ticket),
    /// Settle, and put a missing claim back if there is room.
    Restore(Ticket),
    /// Take back one append that was answered with this ticket.
    Undo(Ticket),
    Revoke,
    Inspect,
}

/// One operation on one claim.
#[derive(Clone, Debug)]
pub(super) struct Op {
    pub(super) verb: Verb,
    pub(super) key: Key,
    pub(super) id: ClaimId,
    pub(super) mode: Mode,
    pub(super) owner: Option<Owner>,
    pub(super) lease: Duration,
}

impl Op {
    /// An operation that neither makes nor extends a claim.
    pub(super) fn bare(verb: Verb, key: Key, id: ClaimId) -> Self {
        Self { verb, key, id, mode: Mode::Exclusive, owner: None, lease: Duration::ZERO }
    }

    pub(super) fn inspect(key: Key) -> Self {
        Self::bare(Verb::Inspect, key, ClaimId::from_u128(0))
    }

    pub(super) fn with(&self, verb: Verb) -> Self {
        Self { verb, ..self.clone() }
    }

    pub(super) fn is_append(&self) -> bool {
        matches!(self.verb, Verb::Append(_) | Verb::Want)
    }

    /// `alone` says that no other operation of the batch has this key.
    fn encode(&self, alone: bool, out: &mut Vec<u8>) {
        let or_none = |span: Option<Duration>| span.map_or(-1.0, micros);
        let (code, argument) = match self.verb {
            Verb::Append(waiting) => (u8::from(!alone), or_none(waiting)),
            Verb::Want => (u8::from(!alone), -2.0),
            Verb::Wait(ticket) => (2, ticket as f64),
            Verb::Renew(ticket) => (3, ticket as f64),
            Verb::Remove(None) if alone => {
                out.put_u8(0);
                return out.put_u128(self.id.to_u128());
            }
            Verb::Remove(keep) => (4, or_none(keep)),
            Verb::Settle(ticket) => (5, ticket as f64),
            Verb::Restore(ticket) => (6, ticket as f64),
            Verb::Undo(ticket) => (7, ticket as f64),
            Verb::Revoke => (8, 0.0),
            Verb::Inspect => (9, 0.0),
        };
        out.put_u8(code);
        out.put_u128(self.id.to_u128());
        for number in [self.mode.code() as f64, micros(self.lease), argument] {
            out.put_f64(number);
        }
        out.put_slice(self.owner.as_ref().map_or("", Owner::as_stored).as_bytes());
    }
}

impl From<&Request> for Op {
    fn from(request: &Request) -> Self {
        let Request { key, id, mode, owner, ttl, action, .. } = request;
        let bare = |verb| Self::bare(verb, key.clone(), *id);
        let full =
            |verb| Self { mode: *mode, owner: Some(owner.clone()), lease: *ttl, ..bare(verb) };
        match *action {
            Action::Append { waiting } => full(Verb::Append(waiting)),
            Action::Renew { ticket } => full(Verb::Renew(ticket)),
            Action::Wait { ticket, lease } => Self { lease, ..bare(Verb::Wait(ticket)) },
            Action::Remove { keep } => bare(Verb::Remove(keep)),
        }
    }
}

/// What the client tells the script about itself.
pub(super) struct Context {
    pub(super) epoch: u64,
    pub(super) ticket: Ticket,
    pub(super) proposal: Ticket,
    /// `None` where the server can't be deposed.
    pub(super) horizon: Option<u64>,
    pub(super) recovery: Duration,
    pub(super) strict: bool,
    pub(super) sweep: Option<u64>,
}

/// Builds the command that runs `ops` on `hash`. `load` sends the script's source along.
pub(super) fn command(hash: &str, marker: &str, context: &Context, ops: &[Op], load: bool) -> Cmd {
    let mut command = Cmd::with_capacity(6 + 2 * ops.len(), 320 + 160 * ops.len());
    let (name, script) = if load { ("EVAL", SOURCE) } else { ("EVALSHA", SHA.as_str()) };
    for word in [name, script, "1", hash, marker] {
        command.write_arg(word.as_bytes());
    }
    let mut bytes = Vec::with_capacity(256);
    for number in [context.epoch, context.ticket, context.proposal] {
        bytes.put_f64(number as f64);
    }
    bytes.put_f64(context.horizon.map_or(-1.0, |time| time as f64));
    bytes.put_f64(micros(context.recovery));
    bytes.put_u8(context.strict.into());
    if let Some(cursor) = context.sweep {
        bytes.put_slice(cursor.to_string().as_bytes());
    }
    command.write_arg(&bytes);

    let mut uses = HashMap::with_capacity(if ops.len() > 1 { ops.len() } else { 0 });
    for op in ops {
        if ops.len() > 1 {
            *uses.entry(&op.key).or_insert(0) += 1;
        }
        bytes.clear();
        bytes.put_u8(KEY_FIELD);
        bytes.put_slice(op.key.as_bytes());
        command.write_arg(&bytes);
    }
    let distinct = ops.len() == 1 || uses.len() == ops.len();
    for op in ops {
        bytes.clear();
        op.encode(distinct || uses[&op.key] == 1, &mut bytes);
        command.write_arg(&bytes);
    }
    command
}

fn micros(span: Duration) -> f64 {
    span.as_micros() as f64
}
