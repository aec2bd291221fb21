//! Flow control of one RC connection. Every credit is backed by a posted receive or a ring slot.
//!
//! Credits ride on any packet going back. Without such traffic they go in a packet of their own,
//! which needs a receive but no credit. One is sent only when more than half the channel window, or
//! half the ring, is owed, and credits in flight cannot be spent. So at most
//! [`CHANNEL_RESERVE`] + [`RING_RESERVE`] are unprocessed at once, and the peer sets aside as many
//! receives.

use super::wire::Violation;

/// The channel window that every connection keeps.
pub(super) const BASE_WINDOW: u8 = 4;
/// The window of an endpoint's first few connections.
pub(super) const FIRST_WINDOW: u8 = 16;
pub(super) const MAX_WINDOW: u8 = 32;
pub(super) const CHANNEL_RESERVE: usize = 1;
pub(super) const RING_RESERVE: usize = 2;

#[derive(Debug)]
pub(super) struct Credits {
    /// Sends that the peer has receives for.
    pub channel: u8,
    /// The receives that back the peer's sends here.
    pub window: u8,
    pub channel_owed: u8,
    pub ring_owed: u8,
    /// Owing this many ring slots calls for a packet; out of reach without a ring.
    ring_due_at: u8,
}

impl Credits {
    pub fn new(granted: u8, window: u8) -> Self {
        Self { channel: granted, window, channel_owed: 0, ring_owed: 0, ring_due_at: u8::MAX }
    }

    /// Starts counting for a ring of that many slots here, or for none.
    pub fn set_ring(&mut self, slots: Option<u8>) {
        self.ring_owed = 0;
        self.ring_due_at = slots.map_or(u8::MAX, |slots| slots.div_ceil(2));
    }

    /// Takes back credits that were spent.
    #[inline]
    pub fn regain(&mut self, credits: u8) -> Result<(), Violation> {
        let sum = self.channel.checked_add(credits).filter(|&sum| sum <= MAX_WINDOW);
        self.channel = sum.ok_or("more credits than were spent")?;
        Ok(())
    }

    /// Counts a receive as posted again.
    pub fn free_receive(&mut self) -> Result<(), Violation> {
        if self.channel_owed >= self.window {
            return Err("more packets than it had credits for");
        }
        self.channel_owed += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn free_slot(&mut self) {
        // A peer that ignores its credits overwrites nothing but its own packets.
        self.ring_owed = self.ring_owed.wrapping_add(1);
    }

    pub fn channel_is_due(&self) -> bool {
        self.channel_owed > self.window / 2
    }

    #[inline(always)]
    pub fn ring_is_due(&self) -> bool {
        self.ring_owed >= self.ring_due_at
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.channel_is_due() || self.ring_is_due()
    }

    /// Grants receives beyond the present window.
    pub fn widen(&mut self, more: u8) {
        self.window += more;
        self.channel_owed += more;
    }

    /// Gives up the credits above the base window, and returns how many.
    pub fn surrender(&mut self) -> u8 {
        let spare = self.channel.saturating_sub(BASE_WINDOW);
        self.channel -= spare;
        spare
    }

    /// Takes back what the peer surrendered.
    pub fn narrow(&mut self, by: u64) -> Result<u8, Violation> {
        let most = (self.window - BASE_WINDOW).min(self.window - self.channel_owed);
        let by = u8::try_from(by).ok().filter(|&by| by <= most);
        let by = by.ok_or("more credits than it held")?;
        self.window -= by;
        Ok(by)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// One-way traffic, with the window widening and narrowing at any moment.
        #[test]
        fn credit_packets_never_outnumber_their_reserve(steps in prop::collection::vec(0..6u8, 0..600)) {
            let (mut sender, mut receiver) = (Credits::new(BASE_WINDOW, 0), Credits::new(0, BASE_WINDOW));
            let (mut forth, mut back) = (VecDeque::new(), VecDeque::new());
            let mut surrendered = 0;
            for step in steps {
                match step {
                    0 | 1 if sender.channel > 0 => {
                        sender.channel -= 1;
                        forth.push_back(std::mem::take(&mut surrendered));
                    }
                    2 | 3 => {
                        let Some(released) = forth.pop_front() else { continue };
                        receiver.narrow(released).unwrap();
                        receiver.free_receive().unwrap();
                        if receiver.is_due() {
                            if step == 3 {
                                receiver.widen(receiver.window.min(MAX_WINDOW - receiver.window));
                            }
                            back.push_back(std::mem::take(&mut receiver.channel_owed));
                        }
                    }
                    4 => sender.channel += back.pop_front().unwrap_or(0),
                    5 => surrendered += u64::from(sender.surrender()),
                    _ => {}
                }
                prop_assert!(back.len() <= CHANNEL_RESERVE);
                prop_assert!(forth.len() <= receiver.window.into());
                prop_assert!(sender.channel > 0 || !forth.is_empty() || !back.is_empty(), "stuck");
            }
        }
    }
}
