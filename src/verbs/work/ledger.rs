//! What a completion queue shares with its queue pairs: its room, and the rings that report to it.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, VecDeque},
    ffi::{c_int, c_void},
    mem, process, ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{Position, Ring};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device,
        raw::{self, Poller, Wc},
        work::ChannelEvents,
    },
};

/// How long a stopped queue pair is given to flush what it took from a shared receive queue. Some
/// devices never say that it has.
const LINGER: Duration = Duration::from_millis(10);

/// Every slot of every admitted ring has an entry reserved, so the queue cannot overrun, and
/// posting counts nothing. A ring stays here for as long as a completion could name it.
pub(in crate::verbs) struct Ledger {
    pub queue: Arc<dyn raw::CompletionQueue>,
    pub device: Device,
    pub capacity: u32,
    events: Option<Arc<ChannelEvents>>,
    process: u32,
    /// Whether the polling side should call [`Ledger::collect`] when the queue is empty.
    has_chores: AtomicBool,
    accounts: Mutex<Accounts>,
    /// What [`Ledger::rescue`] took from the device. Its lock is held while the device is polled.
    rescued: Mutex<VecDeque<Wc>>,
}

#[derive(Default)]
struct Accounts {
    reserved: u32,
    /// By address, each with the number of its users.
    rings: HashMap<usize, (Arc<Ring>, u32)>,
    retired: Vec<Retired>,
    /// Stopped queue pairs, and when to drop them.
    lingering: Vec<(Duration, Box<dyn Send>)>,
    /// Nobody will poll again.
    closed: bool,
}

/// A ring whose queue pair makes no more completions, though some may still be in the queue.
pub(super) struct Retired {
    /// The oldest slot that has not been looked at.
    pub position: Position,
    /// How many slots may hold a request that nothing else will report.
    pub unswept: u32,
}

impl Ledger {
    pub(super) fn new(
        device: Device,
        queue: Arc<dyn raw::CompletionQueue>,
        capacity: u32,
        events: Option<Arc<ChannelEvents>>,
    ) -> Self {
        Self {
            queue,
            device,
            capacity,
            events,
            process: process::id(),
            has_chores: false.into(),
            accounts: Mutex::default(),
            rescued: Mutex::default(),
        }
    }

    pub(super) fn arm(&self, solicited_only: bool) -> Result<()> {
        let Some(events) = &self.events else {
            return Err(Error::invalid(format!(
                "cannot arm a completion queue on {}: it has no completion channel; make it with \
                 `CompletionChannel::completion_queue`",
                self.device.name()
            )));
        };
        events.note_armed(self.queue.id());
        self.queue.arm(solicited_only)
    }

    /// Polls as the device's own poller does, but lets [`Ledger::rescue`] run on another thread.
    /// It is valid while `self` lives.
    pub(super) fn guarded_poller(&self) -> Poller {
        unsafe extern "C" fn poll(ledger: *mut c_void, most: c_int, into: *mut Wc) -> c_int {
            // SAFETY: `Poller::poll` passes the pointer below, and a slice.
            let (ledger, into) = unsafe {
                (&*ledger.cast::<Ledger>(), slice::from_raw_parts_mut(into, most as usize))
            };
            let mut rescued = ledger.rescued.lock();
            if rescued.is_empty() {
                // SAFETY: the queue is alive, and the lock keeps other pollers out.
                return unsafe { ledger.queue.poller().poll(into) };
            }
            let count = rescued.len().min(into.len());
            into.iter_mut().zip(rescued.drain(..count)).for_each(|(place, wc)| *place = wc);
            count as c_int
        }
        Poller { poll, queue: ptr::from_ref(self).cast_mut().cast() }
    }

    /// Takes all completions out of the device, which erases those of a queue pair that is reset.
    /// A shared receive queue would never get their slots back.
    ///
    /// # Safety
    /// The completion queue polls through [`Ledger::guarded_poller`].
    pub unsafe fn rescue(&self) {
        let (mut rescued, mut batch) = (self.rescued.lock(), [Wc::default(); 16]);
        while rescued.len() < self.capacity as usize
            // SAFETY: the queue is alive, and the lock keeps other pollers out.
            && let count @ 1.. = unsafe { self.queue.poller().poll(&mut batch) }
        {
            rescued.extend(&batch[..count as usize]);
        }
    }

    /// In a forked child there are none: the descriptor is the parent's.
    fn own_events(&self) -> Option<&ChannelEvents> {
        self.events.as_deref().filter(|_| self.process == process::id())
    }

