//! The RC connection to one peer: packets go into its ring, or by send and receive, in one order.
#![allow(unsafe_code)]

mod rings;
mod window;

use std::{collections::VecDeque, sync::Arc};

use super::{
    Doorbell, Path,
    credits::{ALL_RESERVES, BASE_WINDOW, CHANNEL_RESERVE, Credits, FIRST_WINDOW, MAX_WINDOW},
    ring::{Reader, Writer, cells_of},
};
use crate::{
    Error, Result,
    transport::{
        rail::{
            Lease, OWN_RECEIVES, Port, RECEIVES_FOR_EACH, Rail, Receives, RecvBuffer, SendQueue,
            Target,
        },
        wire::{
            Flag, Incoming, Outgoing, PACKET_ROOM, RemoteMemory, Signal, Throttle, Violation, Word,
        },
    },
    verbs::raw::{Block, Mapped, RdmaTarget},
};

/// The most receives that a peer can have filled and we have not yet processed.
const MOST_EARLY: usize = MAX_WINDOW as usize + ALL_RESERVES;
const _: () = assert!(BASE_WINDOW as usize + ALL_RESERVES == RECEIVES_FOR_EACH);

/// How the next packet goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// The processor stores it in the peer's ring.
    Store,
    /// The device writes it there.
    Write,
    Channel,
}

/// A ring that the peer has offered.
struct Offered {
    memory: RemoteMemory,
    cells: u32,
    len: usize,
    /// While it is suspended: the packets until it is resumed, and how many that starts at.
    resume_in: u64,
    patience: u64,
    /// On a device that maps, once that is done.
    mapped: Option<Mapped>,
}

/// The queue pair is dropped before any memory.
pub struct RcLane {
    queue: SendQueue,
    route: Route,
    writer: Writer,
    credits: Credits,

    /// The sequence number of the next packet to process, whichever path it comes by.
    expected: u16,

    stores: u64,
    reader: Reader,
    /// The peer may write to our ring.
    is_written: bool,
    /// Our ring. Its key covers it alone, and dies before the memory does.
    granted: Option<(Block, Lease)>,
    /// Channel packets, with their lengths, that wait for their turn.
    early: VecDeque<(RecvBuffer, u32)>,
    /// Channel packets that are still to come before the peer has earned a ring.
    until_ring: i64,
    offered: Option<Offered>,
    /// The key of `offered`.
    ring_key: u32,
    receives: Arc<Receives>,
    /// Our slot at the peer, by which it finds this lane.
    remote_slot: u32,
    rail: usize,
    maps: bool,
    /// A receive could not be posted again.
    mishap: Option<Error>,
    backing: Lease,
    /// Whether `backing` has the reserve of a ring's writer, and of a reader.
    reserves: [bool; 2],
    spare_window: Lease,
    _under_cap: Lease,
}

impl RcLane {
    /// A connection in INIT, with receives posted for its first credits.
    pub fn new(port: &Port, peer: u32, under_cap: Lease) -> Result<Box<Self>> {
        let (queue, receives) = port.message_queue(peer)?;
        let (mut window, mut spare_window) = (BASE_WINDOW, port.spare_window.empty_lease());
        let bonus = usize::from(FIRST_WINDOW - BASE_WINDOW);
        if !receives.is_shared() {
            window = (OWN_RECEIVES - ALL_RESERVES) as u8;
        } else if port.spare_window.left() > port.sizes.spare_window / 2 && spare_window.grow(bonus)
        {
            window = FIRST_WINDOW;
        }
        let mut backing = receives.empty_lease();
        receives.back(&mut backing, usize::from(window) + CHANNEL_RESERVE)?;
        Ok(Box::new(Self {
            route: Route::Channel,
            writer: Writer::none(),
            credits: Credits::new(window),

            expected: 0,
            stores: 0,
            reader: Reader::none(),
            is_written: false,
            granted: None,
            early: VecDeque::with_capacity(MOST_EARLY + 1),
            until_ring: i64::MAX,
            queue,
            offered: None,
            ring_key: 0,
            receives,
            remote_slot: 0,
            rail: port.rail,
            maps: port.is_mapped(),
            mishap: None,
            backing,
            reserves: [false; 2],
            spare_window,
            _under_cap: under_cap,
        }))
    }

