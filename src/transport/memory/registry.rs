//! Finding registered memory again by its address.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use super::{Keys, MAX_RAILS, Pinned};
use crate::verbs::{Device, raw::Access};

/// Buffers that the endpoint allocated or was told to register. Nothing else is ever found by its
/// address, so there is no cache to go stale.
#[derive(Default)]
pub struct Registry {
    /// By the bits of the length, the start and the length. Ranges may overlap, and those of about
    /// one length that cover an address all start near it.
    ranges: BTreeMap<(u32, usize, usize), Weak<Pinned>>,
    sweep_at: usize,
    keys: [Keys; MAX_RAILS],
}

impl Registry {
    /// As [`Keys::access`].
    pub fn access(&mut self, rail: usize, device: &Device) -> Access {
        self.keys[rail].access(device)
    }

    pub fn insert(&mut self, pinned: &Arc<Pinned>) {
        if self.ranges.len() >= self.sweep_at {
            self.ranges.retain(|_, pinned| pinned.strong_count() > 0);
            self.sweep_at = 2 * self.ranges.len() + 16;
        }
        let range = (bits(pinned.len()), pinned.start().addr(), pinned.len());
        self.ranges.insert(range, Arc::downgrade(pinned));
    }

    /// A registration on `rail` that covers this range.
    pub fn find(&self, rail: usize, start: *const u8, len: usize) -> Option<Arc<Pinned>> {
        let (start, mut least) = (start.addr(), bits(len));
        while let Some((&(class, ..), _)) = self.ranges.range((least, 0, 0)..).next() {
            let near = (class, start.saturating_sub(1 << class), 0)..=(class, start, usize::MAX);
            let covering =
                self.ranges.range(near).filter(|((_, at, room), _)| start + len <= at + room);
            let mut live = covering.filter_map(|(_, pinned)| pinned.upgrade());
            if let Some(pinned) = live.find(|pinned| pinned.region(rail).is_some()) {
                return Some(pinned);
            }
            least = class + 1;
        }
        None
    }
}

fn bits(len: usize) -> u32 {
    (usize::BITS - len.leading_zeros()).min(usize::BITS - 1)
}
