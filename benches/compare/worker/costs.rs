//! Measures that a worker takes of itself.

use std::{
    fs,
    future::ready,
    hint::black_box,
    time::{Duration, Instant},
};

use dlock_runtime::{Guard, Lock, LockError, distributed_lock};
use futures_util::{StreamExt, future::join_all, stream};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, Semaphore};

use crate::team::median;

/// Longer than the default `ttl`, so that a lock which is not renewed is lost.
const HOLD: Duration = Duration::from_secs(31);
/// How many locks are being taken at any one time.
const AT_ONCE: usize = 1000;

/// Holds `locks` locks by their guards. Gives the seconds to take them, how many were lost, the
/// resident bytes for each, and the share of a core used meanwhile.
pub async fn keep(locks: u64) -> [f64; 4] {
    let takes = stream::iter(0..locks).map(|n| Lock::new(format_args!("held:{n}")).acquire());
    let guards = takes.buffer_unordered(AT_ONCE).map(Result::unwrap).collect::<Vec<_>>();
    hold(locks, guards, async |guards| {
        let releases = stream::iter(guards).map(Guard::release).buffer_unordered(AT_ONCE);
        releases.filter(|released| ready(released.is_err())).count().await
    })
    .await
}

/// As [`keep`], with each lock held by a spawned task that waits in an attribute's body.
pub async fn park(locks: u64) -> [f64; 4] {
    static TAKING: Semaphore = Semaphore::const_new(AT_ONCE);
    static ENDED: Notify = Notify::const_new();

    #[distributed_lock(key = "held:{n}")]
    async fn parked(n: u64) -> Result<(), LockError> {
        let ended = ENDED.notified();
        TAKING.add_permits(1);
        ended.await;
        Ok(())
    }

    let tasks = async {
        let mut tasks = Vec::new();
        for n in 0..locks {
            TAKING.acquire().await.expect("it stays open").forget();
            tasks.push(tokio::spawn(parked(n)));
        }
        drop(TAKING.acquire_many(AT_ONCE as u32).await);
        tasks
    };
    hold(locks, tasks, async |tasks| {
        ENDED.notify_waiters();
        join_all(tasks).await.into_iter().filter(|ended| !matches!(ended, Ok(Ok(())))).count()
    })
    .await
}

/// `release` gives how many had been lost.
async fn hold<T>(
    locks: u64,
    take: impl Future<Output = T>,
    release: impl AsyncFnOnce(T) -> usize,
) -> [f64; 4] {
    let (before, start) = (resident(), Instant::now());
    let held = take.await;
    let (seconds, cpu_before) = (start.elapsed().as_secs_f64(), cpu());
    tokio::time::sleep(HOLD).await;
    let (cpu, bytes) = ((cpu() - cpu_before).div_duration_f64(HOLD), resident() - before);
    [seconds, release(held).await as f64, bytes / locks as f64, cpu]
}

#[distributed_lock(key = "order:{id}")]
async fn inner(id: u64) -> Result<u64, LockError> {
    Ok(id)
}

/// Gives the seconds for a re-entry, those for a local mutex, and their ratio.
#[distributed_lock(key = "order:7", on_error = |error| panic!("{error}"))]
pub async fn reenter() -> [f64; 3] {
    async fn time(mut cycle: impl AsyncFnMut()) -> f64 {
        const CYCLES: u32 = 200_000;
        let start = Instant::now();
        for _ in 0..CYCLES {
            cycle().await;
        }
        start.elapsed().as_secs_f64() / f64::from(CYCLES)
    }

    let (mutex, mut rounds) = (tokio::sync::Mutex::new(0), Vec::new());
    for _ in 0..15 {
        let ours = time(async || _ = inner(black_box(7)).await.expect("a re-entry")).await;
        let theirs = time(async || *black_box(&mutex).lock().await += 1).await;
        rounds.push([ours, theirs, ours / theirs]);
    }
    [0, 1, 2].map(|figure| median(rounds.iter().map(|round| round[figure])))
}

fn resident() -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect("Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).expect("VmRSS");
    line.trim_end_matches("kB").trim().parse::<f64>().expect("a size") * 1024.0
}

fn cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("a time")
}
