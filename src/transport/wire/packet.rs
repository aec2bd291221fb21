//! The packets of a lane. All paths carry the same ones, little-endian:
//!
//! ```text
//! | payload | signal (32, optional) | side data (8, optional) | tag (8) | word (8) |
//! word, in bits: sequence 16 | length 14 | channel credits 6 | throttle 2 | ring credits 15 |
//!                has side data 1 | kind 2 | ring flag 8
//! ```
//!
//! The header comes last so that the ring's flag is the packet's last byte. An 8-byte message is
//! 24 bytes, which fits one 64-byte mlx5 work request.
#![allow(unsafe_code)]

use std::{array, marker::PhantomData};

use super::{Announcement, PeerId, SEGMENT, Signal, Status, Violation};
use crate::verbs::raw::{SHORT_BELOW, copy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A whole message.
    Eager = 0,
    /// A piece of an announced message. The tag is the message's serial, and the side data the
    /// piece's offset.
    Data = 1,
    Signal = 2,
    /// A signal that needs no credit, because receives are set aside for it.
    Reserved = 3,
}

/// What the sender of a packet is willing to be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Throttle {
    #[default]
    Off = 0,
    /// Announcements in place of payload.
    Announce = 1,
    /// No new message, until a receive asks for it.
    Hold = 2,
}

impl Throttle {
    /// Reads the low two bits.
    pub fn from_bits(bits: u64) -> Self {
        [Self::Off, Self::Announce, Self::Hold, Self::Hold][bits as usize & 3]
    }
}

/// A packet's last byte, kept in its place in the [`Word`].
#[derive(Clone, Copy, Debug)]
pub struct Flag(u64);

impl Flag {
    /// What a new ring holds, and what packets carry that do not go by ring.
    pub const NONE: Self = Self(0);
    /// Both flags are rare in payloads, where a ring's reader must erase them.
    pub const FIRST: Self = Self(0xb5 << 56);

    /// The flag of the following lap: two take turns.
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0 ^ (0xb5 ^ 0xd9) << 56)
    }

    #[inline(always)]
    pub fn byte(self) -> u8 {
        (self.0 >> 56) as u8
    }
}

/// A packet's last eight bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Word(pub u64);

impl Word {
    pub const CHANNEL_CREDIT: u64 = 1 << 30;
    pub const RING_CREDIT: u64 = 1 << 38;
    const LEN: u64 = 0x3fff << 16;
    const CHANNEL_CREDITS: u64 = 0x3f * Self::CHANNEL_CREDIT;
    const CREDITS: u64 = Self::CHANNEL_CREDITS | (0x7fff * Self::RING_CREDIT);
    const THROTTLE: u64 = 3 << 36;
    /// The bits of the length that no short payload sets.
    const LONG: u64 = Self::LEN & !((SHORT_BELOW as u64 - 1) << 16);
    const HAS_DATA: u64 = 1 << 53;
    const KIND: u64 = 3 << 54;
    const FLAG: u64 = 0xff << 56;

    #[inline(always)]
    pub fn new(kind: Kind, len: usize, has_data: bool) -> Self {
        Self((len as u64) << 16 | (u64::from(has_data) * Self::HAS_DATA) | (kind as u64) << 54)
    }

    /// Adds what the lane knows. `news` has the sequence number, the credits and the throttle.
    #[inline(always)]
    pub fn stamped(self, news: Self, flag: Flag) -> Self {
        Self(self.0 | news.0 | flag.0)
    }

    #[inline(always)]
    pub fn sequence(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 >> 16) as usize & 0x3fff
    }

    /// The news for the packet after this one's: the next number, and no credits.
    #[inline(always)]
    pub fn successor(self) -> Self {
        Self((self.0 + 1) & !(Self::CREDITS | Self::LEN))
    }

    #[inline(always)]
    pub fn ring_credits(self) -> u32 {
        (self.0 / Self::RING_CREDIT) as u32 & 0x7fff
    }

    #[inline(always)]
    pub fn channel_credits(self) -> u8 {
        (self.0 / Self::CHANNEL_CREDIT) as u8 & 0x3f
    }

    pub fn throttle(self) -> Throttle {
        Throttle::from_bits(self.0 >> 36)
    }

    pub fn with_throttle(self, throttle: Throttle) -> Self {
        Self(self.0 & !Self::THROTTLE | (throttle as u64) << 36)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        match self.0 >> 54 & 3 {
            0 => Kind::Eager,
            1 => Kind::Data,
            2 => Kind::Signal,
            _ => Kind::Reserved,
        }
    }

    #[inline(always)]
    pub fn has_data(self) -> bool {
        self.0 & Self::HAS_DATA != 0
    }

    /// Whether it is a whole message with the same throttle as `last`.
    #[inline(always)]
    pub fn is_eager_like(self, last: Self) -> bool {
        self.0 & (Self::KIND | Self::THROTTLE) == last.0
    }

    /// As [`Word::is_eager_like`], and it has this flag, a short payload and no channel credits. The
    /// word is then given back with those bits cleared, which lets the compiler know of them.
    #[inline(always)]
    pub fn short_like(self, last: Self, flag: Flag) -> Option<Self> {
        const TESTED: u64 =
            Word::FLAG | Word::KIND | Word::THROTTLE | Word::CHANNEL_CREDITS | Word::LONG;
        (self.0 & TESTED == last.0 | flag.0).then_some(Self(self.0 & !TESTED))
    }

    #[inline(always)]
    fn has_signal(self) -> bool {
        self.0 & 1 << 55 != 0
    }

    /// The bytes that follow the payload. The bits for side data and a signal are worth 8 and 32.
    #[inline(always)]
    pub fn header_len(self) -> usize {
        16 + ((self.0 >> 50) as usize & 0x28)
    }

    #[inline(always)]
    pub fn wire_len(self) -> usize {
        self.len() + self.header_len()
    }
}

