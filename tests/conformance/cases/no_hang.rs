//! Every store call has a deadline, and clients recover by themselves.

use crate::harness::*;

pub async fn an_outage_gives_unavailable_and_the_client_recovers(bed: Bed) {
    let client = bed.fragile_client().await;
    client.admin().health().await.unwrap();
    let (admin, waited) = (client.admin(), refusal(client.lock(KEY).wait(A_WHILE)));
    let once = refusal(client.lock("other").wait(Duration::ZERO));
    let (waited, once, health) =
        bed.outage(async { tokio::join!(waited, once, promptly(admin.health())) }).await;
    for error in [waited, once, health.unwrap_err()] {
        assert_is!(error, LockError::Unavailable { .. });
    }
    promptly(token(client.lock(KEY))).await.unwrap();
    eventually("the store is healthy", async || admin.health().await.is_ok()).await;
    client.sees_no_claims().await;
}

pub async fn a_call_that_may_wait_outlasts_an_outage(bed: Bed) {
    let client = bed.fragile_client().await;
    let outage = async {
        let call = Call::spawn(client.lock(KEY));
        sleep(seconds(3)).await;
        assert!(!call.has_started());
        call
    };
    let mut call = bed.outage(outage).await;
    call.started().await;
    call.finish().await.unwrap();
    client.sees_no_claims().await;
}

pub async fn nothing_hangs_on_a_frozen_store(bed: Bed) {
    let bed = bed.private();
    let client = bed.client().await;
    let admin = client.admin();
    token(client.lock(KEY)).await.unwrap();
    bed.deployment.servers().iter().for_each(|server| server.freeze());
    let calls = async {
        tokio::join!(
            token(client.lock(KEY).wait(A_WHILE)),
            admin.inspect(KEY),
            admin.list("", None, 10),
            admin.revoke(KEY, 1 << 10),
            bed.connect(&bed.url),
        )
    };
    let (lock, inspect, list, revoke, connect) =
        tokio::time::timeout(PROMPTLY * 2, calls).await.unwrap();
    for error in [lock.err(), inspect.err(), list.err(), revoke.err(), connect.err()] {
        assert_is!(error, Some(LockError::Unavailable { .. }));
    }
    bed.deployment.servers().iter().for_each(|server| server.thaw());
    token(client.lock(KEY).wait(LONG / 2)).await.unwrap();
}

pub async fn timeout_bounds_a_call_and_its_release(mut bed: Bed) {
    bed.url += "?timeout=200ms";
    let client = bed.fragile_client().await;
    let mut holder = Call::hold(client.lock("held")).await;
    let in_time = async |call: &mut (dyn Future<Output = ()> + Unpin)| {
        // Every store's default is longer.
        tokio::time::timeout(millis(1800), call).await.unwrap();
    };
    let give_up = async |lock: Lock| assert_is!(refusal(lock).await, LockError::Unavailable { .. });
    bed.outage(async {
        in_time(&mut Box::pin(give_up(client.lock(KEY).wait(Duration::ZERO)))).await;
        in_time(&mut Box::pin(give_up(client.lock_all(&["a", "b"]).wait(A_WHILE)))).await;
        in_time(&mut Box::pin(async { holder.finish().await.unwrap() })).await;
    })
    .await;
    client.sees_no_claims().await;
}
