//! Takes a call's keys from the store.
//!
//! A call waits for one key at a time, in key order, and never while it holds a later one, so no
//! two calls deadlock. Between waits it tries many keys at once without queueing, and gives back
//! those past the first that was taken. Uncontended, any number of keys cost one round trip. The
//! window starts at one after a wait and doubles, so contended keys cost linear work too.

use std::{future::poll_fn, ops::Range, sync::Arc, task::Poll, time::Duration};

use smallvec::SmallVec;

use super::patience::Patience;
use crate::{
    LockError,
    driver::{Errand, Progress, Refusal, Tenure, Terms},
    lease::hold::{Hold, Origin},
    store::Moment,
};

/// Claims every part of `hold` that was not re-entered. Without `claims` it only registers the
/// call, so that shutdown waits for it.
pub(super) async fn claim_rest(
    hold: &mut Hold,
    terms: Terms,
    claims: bool,
    max_hold: Option<Duration>,
    patience: &mut Patience,
    began: Moment,
) -> Result<(), LockError> {
    let tenure = Arc::clone(hold.tenure.insert(Arc::new(Tenure::new())));
    let deadline = patience.start(began);
    if hold.backend.registry.stopping().is_raised() {
        return Err(error(hold, 0, Refusal::ShuttingDown, patience));
    }
    let wanted: SmallVec<[usize; 2]> = (0..hold.parts.len())
        .filter(|&part| claims && matches!(hold.parts[part].origin, Origin::None))
        .collect();
    let patient = !patience.wait.is_zero();
    let (mut next, mut window) = (0, wanted.len());
    loop {
        let slots = next..wanted.len().min(next + window);
        let queue = patient && slots.len() == 1;
        let keys = wanted[slots.clone()].iter().map(|&part| &hold.parts[part].key);
        let terms = Terms { queue, hand_off: queue && terms.hand_off, ..terms };
        let max_hold = max_hold.filter(|_| slots.end == wanted.len());
        let errand = hold.backend.driver().ask(&tenure, keys, terms, deadline, max_hold);
        match grants(hold, &tenure, &wanted, slots.clone(), errand, patience).await {
            Ok(()) if slots.end == wanted.len() || tenure.signal.is_raised() => return Ok(()),
            Ok(()) => (next, window) = (slots.end, window * 2),
            Err((slot, Refusal::Busy(_))) if patient && !queue => {
                hold.backend.driver().give_back(&tenure, slot);
                Arc::clone(&tenure).settled().await;
                (next, window) = (slot, 1);
            }
            Err((slot, refusal)) => {
                // A store that answers will have freed the other keys when the caller hears.
                if let Refusal::Busy(_) = refusal {
                    tenure.left(hold.end_alone()).await;
                }
                return Err(error(hold, wanted[slot], refusal, patience));
            }
        }
    }
}

/// Waits for `slots` in order, up to the first that is refused or outlasts the caller's patience.
async fn grants(
    hold: &mut Hold,
    tenure: &Tenure,
    wanted: &[usize],
    slots: Range<usize>,
    mut errand: Errand,
    patience: &mut Patience,
) -> Result<(), (usize, Refusal)> {
    for slot in slots {
        let granted = poll_fn(|cx| {
            loop {
                return match tenure.progress(slot, &mut errand, cx) {
                    Progress::Granted(token) => Poll::Ready(Ok(token)),
                    Progress::Refused(refusal) => Poll::Ready(Err((slot, refusal))),
                    Progress::Stalled if patience.poll(cx, &hold.backend).is_ready() => {
                        match hold.backend.driver().obstacle(tenure, slot) {
                            Some(refusal) => Poll::Ready(Err((slot, refusal))),
                            None => continue,
                        }
                    }
                    Progress::Stalled | Progress::Asking => Poll::Pending,
                };
            }
        });
        let token = granted.await?;
        let part = &mut hold.parts[wanted[slot]];
        (*part.token.get_mut(), part.origin) = (token, Origin::Claim(slot as u32));
    }
    Ok(())
}

pub(super) fn error(hold: &Hold, part: usize, refusal: Refusal, patience: &Patience) -> LockError {
    let (key, backend) = (hold.parts[part].key.to_string(), hold.backend.name().to_owned());
    match refusal {
        Refusal::Busy(holder) => LockError::Busy { key, backend, holder, waited: patience.wait },
        Refusal::Store(error) => LockError::from_store(&key, &backend, &error),
        Refusal::ShuttingDown => LockError::ShuttingDown { key, backend },
    }
}