/// A packet to send.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    kind: Kind,
    tag: u64,
    data: Option<u64>,
    signal: Option<&'a Signal>,
    payload: &'a [u8],
}

impl<'a> Outgoing<'a> {
    #[inline(always)]
    pub fn eager(tag: u64, data: Option<u64>, payload: &'a [u8]) -> Self {
        assert!(payload.len() <= SEGMENT);
        Self { kind: Kind::Eager, tag, data, signal: None, payload }
    }

    #[inline(always)]
    pub fn piece(serial: u64, offset: usize, payload: &'a [u8]) -> Self {
        Self { kind: Kind::Data, ..Self::eager(serial, Some(offset as u64), payload) }
    }

    pub fn signal(signal: &'a Signal) -> Self {
        Self::eager(0, None, &[]).with(signal)
    }

    pub fn with(self, signal: &'a Signal) -> Self {
        Self { kind: Kind::Signal, signal: Some(signal), ..self }
    }

    pub fn reserved(signal: &'a Signal) -> Self {
        Self { kind: Kind::Reserved, ..Self::signal(signal) }
    }

    /// A copy that is made here, so that the original can stay in registers.
    #[inline(always)]
    pub fn copy(&self) -> Self {
        let Self { kind, tag, data, signal, payload } = *self;
        Self { kind, tag, data, signal, payload }
    }

    #[inline(always)]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Whether losing it would lose a message.
    #[inline(always)]
    pub fn carries_a_message(&self) -> bool {
        matches!(self.signal, None | Some(Signal::Announce(_)))
    }

    #[inline(always)]
    pub fn word(&self) -> Word {
        Word::new(self.kind, self.payload.len(), self.data.is_some())
    }

    #[inline(always)]
    pub fn header_len(&self) -> usize {
        16 + self.data.map_or(0, |_| 8) + self.signal.map_or(0, |_| 32)
    }

    #[inline(always)]
    pub fn wire_len(&self) -> usize {
        self.payload.len() + self.header_len()
    }

    /// Gives `store` each field between the payload and the word, with its distance from the
    /// packet's end in words.
    #[inline(always)]
    pub fn fields(&self, mut store: impl FnMut(usize, u64)) {
        if let Some(signal) = self.signal {
            let first = self.header_len() / 8;
            (0..).zip(signal.encode()).for_each(|(at, field)| store(first - at, field));
        }
        if let Some(data) = self.data {
            store(3, data);
        }
        store(2, self.tag);
    }

    /// # Safety
    /// `to` has room for [`Outgoing::wire_len`] bytes.
    #[inline(always)]
    pub unsafe fn write_to(&self, to: *mut u8, word: Word) {
        // SAFETY: the caller's contract.
        unsafe {
            let end = to.add(self.wire_len()).cast::<u64>();
            self.fields(|back, field| end.sub(back).write_unaligned(field.to_le()));
            end.sub(1).write_unaligned(word.0.to_le());
            copy(self.payload.as_ptr(), to, self.payload.len());
        }
    }
}

/// Room for all that follows a payload.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Header([[u8; 8]; 7]);

impl Header {
    /// Returns the bytes that go on the wire. They end where the header does.
    #[inline(always)]
    pub fn fill(&mut self, packet: &Outgoing<'_>, word: Word) -> &[u8] {
        packet.fields(|back, field| self.0[7 - back] = field.to_le_bytes());
        self.0[6] = word.0.to_le_bytes();
        &self.0.as_flattened()[56 - packet.header_len()..]
    }
}

