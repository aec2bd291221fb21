//! The receives behind a connection's credits: more for a busy peer, fewer for an idle one.

use super::RcLane;
use crate::{
    Result,
    transport::{
        lane::credits::{BASE_WINDOW, MAX_WINDOW, READER_RESERVE, WRITER_RESERVE},
        wire::Violation,
    },
};

impl RcLane {
    pub fn window(&self) -> u8 {
        self.credits.window()
    }

    /// Doubles the window of a peer that sends more than it receives.
    pub(super) fn widen(&mut self) {
        let more = self.window().min(MAX_WINDOW - self.window());
        if more != 0 && self.receives.is_shared() && self.spare_window.grow(more.into()) {
            match self.receives.back(&mut self.backing, more.into()) {
                Ok(()) => self.credits.widen(more),
                Err(_) => self.spare_window.shrink(more.into()),
            }
        }
    }

    /// Whether it has receives that another peer could use.
    pub fn is_wide(&self) -> bool {
        self.window() > BASE_WINDOW && self.receives.is_shared()
    }

    pub fn surrender_credits(&mut self) -> u8 {
        self.credits.surrender()
    }

    /// Frees the receives behind credits that the peer gave up.
    pub fn narrow(&mut self, credits: u64) -> Result<(), Violation> {
        let freed = self.credits.narrow(credits)?.into();
        self.backing.shrink(freed);
        self.spare_window.shrink(freed);
        Ok(())
    }

    pub(super) fn reserve(&mut self, role: usize) -> Result<()> {
        if !self.reserves[role] {
            self.receives.back(&mut self.backing, [WRITER_RESERVE, READER_RESERVE][role])?;
            self.reserves[role] = true;
        }
        Ok(())
    }
}
