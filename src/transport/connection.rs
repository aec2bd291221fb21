//! The RC connection to one peer: packets go into its ring, or by send and receive, in one order.
#![allow(unsafe_code)]

use std::{collections::VecDeque, hint, sync::Arc};

use super::{
    budget::Lease,
    counters::Path,
    credits::{BASE_WINDOW, CHANNEL_RESERVE, Credits, FIRST_WINDOW, MAX_WINDOW, RING_RESERVE},
    rail::{Port, Rail, SPARE_WINDOW},
    receives::{Receives, RecvBuffer},
    ring::{RingReader, RingWriter},
    send_queue::{Held, PostFailed, SendQueue, inline},
    wire::{Flag, Header, Incoming, Outgoing, SEGMENT, Violation, Word, kind},
    work_requests::Prepared,
};
use crate::{
    Result,
    verbs::raw::{RdmaTarget, SendWr, opcode, send_flag},
};

/// Looks at the ring before a receive is posted instead.
const AWAIT_SPINS: u32 = 256;
/// After this many waits without a reply of ours the peer is streaming, and gets a head start of
/// about a microsecond.
const STREAM_WAITS: u8 = 4;
const STREAM_PAUSES: u32 = 28;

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
    prepared: Prepared,
    /// Channel packets, with their lengths, that wait for their turn.
    pub early: VecDeque<(RecvBuffer, usize)>,
    pub receives: Arc<Receives>,
    /// Our slot at the peer, by which it finds this connection.
    pub remote_slot: u32,
    /// Waits for the ring in a row with nothing sent in between.
    one_way_waits: u8,
    sent_at_last_wait: u64,
    /// Times that credits fell due in a direct receive.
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
            prepared: Prepared::new(queue.first_id()),
            queue,
            credits: Credits::new(0, window),
            writer: RingWriter::none(),
            reader: None,
            next_sequence: 0,
            expected: 0,
            early: VecDeque::with_capacity(MOST_EARLY),
            receives,
            remote_slot: 0,
            one_way_waits: 0,
            sent_at_last_wait: 0,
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
    fn stamp(&mut self, word: Word, flag: Flag) -> Word {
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

    /// Spins for a moment until the ring has a packet. `sent` counts our messages to the peer.
    #[inline(always)]
    pub fn await_ring(&mut self, sent: u64, prompt: bool) {
        let Some(reader) = &self.reader else { return };
        let conversing = std::mem::replace(&mut self.sent_at_last_wait, sent) != sent;
        self.one_way_waits = if conversing { 0 } else { self.one_way_waits.saturating_add(1) };
        if self.one_way_waits > STREAM_WAITS {
            // Each look takes the line from the sender, so keeping up with a stream slows it down.
            (0..STREAM_PAUSES).for_each(|_| hint::spin_loop());
            if !reader.is_ready() {
                self.one_way_waits = 0;
            }
        }
        for _ in 0..AWAIT_SPINS {
            if reader.is_ready() {
                break;
            }
            hint::spin_loop();
        }
        // Asked for too early, the reply's line is back at the peer before it is written.
        if prompt && conversing && self.writer.is_active() {
            self.writer.prefetch(0);
        }
    }

    /// The fast path: one inline RDMA write into the peer's ring. The writer must take the payload
    /// inline, and the queue must have room.
    #[inline(always)]
    pub fn write_inline(&mut self, mut packet: Outgoing<'_>) -> Result<(), PostFailed> {
        let (has_data, wire_len) = (packet.word.has_data(), packet.wire_len());
        packet.word = self.stamp(packet.word, self.writer.cursor.flag);
        let wr = self.prepared.fill_write(&packet, has_data, self.writer.claim(wire_len));
        self.queue.stamp_again(wr, send_flag::INLINE);
        // SAFETY: the request is whole, and its bytes are inline and borrowed for this call.
        unsafe { self.queue.post(wr, 1) }
    }

    /// Whether a payload of `len` bytes, not 0, is to go inline by the send channel, and can now.
    #[inline(always)]
    pub fn channel_takes_inline(&self, len: usize) -> bool {
        let longest = self.queue.inline.saturating_sub(size_of::<Header>()).min(SEGMENT);
        len.wrapping_sub(1) < longest && !self.writer.is_active() && !self.is_exhausted()
    }

    /// The send channel's fast path: one inline send. The channel must take the payload inline.
    #[inline(always)]
    pub fn send_inline(&mut self, mut packet: Outgoing<'_>) -> Result<(), PostFailed> {
        packet.word = self.stamp(packet.word, Flag::NONE);
        self.credits.channel -= 1;
        let wr = self.prepared.fill_send(&packet, self.remote_slot);
        self.queue.stamp_again(wr, send_flag::INLINE);
        // SAFETY: the request is whole, and its bytes are inline and borrowed for this call.
        unsafe { self.queue.post(wr, 1) }
    }

    /// The fast path where the ring is mapped: no work request at all. The writer must take stores.
    #[inline(always)]
    pub fn store(&mut self, mut packet: Outgoing<'_>) {
        packet.word = self.stamp(packet.word, self.writer.cursor.flag);
        self.writer.store(&packet);
        self.queue.count_store();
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
        if needs_credit && self.writer.takes_stores() {
            self.store(packet);
            return Ok(Some(Path::EagerRdma));
        }
        let by_ring = needs_credit && self.writer.is_active();
        if (needs_credit && self.spendable() == 0) || !self.queue.has_room() {
            return Ok(None);
        }
        if rail.batch.is_full() {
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
        packet.word =
            self.stamp(packet.word, if by_ring { self.writer.cursor.flag } else { Flag::NONE });
        let wr;
        if let Some(mut buffer) = buffer {
            let request = rail.batch.push();
            request.point_at(buffer.fill(&[packet.payload, packet.header().bytes(packet.word)]));
            wr = &mut request.wr;
            // Signalled, so that an idle connection never sits on a buffer.
            self.queue.stamp(wr, send_flag::SIGNALED);
            self.queue.hold(Held::Buffer(buffer));
        } else {
            wr = &mut rail.batch.push_inline(&packet).wr;
            self.queue.stamp(wr, send_flag::INLINE);
        }
        if by_ring {
            let remote_addr = self.writer.claim(packet.wire_len());
            wr.opcode = opcode::WRITE;
            wr.target.rdma = RdmaTarget { remote_addr, rkey: self.writer.rkey };
        } else {
            self.credits.channel -= u8::from(needs_credit);
            (wr.opcode, wr.imm_data) = (opcode::SEND_WITH_IMM, self.remote_slot.to_be());
        }
        Ok(Some(if by_ring { Path::EagerRdma } else { Path::SendRecv }))
    }

    /// Posts what [`Connection::stage`] gathered.
    pub fn ring_doorbell(&mut self, rail: &mut Rail) -> Result<(), PostFailed> {
        let (chain, count) = rail.batch.take_chain();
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
        packet.word = self.stamp(packet.word, Flag::NONE);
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
            self.prepared.set_rkey(writer.rkey);
            self.writer = writer;
            self.writer.map(&*self.queue.qp);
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
        if word.has_credits() {
            if ring > self.writer.slots - self.writer.credits {
                return Err("more ring credits than were spent");
            }
            if channel != 0 {
                self.credits.regain(channel)?;
            }
            self.writer.credits += ring;
        }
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
        self.expected != 0 || self.writer.exists() || self.queue.ever_succeeded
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

    /// A short cut for the packet that a one-way stream gets back: nothing but credits, in its turn.
    #[inline(always)]
    pub fn accept_bare_credits(&mut self, buffer: RecvBuffer, len: u32) -> bool {
        if len != 16 || !self.early.is_empty() {
            return false;
        }
        // SAFETY: a completion of this connection has just given the buffer back.
        let packet = Incoming::parse(&unsafe { self.receives.bytes(buffer) }[..16]);
        packet.is_ok_and(|packet| {
            packet.word.is_plain(kind::CREDIT, self.expected) && self.accept(packet.word).is_ok()
        })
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
    #[inline]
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
