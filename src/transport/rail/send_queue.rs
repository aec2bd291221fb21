//! A queue pair's send side, with its slots counted and its completions thinned out.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, mem, ptr, sync::Arc};

use super::{
    Lease, SendBuffer, SendBuffers,
    chain::{self, Chain},
    completions::Queues,
    work_id::{POSITION_STEP, Queue, position_of},
};
use crate::{
    Error, Result,
    transport::wire::{Header, Outgoing, Word},
    units::Retry,
    verbs::raw::{
        AddressHandle, DatagramTarget, QpCapacity, QpState, QueuePair, RdmaTarget, SHORT_BELOW,
        SendWr, Sge, Transition, Wc, mlx5, opcode, send_flag, status,
    },
};

/// One request in this many asks for a completion, if the queue is deep enough.
const SIGNAL_INTERVAL: u32 = 32;
/// Every endpoint's Q_Key. Packets carry a key of their own, whose misses can be counted.
pub const QKEY: u32 = 0x0ea6_e71c;

/// The element for bytes that are posted inline, which needs no key.
#[inline(always)]
pub fn inline(bytes: &[u8]) -> Sge {
    Sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 }
}

/// Where datagrams go.
#[derive(Clone)]
pub struct Destination {
    pub handle: Arc<dyn AddressHandle>,
    pub qpn: u32,
}

/// Where a connection's packet goes.
#[derive(Clone, Copy)]
pub enum Target {
    Ring(RdmaTarget),
    /// Into a receive of the peer that has us in this slot.
    Channel(u32),
}

impl Target {
    /// # Safety
    /// `wr` may be written.
    #[inline(always)]
    unsafe fn describe(self, wr: *mut SendWr, (id, flags): (u64, u32)) {
        // SAFETY: the caller's contract.
        let wr = unsafe { &mut *wr };
        (wr.wr_id, wr.send_flags) = (id, flags);
        match self {
            Self::Ring(target) => (wr.opcode, wr.target.rdma) = (opcode::WRITE, target),
            Self::Channel(slot) => (wr.opcode, wr.imm_data) = (opcode::SEND_WITH_IMM, slot.to_be()),
        }
    }

    #[inline(always)]
    fn inline(self, packet: &Outgoing<'_>, flags: u32) -> mlx5::Inline {
        let operation = match self {
            Self::Ring(target) => mlx5::Operation::Write(target),
            Self::Channel(slot) => mlx5::Operation::Send(slot),
        };
        let is_signalled = flags & send_flag::SIGNALED != 0;
        mlx5::Inline { operation, len: packet.wire_len(), is_signalled }
    }
}

/// Only the worker posts to direct queues, and its count of slots keeps it within their depth.
enum Form {
    Verbs(Chain),
    Direct(mlx5::SendQueue),
}

const LONGEST_SHORT: usize = SHORT_BELOW + size_of::<Header>();
const _: () = assert!(LONGEST_SHORT <= mlx5::LONGEST_SHORT);

/// What a request in flight keeps from being reused.
struct Held {
    position: u32,
    buffer: SendBuffer,
    _handle: Option<Arc<dyn AddressHandle>>,
}

pub struct SendQueue {
    form: Form,
    last_id: u64,
    /// The id of the last request with a message in it until that is known to have arrived, then 0.
    unconfirmed: u64,
    /// The id up to which [`SendQueue::post_short`] may post, with no other check.
    last_short_id: u64,
    /// The last position that there is a slot for, but for one that is kept for [`SendQueue::stop`].
    last_slot: u32,
    /// The position of the last request that asked for a completion.
    signalled: u32,
    signal_interval: u32,
    inline: usize,
    /// The same for a request of one element.
    lone_inline: usize,
    /// The requests that wait for the doorbell.
    staged: u8,
    /// The position of the last request that is known to have ended.
    completed: u32,
    completed_requests: u64,
    /// Requests that went with a later one's doorbell.
    batched: u64,
    health: Health,
    number: u32,
    qp: Box<dyn QueuePair>,
    held: VecDeque<Held>,
    /// Its share of the completion queue: a failed queue pair completes every request.
    _completions: Option<Lease>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Untried,
    Working,
    /// The device refused a post with this `errno`, although there was room.
    Refused(i32),
    /// A request failed, so that later completions vouch for nothing.
    Failed,
}

