//! Who makes a trip: a lane's own task, or the caller while the lane is quiet.

use std::{future::poll_fn, sync::Arc, task::Context};

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use super::{
    Driver, Tenure,
    lane::{Load, Post},
    trip::Trip,
};
use crate::process;

struct Worker {
    driver: Arc<Driver>,
    post: Post,
    /// Whether it ended by itself, rather than with its runtime.
    done: bool,
}

pub(super) fn spawn(driver: &Arc<Driver>, post: Post) {
    let runtime = post.route.0.clone();
    let worker = Worker { driver: Arc::clone(driver), post, done: false };
    runtime.as_ref().unwrap_or(driver.keeper).spawn(worker.run());
}

impl Worker {
    async fn run(mut self) {
        let Self { driver, post, done } = &mut self;
        while let Some(load) =
            poll_fn(|cx| driver.with(|state| state.next_load(post, cx.waker()))).await
        {
            let wakes_many = load.batch.len() > 1;
            Trip::new(driver, load).run().await;
            if wakes_many {
                // Their next requests then share a batch, rather than trickle out.
                tokio::task::yield_now().await;
            }
        }
        *done = true;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.done && !process::is_fork() {
            self.driver.with(|state| state.close_lane(self.post.lane));
        }
    }
}

/// A trip that the caller polls itself, which saves two task switches. If the caller stops waiting
/// it goes on as a task, so the request is never torn.
#[derive(Default)]
pub(crate) struct Errand(Option<(BoxFuture<'static, ()>, Handle)>);

impl Errand {
    pub(super) fn new(driver: &Arc<Driver>, load: Option<Load>) -> Self {
        Self(load.map(|load| {
            let runtime = load.route.0.as_ref().unwrap_or(driver.keeper).clone();
            (Box::pin(Trip::new(driver, load).run()) as _, runtime)
        }))
    }

    /// The caller must look at `tenure` next, which also has it woken again.
    pub(super) fn poll(&mut self, tenure: &Tenure, cx: &mut Context<'_>) {
        let Some((trip, runtime)) = &mut self.0 else { return };
        // The trip's socket and timer belong to a runtime that the caller may have left, and that
        // may have stopped since.
        if !Handle::try_current().is_ok_and(|current| current.id() == runtime.id()) {
            *self = Self::default();
            return;
        }
        tenure.waker.take();
        if trip.as_mut().poll(cx).is_ready() {
            self.0 = None;
        }
    }
}

impl Drop for Errand {
    #[inline]
    fn drop(&mut self) {
        if let Some((trip, runtime)) = self.0.take() {
            runtime.spawn(trip);
        }
    }
}
