//! A queue pair's send side, with its slots counted and its completions thinned out.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, ptr, sync::Arc};

use super::{
    Lease, SendBuffer, SendBuffers,
    chain::Chain,
    work_id::{POSITION_STEP, position_of},
};
use crate::{
    Error,
    transport::wire::{Header, Outgoing, Word},
    units::Retry,
    verbs::raw::{
        AddressHandle, DatagramTarget, QpState, QueuePair, RdmaTarget, SendPoster, SendWr, Sge,
        Transition, Wc, opcode, send_flag, status,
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

/// What a request in flight keeps from being reused.
struct Held {
    position: u32,
    buffer: SendBuffer,
    _handle: Option<Arc<dyn AddressHandle>>,
}

pub struct SendQueue {
    poster: SendPoster,
    last_id: u64,
    /// The id of the last request with a message in it until that is known to have arrived, then 0.
    unconfirmed: u64,
    /// Free slots, less one that is kept for [`SendQueue::stop`].
    room: u32,
    until_signal: u8,
    signal_interval: u8,
    inline: usize,
    chain: Chain,
    /// The position of the last request that is known to have ended.
    completed: u32,
    completed_requests: u64,
    doorbells: u64,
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
    /// Uses `depth` slots of `qp`, and sends at most `inline` bytes inline.
    pub fn new(
        qp: Box<dyn QueuePair>,
        first_id: u64,
        depth: u32,
        inline: u32,
        completions: Option<Lease>,
    ) -> Self {
        let signal_interval = SIGNAL_INTERVAL.min(depth / 2) as u8;
        Self {
            poster: qp.send_poster(),
            last_id: first_id,
            unconfirmed: 0,
            room: depth - 1,
            until_signal: signal_interval,
            signal_interval,
            inline: qp.capacity().inline.min(inline) as usize,
            chain: Chain::new(),
            completed: 0,
            completed_requests: 0,
            doorbells: 0,
            health: Health::Untried,
            number: qp.number(),
            qp,
            held: VecDeque::with_capacity(depth as usize),
            _completions: completions,
        }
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
        self.room as usize >= requests
    }

    /// The buffers that its requests hold.
    pub fn holding(&self) -> usize {
        self.held.len()
    }

    /// The position of the last request.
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
        self.doorbells
    }

    /// Takes the next slot, for which there must be room. Returns the request's id and flags.
    #[inline(always)]
    fn claim(&mut self, mut flags: u32) -> (u64, u32) {
        self.room -= 1;
        self.until_signal -= 1;
        if self.until_signal == 0 || flags & send_flag::SIGNALED != 0 {
            flags |= send_flag::SIGNALED;
            self.until_signal = self.signal_interval;
        }
        self.last_id = self.last_id.wrapping_add(POSITION_STEP);
        (self.last_id, flags)
    }

    /// Adds a packet to those that wait for the doorbell. There must be room. It goes inline unless
    /// it comes with a buffer.
    ///
    /// # Safety
    /// An inline payload stays readable until [`SendQueue::ring_doorbell`].
    #[inline(always)]
    pub unsafe fn stage(
        &mut self,
        packet: &Outgoing<'_>,
        word: Word,
        target: Target,
        buffer: Option<SendBuffer>,
    ) {
        if self.chain.is_full() {
            self.ring_doorbell();
        }
        // A buffer's request is signalled, so that an idle connection never sits on it.
        let (id, flags) =
            self.claim(if buffer.is_some() { send_flag::SIGNALED } else { send_flag::INLINE });
        if packet.carries_a_message() {
            self.await_confirmation();
        }
        let wr = match buffer {
            None => self.chain.push_inline(packet, word),
            Some(mut buffer) => {
                let filled = buffer.fill(&[packet.payload(), Header::default().fill(packet, word)]);
                self.hold(buffer);
                self.chain.push_buffer(filled)
            }
        };
        (wr.wr_id, wr.send_flags) = (id, flags);
        match target {
            Target::Ring(target) => (wr.opcode, wr.target.rdma) = (opcode::WRITE, target),
            Target::Channel(slot) => {
                (wr.opcode, wr.imm_data) = (opcode::SEND_WITH_IMM, slot.to_be())
            }
        }
    }

    /// Posts what is staged. Returns false if the device refused.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) -> bool {
        // SAFETY: by the contract of `stage` the payloads are readable, and the queue holds the
        // buffers of those that are not inline.
        self.chain.take().is_none_or(|chain| unsafe { self.post(chain) })
    }

    /// # Safety
    /// As for [`SendPoster::post`].
    #[inline(always)]
    unsafe fn post(&mut self, chain: *mut SendWr) -> bool {
        self.doorbells += 1;
        // SAFETY: `self` keeps the queue pair alive; the rest is the caller's contract.
        let errno = unsafe { self.poster.post_or_fail(chain) };
        if errno != 0 {
            self.health = Health::Refused(errno);
        }
        errno == 0
    }

    /// Posts one request behind those that are staged. There must be room. Returns false if the
    /// device refused.
    ///
    /// # Safety
    /// As for [`SendPoster::post`], for the memory of `local`.
    pub unsafe fn post_one(&mut self, mut wr: SendWr, mut local: Sge, flags: u32) -> bool {
        // To mlx5 an element of length 0 means 2 GiB.
        (wr.sg_list, wr.num_sge) = (&raw mut local, (local.length != 0).into());
        ((wr.wr_id, wr.send_flags), wr.next) = (self.claim(flags), ptr::null_mut());
        // SAFETY: the request and its list are locals; the rest is the caller's contract.
        self.ring_doorbell() & unsafe { self.post(&mut wr) }
    }

    /// Keeps `buffer` until the last request is complete.
    pub fn hold(&mut self, buffer: SendBuffer) {
        self.held.push_back(Held { position: self.position(), buffer, _handle: None });
    }

    /// Makes sure of a completion for all that was posted, by an empty write if need be.
    pub fn request_completion(&mut self) {
        // A queue without room has a signalled request under way, after which there is.
        if self.until_signal != self.signal_interval && self.has_room_for(1) {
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
            (self.room, self.last_id) = (self.room + 1, self.last_id.wrapping_sub(POSITION_STEP));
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
        self.room += newly;
        while let Some(held) = self.held.pop_front_if(|held| is_within(held.position, newly)) {
            buffers.give_back(held.buffer);
        }
    }

    /// Fails the queue pair, once. Returns whether a flushed marker will show when it has drained.
    pub fn stop(&mut self) -> bool {
        self.room += 1;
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
