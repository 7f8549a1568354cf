//! One candidate leads at a time.

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::harness::*;

/// Campaigns for good. Gives the lease of each term.
fn campaign(lock: Lock) -> UnboundedReceiver<Lease> {
    let (elected, terms) = unbounded_channel();
    tokio::spawn(lock.lead(move |lease| {
        let _ = elected.send(lease);
        std::future::pending::<()>()
    }));
    terms
}

pub async fn shutdown_hands_over_at_once_and_others_can_ask_who_leads(bed: Bed) {
    let [first, second] = bed.clients().await;
    let leader = async || second.lock(KEY).leader().await.unwrap().unwrap().function;
    let term = promptly(campaign(first.lock(KEY).label("first")).recv()).await.unwrap();
    let mut second_terms = campaign(second.lock(KEY).label("second"));
    bed.queued(&second, 1).await;
    assert!(second_terms.is_empty());
    assert_eq!(leader().await, "first");

    promptly(first.shutdown(LONG)).await;
    let next_term = promptly(second_terms.recv()).await.unwrap();
    assert!(!term.is_held() && next_term.token() > term.token());
    assert_eq!(leader().await, "second");
}

pub async fn a_leader_that_listens_for_the_shutdown_gets_the_grace(bed: Bed) {
    let [client, rival] = bed.clients().await;
    let (elected, mut terms) = unbounded_channel();
    let leader = tokio::spawn(client.lock(KEY).lead(move |lease| {
        elected.send(()).unwrap();
        async move {
            lease.stopping().await;
            sleep(A_WHILE).await;
            now()
        }
    }));
    promptly(terms.recv()).await.unwrap();
    let mut next = Call::spawn(rival.lock(KEY));
    bed.queued(&rival, 1).await;
    promptly(client.shutdown(LONG)).await;
    assert!(leader.await.unwrap().unwrap() < next.started().await);
}

pub async fn a_leader_that_loses_its_lease_campaigns_again(bed: Bed) {
    let client = bed.fragile_client().await;
    let mut terms = campaign(client.lock(KEY).ttl(SHORT));
    let first = promptly(terms.recv()).await.unwrap();
    bed.outage(promptly(first.lost())).await;
    assert!(promptly(terms.recv()).await.unwrap().token() > first.token());
}

pub async fn a_killed_leader_is_replaced(bed: Bed) {
    let [mut leader, mut candidate] = bed.workers();
    let (first_token, _) = leader.begin(Job::Lead).started();
    candidate.begin(Job::Lead).stays_quiet(A_WHILE);
    leader.process.kill();
    assert!(candidate.started().0 > first_token);
}
