//! When to speak to a silent peer, and when to give up.

use std::time::Duration;

use crate::{transport::lane::Jitter, verbs::raw::Time};

const FIRST_PAUSE: Duration = Duration::from_millis(4);

/// Silence is added up from the pauses between our own attempts, not read off the clock, so that a
/// process that was stopped does not fail all its peers when it runs again.
#[derive(Debug)]
pub(super) struct Liveness {
    timeout: Duration,
    silence: Duration,
    pause: Duration,
    jitter: Jitter,
    pub due: Time,
}

impl Liveness {
    /// `seed` differs among the peers of the other end.
    pub fn new(timeout: Duration, seed: u32, now: Time) -> Self {
        Self {
            timeout,
            silence: Duration::ZERO,
            pause: FIRST_PAUSE,
            jitter: Jitter(seed),
            due: now + FIRST_PAUSE,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Starts to wait, for at most `timeout`, for the answer to something that was just sent.
    pub fn ask(&mut self, timeout: Duration, now: Time) {
        *self = Self::new(timeout, self.jitter.0, now);
    }

    /// The peer spoke. Unless an answer is still missing, it is left alone for a while.
    pub fn heard(&mut self, now: Time, still_asking: bool) {
        self.silence = Duration::ZERO;
        if !still_asking {
            self.pause = self.timeout / 3;
            self.due = now.saturating_add(self.pause);
        }
    }

    /// Call when due. Returns whether to try again.
    pub fn try_again(&mut self, now: Time) -> bool {
        self.silence = self.silence.saturating_add(self.pause);
        // Enough attempts that loss cannot pass for death.
        let longest = (self.timeout / 24).max(Duration::from_micros(100));
        // They close up towards the end, so that an outage that ends just in time is seen to.
        let longest =
            longest.min((self.timeout.saturating_sub(self.silence) / 2).max(longest / 16));
        self.pause = self.jitter.shorten(self.pause.saturating_mul(3).min(longest));
        self.due = now.saturating_add(self.pause);
        self.silence < self.timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(24);

    #[test]
    fn a_silent_peer_is_probed_many_times_and_given_up_at_the_timeout() {
        let mut liveness = Liveness::new(TIMEOUT, 0, Time::ZERO);
        liveness.heard(Time::ZERO, false);
        let (mut probes, mut now) = (0, liveness.due);
        while liveness.try_again(now) {
            (probes, now) = (probes + 1, liveness.due);
        }
        assert!(
            probes >= 16 && (TIMEOUT..TIMEOUT + TIMEOUT / 24).contains(&now),
            "{probes} {now:?}"
        );
    }

    #[test]
    fn our_own_absence_does_not_count_against_the_peer() {
        let mut liveness = Liveness::new(TIMEOUT, 0, Time::ZERO);
        assert!(liveness.try_again(TIMEOUT * 100));
    }
}
