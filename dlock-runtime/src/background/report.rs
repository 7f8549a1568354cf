//! Keeps the program's subscriber and metrics recorder away from the work that keeps locks.
//!
//! They may block or panic, as on a full pipe or disk. So whatever dlock has to report from its own
//! thread, or while it holds a mutex, is queued for a thread that does nothing else.

use std::{
    cell::OnceCell,
    fmt::{self, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use tracing::{
    Dispatch, Event, Level, Metadata,
    dispatcher::{self, DefaultGuard},
    field::Field,
    level_filters::LevelFilter,
    span,
    subscriber::{Interest, NoSubscriber, Subscriber},
};

/// How many reports may wait for a subscriber that blocks. Later ones are dropped, and counted.
const BACKLOG: usize = 10_000;

static WAITING: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// Runs the program's code, and carries on if that panics. The panic hook has reported it.
#[inline]
pub(crate) fn shielded(work: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(work));
}

/// Logs `line` about `backend` as a warning, for information or else for debugging. A subscriber
/// that blocks or panics on it harms no lock.
pub fn log(level: Level, backend: &str, line: impl fmt::Display) {
    let (backend, line) = (backend.to_owned(), line.to_string());
    report(move || match level {
        Level::ERROR | Level::WARN => tracing::warn!(target: "dlock", backend, "{line}"),
        Level::INFO => tracing::info!(target: "dlock", backend, "{line}"),
        _ => tracing::debug!(target: "dlock", backend, "{line}"),
    });
}

/// Runs `line`, which logs or records something, on a thread that is kept for that.
pub(crate) fn report(line: impl FnOnce() + Send + 'static) {
    type Report = Box<dyn FnOnce() + Send>;
    static QUEUE: LazyLock<mpsc::Sender<Report>> = LazyLock::new(|| {
        let (queue, reports) = mpsc::channel();
        let run = move || reports.into_iter().for_each(deliver);
        _ = thread::Builder::new().name("dlock-log".into()).spawn(run);
        queue
    });

    if WAITING.fetch_add(1, SeqCst) >= BACKLOG || QUEUE.send(Box::new(line)).is_err() {
        WAITING.fetch_sub(1, SeqCst);
        DROPPED.fetch_add(1, SeqCst);
    }
}

fn deliver(report: impl FnOnce()) {
    shielded(report);
    if let count @ 1.. = DROPPED.swap(0, SeqCst) {
        shielded(|| tracing::warn!(target: "dlock", count, "reports dropped: logging is too slow"));
    }
    WAITING.fetch_sub(1, SeqCst);
}

/// Waits until no report is queued.
pub(crate) async fn delivered() {
    while WAITING.load(SeqCst) > 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// From now on, queues what other crates and custom stores log on this thread.
///
/// It does nothing until the program has a subscriber, because `tracing` stops passing events to
/// the `log` crate once any thread has one.
pub(crate) fn divert_this_thread() {
    thread_local!(static DIVERTED: OnceCell<DefaultGuard> = const { OnceCell::new() });
    DIVERTED.with(|diverted| {
        if diverted.get().is_none() && !dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
            let diverter = Dispatch::new(Diverter(dispatcher::get_default(Dispatch::clone)));
            diverted.get_or_init(|| dispatcher::set_default(&diverter));
        }
    });
}

/// Stands in for the program's subscriber on one thread. It queues events, and ignores spans.
struct Diverter(Dispatch);

impl Subscriber for Diverter {
    /// `tracing` caches the subscribers' joint interest for all threads, so this must not alter it.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.0.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut text) = (event.metadata(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = write!(text, " {field}={value:?}");
        });
        report(move || match (metadata.target(), *metadata.level()) {
            _ if !dispatcher::get_default(|subscriber| subscriber.enabled(metadata)) => {}
            (from, Level::ERROR | Level::WARN) => tracing::warn!(target: "dlock", "{from}:{text}"),
            (from, _) => tracing::debug!(target: "dlock", "{from}:{text}"),
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