    /// Takes what the handshake has settled.
    pub fn open(&mut self, credits: u8, remote_slot: u32) -> Result<(), Violation> {
        self.remote_slot = remote_slot;
        self.credits.regain(credits)
    }

    /// Whether it has this queue pair.
    #[inline(always)]
    pub fn is_at(&self, rail: usize, qpn: u32) -> bool {
        self.queue.number() == qpn && self.rail == rail
    }

    pub fn queue(&self) -> &SendQueue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut SendQueue {
        &mut self.queue
    }

    /// Numbers a packet and loads it with the credits that are owed.
    #[inline(always)]
    fn stamp(&mut self, packet: &Outgoing<'_>, flag: Flag) -> Word {
        packet.word().stamped(self.credits.take_news(), flag)
    }

    /// # Safety
    /// As for [`Lane::send`](super::Lane::send).
    #[inline(always)]
    pub unsafe fn send<const SHORT: bool>(
        &mut self,
        rails: &mut [Rail],
        packet: Outgoing<'_>,
        doorbell: Doorbell,
    ) -> Option<Path> {
        if !SHORT && self.route == Route::Channel && self.offered.is_some() {
            self.resume_if_busy(&mut rails[self.rail], 1);
        }
        // SAFETY: the caller's contract.
        unsafe {
            if SHORT && self.queue.takes_short() {
                return self.post_short(&packet);
            }
            match self.is_storing() {
                true => self.store(&packet),
                false if SHORT => None,
                false if doorbell == Doorbell::Now && self.queue.takes_lone(&packet) => {
                    self.post_lone(&packet)
                }
                false => self.post(rails, packet.copy(), doorbell),
            }
        }
    }

    /// Whether packets go by [`RcLane::store`].
    #[inline(always)]
    fn is_storing(&self) -> bool {
        self.route == Route::Store
    }

    /// Lets the wait for a reply's cache line overlap the work that comes before the reply.
    #[inline(always)]
    pub fn expect_reply(&self) {
        self.writer.prepare();
    }

    /// # Safety
    /// It [is storing](RcLane::is_storing).
    #[inline(always)]
    unsafe fn store(&mut self, packet: &Outgoing<'_>) -> Option<Path> {
        if !self.writer.has_room_for(cells_of(packet.wire_len())) {
            return None;
        }
        let word = packet.word().stamped(self.credits.news(), self.writer.flag());
        // SAFETY: this route is taken only while `offered` holds a mapping of the whole ring.
        unsafe { self.writer.store(packet, word) };
        self.credits.take_news();
        self.stores += 1;
        Some(Path::EagerRdma)
    }

    /// # Safety
    /// The queue [takes it](SendQueue::takes_short), and the packet is a message below `SHORT_BELOW`.
    #[inline(always)]
    unsafe fn post_short(&mut self, packet: &Outgoing<'_>) -> Option<Path> {
        let len = packet.wire_len();
        // The books are kept after the doorbell, while the adapter is already at work.
        if self.route == Route::Write {
            self.writer.has_room_for(cells_of(len)).then_some(())?;
            let (word, target) = self.next_by_ring(packet);
            // SAFETY: the caller's contract.
            unsafe { self.queue.post_short(packet, word, target) };
            return Some(self.spend_cells(len));
        }
        // A ring that is suspended counts the packets that pass it by.
        (self.credits.channel() != 0 && self.offered.is_none()).then_some(())?;
        let (word, target) = self.next_by_channel(packet);
        // SAFETY: as above.
        unsafe { self.queue.post_short(packet, word, target) };
        Some(self.spend_credit())
    }

    #[inline(always)]
    fn post_lone(&mut self, packet: &Outgoing<'_>) -> Option<Path> {
        self.has_credit_for(packet).then_some(())?;
        let (word, target, path) = self.spend(packet);
        self.queue.post_lone(packet, word, target).then_some(path)
    }

