//! Posted receives as their owner keeps them, for one queue pair or shared among several.

use std::{
    collections::HashSet,
    ffi::{c_int, c_void},
    ops::Deref,
    os::fd::BorrowedFd,
    ptr,
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    MAX_MESSAGE,
    device::Device,
    hub::Hub,
    layout::{Mailbox, Shared},
    offers::{Offers, UNPROTECTED},
    request::{list, total_len},
};
use crate::{
    Error, Result,
    provider::{
        SharedRecvQueue,
        attributes::Access,
        work::{RecvPoster, RecvWr, Sge},
    },
};

/// Where a queue's offers are.
pub(super) enum Home {
    Mailbox(Arc<Shared<Mailbox>>),
    Shared(Shared<Offers>),
}

impl Deref for Home {
    type Target = Offers;

    #[inline]
    fn deref(&self) -> &Offers {
        match self {
            Self::Mailbox(mailbox) => &mailbox.offers,
            Self::Shared(offers) => offers,
        }
    }
}

pub(super) struct RecvQueue {
    hub: Arc<Hub>,
    offers: Home,
    id: u32,
    domain: u32,
    depth: u32,
    max_sge: u32,
    ring_len: u64,
    state: Mutex<State>,
}

struct State {
    /// They come into being as they are first needed.
    slots: Vec<Slot>,
    /// `max_sge` for each slot.
    sges: Vec<Sge>,
    free: Vec<u16>,
    next_ticket: u64,
    /// The epochs of the queue pairs whose claims will be filled.
    claimants: HashSet<u32>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub wr_id: u64,
    pub capacity: u32,
    count: u32,
    /// `None` while the slot is free.
    ticket: Option<u64>,
    /// Copied here when the ring wraps onto the claim.
    claimant: Option<u32>,
}

impl RecvQueue {
    pub fn new(hub: Arc<Hub>, offers: Home, domain: u32, depth: u32, max_sge: u32) -> Self {
        let state = Mutex::new(State {
            slots: Vec::with_capacity(depth as usize),
            sges: Vec::with_capacity((depth * max_sge) as usize),
            free: Vec::with_capacity(depth as usize),
            next_ticket: 0,
            claimants: HashSet::new(),
        });
        let id = hub.serial();
        let ring_len = offers.prepare(depth, id);
        Self { hub, offers, id, domain, depth, max_sge, ring_len, state }
    }

    /// The file of the offers, if the queue is shared.
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        match &self.offers {
            Home::Mailbox(_) => None,
            Home::Shared(offers) => offers.file(),
        }
    }

    #[inline]
    pub fn lock(&self) -> Receives<'_> {
        Receives { queue: self, state: self.state.lock() }
    }

    /// # Safety
    /// The contract of posting.
    pub unsafe fn post(&self, mut next: *mut RecvWr, refused: *mut *mut RecvWr) -> c_int {
        let mut receives = self.lock();
        if self.offers.take_orphan_report() {
            receives.take_back_orphans();
        }
        // SAFETY: the caller's contract.
        unsafe {
            while let Some(wr) = next.as_ref() {
                let sges = list(wr.sg_list, wr.num_sge, self.max_sge).ok_or(libc::EINVAL);
                if let Err(errno) = sges.and_then(|sges| receives.add(wr.wr_id, sges)) {
                    *refused = next;
                    return errno;
                }
                next = wr.next;
            }
        }
        0
    }
}

pub(super) struct Receives<'a> {
    queue: &'a RecvQueue,
    state: MutexGuard<'a, State>,
}

