//! First contact with a site.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::{task::JoinSet, time::sleep};

use super::{
    connection::{Connection, timed},
    diagnose,
    heartbeat::{self, survey},
    link::Outcome,
    site::Site,
    subscriber,
    topology::Census,
};
use crate::store::{Events, StoreError, StoreErrorKind, supervise};

/// Starts what runs for as long as a site is in use.
pub(super) async fn tasks(site: &Arc<Site>, events: &Events, tasks: &mut JoinSet<()>) {
    if let Some(census) = site.census() {
        tasks.spawn(supervised("census", site, events, |site, _| async move {
            OptionFuture::from(site.census().map(Census::run)).await;
        }));
        census.counted().await;
    }
    tasks.spawn(supervised("heartbeat", site, events, heartbeat::run));
    tasks.spawn(supervised("wake-up", site, events, subscriber::run));
}

fn supervised<F: Future, T: Fn(Arc<Site>, Events) -> F>(
    name: &'static str,
    site: &Arc<Site>,
    events: &Events,
    task: T,
) -> impl Future<Output = ()> + use<F, T> {
    let (site, events) = (site.clone(), events.clone());
    supervise(name, move || task(site.clone(), events.clone()))
}

/// Makes first contact with a site, and returns when a new one is ready to grant. A full recovery
/// period is left for calls to wait out, as is a part of a cluster that is down.
pub(super) async fn contact(site: &Arc<Site>) -> Result<(), StoreError> {
    // First, so that a user who lacks a right stores nothing. Other failures recur below.
    let check = site.servers().into_iter().next().map(|(address, shards)| async move {
        let hash = &site.shards[shards[0]].hash;
        timed(&address, &site.settings, async {
            diagnose::rights(&mut Connection::open(&address, &site.settings).await?, hash).await
        })
        .await
    });
    if let Some(Err(error)) = OptionFuture::from(check).await
        && error.kind() == StoreErrorKind::Config
    {
        return Err(error);
    }
    let (mut wait, mut reached, mut failure) = (Duration::ZERO, false, None);
    for outcome in survey(site).await {
        match outcome {
            Err(error) if error.kind() == StoreErrorKind::Config => return Err(error),
            Err(error) => failure = failure.or(Some(error)),
            Ok(Outcome { recovering, .. }) => {
                reached = true;
                if let Some((why, true)) = recovering
                    && let StoreErrorKind::Recovering(left) = why.kind()
                {
                    wait = wait.max(left);
                }
            }
        }
    }
    if let Some(error) = failure.filter(|_| !reached) {
        return Err(error);
    }
    for shard in &site.shards {
        let stored = shard.known(|known| known.recovery);
        if let Some(asked) =
            site.settings.recovery.filter(|asked| asked.as_micros() != stored.as_micros())
        {
            return Err(StoreError::config(format_args!(
                "the URL sets a recovery period of {asked:?}, but {} has one of {stored:?} and all \
                 its clients must agree; remove the option, or stop them all and delete that key",
                shard.hash
            )));
        }
    }
    // Even an empty sleep would cost a millisecond.
    if !wait.is_zero() {
        sleep(wait.min(Duration::from_secs(1))).await;
    }
    Ok(())
}