    #[inline(always)]
    fn has_credit_for(&self, packet: &Outgoing<'_>) -> bool {
        match self.route {
            Route::Write => self.writer.has_room_for(cells_of(packet.wire_len())),
            _ => self.credits.channel() != 0,
        }
    }

    /// Takes the packet's credit, number and place.
    #[inline(always)]
    fn spend(&mut self, packet: &Outgoing<'_>) -> (Word, Target, Path) {
        let ((word, target), path) = match self.route {
            Route::Write => (self.next_by_ring(packet), self.spend_cells(packet.wire_len())),
            _ => (self.next_by_channel(packet), self.spend_credit()),
        };
        (word, target, path)
    }

    /// The word and the place that the packet has if it is the next.
    #[inline(always)]
    fn next_by_ring(&self, packet: &Outgoing<'_>) -> (Word, Target) {
        let target = RdmaTarget {
            remote_addr: self.writer.start_of(packet.wire_len()),
            rkey: self.ring_key,
        };
        (packet.word().stamped(self.credits.news(), self.writer.flag()), Target::Ring(target))
    }

    #[inline(always)]
    fn next_by_channel(&self, packet: &Outgoing<'_>) -> (Word, Target) {
        (packet.word().stamped(self.credits.news(), Flag::NONE), Target::Channel(self.remote_slot))
    }

    #[inline(always)]
    fn spend_cells(&mut self, wire_len: usize) -> Path {
        self.credits.take_news();
        self.writer.claim(wire_len);
        Path::EagerRdma
    }

    #[inline(always)]
    fn spend_credit(&mut self) -> Path {
        self.credits.take_news();
        self.credits.spend();
        Path::SendRecv
    }

    /// # Safety
    /// As for [`Lane::send`](super::Lane::send).
    #[inline(never)]
    unsafe fn post(
        &mut self,
        rails: &mut [Rail],
        packet: Outgoing<'_>,
        doorbell: Doorbell,
    ) -> Option<Path> {
        if !self.has_credit_for(&packet) || !self.queue.has_room_for(1) {
            return None;
        }
        let buffer = match packet.wire_len() {
            len if self.queue.takes_inline(len) => None,
            len => Some(rails[self.rail].take_buffer(len, self.queue.holding())?),
        };
        let (word, target, path) = self.spend(&packet);
        let rings = doorbell == Doorbell::Now;
        // SAFETY: the doorbell follows here, or by the caller's contract.
        unsafe { self.queue.post_packet(&packet, word, target, buffer, rings) }.then_some(path)
    }

    /// Sends a signal for which the peer has set a receive aside. Returns whether there was room.
    pub fn send_reserved(&mut self, rail: &mut Rail, signal: Signal) -> bool {
        let (packet, mut buffer) = (Outgoing::reserved(&signal), None);
        if !self.queue.has_room_for(1) {
            return false;
        }
        if !self.queue.takes_inline(packet.wire_len()) {
            buffer = rail.take_buffer(packet.wire_len(), 0);
            if buffer.is_none() {
                return false;
            }
        }
        let word = self.stamp(&packet, Flag::NONE);
        // SAFETY: there is no payload.
        unsafe {
            self.queue.post_packet(&packet, word, Target::Channel(self.remote_slot), buffer, true)
        };
        true
    }

    /// Whether that many of the longest packets can go at once.
    pub(super) fn has_room_for(&mut self, rail: &mut Rail, packets: usize) -> bool {
        if self.route == Route::Channel {
            self.resume_if_busy(rail, packets);
        }
        let has_credits = match self.route {
            Route::Channel => packets <= self.credits.channel().into(),
            _ => u32::try_from(packets.saturating_mul(cells_of(PACKET_ROOM) as usize))
                .is_ok_and(|cells| self.writer.has_room_for(cells)),
        };
        let queue = &self.queue;
        has_credits
            && (self.route == Route::Store
                || queue.has_room_for(packets)
                    && (queue.takes_inline(PACKET_ROOM)
                        || rail.has_buffers(
                            packets,
                            PACKET_ROOM,
                            queue.holding().max(packets / 2),
                        )))
    }

