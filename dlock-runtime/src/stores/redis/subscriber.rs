//! Hears from the script that a waiter's turn has come.

use std::{convert::Infallible, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use foldhash::HashMap;
use redis::{Value, cmd};
use tokio::{
    spawn,
    time::{sleep, timeout},
};

use super::{
    connection::{Connection, timed},
    reply,
    settings::{Address, Kind},
    site::Site,
};
use crate::store::{Events, StoreError, Task, report, supervise};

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
    let mut listeners = HashMap::default();
    loop {
        let servers = site.servers();
        listeners.retain(|address, _| servers.iter().any(|(server, _)| server == address));
        for (address, _) in servers {
            let (site, events, server) = (site.clone(), events.clone(), address.clone());
            let task = move || follow(site.clone(), events.clone(), server.clone());
            listeners.entry(address).or_insert_with(|| Task(spawn(supervise("wake-up", task))));
        }
        sleep(site.pulse() / 2).await;
    }
}

async fn follow(site: Arc<Site>, events: Events, address: Address) {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_secs(1))
        .without_max_times();
    let mut pause = pauses.build();
    loop {
        let Err(error) = listen(&site, &address, &events, || pause = pauses.build()).await;
        let backend = site.name.clone();
        report(
            move || tracing::debug!(target: "dlock", backend, "waiters poll until wake-ups are back: {error}"),
        );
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
