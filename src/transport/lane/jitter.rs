//! Spreads timeouts, so that senders that overran one receiver together do not come back together.

use std::time::Duration;

/// A sequence that follows from its seed, so that runs on `sim` repeat.
#[derive(Clone, Copy, Debug)]
pub struct Jitter(pub u32);

impl Jitter {
    /// Between half of `pause` and all of it.
    pub fn shorten(&mut self, pause: Duration) -> Duration {
        self.0 = self.0.wrapping_add(1).wrapping_mul(0x9e37_79b1);
        pause - pause / 2048 * (self.0 >> 22)
    }
}
