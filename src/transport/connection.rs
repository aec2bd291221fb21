//! The RC connection to one peer: packets go into its ring, or by send and receive, in one order.
#![allow(unsafe_code)]

use std::{collections::VecDeque, ptr, sync::Arc};

use super::{
    budget::Lease,
    counters::Path,
    credits::{BASE_WINDOW, CHANNEL_RESERVE, Credits, FIRST_WINDOW, MAX_WINDOW, RING_RESERVE},
    rail::{Port, Rail, SPARE_WINDOW},
    receives::{Receives, RecvBuffer},
    ring::{RingReader, RingWriter},
    send_queue::{Held, PostFailed, SendQueue, inline},
    wire::{Header, Outgoing, Signal, Violation, Word, kind},
};
use crate::{
    Result,
    verbs::raw::{RdmaTarget, SendWr, Sge, opcode, send_flag},
};

/// Requests behind one doorbell. More would keep the first waiting for the copies of the rest.
const BATCH: usize = 8;

/// The most receives that a peer can have filled and we have not yet processed.
const MOST_EARLY: usize = MAX_WINDOW as usize + CHANNEL_RESERVE + RING_RESERVE;

pub(super) struct Connection {
    pub queue: SendQueue,
    pub credits: Credits,
    pub writer: RingWriter,
    pub reader: Option<RingReader>,
    next_sequence: u16,
    /// The sequence number of the next packet to process, whichever path it comes by.
    pub expected: u16,
    /// A ring write with all filled in that does not change.
    prepared: Request,
    /// Channel packets, with their lengths, that wait for their turn.
    pub early: VecDeque<(RecvBuffer, usize)>,
    pub receives: Arc<Receives>,
    /// Our slot at the peer, by which it finds this connection.
    pub remote_slot: u32,
    /// Times that the ring's credits fell due in the fast path.
    pub streaks: u8,
    /// Channel packets since the peer last had a ring.
    pub channel_packets: usize,
    pub may_have_ring: bool,
    /// Packets of pulled messages.
    pub data_packets: u64,
    /// The traffic so far at the last housekeeping, and how many have passed without any.
    pub idleness: (u64, u32),
    backing: Lease,
    spare_window: Lease,
    _under_cap: Lease,
}

// SAFETY: the prepared request's pointers are set before each use, and point into the same call.
unsafe impl Send for Connection {}

/// A work request and all that it points to, but for the payload.
struct Request {
    wr: SendWr,
    list: [Sge; 2],
    header: Header,
}

impl Request {
    fn new() -> Self {
        let wr = SendWr { num_sge: 2, ..SendWr::new(opcode::WRITE) };
        Self { wr, list: Default::default(), header: Header::default() }
    }

    /// Points the request at `payload` and the header of `packet`, for an inline post.
    #[inline(always)]
    fn gather(&mut self, packet: &Outgoing<'_>, payload: &[u8]) {
        self.header = packet.header();
        for (element, bytes) in self.list.iter_mut().zip([payload, self.header.bytes(packet.word)])
        {
            element.addr = bytes.as_ptr().expose_provenance() as u64;
            element.length = bytes.len() as u32;
        }
        self.wr.sg_list = self.list.as_mut_ptr();
    }
}

/// Requests that wait for one doorbell. It is empty whenever a call of the endpoint returns.
pub(super) struct Batch {
    requests: [Request; BATCH],
    /// Short payloads are copied, since a signal's is a temporary.
    payloads: [[u8; Signal::LEN]; BATCH],
    len: usize,
}

// SAFETY: its pointers are in use only within one call of the endpoint.
unsafe impl Send for Batch {}

impl Default for Batch {
    fn default() -> Self {
        Self {
            requests: std::array::from_fn(|_| Request::new()),
            payloads: Default::default(),
            len: 0,
        }
    }
}

impl Connection {
    /// A connection in INIT, with receives posted for its first credits.
    pub fn new(port: &Port, peer: u32, under_cap: Lease) -> Result<Box<Self>> {
        let (queue, receives) = port.message_queue(peer)?;
        let (mut window, mut spare_window) = (BASE_WINDOW, port.spare_window.empty_lease());
        let bonus = usize::from(FIRST_WINDOW - BASE_WINDOW);
        if !receives.is_shared() {
            window = FIRST_WINDOW - (CHANNEL_RESERVE + RING_RESERVE) as u8;
        } else if port.spare_window.left() > SPARE_WINDOW / 2 && spare_window.grow(bonus) {
            window = FIRST_WINDOW;
        }
        let mut backing = receives.empty_lease();
        receives.back(&mut backing, usize::from(window) + CHANNEL_RESERVE)?;
        Ok(Box::new(Self {
            queue,
            credits: Credits::new(0, window),
            writer: RingWriter::none(),
            reader: None,
            next_sequence: 0,
            expected: 0,
            prepared: Request::new(),
            early: VecDeque::with_capacity(MOST_EARLY),
            receives,
            remote_slot: 0,
            streaks: 0,
            channel_packets: 0,
            may_have_ring: false,
            data_packets: 0,
            idleness: (0, 0),
            backing,
            spare_window,
            _under_cap: under_cap,
        }))
    }

