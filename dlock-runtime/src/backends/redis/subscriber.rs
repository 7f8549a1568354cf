//! Hears from the script that a waiter's turn has come.

use std::{convert::Infallible, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::join_all;
use redis::{Value, cmd};
use tokio::time::{sleep, timeout};

use super::{
    connection::{Connection, timed},
    reply,
    settings::{Address, Kind},
    site::Site,
};
use crate::{
    report::log,
    store::{Events, StoreError},
};

/// How long the connection may be silent before it is tested.
const QUIET: Duration = Duration::from_secs(5);

/// The channel that this client listens to. Redlock has no queues, so all its clients share one.
pub(super) fn channel(site: &Site, client: u64) -> String {
    match site.settings.kind {
        Kind::Redlock => format!("{}freed", site.prefix),
        _ => format!("{}wake:{client:016x}", site.prefix),
    }
}

/// Stays subscribed on every server that has a shard. Never returns.
///
/// A cluster passes messages to all its nodes, but they can wait tens of milliseconds on the way.
/// The copy from the key's own node comes at once, and the later ones change nothing.
pub(super) async fn run(site: Arc<Site>, events: Events) {
    join_all((0..site.shards.len()).map(|shard| follow(&site, &events, shard))).await;
}

/// Listens on the server of `shard`, unless that has an earlier shard.
async fn follow(site: &Site, events: &Events, shard: usize) {
    let is_taken = |address: &Address| {
        (0..shard).any(|earlier| site.seat(earlier).is_ok_and(|seat| seat.address == *address))
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_secs(1))
        .without_max_times();
    let mut pause = pauses.build();
    loop {
        let error = match site.seat(shard) {
            Ok(seat) if is_taken(&seat.address) => {
                sleep(QUIET).await;
                continue;
            }
            Ok(seat) => tokio::select! {
                error = site.moved(shard, &seat.address) => error,
                Err(error) = listen(site, &seat.address, events, || pause = pauses.build()) => error,
            },
            Err(error) => error,
        };
        let backend = site.name.clone();
        log!(debug, backend, "waiters poll until wake-ups are back: {error}");
        sleep(pause.next().unwrap_or(QUIET)).await;
    }
}

async fn listen(
    site: &Site,
    address: &Address,
    events: &Events,
    subscribed: impl FnOnce(),
) -> Result<Infallible, StoreError> {
    let mut subscribe = cmd("SUBSCRIBE");
    subscribe.arg(channel(site, events.client()));
    let mut connection = timed(address, &site.settings, async {
        let mut connection = Connection::open(address, &site.settings).await?;
        connection.ask::<()>(&subscribe).await?;
        Ok(connection)
    })
    .await?;
    subscribed();
    events.recheck();
    loop {
        let message = match timeout(QUIET, connection.receive()).await {
            Ok(message) => message?,
            // Subscribing again proves the connection as PING would, and needs no further right.
            Err(_) => timed(address, &site.settings, connection.ask(&subscribe)).await?,
        };
        let Value::Array(parts) = message else { continue };
        let [_, _, Value::BulkString(news)] = &parts[..] else { continue };
        if site.settings.kind == Kind::Redlock {
            events.retry(&String::from_utf8_lossy(news).as_ref().into());
        } else if let Some(holders) = reply::admitted(news) {
            events.front(&holders);
        }
    }
}
