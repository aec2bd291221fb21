//! What a completion queue gives the queues that report to it.

use std::{mem::MaybeUninit, sync::Arc};

use super::bell::Bell;
use crate::provider::work::Wc;

/// The caller's room for completions.
pub(super) struct Output<'a> {
    pub room: &'a mut [MaybeUninit<Wc>],
    pub len: usize,
}

impl Output<'_> {
    #[inline]
    pub fn room(&self) -> usize {
        self.room.len() - self.len
    }

    #[inline]
    pub fn push(&mut self, completion: Wc) {
        self.room[self.len].write(completion);
        self.len += 1;
    }
}

/// A send queue's or an inbox's place in a completion queue.
#[derive(Clone)]
pub(super) struct Seat {
    pub bell: Arc<Bell>,
    pub member: u32,
}

impl Seat {
    /// Asks the next poll for a visit.
    pub fn ring(&self) {
        self.bell.doorbell().ring(self.member);
    }
}
