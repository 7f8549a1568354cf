//! One run of the script on one connection.

use std::time::Duration;

use redis::Value;

use super::{
    connection::{Connection, about, garbled},
    link::{Attempt, Call, Outcome},
    marker::Marker,
    reply::Reply,
    script,
    shard::Evidence,
    site::Site,
};
use crate::store::{Moment, StoreError, report};

/// How long a connection goes on the marker alone before the script compares it with `INFO` again.
/// A restart breaks the connection, and a primary's successor grants nothing for much longer.
const VERIFY_EVERY: Duration = Duration::from_millis(250);

/// A connection, with the markers that it has verified.
pub(super) struct Server {
    pub(super) connection: Connection,
    /// By shard: the marker, and when this connection verified it. None is kept during recovery.
    markers: Vec<Option<(Marker, Moment)>>,
}

impl Server {
    pub(super) fn new(connection: Connection, site: &Site) -> Self {
        Self { connection, markers: vec![None; site.shards.len()] }
    }

    /// Queues an attempt at `call`.
    pub(super) fn push(&mut self, site: &Site, call: &Call<'_>, attempt: &Attempt) {
        let shard = &site.shards[call.shard];
        let mut context = shard.context();
        context.proposal = call.proposal;
        context.strict = site.settings.strict;
        context.horizon = context.horizon.filter(|_| site.census().is_some());
        context.sweep = context.sweep.filter(|_| call.ops.is_empty());
        let marker = self.markers[call.shard].as_ref().filter(|(marker, verified)| {
            marker.epoch == context.epoch
                && !call.ops.is_empty()
                && Moment::now() < *verified + VERIFY_EVERY
        });
        let marker = marker.map_or("", |(marker, _)| &marker.text);
        if attempt.passed_on.is_some() {
            self.connection.push(&redis::cmd("ASKING"));
        }
        self.connection.push(&script::command(
            &shard.hash,
            marker,
            &context,
            call.ops,
            attempt.load,
        ));
    }

    /// Learns from the reply to an attempt that was sent at `sent`.
    pub(super) fn conclude(
        &mut self,
        site: &Site,
        call: &Call<'_>,
        attempt: &Attempt,
        sent: Moment,
        reply: Value,
    ) -> Result<Outcome, StoreError> {
        let address = &self.connection.address;
        let outdated = || StoreError::unavailable(about(address, "it has lost data meanwhile"));
        let mut reply = Reply::parse(reply).ok_or_else(|| garbled(address))?;
        let (shard, kept) = (&site.shards[call.shard], &mut self.markers[call.shard]);
        let mut recovering = None;
        if let Some(marker) = reply.marker.take() {
            recovering = marker.recovering(reply.now, address).map(|why| (why, marker.is_new()));
            *kept = Some((marker, sent));
        }
        let (marker, verified) = kept.as_ref().ok_or_else(outdated)?;
        let epoch = marker.epoch;
        let (owner, asked) = attempt.passed_on.clone().unwrap_or_else(|| (address.clone(), sent));
        let evidence = Evidence {
            marker,
            sent,
            verified: asked.min(*verified),
            confirmed: attempt.seat.confirmed,
            lease: call.ops.iter().map(|op| op.lease).max().unwrap_or_default(),
        };
        let lesson = shard.learn(&reply, &evidence);
        if recovering.is_some() {
            *kept = None;
        }
        let lesson = lesson.ok_or_else(outdated)?;
        if let Some(ended) = lesson.ended {
            if let Some((why, false)) = &recovering {
                let (backend, hash, why) = (site.name.clone(), shard.hash.clone(), why.clone());
                report(move || tracing::warn!(target: "dlock", backend, hash, "{why}"));
            }
            if ended != 0 {
                site.data_lost.notify_one();
            }
        }
        let answers =
            reply.answers(call.ops, &lesson.trust, recovering.as_ref().map(|(why, _)| why));
        let answers = answers.ok_or_else(|| garbled(address))?;
        Ok(Outcome { answers, owner, epoch, now: reply.now, recovering })
    }
}
