//! Posted receives as their owner keeps them, for one queue pair or shared among several.

use std::{
    collections::HashSet,
    ffi::c_int,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    MAX_MESSAGE,
    checks::reserved,
    hub::Hub,
    offers::{Offers, UNPROTECTED},
    parts::Parts,
    request::{list, total_len},
};
use crate::{
    Result,
    provider::{
        attributes::{Access, Event},
        work::{RecvWr, Sge},
    },
};

pub(super) struct RecvQueue {
    hub: Arc<Hub>,
    pub offers: Offers,
    /// That of the offers, if the queue is shared.
    file: Option<OwnedFd>,
    pub id: u32,
    domain: u32,
    pub depth: u32,
    max_sge: u32,
    state: Mutex<State>,
}

struct State {
    /// They come into being as they are first needed.
    slots: Vec<Slot>,
    /// `max_sge` for each slot.
    sges: Vec<Sge>,
    free: Vec<u16>,
    next_ticket: u64,
    /// No receive has had less room.
    shortest: u32,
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
    /// A queue whose offers are next in `parts`.
    pub fn new(
        hub: Arc<Hub>,
        parts: &mut Parts,
        domain: u32,
        depth: u32,
        max_sge: u32,
    ) -> Result<Self> {
        let state = Mutex::new(State {
            slots: reserved(depth)?,
            sges: reserved(depth * max_sge)?,
            free: reserved(depth)?,
            next_ticket: 0,
            shortest: u32::MAX,
            claimants: HashSet::new(),
        });
        let (id, offers) = (hub.serial(), Offers::new(parts, depth)?);
        offers.set_id(id);
        Ok(Self { hub, offers, file: None, id, domain, depth, max_sge, state })
    }

    pub fn shared(hub: Arc<Hub>, domain: u32, depth: u32, max_sge: u32) -> Result<Self> {
        let (mut parts, file) = Parts::create(Offers::bytes(depth))?;
        Ok(Self { file: Some(file), ..Self::new(hub, &mut parts, domain, depth, max_sge)? })
    }

    /// The file of the offers, if the queue is shared.
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    #[inline]
    pub fn lock(&self) -> Receives<'_> {
        Receives { queue: self, state: self.state.lock() }
    }
}

pub(super) struct Receives<'a> {
    queue: &'a RecvQueue,
    state: MutexGuard<'a, State>,
}

impl Receives<'_> {
    /// # Safety
    /// The contract of posting.
    pub unsafe fn post(&mut self, mut next: *mut RecvWr, refused: *mut *mut RecvWr) -> c_int {
        if self.queue.offers.take_orphan_report() {
            self.take_back_orphans();
        }
        // SAFETY: the caller's contract.
        unsafe {
            while let Some(wr) = next.as_ref() {
                let sges = list(wr.sg_list, wr.num_sge, self.queue.max_sge).ok_or(libc::EINVAL);
                if let Err(errno) = sges.and_then(|sges| self.add(wr.wr_id, sges)) {
                    *refused = next;
                    return errno;
                }
                next = wr.next;
            }
        }
        0
    }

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
        state.shortest = state.shortest.min(if capacity == UNPROTECTED { 0 } else { capacity });
        state.sges[index * queue.max_sge as usize..][..sges.len()].copy_from_slice(sges);
        state.slots[index] = Slot { wr_id, capacity, count: sges.len() as u32, ..Slot::default() };
        self.offer(index);
        Ok(())
    }

    fn offer(&mut self, index: usize) {
        let (offers, state) = (&self.queue.offers, &mut *self.state);
        let ticket = state.next_ticket;
        if let Some(replaced) = ticket.checked_sub(offers.ring_len())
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

    /// How many receives are posted, and a length that all of them hold.
    #[inline]
    pub fn posted_room(&self) -> (usize, u32) {
        (self.state.slots.len() - self.state.free.len(), self.state.shortest)
    }

    /// The slot of the oldest receive that no sender has claimed, for a datagram.
    #[inline]
    pub fn claim(&mut self, epoch: u32) -> Option<u16> {
        let RecvQueue { offers, hub, id, .. } = self.queue;
        let claim = offers.claim(epoch)?;
        if offers.is_below_limit(claim) && offers.disarm_limit(claim.ticket) {
            hub.raise(Event::SrqLimitReached((*id).into()));
        }
        Some(claim.slot)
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

    /// Offers again the receives that were claimed for queue pairs which have stopped.
    #[cold]
    pub fn take_back_orphans(&mut self) {
        for (ticket, index) in self.posted() {
            let in_ring = || self.queue.offers.claimant(ticket).map(|(_, claimant)| claimant);
            let claimant = self.state.slots[usize::from(index)].claimant.or_else(in_ring);
            if claimant.is_some_and(|claimant| !self.state.claimants.contains(&claimant)) {
                self.offer(index.into());
            }
        }
    }

    pub fn admit(&mut self, epoch: u32) {
        self.state.claimants.insert(epoch);
    }

    pub fn dismiss(&mut self, epoch: u32) {
        self.state.claimants.remove(&epoch);
    }
}
