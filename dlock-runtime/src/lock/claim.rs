//! Takes a call's keys from the store.
//!
//! A call waits for one key at a time, in key order, and never while it holds a later one, so no
//! two calls deadlock. Between waits it tries many keys at once without queueing, and gives back
//! those past the first that was taken. Uncontended, any number of keys cost one round trip. The
//! window starts at one after a wait and doubles, so contended keys cost linear work too.
//!
//! Calls that try several keys once could each get some and all give up. So such a call gives up
//! only when it is refused while it holds nothing: first it gives everything back, and tries the
//! refused key alone. Whoever has that key then either wins, or gives up later. The last one wins.

use std::{future::poll_fn, ops::Range, sync::Arc, task::Poll};

use smallvec::SmallVec;

use super::patience::{Patience, pause};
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
    patience: &mut Patience,
    began: Moment,
) -> Result<(), LockError> {
    let tenure = Arc::clone(hold.tenure.insert(Arc::new(Tenure::new())));
    let deadline = patience.start(began);
    if !terms.nested && hold.backend.registry.stopping().is_raised() {
        return Err(error(hold, 0, Refusal::ShuttingDown, patience));
    }
    let mut wanted: SmallVec<[usize; 2]> =
        (0..hold.parts.len()).filter(|&part| claims && hold.parts[part].is_unclaimed()).collect();
    let patient = !patience.wait.is_zero();
    let (mut next, mut window, mut splits) = (0, wanted.len(), 0);
    loop {
        let slots = next..wanted.len().min(next + window);
        let queue = patient && slots.len() == 1;
        let keys = wanted[slots.clone()].iter().map(|&part| &hold.parts[part].key);
        let terms = Terms { queue, hand_off: queue && terms.hand_off, ..terms };
        let errand = hold.backend.driver().ask(&tenure, keys, terms, deadline);
        match grants(hold, &tenure, &wanted, slots.clone(), errand, patience).await {
            Ok(()) if slots.end == wanted.len() || tenure.signal.is_raised() => return Ok(()),
            Ok(()) => (next, window) = (slots.end, if patient { window * 2 } else { wanted.len() }),
            Err((slot, Refusal::Busy(_))) if patient && !queue && !patience.is_over() => {
                hold.backend.driver().give_back(&tenure, slot);
                Arc::clone(&tenure).settled().await;
                (next, window) = (slot, 1);
            }
            Err((slot, Refusal::Busy(_)))
                if !patient
                    && slots.end > 1
                    && Moment::now() < began + hold.backend.driver().timeout =>
            {
                let released = Moment::now();
                hold.backend.driver().give_back(&tenure, 0);
                Arc::clone(&tenure).settled().await;
                if splits > 0 {
                    // Rivals that keep in step would split the keys for ever.
                    let round_trip = Moment::now().since(released);
                    pause(&hold.backend, (round_trip * 4 * splits).mul_f64(fastrand::f64())).await;
                }
                wanted.swap(0, slot);
                (next, window, splits) = (0, 1, splits + 1);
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
/// If the keys are taken back it ends early, with the tenure's signal raised.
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
                    Progress::Granted(token) => Poll::Ready(Ok(Some(token))),
                    Progress::TakenBack => Poll::Ready(Ok(None)),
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
        let Some(token) = granted.await? else { break };
        let part = &mut hold.parts[wanted[slot]];
        (*part.token.get_mut(), part.origin) = (token, Origin::Claim(slot as u32));
    }
    Ok(())
}

pub(super) fn error(hold: &Hold, part: usize, refusal: Refusal, patience: &Patience) -> LockError {
    let (key, backend) = (&hold.parts[part].key, hold.backend.name());
    match refusal {
        Refusal::Busy(holder) => LockError::busy(key, backend, holder, patience.wait),
        Refusal::Store(error) => LockError::from_store(key, backend, &error),
        Refusal::ShuttingDown => LockError::shutting_down(key, backend),
    }
}
