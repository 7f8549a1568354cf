//! Claims that the commit of their holder's transaction removes, which saves the release.
//!
//! A sealed claim is held, but has no line: once the commit is sent it may be gone from the store,
//! so it must never be handed to another call.

use std::sync::Arc;

use super::{Driver, Tenure, claim::Phase};

impl Driver {
    /// Seals the claims of `tenure`, unless one needs more of a release than to be removed: it has
    /// calls waiting behind it, a `min_hold`, or an append that may yet arrive again.
    pub(crate) fn seal(self: &Arc<Self>, tenure: &Tenure) -> bool {
        self.with(|state| {
            let serials = tenure.claims();
            let plain = serials.iter().all(|serial| {
                state.claims.get(serial).is_some_and(|claim| {
                    claim.phase == Phase::Held
                        && claim.keep.is_none()
                        && !claim.doubtful
                        && claim.line.is_some_and(|line| state.lines[line].seats.is_empty())
                })
            });
            plain && serials.into_iter().all(|serial| state.detach(serial).is_none())
        })
    }

    /// Notes that the sealed claims of `tenure` have been removed.
    pub(crate) fn removed(self: &Arc<Self>, tenure: &Tenure) {
        self.with(|state| tenure.claims().into_iter().for_each(|serial| state.forget(serial)));
    }
}
