//! When to speak to a silent peer, and when to give up.
//!
//! Probes between all pairs would grow with the square of the job. So where both ends have many peers,
//! and nothing waits for the other, the probe is put off by as much as keeps each end's rate level.

use std::time::Duration;

use crate::{transport::lane::Jitter, verbs::raw::Time};

const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// An endpoint with up to this many peers probes them all in time.
const FEW_PEERS: usize = 8;

/// How many rounds of probes an endpoint with that many peers may leave out.
pub(super) fn crowd(peers: usize) -> u16 {
    (peers.saturating_sub(1) / FEW_PEERS).try_into().unwrap_or(u16::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Delay {
    Forbidden,
    Allowed,
    Taken,
}

/// Silence is added up from the pauses between our own attempts, not read off the clock, so that a
/// process that was stopped does not fail all its peers when it runs again.
#[derive(Debug)]
pub(super) struct Liveness {
    timeout: Duration,
    silence: Duration,
    pause: Duration,
    jitter: Jitter,
    /// Of the next probe.
    delay: Delay,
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
            delay: Delay::Forbidden,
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
            (self.pause, self.delay) = (self.timeout / 3, Delay::Allowed);
            self.due = now.saturating_add(self.pause);
        }
    }

    /// Call first when due. Returns whether it has put the probe off, by up to that many rounds.
    pub fn put_off(&mut self, now: Time, rounds: u16) -> bool {
        let is_put_off = self.delay == Delay::Allowed && rounds != 0;
        self.delay = if is_put_off { Delay::Taken } else { Delay::Forbidden };
        if is_put_off {
            self.due = now.saturating_add(self.jitter.shorten(self.pause * rounds.into()));
        }
        is_put_off
    }

    /// Something waits for the peer, so the next probe goes in time, or now if that has passed.
    pub fn watch(&mut self, now: Time) {
        if std::mem::replace(&mut self.delay, Delay::Forbidden) == Delay::Taken {
            self.due = now;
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