impl SendQueue {
    /// Uses no more of `qp`, which `queues` has just made, than was `asked` for.
    pub(super) fn new(
        qp: Box<dyn QueuePair>,
        queues: &Queues,
        first_id: u64,
        asked: QpCapacity,
        completions: Option<Lease>,
    ) -> Result<Self> {
        let QpCapacity { send_depth: depth, inline, .. } = asked;
        let is_ud = Queue::of(first_id) == Queue::DatagramSend;
        let form = match &queues.direct {
            Some(direct) => Form::Direct(mlx5::SendQueue::new(direct, &*qp, is_ud)?),
            None => Form::Verbs(Chain::new(qp.send_poster())),
        };
        let inline = qp.capacity().inline.min(inline) as usize;
        let signal_interval = SIGNAL_INTERVAL.min(depth / 2);
        Ok(Self {
            form,
            last_id: first_id,
            unconfirmed: 0,
            last_short_id: first_id,
            last_slot: depth - 1,
            signalled: 0,
            signal_interval,
            inline,
            lone_inline: inline,
            staged: 0,
            completed: 0,
            completed_requests: 0,
            batched: 0,
            health: Health::Untried,
            number: qp.number(),
            qp,
            held: VecDeque::with_capacity(depth as usize),
            _completions: completions,
        })
    }

    /// Sends inline only what [`SendQueue::post_lone`] joins into one element.
    pub(super) fn stop_gathering(&mut self) {
        self.inline = 0;
    }

