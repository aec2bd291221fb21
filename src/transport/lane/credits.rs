//! Flow control of one RC connection. Every credit is backed by a posted receive or a ring cell.
//!
//! Credits ride on any packet going back. Without such traffic they go in a packet of their own,
//! which needs a receive but no credit. One is sent only when more than half the channel window, or
//! half the ring, is owed, and credits in flight cannot be spent. So few are unprocessed at once,
//! and the peer sets aside as many receives.

use crate::transport::wire::{Throttle, Violation, Word};

/// The channel window that every connection keeps.
pub const BASE_WINDOW: u8 = 4;
/// The window of an endpoint's first few connections.
pub const FIRST_WINDOW: u8 = 16;
pub const MAX_WINDOW: u8 = 32;
/// Receives for channel credits, and for the goodbye.
pub const CHANNEL_RESERVE: usize = 2;
/// Receives that a ring's writer needs for its credits, and its reader for a resumption.
pub const WRITER_RESERVE: usize = 2;
pub const READER_RESERVE: usize = 1;
pub const ALL_RESERVES: usize = CHANNEL_RESERVE + WRITER_RESERVE + READER_RESERVE;

#[derive(Debug)]
pub struct Credits {
    /// The next packet's number, what is owed, and our throttle, as that packet will carry them.
    news: Word,
    /// News from this value on owe enough ring cells to call for a packet. Out of reach without a ring.
    ring_due_at: u64,
    /// Sends that the peer has receives for.
    channel: u8,
    /// The receives that back the peer's sends here.
    window: u8,
}

impl Credits {
    pub fn new(window: u8) -> Self {
        Self { news: Word::default(), ring_due_at: u64::MAX, channel: 0, window }
    }

    #[inline(always)]
    pub fn channel(&self) -> u8 {
        self.channel
    }

    pub fn window(&self) -> u8 {
        self.window
    }

    #[inline(always)]
    pub fn spend(&mut self) {
        self.channel -= 1;
    }

    /// What the next packet tells the peer.
    #[inline(always)]
    pub fn news(&self) -> Word {
        self.news
    }

    /// The same, for a packet that does leave.
    #[inline(always)]
    pub fn take_news(&mut self) -> Word {
        let rest = self.news.successor();
        std::mem::replace(&mut self.news, rest)
    }

    pub fn set_throttle(&mut self, throttle: Throttle) {
        self.news = self.news.with_throttle(throttle);
    }

    /// Starts counting for a ring of that many cells here, or for none.
    pub fn set_ring(&mut self, cells: Option<u32>) {
        self.news.0 -= u64::from(self.news.ring_credits()) * Word::RING_CREDIT;
        self.ring_due_at =
            cells.map_or(u64::MAX, |cells| u64::from(cells.div_ceil(2)) * Word::RING_CREDIT);
    }

    /// Takes back credits that were spent.
    #[inline]
    pub fn regain(&mut self, credits: u8) -> Result<(), Violation> {
        if u32::from(self.channel) + u32::from(credits) > MAX_WINDOW.into() {
            return Err("more credits than were spent");
        }
        self.channel += credits;
        Ok(())
    }

    /// Counts a receive as posted again. Returns whether a packet is due for it.
    #[inline(always)]
    pub fn free_receive(&mut self) -> Result<bool, Violation> {
        let is_due = self.news.channel_credits() >= self.window / 2;
        if is_due && self.news.channel_credits() >= self.window {
            return Err("more packets than it had credits for");
        }
        self.news.0 += Word::CHANNEL_CREDIT;
        Ok(is_due)
    }

    /// Counts ring cells as empty. Returns whether a packet is due for them.
    #[inline(always)]
    pub fn free_cells(&mut self, cells: u32) -> Result<bool, Violation> {
        self.news.0 += u64::from(cells) * Word::RING_CREDIT;
        if self.news.0 < self.ring_due_at {
            return Ok(false);
        }
        std::hint::cold_path();
        match u64::from(self.news.ring_credits()) * Word::RING_CREDIT / 2 <= self.ring_due_at {
            true => Ok(true),
            false => Err("more ring packets than it had credits for"),
        }
    }

    #[inline]
    pub fn channel_is_due(&self) -> bool {
        self.news.channel_credits() > self.window / 2
    }

    pub fn is_due(&self) -> bool {
        self.channel_is_due() || self.news.0 >= self.ring_due_at
    }

    /// Grants receives beyond the present window.
    pub fn widen(&mut self, more: u8) {
        self.window += more;
        self.news.0 += u64::from(more) * Word::CHANNEL_CREDIT;
    }

    /// Gives up the credits above the base window, and returns how many.
    pub fn surrender(&mut self) -> u8 {
        let spare = self.channel.saturating_sub(BASE_WINDOW);
        self.channel -= spare;
        spare
    }

    /// Takes back what the peer surrendered.
    pub fn narrow(&mut self, by: u64) -> Result<u8, Violation> {
        let most = self.window - BASE_WINDOW.max(self.news.channel_credits());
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
            let (mut sender, mut receiver) = (Credits::new(0), Credits::new(BASE_WINDOW));
            sender.regain(BASE_WINDOW).unwrap();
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
                            back.push_back(receiver.take_news().channel_credits());
                        }
                    }
                    4 => sender.channel += back.pop_front().unwrap_or(0),
                    5 => surrendered += u64::from(sender.surrender()),
                    _ => {}
                }
                prop_assert!(back.len() <= 1);
                prop_assert!(forth.len() <= receiver.window.into());
                prop_assert!(sender.channel > 0 || !forth.is_empty() || !back.is_empty(), "stuck");
            }
        }
    }
}