    /// Posts what is staged, and the credits that are due. Returns false if some are left.
    pub(super) fn flush(&mut self, rail: &mut Rail) -> bool {
        self.queue.ring_doorbell();
        if self.route == Route::Channel {
            self.resume_if_busy(rail, 0);
        }
        if self.credits.channel_is_due() {
            self.widen();
        }
        !self.credits.is_due() || self.send_reserved(rail, Signal::Nudge)
    }

    /// Why the lane cannot go on, if the fault is at this end.
    pub(super) fn mishap(&self) -> Option<Error> {
        self.queue.refusal().or_else(|| self.mishap.clone())
    }

    pub(super) fn set_throttle(&mut self, throttle: Throttle) {
        self.credits.set_throttle(throttle);
    }

    /// Queues a channel packet for its turn. Returns false if the peer had no credit for it.
    ///
    /// # Safety
    /// A completion of this lane's queue pair has just given `buffer` back.
    pub unsafe fn arrive(&mut self, buffer: RecvBuffer, len: u32) -> bool {
        self.early.push_back((buffer, len));
        self.early.len() <= MOST_EARLY
    }

    #[inline(always)]
    pub fn has_channel_packets(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether its ring is to be polled, and no packet has come.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.reader.has_packet() && self.is_written && self.early.is_empty()
    }

    /// The packet whose turn it is, if it is in the ring and a message [like](Word::is_eager_like)
    /// `last`.
    ///
    /// # Safety
    /// As for [`Lane::peek`](super::Lane::peek).
    #[inline(always)]
    pub unsafe fn peek_ring<'a, const SHORT: bool>(&self, last: Word) -> Option<Incoming<'a>> {
        let packet = match SHORT {
            true => self.reader.peek_short(last)?,
            false => self.reader.peek()?.ok().filter(|it| it.word.is_eager_like(last))?,
        };
        (packet.word.sequence() == self.expected).then_some(packet)
    }

