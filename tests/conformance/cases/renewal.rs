//! A live holder keeps its lock.

use crate::harness::*;

pub async fn a_blocked_runtime_loses_no_lock(bed: Bed) {
    let [client, rival] = bed.clients().await;
    block_the_runtime(client, rival, || ()).await;
}

pub async fn a_holder_needs_no_new_connection(bed: Bed) {
    let ((client, relay), rival) = tokio::join!(bed.relayed_client(), bed.client());
    block_the_runtime(client, rival, move || relay.refuse_new()).await;
}

/// Checks that a body that does `first` and then blocks for two leases keeps `rival` out.
async fn block_the_runtime(client: Client, rival: Client, first: impl FnOnce() + Send + 'static) {
    let (started, has_started) = tokio::sync::oneshot::channel();
    let body = async |_| {
        first();
        started.send(()).unwrap();
        std::thread::sleep(SHORT * 2);
        now()
    };
    let lock = client.lock(KEY).ttl(SHORT);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let blocked = std::thread::spawn(move || runtime.block_on(lock.run(body)));
    has_started.await.unwrap();
    let taken_over = Call::spawn(rival.lock(KEY)).started().await;
    assert!(blocked.join().unwrap().unwrap() < taken_over);
}

pub async fn an_outage_of_under_a_third_of_ttl_loses_no_lock(bed: Bed) {
    let ttl = SHORT * 2;
    let (client, rival) = tokio::join!(bed.fragile_client(), bed.client());
    let mut holder = Call::hold(client.lock(KEY).ttl(ttl)).await;
    let waiter = Call::spawn(rival.lock(KEY));
    // The outage covers the first renewal.
    sleep(ttl / 4).await;
    bed.outage(sleep(ttl / 4)).await;
    sleep(ttl * 3 / 4).await;
    assert!(!waiter.has_started());
    holder.finish().await.unwrap();
}

pub async fn renewals_go_on_after_one_has_failed(bed: Bed) {
    let ttl = seconds(3);
    let ((client, relay), rival) = tokio::join!(bed.relayed_client(), bed.client());
    let mut holder = Call::hold(client.lock(KEY).ttl(ttl)).await;
    sleep(ttl / 4).await;
    relay.cut();
    sleep(ttl / 4).await;
    relay.heal();
    let mut later = Call::hold(client.lock("later").ttl(SHORT)).await;
    sleep(SHORT * 3).await;
    for (key, holder) in [(KEY, &mut holder), ("later", &mut later)] {
        assert_is!(try_once(rival.lock(key)).await, Err(LockError::Busy { .. }));
        holder.finish().await.unwrap();
    }
}

pub async fn a_holder_outlives_connections_that_go_silent(bed: Bed) {
    let ttl = seconds(6);
    let (client, relay) = bed.relayed_client().await;
    let mut holder = Call::hold(client.lock(KEY).ttl(ttl)).await;
    relay.strand();
    sleep(ttl).await;
    holder.finish().await.unwrap();
}

pub async fn a_waiter_keeps_its_place_and_then_gets_a_full_lease(bed: Bed) {
    let [first, second, third] = bed.clients().await;
    let mut holder = Call::hold(first.lock(KEY).ttl(SHORT)).await;
    let mut waiter = Call::spawn(second.lock(KEY));
    bed.queued(&first, 1).await;
    let mut latecomer = Call::spawn(third.lock(KEY));
    // Longer than any waiter's lease.
    sleep(seconds(4)).await;
    holder.finish().await.unwrap();
    waiter.started().await;
    let left = async || first.admin().inspect(KEY).await.unwrap().holders[0].left;
    eventually("the lease is whole", async || left().await.is_none_or(|left| left > LONG / 2))
        .await;
    waiter.finish().await.unwrap();
    latecomer.started().await;
}