impl Receives<'_> {
    fn add(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), c_int> {
        let (queue, state) = (self.queue, &mut *self.state);
        let index = match state.free.pop() {
            Some(index) => usize::from(index),
            None if state.slots.len() < queue.depth as usize => {
                state.slots.push(Slot::default());
                state.sges.resize(state.slots.len() * queue.max_sge as usize, Sge::default());
                state.slots.len() - 1
            }
            None => return Err(libc::ENOMEM),
        };
        let capacity = if queue.hub.directory.keys.covers(queue.domain, Access::LOCAL_WRITE, sges) {
            total_len(sges).min(MAX_MESSAGE.into()) as u32
        } else {
            UNPROTECTED
        };
        state.sges[index * queue.max_sge as usize..][..sges.len()].copy_from_slice(sges);
        state.slots[index] = Slot { wr_id, capacity, count: sges.len() as u32, ..Slot::default() };
        self.offer(index);
        Ok(())
    }

    fn offer(&mut self, index: usize) {
        let (offers, state) = (&*self.queue.offers, &mut *self.state);
        let ticket = state.next_ticket;
        if let Some(replaced) = ticket.checked_sub(self.queue.ring_len)
            && let Some((held, claimant)) = offers.claimant(replaced)
            && let Some(held) = state.slots.get_mut(usize::from(held))
            && held.ticket == Some(replaced)
        {
            held.claimant = Some(claimant);
        }
        let slot = &mut state.slots[index];
        (slot.ticket, slot.claimant) = (Some(ticket), None);
        offers.offer(ticket, index as u16, slot.capacity);
        state.next_ticket += 1;
    }

    /// The receive in slot `index` and its list, if one is posted there.
    #[inline]
    pub fn get(&self, index: u16) -> Option<(Slot, &[Sge])> {
        let slot =
            *self.state.slots.get(usize::from(index)).filter(|slot| slot.ticket.is_some())?;
        let first = usize::from(index) * self.queue.max_sge as usize;
        Some((slot, &self.state.sges[first..][..slot.count as usize]))
    }

    /// Frees a slot for which [`Receives::get`] gave a receive.
    #[inline]
    pub fn remove(&mut self, index: u16) {
        self.state.slots[usize::from(index)].ticket = None;
        self.state.free.push(index);
    }

    /// The tickets and slots of all posted receives, oldest first.
    fn posted(&self) -> Vec<(u64, u16)> {
        let slots = self.state.slots.iter().zip(0..);
        let mut posted: Vec<_> =
            slots.filter_map(|(slot, index)| Some((slot.ticket?, index))).collect();
        posted.sort_unstable();
        posted
    }

    /// Removes every receive, and returns their ids, oldest first.
    pub fn withdraw(&mut self) -> Vec<u64> {
        let posted = self.posted();
        for &(_, index) in &posted {
            self.queue.offers.claim(0);
            self.remove(index);
        }
        posted.iter().map(|&(_, index)| self.state.slots[usize::from(index)].wr_id).collect()
    }

    /// Offers again the claimed receives for whose claimant and ticket `is_lost` holds.
    pub fn take_back(&mut self, is_lost: impl Fn(u32, u64) -> bool) {
        for (ticket, index) in self.posted() {
            let in_ring = || self.queue.offers.claimant(ticket).map(|(_, claimant)| claimant);
            let claimant = self.state.slots[usize::from(index)].claimant.or_else(in_ring);
            if claimant.is_some_and(|claimant| is_lost(claimant, ticket)) {
                self.offer(index.into());
            }
        }
    }

    #[cold]
    pub fn take_back_orphans(&mut self) {
        let claimants = std::mem::take(&mut self.state.claimants);
        self.take_back(|claimant, _| !claimants.contains(&claimant));
        self.state.claimants = claimants;
    }

    pub fn admit(&mut self, epoch: u32) {
        self.state.claimants.insert(epoch);
    }

    pub fn dismiss(&mut self, epoch: u32) {
        self.state.claimants.remove(&epoch);
    }
}

pub(super) struct Srq {
    pub queue: Arc<RecvQueue>,
    pub device: Arc<Device>,
}

impl SharedRecvQueue for Srq {
    fn id(&self) -> u64 {
        self.queue.id.into()
    }

    fn poster(&self) -> RecvPoster {
        unsafe extern "C" fn post(
            queue: *mut c_void,
            chain: *mut RecvWr,
            refused: *mut *mut RecvWr,
        ) -> c_int {
            // SAFETY: `queue` is the pointer below, and the rest is the contract of posting.
            unsafe { (*queue.cast::<RecvQueue>()).post(chain, refused) }
        }
        RecvPoster { post, queue: ptr::from_ref(&*self.queue).cast_mut().cast() }
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        let depth = self.queue.depth;
        if limit > depth {
            return Err(Error::invalid(format!(
                "cannot set a limit of {limit} on shm: the shared receive queue holds {depth}"
            )));
        }
        self.queue.offers.arm_limit(limit);
        Ok(())
    }
}