    /// Reserves an entry for each of the ring's slots, unless it already has them. An error counts
    /// in the entries that the caller will ask for `later`.
    pub fn admit(&self, ring: &Arc<Ring>, later: u32) -> Result<()> {
        let mut accounts = self.accounts.lock();
        if let Some((_, users)) = accounts.rings.get_mut(&Arc::as_ptr(ring).addr()) {
            *users += 1;
            return Ok(());
        }
        let (needed, free) = (ring.depth(), self.capacity - accounts.reserved);
        if needed > free {
            let (name, capacity) = (self.device.name(), self.capacity);
            let enough = u64::from(accounts.reserved) + u64::from(needed) + u64::from(later);
            let message = format!(
                "a work queue of depth {needed} needs as many completion entries on {name}, and \
                 {free} of {capacity} are free; make the completion queue larger, with \
                 `completion_queue({enough})`, or poll it until it is empty to regain those of \
                 dropped and reset queue pairs"
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        accounts.reserved += needed;
        accounts.rings.insert(Arc::as_ptr(ring).addr(), (ring.clone(), 1));
        Ok(())
    }

    pub(super) fn available(&self) -> u32 {
        self.capacity - self.accounts.lock().reserved
    }

    /// Undoes one [`Ledger::admit`], once no completion of that user can be polled any more. The
    /// caller's reference keeps the ring's buffers from being dropped under the lock.
    pub fn release(&self, ring: &Arc<Ring>) {
        let mut accounts = self.accounts.lock();
        let key = Arc::as_ptr(ring).addr();
        let Some((_, users)) = accounts.rings.get_mut(&key) else { return };
        *users -= 1;
        if *users == 0 {
            accounts.rings.remove(&key);
            accounts.reserved -= ring.depth();
        }
    }

    /// Takes over the ring of a queue pair that was destroyed or reset. What is in flight will be
    /// reported as flushed, starting from `oldest`.
    pub fn retire(&self, oldest: Position) {
        if oldest.ring().is_idle() {
            return self.release(oldest.ring());
        }
        self.hand_over(Retired { unswept: oldest.ring().depth(), position: oldest });
        if let Some(events) = self.own_events() {
            events.raise(self.queue.id());
        }
    }

    /// As [`Ledger::retire`] for a shared receive queue, whose receives are left for others.
    pub fn retire_shared(&self, ring: Arc<Ring>) {
        self.hand_over(Retired { position: Position::start_of(ring), unswept: 0 });
    }

    fn hand_over(&self, retired: Retired) {
        let mut accounts = self.accounts.lock();
        if accounts.closed {
            drop(accounts);
            return self.release(retired.position.ring());
        }
        accounts.retired.push(retired);
        self.has_chores.store(true, Ordering::Relaxed);
    }

    /// Drops `queue_pair` a little later, at a moment when the queue has been polled empty.
    pub fn linger(&self, queue_pair: Box<dyn Send>) {
        let until = self.device.now().saturating_add(LINGER);
        let mut accounts = self.accounts.lock();
        if accounts.closed {
            drop(accounts);
            return drop(queue_pair);
        }
        accounts.lingering.push((until, queue_pair));
        self.has_chores.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn has_chores(&self) -> bool {
        self.has_chores.load(Ordering::Relaxed)
    }

    /// Drops the queue pairs whose time is up, and takes the retired rings.
    pub(super) fn collect(&self) -> Vec<Retired> {
        let now = self.device.now();
        let due: Vec<_> = self.accounts.lock().lingering.extract_if(.., |it| it.0 <= now).collect();
        drop(due);
        let mut accounts = self.accounts.lock();
        let more = !accounts.retired.is_empty() || !accounts.lingering.is_empty();
        self.has_chores.store(more, Ordering::Relaxed);
        mem::take(&mut accounts.retired)
    }

    /// Whether a shared receive queue reports here. In a forked child none does: the completions
    /// are the parent's.
    pub(super) fn serves_shared_queues(&self) -> bool {
        self.process == process::id()
            && self.accounts.lock().rings.values().any(|(ring, _)| ring.queue_pair == 0)
    }

    /// Notes that nobody will poll again, so nothing need wait for that.
    pub(super) fn close(&self) {
        if let Some(events) = self.own_events() {
            events.forget(self.queue.id());
        }
        let mut accounts = self.accounts.lock();
        accounts.closed = true;
        let (retired, lingering) =
            (mem::take(&mut accounts.retired), mem::take(&mut accounts.lingering));
        drop(accounts);
        drop(lingering);
        retired.iter().for_each(|retired| self.release(retired.position.ring()));
    }
}
