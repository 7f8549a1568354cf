//! Keeps apart the calls that are nested in one body on one key.
//!
//! Nearly every gate only ever sees one call at a time, so passing it is one atomic operation, and
//! what waiters need is made when the first has to wait.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures_util::future::Either;
use once_cell::race::OnceBox;
use tokio::sync::{Notify, RwLock};

/// One waiter in [`Gate::state`]. The bits below count the shares that are taken.
const WAITER: u64 = 1 << 32;

/// How much of a gate a call takes.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Share {
    Reader = 1,
    Whole = u32::MAX,
}

/// A read/write lock that admits in order of arrival, and that any thread may leave.
#[derive(Default)]
pub(crate) struct Gate {
    state: AtomicU64,
    queue: OnceBox<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Held by those whose turn it is: a writer, or readers. A reader that is not being polled
    /// therefore holds up no other.
    turn: RwLock<()>,
    left: Notify,
}

impl Gate {
    /// Enters if there is room and nobody waits.
    #[inline]
    pub(crate) fn try_enter(&self, share: Share) -> bool {
        self.take(share, |state| state)
    }

    /// Enters after those who already wait. Cancelling it takes nothing.
    pub(crate) async fn enter(&self, share: Share) {
        struct Waiting<'a>(&'a AtomicU64);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(WAITER, SeqCst);
            }
        }

        let queue = self.queue.get_or_init(Box::default);
        self.state.fetch_add(WAITER, SeqCst);
        let _waiting = Waiting(&self.state);
        let _turn = match share {
            Share::Reader => Either::Left(queue.turn.read().await),
            Share::Whole => Either::Right(queue.turn.write().await),
        };
        loop {
            let left = queue.left.notified();
            if self.take(share, |state| state % WAITER) {
                return;
            }
            left.await;
        }
    }

    #[inline]
    pub(crate) fn leave(&self, share: Share) {
        if self.state.fetch_sub(share as u64, SeqCst) >= WAITER {
            self.queue.get().inspect(|queue| queue.left.notify_waiters());
        }
    }

    /// `in_the_way` picks the part of the state that must leave room.
    #[inline]
    fn take(&self, share: Share, in_the_way: impl Fn(u64) -> u64) -> bool {
        let share = share as u64;
        let add = |state| (in_the_way(state) + share < WAITER).then(|| state + share);
        self.state.fetch_update(SeqCst, SeqCst, add).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::Arc};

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
                    assert!(inside.fetch_add(share as u64, SeqCst) + (share as u64) < WAITER);
                    tokio::task::yield_now().await;
                    inside.fetch_sub(share as u64, SeqCst);
                    gate.leave(share);
                }
            }
        };
        let tasks: JoinSet<_> = [Whole, Reader].repeat(4).into_iter().map(task).collect();
        let limit = std::time::Duration::from_secs(60);
        tokio::time::timeout(limit, tasks.join_all()).await.expect("every task gets its turns");
        assert_eq!(shared.0.state.load(SeqCst), 0);
    }
}
