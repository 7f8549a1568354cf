//! Hears from the script that a waiter's turn has come.

use std::{sync::Arc, time::Duration};

use redis::{Value, cmd};
use tokio::time::{sleep, timeout};
use tracing::Level;

use super::{
    connection::{Connection, timed},
    reply,
    settings::{Address, Kind, Settings},
};
use crate::store::{StoreError, Task, back_off, log, supervise};

/// How long the connection may be silent before it is tested.
const QUIET: Duration = Duration::from_secs(5);

/// The channel that `client` listens to. Redlock has no queues, so all its clients share one.
pub(super) fn channel(Settings { kind, prefix, .. }: &Settings, client: u64) -> String {
    match kind {
        Kind::Redlock => format!("{prefix}freed"),
        _ => format!("{prefix}wake:{client:016x}"),
    }
}

/// Stays subscribed on one server. Each that has a shard gets such a task.
///
/// A cluster passes messages to all its nodes, but they can wait tens of milliseconds on the way.
/// The copy from the key's own node comes at once, and the later ones change nothing.
pub(super) fn start(settings: Arc<Settings>, address: Address) -> Task {
    let task = move || follow(settings.clone(), address.clone());
    Task(tokio::spawn(supervise("wake-up", task)))
}

async fn follow(settings: Arc<Settings>, address: Address) {
    let mut failures = 0;
    loop {
        let Err(error) = listen(&settings, &address, &mut failures).await;
        let line = format!("waiters poll until wake-ups are back: {error}");
        log(Level::DEBUG, &settings.name, line);
        failures += 1;
        sleep(back_off(failures, [20, 500], fastrand::u64(..))).await;
    }
}

/// Clears `failures` once it is subscribed.
async fn listen(
    settings: &Settings,
    address: &Address,
    failures: &mut u32,
) -> Result<!, StoreError> {
    let (events, mut subscribe) = (&settings.events, cmd("SUBSCRIBE"));
    subscribe.arg(channel(settings, events.client()));
    let mut connection = timed(address, settings, Connection::open(address, settings)).await?;
    timed(address, settings, connection.ask::<()>(&subscribe)).await?;
    *failures = 0;
    events.recheck();
    loop {
        let message = match timeout(QUIET, connection.receive()).await {
            Ok(message) => message?,
            // Subscribing again proves the connection as PING would, and needs no further right.
            Err(_) => timed(address, settings, connection.ask(&subscribe)).await?,
        };
        let Value::Array(parts) = message else { continue };
        let [_, _, Value::BulkString(news)] = &parts[..] else { continue };
        if settings.kind == Kind::Redlock {
            events.retry(&String::from_utf8_lossy(news).as_ref().into());
        } else if let Some(holders) = reply::admitted(news) {
            events.front(&holders);
        }
    }
}
