//! The windows of a peer that this processor reaches itself, with no work request.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Verb;
use crate::{
    transport::op::Atomic,
    verbs::raw::{Mapped, QueuePair, RdmaTarget, copy},
};

/// The device keeps any others, behind a lock.
const MOST: usize = 8;

/// The newest comes first.
#[derive(Default)]
pub struct Mappings(Vec<Mapped>);

impl Mappings {
    /// Makes the window at `start` one of them, if the device has it mapped. Returns whether it is.
    pub fn fetch(&mut self, qp: &dyn QueuePair, start: RdmaTarget, verb: Verb) -> bool {
        if self.0.iter().any(|mapped| mapped.rkey() == start.rkey) {
            return true;
        }
        let Some(mapped) = qp.map(start, verb.needs()) else { return false };
        self.0.truncate(MOST - 1);
        self.0.insert(0, mapped);
        true
    }

    /// Lets go of the memory of windows that are closed.
    pub fn trim(&mut self) {
        self.0.retain(Mapped::is_live);
    }

    /// Does an access, and returns what an atomic found. After `None` the window is unchanged, and a
    /// work request will tell why.
    ///
    /// # Safety
    /// `len` bytes at `local` are readable for a put, and writable for a get.
    #[inline(always)]
    pub unsafe fn access(
        &self,
        at: RdmaTarget,
        verb: Verb,
        local: *mut u8,
        len: usize,
    ) -> Option<u64> {
        let mapped = self.0.iter().find(|mapped| mapped.rkey() == at.rkey)?;
        let (address, len) = match verb {
            Verb::Atomic(_) => (at.remote_addr & !7, 8),
            _ => (at.remote_addr, len),
        };
        (mapped.covers(address, len as u64) && mapped.allows(verb.needs()) && mapped.is_live())
            .then_some(())?;
        let place = mapped.locate(address);
        // SAFETY: the mapping covers the range, for this kind of access. It is never used for anything
        // else, so a window that is closed meanwhile takes no harm. The rest is the caller's contract.
        unsafe {
            let atomic = match verb {
                Verb::Put | Verb::Get => {
                    let (from, to) =
                        if verb == Verb::Put { (local, place) } else { (place, local) };
                    copy(from, to, len);
                    return Some(0);
                }
                Verb::Atomic(atomic) => atomic,
            };
            let word =
                place.cast::<u64>().is_aligned().then(|| AtomicU64::from_ptr(place.cast()))?;
            let old = match atomic {
                Atomic::FetchAdd(value) => word.fetch_add(value, SeqCst),
                Atomic::CompareSwap { expected, new } => {
                    word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|it| it)
                }
                _ => word.update(SeqCst, SeqCst, |word| atomic.apply(at.remote_addr, word).1),
            };
            Some(atomic.apply(at.remote_addr, old).0)
        }
    }
}
