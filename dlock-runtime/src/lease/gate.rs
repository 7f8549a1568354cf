//! Keeps apart the calls that are nested in one body on one key.

use once_cell::race::OnceBox;
use tokio::sync::{Semaphore, SemaphorePermit};

/// How much of a gate a call takes.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Share {
    Reader = 1,
    Whole = 1 << 28,
}

/// A read/write lock that admits in order of arrival, and that any thread may leave. It takes no
/// room until it is used, which most never are.
#[derive(Default)]
pub(crate) struct Gate(OnceBox<Semaphore>);

impl Gate {
    fn shares(&self) -> &Semaphore {
        self.0.get_or_init(|| Box::new(Semaphore::new(Share::Whole as usize)))
    }

    /// Enters if there is room and nobody waits.
    pub(crate) fn try_enter(&self, share: Share) -> bool {
        self.shares().try_acquire_many(share as u32).map(SemaphorePermit::forget).is_ok()
    }

    /// Enters after those who already wait. Cancelling it takes nothing.
    pub(crate) async fn enter(&self, share: Share) {
        _ = self.shares().acquire_many(share as u32).await.map(SemaphorePermit::forget);
    }

    pub(crate) fn leave(&self, share: Share) {
        self.shares().add_permits(share as usize);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        sync::{
            Arc,
            atomic::{AtomicU64, Ordering::SeqCst},
        },
    };

    use futures_util::poll;
    use tokio::task::JoinSet;

    use super::{Share::*, *};

    #[tokio::test]
    async fn a_reader_does_not_overtake_a_waiting_writer() {
        let gate = Gate::default();
        assert!(gate.try_enter(Reader) && gate.try_enter(Reader) && !gate.try_enter(Whole));
        let (mut writer, mut reader) = (pin!(gate.enter(Whole)), pin!(gate.enter(Reader)));
        assert!(poll!(&mut writer).is_pending() && !gate.try_enter(Reader));
        gate.leave(Reader);
        assert!(poll!(&mut reader).is_pending() && poll!(&mut writer).is_pending());
        gate.leave(Reader);
        assert!(poll!(&mut writer).is_ready() && poll!(&mut reader).is_pending());
        gate.leave(Whole);
        assert!(poll!(&mut reader).is_ready() && gate.try_enter(Reader));
    }

    #[tokio::test]
    async fn a_reader_that_is_not_polled_holds_up_no_other() {
        let gate = Gate::default();
        assert!(gate.try_enter(Whole));
        let (mut first, mut second) = (pin!(gate.enter(Reader)), pin!(gate.enter(Reader)));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        gate.leave(Whole);
        assert!(poll!(&mut second).is_ready() && poll!(pin!(gate.enter(Reader))).is_ready());
    }

    #[tokio::test]
    async fn a_cancelled_waiter_makes_way_for_the_next() {
        let gate = Gate::default();
        assert!(gate.try_enter(Reader));
        let (mut writer, mut reader) = (Box::pin(gate.enter(Whole)), pin!(gate.enter(Reader)));
        assert!(poll!(&mut writer).is_pending() && poll!(&mut reader).is_pending());
        drop(writer);
        assert!(poll!(&mut reader).is_ready() && gate.try_enter(Reader));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
    async fn a_writer_is_alone_and_no_wake_up_is_lost() {
        let shared = Arc::new((Gate::default(), AtomicU64::new(0)));
        let task = |share: Share| {
            let shared = Arc::clone(&shared);
            async move {
                let (gate, inside) = &*shared;
                for _ in 0..2000 {
                    if !gate.try_enter(share) {
                        gate.enter(share).await;
                    }
                    assert!(
                        inside.fetch_add(share as u64, SeqCst) + (share as u64) <= Whole as u64
                    );
                    tokio::task::yield_now().await;
                    inside.fetch_sub(share as u64, SeqCst);
                    gate.leave(share);
                }
            }
        };
        let tasks: JoinSet<_> = [Whole, Reader].repeat(4).into_iter().map(task).collect();
        let limit = std::time::Duration::from_secs(60);
        tokio::time::timeout(limit, tasks.join_all()).await.expect("every task gets its turns");
        assert!(shared.0.try_enter(Whole));
    }
}