    /// The same for a packet that came by the channel.
    #[inline(always)]
    pub fn peek_bytes<'a, const SHORT: bool>(
        &self,
        bytes: &'a [u8],
        last: Word,
    ) -> Option<Incoming<'a>> {
        let packet = match SHORT {
            true => Incoming::parse_short(bytes, last)?,
            false => Incoming::parse(bytes).ok().filter(|it| it.word.is_eager_like(last))?,
        };
        (packet.word.sequence() == self.expected).then_some(packet)
    }

    /// # Safety
    /// As for [`RcLane::arrive`], and the bytes are not used once the buffer is freed.
    #[inline(always)]
    pub unsafe fn bytes<'a>(&self, buffer: RecvBuffer, len: u32) -> Option<&'a [u8]> {
        // SAFETY: the caller's contract.
        unsafe { self.receives.bytes(buffer) }.get(..len as usize)
    }

    /// # Safety
    /// As for [`RcLane::bytes`].
    #[inline(always)]
    unsafe fn read<'a>(&self, buffer: RecvBuffer, len: u32) -> Result<Incoming<'a>, Violation> {
        // SAFETY: the caller's contract.
        Incoming::parse(
            unsafe { self.bytes(buffer, len) }.ok_or("a packet longer than its buffer")?,
        )
    }

    /// The channel packet that has waited longest.
    #[inline(always)]
    pub fn first_early(&self) -> Option<(RecvBuffer, u32)> {
        self.early.front().copied()
    }

    #[inline(always)]
    pub fn pop_early(&mut self) -> Option<(RecvBuffer, u32)> {
        self.early.pop_front()
    }

    /// # Safety
    /// As for [`Lane::peek`](super::Lane::peek).
    #[inline(always)]
    pub(super) unsafe fn peek<'a>(&self) -> Result<Option<(Incoming<'a>, Path)>, Violation> {
        let mut ring_waits = false;
        if let Some(packet) = self.reader.peek().transpose()? {
            match packet.word.sequence().wrapping_sub(self.expected) as usize {
                0 => return Ok(Some((packet, Path::EagerRdma))),
                1..=MOST_EARLY => ring_waits = true,
                _ => return Err("a ring packet out of sequence"),
            }
        }
        // SAFETY: the caller's contract.
        let Some(packet) = self
            .early
            .front()
            .map(|&(buffer, len)| unsafe { self.read(buffer, len) })
            .transpose()?
        else {
            return Ok(None);
        };
        match packet.word.sequence().wrapping_sub(self.expected) as i16 {
            0 => Ok(Some((packet, Path::SendRecv))),
            // The packets in between are on their way into the ring.
            1.. if !ring_waits && self.ring_is_written() => Ok(None),
            _ => Err("a packet out of sequence"),
        }
    }

    /// Takes the credits of the ring's next packet, and frees its cells. Returns whether the lane
    /// needs a flush.
    #[inline(always)]
    pub fn consume_cells(&mut self, packet: &Incoming<'_>) -> Result<bool, Violation> {
        self.pass(packet.word)?;
        self.credits.free_cells(self.reader.advance(packet))
    }

    /// The same for a channel packet.
    ///
    /// # Safety
    /// It is the packet in `buffer`, which is in no queue, and neither is used again.
    #[inline(always)]
    pub unsafe fn consume_buffer(
        &mut self,
        rail: &mut Rail,
        buffer: RecvBuffer,
        word: Word,
        took_credit: bool,
    ) -> Result<bool, Violation> {
        // SAFETY: the caller's contract.
        let posted = unsafe {
            match self.receives.is_shared() {
                true => rail.repost_shared(buffer),
                false => self.receives.post(&[buffer]),
            }
        };
        if let Err(error) = posted {
            std::hint::cold_path();
            self.mishap = Some(error);
            return self.pass(word).map(|()| true);
        }
        self.pass(word)?;
        if !took_credit {
            return Ok(true);
        }
        self.until_ring -= 1;
        Ok(self.credits.free_receive()? || self.until_ring <= 0)
    }

    #[inline(always)]
    fn pass(&mut self, word: Word) -> Result<(), Violation> {
        self.expected = self.expected.wrapping_add(1);
        if word.ring_credits() != 0 {
            self.writer.regain(word.ring_credits())?;
        }
        if word.channel_credits() != 0 {
            self.credits.regain(word.channel_credits())?;
        }
        Ok(())
    }

    /// Whether a packet may turn up without a completion to say so.
    #[inline(always)]
    pub(super) fn needs_polling(&self) -> bool {
        self.ring_is_written() || !self.early.is_empty()
    }

    /// A count that changes with every packet that is processed.
    pub fn traffic(&self) -> u16 {
        self.expected
    }

    pub fn stores(&self) -> u64 {
        self.stores
    }

    pub fn has_carried_packets(&self) -> bool {
        self.expected != 0 || self.offered.is_some() || self.queue.has_worked()
    }

    /// Whether stores may have gone into the ring of a process that was dead by then.
    pub fn has_unread_stores(&self) -> bool {
        self.maps && !self.writer.is_confirmed()
    }

    /// Whether a receive may lie half filled at this end after the queue pair has stopped.
    pub fn shares_receives(&self) -> bool {
        self.receives.is_shared()
    }

    /// Destroys the queue pair, then frees what it used. Returns false if it could not.
    pub(super) fn destroy(self, rail: &mut Rail) -> bool {
        let Self { queue, early, receives, .. } = self;
        let destroyed = queue.destroy(rail.buffers());
        for (buffer, _) in early.into_iter().filter(|_| receives.is_shared()) {
            // SAFETY: the buffer came from the shared queue, and its packet is given up.
            if let Err(error) = unsafe { rail.repost_shared(buffer) } {
                tracing::warn!(%error, "lost shared receives");
            }
        }
        destroyed
    }
}
