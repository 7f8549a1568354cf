//! What a process leaves behind when it exits, and what it passes on when it forks.

use crate::harness::*;

pub async fn a_main_that_ends_in_the_middle_of_a_body_frees_its_key(bed: Bed) {
    let ([mut worker], rival) = (bed.workers(), bed.client().await);
    worker.begin(Job::Hold { ttl: LONG, work: LONG }).started();
    assert!(worker.process.wait().success());
    promptly(token(rival.lock(KEY))).await.unwrap();
}

pub async fn an_exit_just_after_a_call_is_dropped_frees_its_key(bed: Bed) {
    let rival = bed.client().await;
    for (mut worker, polls) in bed.workers::<3>().into_iter().zip([1, 3, 5000]) {
        worker.begin(Job::Exit { polls }).stays_quiet(PROMPTLY);
        promptly(token(rival.lock(KEY))).await.unwrap();
    }
}

async fn is_kept(observer: &Client) -> bool {
    observer.admin().inspect(KEY).await.unwrap().holders.iter().any(|holder| holder.kept)
}

pub async fn shutdown_stores_a_min_hold_that_an_outage_held_up(bed: Bed) {
    let ((client, relay), observer) = tokio::join!(bed.relayed_client(), bed.client());
    client.lock(KEY).min_hold(LONG).run(async |_| relay.cut()).await.unwrap();
    let outage = async {
        sleep(millis(500)).await;
        relay.heal();
    };
    let shutdown = async {
        client.shutdown(Duration::ZERO).await;
        assert!(is_kept(&observer).await);
    };
    promptly(async { tokio::join!(outage, shutdown) }).await;
}

pub async fn an_exit_stores_a_min_hold_that_an_outage_held_up(bed: Bed) {
    let ((mut worker, relay), observer) = (bed.relayed_worker(), bed.client().await);
    worker.begin(Job::Succeed { work: A_WHILE }).started();
    relay.cut();
    assert_eq!(worker.worked().returned(), "Ok");
    std::thread::scope(|scope| {
        scope.spawn(|| worker.process.wait());
        std::thread::sleep(millis(1500));
        relay.heal();
    });
    eventually("the key is kept", async || is_kept(&observer).await).await;
}

pub async fn a_forked_child_has_no_part_in_its_parents_locks(bed: Bed) {
    let [mut worker] = bed.workers();
    assert_eq!(worker.begin(Job::Fork).returned(), "Ok");
}
