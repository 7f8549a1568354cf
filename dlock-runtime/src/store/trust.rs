//! A deadline that many leases share.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use smallvec::SmallVec;

use super::Moment;

/// How long a store's word can be relied on without hearing from it again.
///
/// A store that can lose data or be deposed makes one per incarnation of a server, attaches it to
/// its answers, and extends it from a heartbeat. No lease outlasts the trust of its last answer.
#[derive(Clone, Debug)]
pub struct Trust(Arc<(AtomicU64, SmallVec<Trust, 3>)>);

impl Trust {
    /// Trust that ends at `until`, which should already allow for drift: see
    /// [`Moment::lease_end`].
    #[must_use]
    pub fn new(until: Moment) -> Self {
        Self(Arc::new((AtomicU64::new(until.0), SmallVec::new())))
    }

    /// Trust that ends with the first of `parts`, as that in a quorum does.
    pub fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(Arc::new((AtomicU64::new(Moment::NEVER.0), parts.into_iter().collect())))
    }

    /// What it was made of by [`all`](Self::all).
    #[must_use]
    pub fn parts(&self) -> &[Self] {
        &self.0.1
    }

    /// Moves the end later. Returns `false` if it has passed: lapsed trust never comes back, so
    /// the store must make another.
    #[must_use]
    pub fn extend(&self, until: Moment) -> bool {
        let later = |end| (Moment::now().0 < end).then(|| until.0.max(end));
        self.0.0.try_update(SeqCst, SeqCst, later).is_ok()
    }

    /// When it ends.
    #[must_use]
    pub fn until(&self) -> Moment {
        let (own, parts) = &*self.0;
        parts.iter().map(Self::until).fold(Moment(own.load(SeqCst)), Ord::min)
    }
}

/// Only clones are equal.
impl PartialEq for Trust {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
