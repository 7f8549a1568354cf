//! Keeps a site's trust alive, notices lost data, and sweeps out expired claims.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{
    connection::timed,
    link::{Call, Outcome, Outcomes, RedisLink},
    settings::Address,
    site::Site,
};
use crate::store::{Events, StoreError, StoreErrorKind, report};

/// The heartbeat on one server.
#[derive(Default)]
struct Pulse {
    idle: Option<RedisLink>,
    under_way: usize,
}

/// Beats on every server at its own pace, so that a frozen one holds up no other. Never returns.
pub(super) async fn run(site: Arc<Site>, events: Events) {
    let mut pulses: HashMap<Address, Pulse> = HashMap::default();
    let mut beats = FuturesUnordered::new();
    let mut due = Instant::now() + site.pulse();
    for turn in 0usize.. {
        let lost = loop {
            tokio::select! {
                () = sleep_until(due) => break false,
                () = site.data_lost.notified() => break true,
                Some((address, link)) = beats.next() => {
                    let pulse = pulses.entry(address).or_default();
                    pulse.under_way -= 1;
                    pulse.idle = pulse.idle.take().or(link);
                }
            }
        };
        due = Instant::now() + site.pulse();
        if lost {
            events.recheck();
        }
        site.census().inspect(|census| census.refresh(site.pulse() * 5 / 2));
        let servers = site.servers();
        let current = |address: &Address| servers.iter().any(|(server, _)| server == address);
        pulses.retain(|address, pulse| pulse.under_way > 0 || current(address));
        site.shared.lock().retain(|address, _| current(address));
        for (address, mut shards) in servers {
            let in_use = |shard: &usize| site.shards[*shard].in_use();
            let pulse = pulses.entry(address.clone()).or_default();
            // A holder can't wait for a silent connection to time out: the server behind it may
            // have been replaced, and a newcomer's short period would be over first.
            if pulse.under_way > 0 && !shards.iter().any(in_use) {
                continue;
            }
            // One idle shard stands for the rest, since a server loses them together. Eviction
            // may take just one, and then it is those in use that matter.
            let sample = shards[turn % shards.len()];
            shards.retain(|shard| lost || *shard == sample || in_use(shard));
            pulse.under_way += 1;
            beats.push(beat(&site, pulse.idle.take(), address, shards));
        }
    }
}

/// Falls back on a new connection at once, since a restart breaks the `idle` one.
async fn beat(
    site: &Arc<Site>,
    idle: Option<RedisLink>,
    address: Address,
    shards: Vec<usize>,
) -> (Address, Option<RedisLink>) {
    let usual = idle.unwrap_or_else(|| RedisLink::new(site.clone()));
    for mut link in [usual, RedisLink::fresh(site.clone())] {
        match visit(&mut link, &address, &shards).await {
            Ok(_) => return (address, Some(link)),
            Err(error) => {
                let backend = site.name.clone();
                report(
                    move || tracing::debug!(target: "dlock", backend, "a heartbeat failed: {error}"),
                );
            }
        }
    }
    (address, None)
}

async fn visit(
    link: &mut RedisLink,
    address: &Address,
    shards: &[usize],
) -> Result<Outcomes, StoreError> {
    let calls: Vec<_> = shards.iter().map(|&shard| Call::new(shard, &[])).collect();
    let settings = link.site.settings.clone();
    let outcomes = timed(address, &settings, link.run(&calls)).await?;
    // A changed password or right applies to new connections only.
    match outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        Some(error) if error.kind() == StoreErrorKind::Config => Err(error.clone()),
        _ => Ok(outcomes),
    }
}

/// Visits every shard once, on new connections, and returns the state of each.
pub(super) async fn survey(site: &Arc<Site>) -> Vec<Result<Outcome, StoreError>> {
    let visits = site.servers().into_iter().map(|(address, shards)| async move {
        match visit(&mut RedisLink::fresh(site.clone()), &address, &shards).await {
            Ok(outcomes) => outcomes.into_vec(),
            Err(error) => vec![Err(error)],
        }
    });
    let unseated = (0..site.shards.len()).find_map(|shard| site.seat(shard).err());
    join_all(visits).await.into_iter().flatten().chain(unseated.map(Err)).collect()
}
