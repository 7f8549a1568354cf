//! Keeps a site's trust alive, notices lost data, and sweeps out expired claims.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};
use tracing::Level;

use super::{
    connection::timed,
    link::{Call, Outcomes, RedisLink},
    reply::Outcome,
    settings::Address,
    site::Site,
    subscriber,
};
use crate::store::{Moment, StoreError, Task, log};

/// What is kept up on one server.
#[derive(Default)]
struct Pulse {
    idle: Option<RedisLink>,
    under_way: usize,
    subscriber: Option<Task>,
}

/// Does all that a site needs while it is in use. Never returns.
pub(super) async fn run(site: Arc<Site>) {
    let Some(census) = &site.census else { return beat_on_all(&site).await };
    tokio::join!(census.run(), async {
        census.counted().await;
        beat_on_all(&site).await;
    });
}

/// Beats on every server at its own pace, so that a frozen one holds up no other.
async fn beat_on_all(site: &Arc<Site>) {
    let mut pulses: HashMap<Address, Pulse> = HashMap::default();
    let mut beats = FuturesUnordered::new();
    for turn in 0usize.. {
        for (address, _) in site.servers() {
            let subscriber = &mut pulses.entry(address.clone()).or_default().subscriber;
            subscriber.get_or_insert_with(|| subscriber::start(site.settings.clone(), address));
        }
        let due = Instant::now() + site.pulse();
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
        if lost {
            site.settings.events.recheck();
        }
        site.census.iter().for_each(|census| census.refresh(site.pulse() * 5 / 2));
        let servers = site.servers();
        let current = |address: &Address| servers.iter().any(|(server, _)| server == address);
        pulses.retain(|address, pulse| pulse.under_way > 0 || current(address));
        site.shared.lock().retain(|address, _| current(address));
        for (address, mut shards) in servers {
            let in_use = |it: &usize| Moment::now() < site.shards[*it].known.lock().in_use_until;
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
            let usual = pulse.idle.take().unwrap_or_else(|| RedisLink::new(site.clone()));
            beats.push(beat(usual, address, shards));
        }
    }
}

/// Falls back on a new connection at once, since a restart breaks the `usual` one.
async fn beat(usual: RedisLink, at: Address, shards: Vec<usize>) -> (Address, Option<RedisLink>) {
    let site = usual.site.clone();
    for mut link in [usual, RedisLink::fresh(site.clone())] {
        let Err(error) = visit(&mut link, &at, &shards).await else { return (at, Some(link)) };
        log(Level::DEBUG, &site.settings.name, format_args!("a heartbeat failed: {error}"));
    }
    (at, None)
}

async fn visit(
    link: &mut RedisLink,
    at: &Address,
    shards: &[usize],
) -> Result<Outcomes, StoreError> {
    let calls: Vec<_> = shards.iter().map(|&shard| Call { shard, ops: &[], proposal: 0 }).collect();
    let outcomes = timed(at, &link.site.settings.clone(), link.run(&calls)).await?;
    // A changed password or right applies to new connections only.
    match outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        Some(error) if error.is_config() => Err(error.clone()),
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
