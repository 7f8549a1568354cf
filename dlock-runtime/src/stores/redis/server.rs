//! One run of the script on one connection.

use std::time::Duration;

use redis::Value;
use tracing::Level;

use super::{
    connection::Connection,
    link::Attempt,
    reply::{Marker, Outcome, Reply},
    script,
    site::Site,
};
use crate::store::{Moment, StoreError, log};

/// How long a connection goes on the marker alone before the script compares it with `INFO` again.
/// A restart breaks the connection, and a primary's successor grants nothing for much longer.
const VERIFY_EVERY: Duration = Duration::from_millis(250);

/// A connection, with the markers that it has verified.
pub(super) struct Server {
    pub(super) connection: Connection,
    /// By shard: the marker, and when this connection verified it. None is kept during recovery.
    pub(super) markers: Vec<Option<(Marker, Moment)>>,
}

impl Server {
    /// Queues an attempt.
    pub(super) fn push(&mut self, site: &Site, attempt: &Attempt<'_>) {
        let (call, shard) = (attempt.call, &site.shards[attempt.call.shard]);
        let known = shard.known.lock();
        let marker = self.markers[call.shard].as_ref().filter(|(marker, verified)| {
            let is_fresh = marker.epoch == known.epoch && Moment::now() < *verified + VERIFY_EVERY;
            is_fresh && !call.ops.is_empty()
        });
        let marker = marker.map_or("", |(marker, _)| &marker.text);
        let context = known.encode(&site.settings, call.proposal, call.ops.is_empty());
        drop(known);
        if attempt.passed_on.is_some() {
            self.connection.push(&redis::cmd("ASKING"));
        }
        let command = script::command(&shard.hash, marker, context, call.ops, attempt.load);
        self.connection.push(&command);
    }

    /// Learns from the reply to an attempt that was sent at `sent`.
    pub(super) fn conclude(
        &mut self,
        site: &Site,
        Attempt { call, seat, passed_on, .. }: &Attempt<'_>,
        sent: Moment,
        reply: Value,
    ) -> Result<Outcome, StoreError> {
        let (address, shard) = (&self.connection.address, &site.shards[call.shard]);
        let mut reply = Reply::parse(reply).ok_or_else(|| address.garbled())?;
        let recovering = reply.marker.as_ref().and_then(|it| it.recovering(reply.now, address));
        let kept = self.markers[call.shard].take();
        let mut known = shard.known.lock();
        let (marker, verified) = (reply.marker.take().map(|marker| (marker, sent)).or(kept))
            .filter(|(marker, _)| marker.epoch >= known.epoch)
            .ok_or_else(|| address.unavailable("it has lost data meanwhile"))?;
        let (epoch, is_new) = (marker.epoch, marker.is_new());
        if epoch > known.epoch {
            if let Some(why) = recovering.as_ref().filter(|_| !is_new) {
                log(Level::WARN, &site.settings.name, format_args!("{why} ({})", shard.hash));
            }
            if known.epoch != 0 {
                site.data_lost.notify_one();
            }
            known.begin_epoch(&marker);
        }
        let lease = call.ops.iter().map(|op| op.lease).max().unwrap_or_default();
        known.learn(&reply, sent, seat.confirmed, lease);
        let asked = passed_on.as_ref().map_or(sent, |(_, asked)| *asked);
        let trust = known.trust(asked.min(verified).min(seat.confirmed));
        drop(known);
        self.markers[call.shard] = recovering.is_none().then_some((marker, verified));
        let outcome = Outcome { epoch, is_new, recovering, ..Outcome::default() };
        reply.answer(call.ops, &trust, outcome).ok_or_else(|| address.garbled())
    }
}