    /// Numbers a packet and loads it with the credits that are owed.
    #[inline(always)]
    fn stamp(&mut self, word: Word, flag: u8) -> Word {
        let Credits { channel_owed, ring_owed, .. } = self.credits;
        (self.credits.channel_owed, self.credits.ring_owed) = (0, 0);
        let sequence = self.next_sequence;
        self.next_sequence = sequence.wrapping_add(1);
        word.stamped(sequence, channel_owed, ring_owed, flag)
    }

    /// Whether no packet can go until a credit or a completion has been taken in.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.spendable() == 0 || !self.queue.has_room()
    }

    #[inline]
    fn spendable(&self) -> u8 {
        if self.writer.is_active() { self.writer.credits } else { self.credits.channel }
    }

    /// The fast path: one inline RDMA write into the peer's ring. The writer must take the payload
    /// inline, and the queue must have room.
    #[inline(always)]
    pub fn write_inline(&mut self, mut packet: Outgoing<'_>) -> Result<(), PostFailed> {
        packet.word = self.stamp(packet.word, self.writer.cursor.flag);
        let request = &mut self.prepared;
        request.gather(&packet, packet.payload);
        request.wr.target.rdma.remote_addr = self.writer.claim(packet.wire_len());
        self.queue.stamp(&mut request.wr, send_flag::INLINE);
        // SAFETY: the request is whole, and its bytes are inline and borrowed for this call.
        unsafe { self.queue.post(&mut request.wr, 1) }
    }

    /// Adds a packet to the rail's batch, if there is credit and room, and returns its path.
    ///
    /// # Safety
    /// [`Connection::ring_doorbell`] follows before the batch serves another connection, and a
    /// payload longer than a signal's stays readable until then.
    pub unsafe fn stage(
        &mut self,
        rail: &mut Rail,
        mut packet: Outgoing<'_>,
    ) -> Result<Option<Path>, PostFailed> {
        let needs_credit = packet.word.kind() != kind::CREDIT;
        let by_ring = needs_credit && self.writer.is_active();
        if (needs_credit && self.spendable() == 0) || !self.queue.has_room() {
            return Ok(None);
        }
        if rail.batch.len == BATCH {
            self.ring_doorbell(rail)?;
        }
        let mut buffer = None;
        if packet.wire_len() > self.queue.inline {
            buffer = rail.buffers.take();
            if buffer.is_none() {
                rail.ran_dry = true;
                return Ok(None);
            }
        }
        let Batch { requests, payloads, len } = &mut *rail.batch;
        let request = &mut requests[*len];
        if by_ring {
            packet.word = self.stamp(packet.word, self.writer.cursor.flag);
            let remote_addr = self.writer.claim(packet.wire_len());
            request.wr.opcode = opcode::WRITE;
            request.wr.target.rdma = RdmaTarget { remote_addr, rkey: self.writer.rkey };
        } else {
            packet.word = self.stamp(packet.word, 0);
            self.credits.channel -= u8::from(needs_credit);
            request.wr.opcode = opcode::SEND_WITH_IMM;
            request.wr.imm_data = self.remote_slot.to_be();
        }
        if let Some(mut buffer) = buffer {
            request.list[0] = buffer.fill(&[packet.payload, packet.header().bytes(packet.word)]);
            (request.wr.sg_list, request.wr.num_sge) = (request.list.as_mut_ptr(), 1);
            // Signalled, so that an idle connection never sits on a buffer.
            self.queue.stamp(&mut request.wr, send_flag::SIGNALED);
            self.queue.hold(Held::Buffer(buffer));
        } else {
            let copy = payloads[*len].get_mut(..packet.payload.len());
            let payload = copy.map_or(packet.payload, |copy| {
                copy.copy_from_slice(packet.payload);
                copy
            });
            request.gather(&packet, payload);
            // To some adapters an element of length 0 means 2 GiB.
            let skipped = usize::from(payload.is_empty());
            request.wr.sg_list = request.list[skipped..].as_mut_ptr();
            request.wr.num_sge = 2 - skipped as i32;
            self.queue.stamp(&mut request.wr, send_flag::INLINE);
        }
        *len += 1;
        Ok(Some(if by_ring { Path::EagerRdma } else { Path::SendRecv }))
    }

    /// Posts what [`Connection::stage`] gathered.
    pub fn ring_doorbell(&mut self, rail: &mut Rail) -> Result<(), PostFailed> {
        let count = std::mem::take(&mut rail.batch.len);
        let mut chain = ptr::null_mut();
        for request in rail.batch.requests[..count].iter_mut().rev() {
            request.wr.next = chain;
            chain = &raw mut request.wr;
        }
        // SAFETY: by the contract of `stage` the payloads are still readable, and the queue holds
        // the buffers of those that are not inline.
        if count == 0 { Ok(()) } else { unsafe { self.queue.post(chain, count) } }
    }

    /// Sends the credits that are due in a packet of their own. Returns whether it could.
    pub fn return_credits(&mut self, rail: &mut Rail, flooded: bool) -> Result<bool, PostFailed> {
        if self.credits.channel_is_due() {
            self.widen(rail);
        }
        let mut packet = Outgoing::new(kind::CREDIT, 0, None, &[], flooded);
        if packet.wire_len() > self.queue.inline || !self.queue.has_room() {
            // SAFETY: the payload is empty, and the doorbell follows.
            let staged = unsafe { self.stage(rail, packet) }?;
            return self.ring_doorbell(rail).map(|()| staged.is_some());
        }
        packet.word = self.stamp(packet.word, 0);
        let header = packet.header();
        let wr =
            SendWr { imm_data: self.remote_slot.to_be(), ..SendWr::new(opcode::SEND_WITH_IMM) };
        // SAFETY: the bytes are inline.
        unsafe { self.queue.post_one(wr, inline(header.bytes(packet.word)), send_flag::INLINE) }
            .map(|()| true)
    }

    /// Doubles the window of a peer that sends more than it receives.
    fn widen(&mut self, rail: &mut Rail) {
        let more = self.credits.window.min(MAX_WINDOW - self.credits.window);
        if more == 0 || !self.receives.is_shared() {
            return;
        }
        if !self.spare_window.grow(more.into()) {
            rail.window_wanted = true;
        } else if self.receives.back(&mut self.backing, more.into()).is_ok() {
            self.credits.widen(more);
        } else {
            self.spare_window.shrink(more.into());
        }
    }

    /// Frees the receives behind credits that the peer gave up.
    pub fn narrow(&mut self, credits: u64) -> Result<(), Violation> {
        let freed = self.credits.narrow(credits)?.into();
        self.backing.shrink(freed);
        self.spare_window.shrink(freed);
        Ok(())
    }

    /// Starts writing to a ring, if there are receives for its credits to come back to.
    pub fn adopt_ring(&mut self, writer: RingWriter) -> bool {
        let backed = self.receives.back(&mut self.backing, RING_RESERVE).is_ok();
        if backed {
            self.prepared.wr.target.rdma.rkey = writer.rkey;
            self.writer = writer;
            self.writer.activate(self.queue.inline);
        }
        backed
    }

    pub fn give_up_ring(&mut self) {
        if std::mem::replace(&mut self.writer, RingWriter::none()).exists() {
            self.backing.shrink(RING_RESERVE);
        }
    }

    /// Takes the credits of the packet whose turn it is.
    #[inline(always)]
    pub fn accept(&mut self, word: Word) -> Result<(), Violation> {
        let (channel, ring) = (word.channel_credits(), word.ring_credits());
        if ring > self.writer.slots - self.writer.credits {
            return Err("more ring credits than were spent");
        }
        if channel != 0 {
            if channel > MAX_WINDOW - self.credits.channel {
                return Err("more credits than were spent");
            }
            self.credits.channel += channel;
        }
        self.writer.credits += ring;
        self.expected = self.expected.wrapping_add(1);
        Ok(())
    }

    /// Moves on from the ring's packet. Its credit must not leave until the payload is copied.
    #[inline(always)]
    pub fn free_slot(&mut self) {
        self.reader.iter_mut().for_each(RingReader::advance);
        self.credits.free_slot();
    }

    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        self.reader.as_ref().is_some_and(RingReader::is_ready) || !self.early.is_empty()
    }

    pub fn has_carried_packets(&self) -> bool {
        self.expected != 0 || self.queue.ever_succeeded
    }

    /// Destroys the queue pair, then frees what it used. Returns false if it could not.
    pub fn destroy(self, rail: &mut Rail) -> bool {
        let Self { queue, reader, early, receives, .. } = self;
        let destroyed = queue.destroy(&mut rail.buffers);
        rail.rings -= usize::from(reader.is_some());
        for (buffer, _) in early.into_iter().filter(|_| receives.is_shared()) {
            // SAFETY: the buffer came from the shared queue, and its packet is given up.
            if let Err(error) = unsafe { rail.repost_shared(buffer) } {
                tracing::warn!(%error, "lost shared receives");
            }
        }
        destroyed
    }

    /// Queues a channel packet for its turn. Returns false if the peer had no credit for it.
    pub fn queue_early(&mut self, buffer: RecvBuffer, len: usize) -> bool {
        self.early.push_back((buffer, len.min(self.receives.room)));
        self.early.len() <= MOST_EARLY
    }

    /// Posts a receive again.
    ///
    /// # Safety
    /// As for [`Receives::post`].
    pub unsafe fn repost(&self, rail: &mut Rail, buffer: RecvBuffer) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            if self.receives.is_shared() {
                rail.repost_shared(buffer)
            } else {
                self.receives.post(&[buffer])
            }
        }
    }
}
