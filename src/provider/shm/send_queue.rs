//! A send queue: requests in order, those that are stalled, and completions not yet polled.

use std::{
    collections::VecDeque,
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    MAX_MESSAGE, MAX_SGE, MTU_BYTES,
    client::Waiter,
    connected::Connection,
    datagram,
    inbox::Inbox,
    request::{Request, list},
    seat::{Output, Seat},
};
use crate::{
    provider::{
        attributes::{Access, QpCapacity, QpKind, QpState},
        mapped::Mapped,
        work::{RdmaTarget, SendPoster, SendWr, Sge, Wc, opcode, send_flag, status},
    },
    units::Retry,
};

pub(super) struct SendQueue {
    pub capacity: QpCapacity,
    pub seat: Seat,
    inbox: Arc<Inbox>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` for UD, and if nobody was at the other end.
    connection: Option<Connection>,
    retry: Retry,
    stalled: VecDeque<Stalled>,
    completions: VecDeque<Wc>,
    /// Buffers for inline bytes, kept so that stalling soon stops allocating.
    spare: Vec<Vec<u8>>,
}

/// The copy of a request that could not finish while it was being posted.
struct Stalled {
    wr: SendWr,
    sges: [Sge; MAX_SGE],
    count: usize,
    /// What `sges` names, if the request is inline.
    inline: Vec<u8>,
}

// SAFETY: the pointers in `wr` are not followed; `sges` name memory that was left to the device.
unsafe impl Send for Stalled {}

impl SendQueue {
    /// `completions` is empty, with room for the queue's depth.
    pub fn new(
        inbox: Arc<Inbox>,
        seat: Seat,
        capacity: QpCapacity,
        completions: VecDeque<Wc>,
    ) -> Self {
        Self { capacity, seat, inbox, state: Mutex::new(State { completions, ..State::default() }) }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { queue: self, state: self.state.lock() }
    }

    pub fn poster(&self) -> SendPoster {
        SendPoster { post, queue: ptr::from_ref(self).cast_mut().cast() }
    }

    /// Carries out `request`, and returns its completion; `None` if it is stalled.
    fn run(&self, state: &mut State, request: Request<'_>) -> Option<Wc> {
        let inbox = &*self.inbox;
        let status = match self.local_fault(request) {
            Some(fault) => fault,
            None => match (inbox.kind, &mut state.connection) {
                (QpKind::Ud, _) => {
                    // SAFETY: an address handle outlives the requests that use it.
                    unsafe { datagram::send(request, inbox) };
                    status::SUCCESS
                }
                (_, Some(connection)) => connection.run(request, &state.retry)?,
                (QpKind::Rc, None) => status::RETRY_EXCEEDED,
                (QpKind::Uc, None) => status::SUCCESS,
            },
        };
        match (status, inbox.kind) {
            (status::SUCCESS | status::FLUSHED, _) => {}
            (_, QpKind::Rc) => inbox.fail(),
            _ => {
                inbox.header().enter(QpState::SendError, |phase| phase.state() == QpState::Rts);
            }
        }
        Some(Wc {
            wr_id: request.wr().wr_id,
            status,
            opcode: request.completion_opcode(),
            byte_len: request.len() as u32,
            qp_num: inbox.number,
            ..Wc::default()
        })
    }

    fn local_fault(&self, request: Request<'_>) -> Option<u32> {
        let inbox = &*self.inbox;
        let fits = match (request.wr().opcode, inbox.kind) {
            (opcode::COMPARE_SWAP | opcode::FETCH_ADD, _) => request.len() == 8,
            (_, QpKind::Ud) => request.len() <= MTU_BYTES.into(),
            _ => request.len() <= MAX_MESSAGE.into(),
        };
        let access = if request.fetches() { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        let keys = &inbox.hub.directory.keys;
        if inbox.state() != QpState::Rts {
            Some(status::FLUSHED)
        } else if !fits {
            Some(status::LOCAL_LENGTH)
        } else if !request.is_inline() && !keys.covers(inbox.domain, access, request.sges()) {
            Some(status::LOCAL_PROTECTION)
        } else {
            None
        }
    }
}

impl Waiter for SendQueue {
    fn resume(&self) {
        self.lock().advance();
    }
}

unsafe extern "C" fn post(
    queue: *mut c_void,
    mut next: *mut SendWr,
    refused: *mut *mut SendWr,
) -> c_int {
    // SAFETY: `queue` is from `SendQueue::poster`, and the rest is the contract of posting.
    unsafe {
        let mut queue = (*queue.cast::<SendQueue>()).lock();
        while let Some(wr) = next.as_ref() {
            if let Err(errno) = queue.post(wr) {
                *refused = next;
                return errno;
            }
            next = wr.next;
        }
    }
    0
}

pub(super) struct Locked<'a> {
    queue: &'a SendQueue,
    state: MutexGuard<'a, State>,
}

impl Locked<'_> {
    pub fn connect(&mut self, connection: Option<Connection>) {
        self.state.connection = connection;
    }

    pub fn retry(&mut self) -> &mut Retry {
        &mut self.state.retry
    }

    fn is_stalled(&self) -> bool {
        !self.state.stalled.is_empty()
    }

    /// Forgets the peer and every request.
    pub fn reset(&mut self) {
        if self.is_stalled() {
            self.queue.seat.bell.end_stall();
        }
        self.state.stalled.clear();
        self.state.completions.clear();
        self.state.connection = None;
    }

    /// Takes one request, or gives an `errno`.
    ///
    /// # Safety
    /// The contract of posting.
    unsafe fn post(&mut self, wr: &SendWr) -> Result<(), c_int> {
        let SendQueue { capacity, inbox, .. } = self.queue;
        // SAFETY: the caller's contract.
        let request = unsafe {
            Request::new(wr, list(wr.sg_list, wr.num_sge, capacity.send_sge).ok_or(libc::EINVAL)?)
        };
        let supported = match inbox.kind {
            QpKind::Rc => wr.opcode <= opcode::FETCH_ADD,
            QpKind::Uc => wr.opcode < opcode::READ,
            QpKind::Ud => {
                matches!(wr.opcode, opcode::SEND | opcode::SEND_WITH_IMM)
                    // SAFETY: any bits are a value of the target.
                    && !unsafe { wr.target.ud.ah }.is_null()
            }
        };
        if !supported
            || matches!(inbox.state(), QpState::Reset | QpState::Init | QpState::Rtr)
            || request.is_inline() && request.len() > capacity.inline.into()
        {
            return Err(libc::EINVAL);
        }
        self.advance();
        if self.state.stalled.len() + self.state.completions.len() >= capacity.send_depth as usize {
            return Err(libc::ENOMEM);
        }
        if self.is_stalled() || !self.try_finish(request) {
            self.stall(request);
        }
        Ok(())
    }

    fn try_finish(&mut self, request: Request<'_>) -> bool {
        let Some(completion) = self.queue.run(&mut self.state, request) else { return false };
        let failed = completion.status != status::SUCCESS;
        if failed || request.has(send_flag::SIGNALED) {
            self.state.completions.push_back(completion);
            if self.state.completions.len() == 1 {
                self.queue.seat.ring();
            }
            self.queue.seat.bell.alert(failed);
        }
        true
    }

    #[cold]
    fn stall(&mut self, request: Request<'_>) {
        let (mut sges, mut count) = ([Sge::default(); MAX_SGE], request.sges().len());
        let mut inline = Vec::new();
        if request.is_inline() {
            inline = self.state.spare.pop().unwrap_or_default();
            inline.resize(request.len() as usize, 0);
            // SAFETY: the buffer has just been given that length.
            unsafe { request.gather(0, inline.as_mut_ptr(), inline.len()) };
            sges[0] = Sge { addr: inline.as_ptr() as u64, length: inline.len() as u32, lkey: 0 };
            count = 1;
        } else {
            sges[..count].copy_from_slice(request.sges());
        }
        if !self.is_stalled() {
            self.queue.seat.ring();
            self.queue.seat.bell.begin_stall();
        }
        self.state.stalled.push_back(Stalled { wr: *request.wr(), sges, count, inline });
    }

    /// Runs stalled requests until one stays stalled.
    #[inline]
    pub fn advance(&mut self) {
        while let Some(oldest) = self.state.stalled.pop_front() {
            // SAFETY: the memory is our own copy, or was left to the device until it completes.
            if !self.try_finish(unsafe { Request::new(&oldest.wr, &oldest.sges[..oldest.count]) }) {
                return self.state.stalled.push_front(oldest);
            }
            if oldest.inline.capacity() > 0 {
                self.state.spare.push(oldest.inline);
            }
            if !self.is_stalled() {
                self.queue.seat.bell.end_stall();
            }
        }
    }

    /// Hands over completions, and says whether the next poll must come back.
    pub fn poll(&mut self, output: &mut Output<'_>) -> bool {
        self.advance();
        let completions = &mut self.state.completions;
        let count = completions.len().min(output.room());
        completions.drain(..count).for_each(|completion| output.push(completion));
        !completions.is_empty() || self.is_stalled()
    }

    /// # Safety
    /// `len` bytes at `to` may be written.
    pub unsafe fn read_now(&mut self, from: RdmaTarget, to: *mut u8, len: usize) -> bool {
        let Some(connection) = &self.state.connection else { return false };
        // SAFETY: the caller's contract.
        unsafe { connection.read_now(from, to, len) }
    }

    /// The region of `target`, if such an access to it would succeed.
    pub fn map(&mut self, target: RdmaTarget, access: Access) -> Option<Mapped> {
        (self.queue.inbox.header().phase().state() == QpState::Rts).then_some(())?;
        self.state.connection.as_mut()?.map(target, access)
    }
}
