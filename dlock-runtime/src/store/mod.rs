//! What a backend implements: a queue of expiring claims per key.
//!
//! A store appends a claim, renews it, removes it, and tells those behind. It decides nothing
//! else: who holds a key follows from the [grant rule](grant), and retries, deadlines, batching
//! and renewal belong to the driver. Implement [`Connect`], [`Store`] and [`Link`], and name the
//! result with [`BackendConfig::custom`](crate::BackendConfig::custom).
//!
//! # What every store guarantees
//!
//! - Each request is atomic and idempotent by claim id, and may arrive late, twice, or on several
//!   links at once.
//! - A key's queue is ordered by ticket. A new ticket is greater than every earlier one of its
//!   key, whatever was cleaned up or restarted between, and below 2<sup>53</sup>.
//! - A claim expires by the store's clock, no sooner than the lease it was last answered with.
//!   Whoever passes an expired claim removes it, and no renewal brings it back.

mod claim;
mod error;
mod events;
pub mod grant;
mod inspect;
mod request;
mod trust;

use std::{any::Any, sync::Arc, time::Duration};

pub use async_trait::async_trait;

pub(crate) use self::events::Listener;
pub use self::{
    claim::{Claim, ClaimId, Front, Mode, Owner, Ticket},
    error::{StoreError, StoreErrorKind},
    events::Events,
    inspect::{Finding, Record, Scan, Severity},
    request::{Action, Answer, Live, Request},
    trust::Trust,
};
use crate::{BackendConfig, Tls};
pub use crate::{clock::Moment, key::Key};

/// Opens a store. Runs once per backend, on dlock's own thread.
#[async_trait]
pub trait Connect: Send + Sync + 'static {
    /// Reaches the store, checks its format, and prepares it for first use.
    ///
    /// Tasks spawned here live on dlock's thread. They must not block it, and must end when the
    /// store is dropped.
    async fn connect(&self, setup: Setup) -> Result<Arc<dyn Store>, StoreError>;
}

/// What a store is opened with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The backend's name, for log lines.
    pub name: String,
    /// Keeps applications on one server apart: 1 to 64 ASCII letters, digits, `-`, `_` or `.`,
    /// starting with a letter or digit.
    pub namespace: String,
    /// The URL and the options beside it.
    pub config: BackendConfig,
    /// Where the store sends news that nobody asked for.
    pub events: Events,
}

impl Setup {
    /// The backend's [`tls`](BackendConfig::tls) setting. A store that can't honour one must refuse
    /// to connect.
    #[must_use]
    pub fn tls(&self) -> Option<&Tls> {
        self.config.tls.as_ref()
    }
}

/// An open store. Its async methods run on dlock's thread, under a deadline.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// What the store can do, and how to drive it.
    fn profile(&self) -> Profile;

    /// A link that connects on first use, on the runtime that uses it.
    fn link(&self) -> Box<dyn Link>;

    /// Which server has `key`. Servers get batches of their own, so that a frozen one holds up no
    /// other. The answer may be stale: any link must still serve any key. It is asked
    /// under the driver's mutex, so it must not block or panic.
    fn partition(&self, _key: &Key) -> usize {
        0
    }

    /// Refuses at start-up a `ttl` that the store could not honour.
    async fn check_ttl(&self, _ttl: Duration) -> Result<(), StoreError> {
        Ok(())
    }

    /// Every unexpired claim of `key`, in ticket order.
    async fn inspect(&self, key: &Key) -> Result<Vec<Record>, StoreError>;

    /// About `limit` of the keys that start with `prefix` and have unexpired claims. `cursor`
    /// comes from the previous page. One call does a bounded amount of work on the server.
    async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Scan, StoreError>;

    /// Marks the claim with `ticket` so that renewals answer [`Answer::Revoked`], leaving its
    /// expiry as it is. A kept claim is removed instead. Returns whether there was such a claim.
    async fn revoke(&self, key: &Key, ticket: Ticket) -> Result<bool, StoreError>;

    /// Succeeds if the store could grant a free key now.
    async fn health(&self) -> Result<(), StoreError>;

    /// Checks rights and server settings.
    async fn diagnose(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(Vec::new())
    }
}

/// One connection, with one batch in flight at a time.
#[async_trait]
pub trait Link: Send {
    /// Applies `batch` and returns one answer per request, in order. A claim appears at most once
    /// in a batch. Removals should take effect before appends to the same key.
    ///
    /// After an `Err`, or if this future is dropped, the link is dropped and any part of the batch
    /// may or may not have been applied.
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError>;
}

/// What a store can do, and how to drive it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Where batches are sent from.
    pub placement: Placement,
    /// How many batches to keep in flight per runtime and partition.
    pub links: usize,
    /// The most requests in one batch.
    pub batch: usize,
    /// Whether the removals of uncontended claims go in batches of their own, for a store that
    /// serves those faster than a mixed one.
    pub removals_apart: bool,
    /// How long a batch may take, connecting included. After a time-out it gets up to four times
    /// this. It is also the default of [`BackendConfig::timeout`], and is raised to that.
    pub timeout: Duration,
    /// Whether claims expire by themselves. If not, a removal is retried until it succeeds.
    pub expires: bool,
    /// Whether the store keeps arrival order.
    pub fairness: Fairness,
    /// Whether the store can count permits.
    pub permits: bool,
    /// Whether the store offers the `row` and `optimistic` strategies.
    pub transactions: bool,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            placement: Placement::Caller,
            links: 2,
            batch: 512,
            removals_apart: false,
            timeout: Duration::from_secs(2),
            expires: true,
            fairness: Fairness::Optional,
            permits: true,
            transactions: false,
        }
    }
}

/// Where a store's batches are sent from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Acquire and release on the caller's runtime, the rest on dlock's thread.
    Caller,
    /// Everything on dlock's thread.
    Keeper,
    /// Wherever the request arises, for a store whose [`Link::apply`] never waits.
    Inline,
}

/// Whether a store keeps arrival order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fairness {
    /// It can't: `fair = true` is an error.
    Unsupported,
    /// On request.
    Optional,
    /// Unless `fair = false`.
    Default,
}
