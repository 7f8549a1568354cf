//! A call that is neither polled nor dropped keeps no key for long.

use futures_util::FutureExt;

use crate::harness::*;

pub async fn a_grant_that_is_not_collected_goes_back_and_its_call_queues_again(bed: Bed) {
    let [client, rival] = bed.clients().await;
    let mut first = Call::hold(rival.lock(KEY)).await;
    let mut parked = Box::pin(token(client.lock(KEY).ttl(SHORT).wait(SHORT)));
    assert!((&mut parked).now_or_never().is_none());
    first.finish().await.unwrap();
    let is_taken = async || !rival.admin().inspect(KEY).await.unwrap().holders.is_empty();
    eventually("the parked call has the key", is_taken).await;

    let mut second = Call::hold(rival.lock(KEY)).await;
    assert!(tokio::time::timeout(A_WHILE, &mut parked).await.is_err());
    second.finish().await.unwrap();
    assert!(promptly(parked).await.unwrap() > second.token());
}

pub async fn a_call_parked_between_two_keys_gives_the_first_back(bed: Bed) {
    let [client, rival] = bed.clients().await;
    let mut blocker = Call::hold(rival.lock("b")).await;
    let mut parked = Box::pin(token(client.lock_all(&["a", "b"]).ttl(SHORT)));
    let has_first = async || !rival.admin().inspect("a").await.unwrap().holders.is_empty();
    tokio::select! {
        result = &mut parked => panic!("{result:?}"),
        () = sleep(A_WHILE).then(|()| eventually("it has the first key", has_first)) => {}
    }
    promptly(token(rival.lock("a"))).await.unwrap();
    blocker.finish().await.unwrap();
    promptly(parked).await.unwrap();
}
