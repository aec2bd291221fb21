//! A completion queue. It stores nothing, and so cannot overrun: a poll asks the send queues and
//! inboxes that have rung its doorbell, and the few busy inboxes that it watches directly.

use std::{
    cell::UnsafeCell,
    collections::VecDeque,
    ffi::{c_int, c_void},
    ptr, slice,
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
};

use parking_lot::Mutex;

use super::{
    bell::Bell,
    device::Device,
    doorbell::{Doorbell, MAX_MEMBERS},
    inbox::Inbox,
    seat::{Output, Seat},
    send_queue::SendQueue,
    staging::Presence,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        CompletionQueue,
        attributes::QpState,
        work::{Poller, Wc},
    },
};

/// Each inbox that is watched directly adds a load to an empty poll.
const MAX_HOT: usize = 4;

/// An inbox is watched once it has rung this often, so many equal senders seldom change the list.
const RINGS_TO_HEAT: u8 = 16;

pub(super) enum Member {
    Vacant,
    Sends(Arc<SendQueue>),
    Receives { inbox: Arc<Inbox>, rings: u8 },
}

#[derive(Default)]
struct Members {
    seats: Vec<Member>,
    free: Vec<u32>,
}

struct Hot {
    presence: Presence,
    inbox: Arc<Inbox>,
}

impl Hot {
    #[inline(always)]
    fn has_record(&self) -> bool {
        // SAFETY: the word is in the mailbox of `inbox`.
        unsafe { (*self.presence.word).load(Relaxed) > self.presence.absent }
    }
}

/// What only the polling thread touches.
struct Rota {
    /// The members that are owed a visit, each at most once.
    due: VecDeque<u32>,
    is_due: Box<[u64]>,
    hot: Vec<Hot>,
    /// Changes who is served first, so that nobody starves when there is little room.
    turn: usize,
}

pub(super) struct Cq {
    /// In the directory, which `bell` keeps alive.
    doorbell: *const Doorbell,
    rota: UnsafeCell<Rota>,
    members: Mutex<Members>,
    bell: Arc<Bell>,
    pub device: Arc<Device>,
}

// SAFETY: the pointers are into shared mappings that `self` keeps alive, tied to no thread.
unsafe impl Send for Cq {}
// SAFETY: only `poll` touches the rota, and one thread at a time may poll.
unsafe impl Sync for Cq {}

impl Cq {
    pub fn new(device: Arc<Device>, bell: Arc<Bell>) -> Self {
        let rota = Rota {
            due: VecDeque::with_capacity(16),
            is_due: vec![0; MAX_MEMBERS / 64].into(),
            hot: Vec::with_capacity(MAX_HOT),
            turn: 0,
        };
        let (doorbell, members) = (ptr::from_ref(bell.doorbell()), Mutex::default());
        Self { doorbell, rota: UnsafeCell::new(rota), members, bell, device }
    }

    /// A vacant seat. The limit on queue pairs keeps their number within the doorbell's.
    pub fn reserve(&self) -> Seat {
        let mut members = self.members.lock();
        let member = members.free.pop().unwrap_or_else(|| {
            members.seats.push(Member::Vacant);
            members.seats.len() as u32 - 1
        });
        Seat { bell: self.bell.clone(), member }
    }

    pub fn occupy(&self, seat: &Seat, member: Member) {
        self.members.lock().seats[seat.member as usize] = member;
    }

    pub fn vacate(&self, seat: &Seat) {
        let mut members = self.members.lock();
        members.seats[seat.member as usize] = Member::Vacant;
        members.free.push(seat.member);
        // The next poll lets go of the inbox if it is hot.
        seat.ring();
    }

    #[inline(never)]
    fn collect(&self, rota: &mut Rota, output: &mut Output<'_>) {
        rota.turn = rota.turn.wrapping_add(1);
        let hot_first = rota.turn.is_multiple_of(2);
        if hot_first {
            rota.poll_hot(output);
        }
        if self.bell.doorbell().has_rung() {
            self.bell.doorbell().answer(|member| rota.schedule(member));
        }
        if !rota.due.is_empty() {
            rota.poll_due(&mut self.members.lock().seats, output);
        }
        if !hot_first {
            rota.poll_hot(output);
        }
    }
}

