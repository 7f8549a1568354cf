//! How long a session is sure to live.
//!
//! The leader expires a session one timeout after it last heard of it. It hears of requests to a
//! follower only when it next pings that follower, up to half a tick later; a write that passes
//! through the follower doesn't count. So a request proves something only once a write, sent a
//! `relay` after its answer, has reached the quorum. A server that stands alone has no `relay`.

use std::{collections::VecDeque, time::Duration};

use crate::store::Moment;

/// Requests remembered per timeout.
const GRAIN: u32 = 64;

pub(super) struct Tenure {
    timeout: Duration,
    relay: Duration,
    /// The leader has heard of the session at this moment or later.
    heard: Moment,
    /// When the latest write that reached the quorum was sent.
    confirmed: Moment,
    /// Requests that the leader may not have heard of: when each was sent and answered.
    touches: VecDeque<(Moment, Moment)>,
}

impl Tenure {
    /// For a session that was opened or resumed after `dialled`, which the leader does itself.
    pub(super) fn new(timeout: Duration, relay: Duration, dialled: Moment) -> Self {
        Self { timeout, relay, heard: dialled, confirmed: dialled, touches: VecDeque::new() }
    }

    /// Notes a request that the server answered.
    pub(super) fn touch(&mut self, sent: Moment, answered: Moment) {
        if self.touches.back().is_none_or(|(last, _)| sent.since(*last) >= self.timeout / GRAIN) {
            self.touches.push_back((sent, answered));
        }
        if self.touches.len() > GRAIN as usize {
            self.touches.pop_front();
        }
    }

    /// Notes a write that reached the quorum.
    pub(super) fn confirm(&mut self, sent: Moment, answered: Moment) {
        self.confirmed = self.confirmed.max(sent);
        if self.relay.is_zero() {
            self.heard = self.confirmed;
            return;
        }
        let relay = self.relay;
        while let Some((touch, _)) = self.touches.pop_front_if(|(_, at)| *at + relay <= sent) {
            self.heard = self.heard.max(touch);
        }
        self.touch(sent, answered);
    }

    /// Whether a write at `now` would add little.
    pub(super) fn is_fresh(&self, now: Moment) -> bool {
        let recent = (self.timeout / 10).min(Duration::from_millis(500));
        now.since(self.confirmed) < recent && self.lease(now) > self.timeout / 2
    }

    /// How long the session lives at least, counted from `start`.
    pub(super) fn lease(&self, start: Moment) -> Duration {
        let spent = start.since(self.heard);
        self.timeout.saturating_sub(spent + spent / 100)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const TIMEOUT: u64 = 4000;

    fn at(millis: u64) -> Moment {
        Moment(0) + Duration::from_millis(millis)
    }

    fn tenure(relay: u64) -> Tenure {
        Tenure::new(Duration::from_millis(TIMEOUT), Duration::from_millis(relay), at(0))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_lease_ends_in_time_though_the_follower_dies_before_its_next_ping(
            ping in 1..=1000u64,
            requests in vec((0..3000u64, 0..50u64, any::<bool>()), 1..40),
        ) {
            let mut tenure = tenure(1000);
            let (mut now, mut touched, mut heard) = (0, None, 0);
            for (pause, round_trip, writes) in requests {
                let sent = now + pause;
                now = sent + round_trip;
                if let Some(relayed) = touched.take_if(|relayed| *relayed <= sent) {
                    heard = relayed;
                }
                touched.get_or_insert((now / ping + 1) * ping);
                if writes {
                    tenure.confirm(at(sent), at(now));
                } else {
                    tenure.touch(at(sent), at(now));
                }
                let lease = tenure.lease(at(sent));
                prop_assert!(lease.is_zero() || at(sent) + lease <= at(heard + TIMEOUT));
            }
        }
    }

    #[test]
    fn reads_alone_extend_no_lease() {
        for relay in [0, 1000] {
            let mut tenure = tenure(relay);
            (1..=TIMEOUT).for_each(|now| tenure.touch(at(now), at(now)));
            assert_eq!(tenure.lease(at(TIMEOUT)), Duration::ZERO);
        }
    }

    #[test]
    fn a_lone_server_gives_the_whole_timeout() {
        let mut tenure = tenure(0);
        tenure.confirm(at(3000), at(3010));
        assert_eq!(tenure.lease(at(3000)), Duration::from_millis(TIMEOUT));
    }
}