/// A packet that arrived. Its payload stays where the device put it, behind a raw pointer, because
/// a peer that breaks the protocol can still write there.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub word: Word,
    pub tag: u64,
    end: *const u8,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Incoming<'a> {
    /// Reads the word and the tag of the packet that ends at `end`, once.
    ///
    /// # Safety
    /// The `room` bytes before `end` stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn ending_at(end: *const u8, room: usize) -> Result<Self, Violation> {
        if room < 16 {
            return Err("a packet shorter than its header");
        }
        // SAFETY: the word is within `room`.
        let word = Word(unsafe { field(end.sub(8)) });
        if word.len() > SEGMENT || word.wire_len() > room {
            return Err("a packet longer than its buffer");
        }
        // SAFETY: so is the packet.
        Ok(unsafe { Self::with_word(end, word) })
    }

    /// # Safety
    /// As many bytes before `end` as `word` names stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn with_word(end: *const u8, word: Word) -> Self {
        // SAFETY: every packet has a tag.
        Self { word, tag: unsafe { field(end.sub(16)) }, end, memory: PhantomData }
    }

    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Violation> {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::ending_at(bytes.as_ptr_range().end, bytes.len()) }
    }

    /// The packet, if it is well formed, [like](Word::is_eager_like) `last`, and short.
    #[inline(always)]
    pub fn parse_short(bytes: &'a [u8], last: Word) -> Option<Self> {
        const TESTED: u64 = Word::KIND | Word::THROTTLE | Word::LONG;
        let word = u64::from_le_bytes(*bytes.last_chunk()?);
        let word = (word & TESTED == last.0).then_some(Word(word & !TESTED))?;
        // SAFETY: the slice is borrowed for `'a`, and holds what the word names.
        (word.wire_len() <= bytes.len())
            .then(|| unsafe { Self::with_word(bytes.as_ptr_range().end, word) })
    }

    pub fn with_throttle(self, throttle: Throttle) -> Self {
        Self { word: self.word.with_throttle(throttle), ..self }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.word.len()
    }

    #[inline(always)]
    pub fn data(&self) -> Option<u64> {
        // SAFETY: `ending_at` checked that the fields which the word names are readable.
        self.word.has_data().then(|| unsafe { field(self.end.sub(24)) })
    }

    /// As [`Incoming::copy_to`], for a packet with no signal, of which the caller knows whether it
    /// `has_data`.
    ///
    /// # Safety
    /// The same, with room for the whole payload.
    #[inline(always)]
    pub unsafe fn copy_all_to(&self, to: *mut u8, has_data: bool) {
        let header_len = if has_data { 24 } else { 16 };
        debug_assert_eq!(header_len, self.word.header_len());
        // SAFETY: as in `copy_to`.
        unsafe { copy(self.end.sub(header_len).sub(self.len()), to, self.len()) }
    }

    /// Copies as much of the payload as fits.
    ///
    /// # Safety
    /// `room` bytes at `to` are writable, and are not the packet's.
    #[inline(always)]
    pub unsafe fn copy_to(&self, to: *mut u8, room: usize) {
        // SAFETY: `ending_at` checked the payload's bounds; the rest is the caller's contract.
        unsafe { copy(self.end.sub(self.word.wire_len()), to, self.len().min(room)) }
    }

    /// Returns false if there is no memory for it.
    #[must_use]
    pub fn append_to(&self, bytes: &mut Vec<u8>) -> bool {
        let reserved = bytes.try_reserve_exact(self.len()).is_ok();
        if reserved {
            // SAFETY: the spare capacity has room for the payload, which then initialises it.
            unsafe {
                self.copy_to(bytes.as_mut_ptr().add(bytes.len()), self.len());
                bytes.set_len(bytes.len() + self.len());
            }
        }
        reserved
    }

    pub fn signal(&self) -> Result<Signal, Violation> {
        // SAFETY: as in `data`, and a signal is the header's first four fields.
        let fields = self.word.has_signal().then(|| unsafe {
            array::from_fn(|at| field(self.end.sub(self.word.header_len() - 8 * at)))
        });
        fields.and_then(Signal::decode).ok_or("a packet of an unknown kind")
    }
}

impl Announcement {
    /// The message that it stands for, given the packet that it came in.
    pub fn status(&self, peer: PeerId, packet: &Incoming<'_>) -> Status {
        let len = usize::try_from(self.len).unwrap_or(usize::MAX);
        Status { peer, tag: packet.tag, data: packet.data(), len }
    }
}

/// # Safety
/// Eight bytes at `at` are readable.
#[inline(always)]
unsafe fn field(at: *const u8) -> u64 {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned(u64);
    // SAFETY: the caller's contract.
    u64::from_le(unsafe { at.cast::<Unaligned>().read_volatile().0 })
}