impl Rota {
    fn schedule(&mut self, member: u32) {
        let (word, bit) = (&mut self.is_due[member as usize / 64], 1 << (member % 64));
        if *word & bit == 0 {
            *word |= bit;
            self.due.push_back(member);
        }
    }

    fn poll_hot(&mut self, output: &mut Output<'_>) {
        let first = self.turn / 2 % self.hot.len().max(1);
        let (before, after) = self.hot.split_at_mut(first);
        for hot in after.iter_mut().chain(before).filter(|hot| hot.has_record()) {
            hot.inbox.poll(output);
            hot.presence = hot.inbox.presence();
        }
    }

    fn poll_due(&mut self, seats: &mut [Member], output: &mut Output<'_>) {
        // A member that is scheduled during this round waits for the next poll.
        for _ in 0..self.due.len() {
            let Some(member) = self.due.pop_front_if(|_| output.room() > 0) else { break };
            self.is_due[member as usize / 64] &= !(1 << (member % 64));
            let again = match seats.get_mut(member as usize) {
                Some(Member::Sends(queue)) => queue.lock().poll(output),
                Some(Member::Receives { inbox, rings }) => {
                    let again = inbox.poll(output);
                    *rings = (*rings + 1) % RINGS_TO_HEAT;
                    if let Some(hot) =
                        self.hot.iter_mut().find(|hot| Arc::ptr_eq(&hot.inbox, inbox))
                    {
                        hot.presence = inbox.presence();
                    } else if *rings == 0 {
                        self.heat(inbox, output);
                    }
                    again
                }
                Some(Member::Vacant) | None => false,
            };
            if again {
                self.schedule(member);
            }
        }
        // Failure and destruction both ring, so they are seen here.
        let has_failed = |hot: &Hot| hot.inbox.state() == QpState::Error;
        while let Some(index) = self.hot.iter().position(has_failed) {
            self.cool(index, output);
        }
    }

    fn heat(&mut self, inbox: &Arc<Inbox>, output: &mut Output<'_>) {
        if self.hot.len() == MAX_HOT {
            self.cool(0, output);
        }
        inbox.header().hot.store(1, Relaxed);
        self.hot.push(Hot { presence: inbox.presence(), inbox: inbox.clone() });
    }

    fn cool(&mut self, index: usize, output: &mut Output<'_>) {
        let Hot { inbox, .. } = self.hot.remove(index);
        inbox.header().hot.store(0, Relaxed);
        // Either a sender sees that it must ring, or this poll sees its record.
        fence(SeqCst);
        if inbox.poll(output) {
            self.schedule(inbox.seat.member);
        }
    }
}

unsafe extern "C" fn poll(queue: *mut c_void, room: c_int, into: *mut Wc) -> c_int {
    // SAFETY: `queue` is from `Cq::poller`, one thread polls at a time, and `into` has that room.
    unsafe {
        let cq = &*queue.cast::<Cq>();
        let rota = &mut *cq.rota.get();
        if !(*cq.doorbell).has_rung()
            && rota.due.is_empty()
            && !rota.hot.iter().any(Hot::has_record)
        {
            return 0;
        }
        let room = slice::from_raw_parts_mut(into.cast(), room.max(0) as usize);
        let mut output = Output { room, len: 0 };
        cq.collect(rota, &mut output);
        output.len as c_int
    }
}

impl CompletionQueue for Cq {
    fn id(&self) -> u64 {
        self.bell.id.into()
    }

    fn poller(&self) -> Poller {
        Poller { poll, queue: ptr::from_ref(self).cast_mut().cast() }
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.bell.arm(solicited_only).ok_or_else(|| {
            let message = "cannot arm a completion queue on shm: it has no completion channel";
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        if !self.device.hub.is_inherited() {
            self.bell.leave_channel();
            self.device.release_doorbell(self.bell.index);
        }
    }
}