    pub fn qp(&self) -> &dyn QueuePair {
        &*self.qp
    }

    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.number
    }

    #[inline(always)]
    pub fn takes_inline(&self, len: usize) -> bool {
        len <= self.inline
    }

    #[inline(always)]
    pub fn has_room_for(&self, requests: usize) -> bool {
        self.room() as usize >= requests
    }

    #[inline(always)]
    fn room(&self) -> u32 {
        self.last_slot.wrapping_sub(self.position())
    }

    /// The buffers that its requests hold.
    pub fn holding(&self) -> usize {
        self.held.len()
    }

    /// The position of the last request.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        position_of(self.last_id)
    }

    fn outstanding(&self) -> u32 {
        self.position().wrapping_sub(self.completed)
    }

    /// Every request is known to have ended.
    pub fn is_drained(&self) -> bool {
        self.outstanding() == 0
    }

    pub fn has_succeeded(&self, position: u32) -> bool {
        self.health == Health::Working && self.completed.wrapping_sub(position) as i32 >= 0
    }

    pub fn has_worked(&self) -> bool {
        self.completed_requests > 1 || self.health == Health::Working
    }

    /// Whether every message is known to have arrived.
    pub fn is_confirmed(&self) -> bool {
        self.unconfirmed == 0
    }

    /// Counts the last request as one that must arrive.
    #[inline(always)]
    pub fn await_confirmation(&mut self) {
        self.unconfirmed = self.last_id;
    }

    /// Why the device took no more requests, if it did not.
    pub fn refusal(&self) -> Option<Error> {
        let Health::Refused(errno) = self.health else { return None };
        Some(Error::os("post a request", io::Error::from_raw_os_error(errno)))
    }

    pub fn work_requests(&self) -> u64 {
        self.completed_requests + u64::from(self.outstanding())
    }

    pub fn doorbells(&self) -> u64 {
        self.work_requests() - self.batched
    }

    /// Takes the next slot, for which there must be room. Returns the request's id and flags.
    #[inline(always)]
    fn claim(&mut self, mut flags: u32) -> (u64, u32) {
        self.last_id = self.last_id.wrapping_add(POSITION_STEP);
        self.last_short_id = self.last_id;
        if self.unsignalled() >= self.signal_interval || flags & send_flag::SIGNALED != 0 {
            flags |= send_flag::SIGNALED;
            self.signalled = self.position();
        }
        (self.last_id, flags)
    }

    #[inline(always)]
    fn unsignalled(&self) -> u32 {
        self.position().wrapping_sub(self.signalled)
    }

    /// Folds into one number all that could stand in the way of the next short packets.
    #[inline(always)]
    fn allow_short_posts(&mut self) {
        let until_signal = self.signal_interval.saturating_sub(self.unsignalled() + 1);
        let most = self.room().min(until_signal);
        if self.takes_inline(LONGEST_SHORT)
            && let Form::Direct(queue) = &mut self.form
        {
            let posts = queue.short_posts().min(most);
            self.last_short_id = self.last_id.wrapping_add(u64::from(posts) * POSITION_STEP);
        }
    }

    #[inline(always)]
    pub fn takes_short(&self) -> bool {
        self.last_id != self.last_short_id
    }

    /// Posts a message with no function call.
    ///
    /// # Safety
    /// The queue [takes it](SendQueue::takes_short), and its payload is below [`SHORT_BELOW`].
    #[inline(always)]
    pub unsafe fn post_short(&mut self, packet: &Outgoing<'_>, word: Word, target: Target) {
        let next_id = || {
            self.last_id = self.last_id.wrapping_add(POSITION_STEP);
            self.unconfirmed = self.last_id;
            self.last_id
        };
        // SAFETY: only a direct queue is ever allowed short posts, and only as many as it can take.
        unsafe {
            let Form::Direct(queue) = &mut self.form else { std::hint::unreachable_unchecked() };
            queue.post_short(
                target.inline(packet, 0),
                next_id,
                #[inline(always)]
                |to| packet.write_to(to, word),
            );
        }
    }

    /// Whether [`SendQueue::post_lone`] can post it.
    #[inline(always)]
    pub fn takes_lone(&self, packet: &Outgoing<'_>) -> bool {
        matches!(self.form, Form::Verbs(_))
            && self.staged == 0
            && packet.payload().len() < SHORT_BELOW
            && packet.wire_len() <= self.lone_inline
            && self.has_room_for(1)
    }

    /// Posts a short packet that [it takes](SendQueue::takes_lone) through the driver. Returns false
    /// if the device refused.
    #[inline(always)]
    pub fn post_lone(&mut self, packet: &Outgoing<'_>, word: Word, target: Target) -> bool {
        let claim = self.claim(send_flag::INLINE);
        if packet.carries_a_message() {
            self.await_confirmation();
        }
        let Form::Verbs(chain) = &mut self.form else { unreachable!() };
        let wr = chain.lone(packet, word);
        // SAFETY: the request and its bytes are the chain's, and `self` keeps the queue pair alive.
        let errno = unsafe {
            target.describe(wr, claim);
            chain.poster.post_or_fail(wr)
        };
        self.note_outcome(errno)
    }

    /// Posts a packet, for which there must be room. Unless it `rings`, the packet waits for the
    /// doorbell. It goes inline unless it comes with a buffer. Returns false if the device refused.
    ///
    /// # Safety
    /// An inline payload stays readable until the doorbell, and the queue takes it inline.
    #[inline(always)]
    pub unsafe fn post_packet(
        &mut self,
        packet: &Outgoing<'_>,
        word: Word,
        target: Target,
        buffer: Option<SendBuffer>,
        rings: bool,
    ) -> bool {
        if self.staged == chain::LONGEST {
            self.ring_doorbell();
        }
        // A buffer's request is signalled, so that an idle connection never sits on it.
        let claim =
            self.claim(if buffer.is_some() { send_flag::SIGNALED } else { send_flag::INLINE });
        if packet.carries_a_message() {
            self.await_confirmation();
        }
        let mut filled = buffer.map(|mut buffer| {
            let filled = buffer.fill(&[packet.payload(), Header::default().fill(packet, word)]);
            self.hold(buffer);
            filled
        });
        // SAFETY: the requests are the chain's or local, and the queue holds the buffer. The rest is
        // the caller's contract.
        unsafe {
            match (&mut self.form, &mut filled) {
                (Form::Verbs(chain), None) => {
                    target.describe(chain.set_inline(self.staged, packet, word), claim)
                }
                (Form::Verbs(chain), Some(filled)) => {
                    target.describe(chain.set_buffer(self.staged, *filled), claim)
                }
                (Form::Direct(queue), None) => {
                    queue.push_inline(target.inline(packet, claim.1), claim.0, |to| {
                        packet.write_to(to, word)
                    })
                }
                (Form::Direct(queue), Some(filled)) => {
                    let mut wr =
                        SendWr { sg_list: filled, num_sge: 1, ..SendWr::new(opcode::WRITE) };
                    target.describe(&mut wr, claim);
                    if let Err(errno) = queue.push(&wr) {
                        return self.note_outcome(errno);
                    }
                }
            }
        }
        self.staged += 1;
        !rings || self.ring_doorbell()
    }

    /// Posts what is staged. Returns false if the device refused.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) -> bool {
        let Some(batched) = mem::take(&mut self.staged).checked_sub(1) else { return true };
        self.batched += u64::from(batched);
        // SAFETY: `self` keeps the queue pair alive. By the contract of `post_packet` the payloads
        // are readable, and the queue holds the buffers of those that are not inline.
        let errno = unsafe {
            match &mut self.form {
                Form::Verbs(chain) => {
                    let first = chain.first();
                    chain.poster.post_or_fail(first)
                }
                Form::Direct(queue) => {
                    queue.ring_doorbell();
                    self.allow_short_posts();
                    0
                }
            }
        };
        self.note_outcome(errno)
    }

    /// Returns false for a refusal.
    #[inline(always)]
    fn note_outcome(&mut self, errno: i32) -> bool {
        if errno != 0 {
            self.health = Health::Refused(errno);
        }
        errno == 0
    }

    /// Posts one request behind those that are staged. There must be room. Returns false if the
    /// device refused.
    ///
    /// # Safety
    /// As for [`Poster::post`](crate::verbs::raw::Poster::post), for the memory of `local`.
    pub unsafe fn post_one(&mut self, mut wr: SendWr, local: Sge, flags: u32) -> bool {
        wr.send_flags = flags;
        // SAFETY: the caller's contract.
        unsafe { self.post_list(&mut [(wr, local)]) }
    }

    /// The same for several behind one doorbell, each with its flags.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn post_list(&mut self, requests: &mut [(SendWr, Sge)]) -> bool {
        let has_rung = self.ring_doorbell();
        for (wr, _) in &mut *requests {
            (wr.wr_id, wr.send_flags) = self.claim(wr.send_flags);
        }
        let mut first = ptr::null_mut();
        for (wr, local) in requests.iter_mut().rev() {
            // To mlx5 an element of length 0 means 2 GiB.
            (wr.num_sge, wr.sg_list, wr.next) = ((local.length != 0).into(), local, first);
            first = wr;
        }
        // SAFETY: the requests and their lists are borrowed; the rest is the caller's contract.
        let errno = unsafe {
            match &mut self.form {
                Form::Verbs(chain) => chain.poster.post_or_fail(first),
                Form::Direct(queue) => {
                    let mut pushed = 0;
                    let outcome = requests
                        .iter()
                        .try_for_each(|(wr, _)| queue.push(wr).map(|()| pushed += 1));
                    if pushed != 0 {
                        queue.ring_doorbell();
                    }
                    outcome.err().unwrap_or(0)
                }
            }
        };
        self.batched += requests.len().saturating_sub(1) as u64;
        self.allow_short_posts();
        self.note_outcome(errno) && has_rung
    }

    /// Keeps `buffer` until the last request is complete.
    pub fn hold(&mut self, buffer: SendBuffer) {
        self.held.push_back(Held { position: self.position(), buffer, _handle: None });
    }

    /// Makes sure of a completion for all that was posted, by an empty write if need be.
    pub fn request_completion(&mut self) {
        // A queue without room has a signalled request under way, after which there is.
        if self.signalled != self.position() && self.has_room_for(1) {
            self.post_marker();
        }
    }

    fn post_marker(&mut self) -> bool {
        // SAFETY: the request names no memory.
        unsafe { self.post_one(SendWr::new(opcode::WRITE), Sge::default(), send_flag::SIGNALED) }
    }

    /// Sends `parts` as one datagram. False is back-pressure. One that the device refuses counts as
    /// lost, and is sent again like any other.
    pub fn send_datagram(
        &mut self,
        buffers: &mut SendBuffers,
        to: &Destination,
        immediate: u32,
        parts: &[&[u8]],
    ) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        let Some(mut buffer) = self.has_room_for(1).then(|| buffers.take(len, 0)).flatten() else {
            return false;
        };
        let mut wr = SendWr::new(opcode::SEND_WITH_IMM);
        wr.imm_data = immediate.to_be();
        wr.target.ud =
            DatagramTarget { ah: to.handle.raw(), remote_qpn: to.qpn, remote_qkey: QKEY };
        // SAFETY: the buffer and the address handle are held until the request completes.
        if unsafe { self.post_one(wr, buffer.fill(parts), send_flag::SIGNALED) } {
            let _handle = Some(to.handle.clone());
            self.held.push_back(Held { position: self.position(), buffer, _handle });
        } else {
            self.last_id = self.last_id.wrapping_sub(POSITION_STEP);
            self.last_short_id = self.last_id;
            buffers.give_back(buffer);
        }
        true
    }

    /// Takes the completion of a datagram. One that failed stopped the queue pair's sends, which go on
    /// once the rest have been flushed.
    pub fn complete_datagram(&mut self, completion: &Wc, buffers: &mut SendBuffers) {
        self.complete(completion, buffers);
        if completion.status != status::SUCCESS
            && self.is_drained()
            && self.qp.state().is_ok_and(|state| state == QpState::SendError)
        {
            let resume = Transition::Rts { psn: 0, retry: Retry::default(), max_rd_atomic: 0 };
            if let Err(error) = self.qp.modify(&resume) {
                tracing::warn!(%error, "cannot resume sending datagrams");
            }
        }
    }

    /// Starts over on a UD queue pair that was reset, whose requests will never complete.
    pub(super) fn restart(&mut self, queues: &Queues, buffers: &mut SendBuffers) -> Result<()> {
        self.complete(
            &Wc { wr_id: self.last_id, status: status::FLUSHED, ..Wc::default() },
            buffers,
        );
        if let Some(direct) = &queues.direct {
            self.form = Form::Direct(mlx5::SendQueue::new(direct, &*self.qp, true)?);
        }
        Ok(())
    }

    /// Frees the slots and buffers up to this request.
    pub fn complete(&mut self, completion: &Wc, buffers: &mut SendBuffers) {
        let newly = position_of(completion.wr_id).wrapping_sub(self.completed);
        if !(1..=self.outstanding()).contains(&newly) {
            return;
        }
        let before = self.completed;
        let is_within =
            |position: u32, count| position.wrapping_sub(before).wrapping_sub(1) < count;
        if matches!(self.health, Health::Untried | Health::Working) {
            // The first request to fail vouches for all before it.
            let failed = completion.status != status::SUCCESS;
            if is_within(position_of(self.unconfirmed), newly - u32::from(failed)) {
                self.unconfirmed = 0;
            }
            self.health = if failed { Health::Failed } else { Health::Working };
        }
        self.completed = position_of(completion.wr_id);
        self.completed_requests += u64::from(newly);
        self.last_slot = self.last_slot.wrapping_add(newly);
        self.allow_short_posts();
        while let Some(held) = self.held.pop_front_if(|held| is_within(held.position, newly)) {
            buffers.give_back(held.buffer);
        }
    }

    /// Fails the queue pair, once. Returns whether a flushed marker will show when it has drained.
    pub fn stop(&mut self) -> bool {
        self.last_slot = self.last_slot.wrapping_add(1);
        self.qp.modify(&Transition::Error).is_ok() && self.post_marker()
    }

    /// Returns false if the device may still be using memory; the held buffers are then leaked.
    pub fn destroy(self, buffers: &mut SendBuffers) -> bool {
        if let Err(error) = self.qp.destroy() {
            tracing::warn!(%error, "leaking the buffers of a queue pair that cannot be destroyed");
            return false;
        }
        self.held.into_iter().for_each(|held| buffers.give_back(held.buffer));
        true
    }
}
