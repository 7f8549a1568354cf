//! One process leads, and the others stand by.
//!
//! Run it in two terminals and stop the leader. After Ctrl-C or SIGTERM the other takes over at
//! once; after SIGKILL, within the `ttl`.

mod common;

use std::{process, time::Duration};

use anyhow::Result;
use dlock_runtime::{Lease, Lock, LockError};

const KEY: &str = "scheduler";

/// Runs for as long as this process leads. It is dropped if the lease is lost, and called again
/// when the process is elected again.
async fn schedule(lease: Lease) {
    println!("leading with token {}; stop me with Ctrl-C", lease.token());
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    for tick in 1..u64::MAX {
        ticks.tick().await;
        println!("tick {tick}");
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    common::install().await?;
    let terminated = common::terminated()?;
    if let Some(leader) = Lock::new(KEY).leader().await? {
        println!("standing by: pid {} on {} leads", leader.pid, leader.host);
    }
    let shutdown = tokio::spawn(async {
        terminated.await;
        dlock_runtime::shutdown(Duration::from_secs(5)).await;
    });
    match Lock::new(KEY).ttl(Duration::from_secs(10)).label("scheduler").lead(schedule).await {
        Err(LockError::ShuttingDown { .. }) => shutdown.await?,
        other => other?,
    }
    println!("pid {} has stepped down", process::id());
    Ok(())
}
