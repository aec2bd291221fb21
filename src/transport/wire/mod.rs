//! The packets of a connection. All paths carry the same ones, little-endian:
//!
//! ```text
//! | payload | side data (8, optional) | tag (8) | word (8) |
//! word:  sequence (2) | length (2) | channel credits | ring credits | kind and bits | ring flag |
//! ```
//!
//! The header comes last so that the ring's flag is the packet's last byte. An 8-byte message is
//! 24 bytes, which fits one 64-byte mlx5 work request.
#![allow(unsafe_code)]

mod reader;
mod signal;

use std::marker::PhantomData;

pub(super) use self::{
    reader::Reader,
    signal::{Announcement, RemoteMemory, Signal},
};
use crate::verbs::raw::copy;

/// Changes whenever two builds could misread each other.
pub(super) const WIRE_VERSION: u8 = 1;

/// The most payload in one packet, and so the longest eager message.
pub(super) const SEGMENT: usize = 8192;

/// The room that any packet fits in, in whole cache lines.
pub(super) const PACKET_ROOM: usize = SEGMENT + 64;

/// Why a peer's packet cannot be right.
pub(super) type Violation = &'static str;

/// The packet kinds that are not a [`Signal`].
pub(super) mod kind {
    /// A whole message.
    pub const EAGER: u8 = 0;
    /// The next bytes of a pulled message; the tag is the receiver's request.
    pub const DATA: u8 = 1;
    /// Only credits. It needs none itself, because receives are set aside for it.
    pub const CREDIT: u8 = 2;
}

/// A packet's last byte, kept in its place in the [`Word`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Flag(u64);

impl Flag {
    /// What a new ring holds, and what packets carry that do not go by ring.
    pub const NONE: Self = Self(0);
    pub const FIRST: Self = Self(1 << 56);

    /// The flag of the following lap: 1 and 2 take turns.
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0 ^ 3 << 56)
    }

    #[inline(always)]
    pub fn byte(self) -> u8 {
        (self.0 >> 56) as u8
    }
}

/// A packet's last eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Word(pub u64);

impl Word {
    const HAS_DATA: u64 = 1 << 54;
    const FLOODED: u64 = 1 << 55;
    const KIND: u64 = 0x3f << 48;

    #[inline(always)]
    pub fn new(kind: u8, len: usize, has_data: bool, flooded: bool) -> Self {
        let bits = (u64::from(has_data) * Self::HAS_DATA) | (u64::from(flooded) * Self::FLOODED);
        Self((len as u64) << 16 | u64::from(kind) << 48 | bits)
    }

    #[inline(always)]
    pub fn stamped(self, sequence: u16, channel_credits: u8, ring_credits: u8, flag: Flag) -> Self {
        let credits = u64::from(channel_credits) << 32 | u64::from(ring_credits) << 40;
        Self(self.0 | u64::from(sequence) | credits | flag.0)
    }

    #[inline(always)]
    pub fn sequence(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        usize::from((self.0 >> 16) as u16)
    }

    #[inline(always)]
    pub fn has_credits(self) -> bool {
        (self.0 >> 32) as u16 != 0
    }

    #[inline(always)]
    pub fn channel_credits(self) -> u8 {
        (self.0 >> 32) as u8
    }

    #[inline(always)]
    pub fn ring_credits(self) -> u8 {
        (self.0 >> 40) as u8
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        ((self.0 & Self::KIND) >> 48) as u8
    }

    #[inline(always)]
    pub fn has_data(self) -> bool {
        self.0 & Self::HAS_DATA != 0
    }

    /// The sender holds too much unexpected payload, and wants only announcements.
    #[inline(always)]
    pub fn flooded(self) -> bool {
        self.0 & Self::FLOODED != 0
    }

    /// Whether it has this kind and sequence number, and its sender is not flooded.
    #[inline(always)]
    pub fn is_plain(self, kind: u8, sequence: u16) -> bool {
        self.0 & (Self::KIND | Self::FLOODED | 0xffff)
            == u64::from(kind) << 48 | u64::from(sequence)
    }

    /// The bytes that follow the payload.
    #[inline(always)]
    pub fn header_len(self) -> usize {
        if self.has_data() { 24 } else { 16 }
    }
}

/// A packet to send.
#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    pub word: Word,
    pub tag: u64,
    pub data: u64,
    pub payload: &'a [u8],
}

impl<'a> Outgoing<'a> {
    #[inline(always)]
    pub fn new(kind: u8, tag: u64, data: Option<u64>, payload: &'a [u8], flooded: bool) -> Self {
        debug_assert!(payload.len() <= SEGMENT);
        let word = Word::new(kind, payload.len(), data.is_some(), flooded);
        Self { word, tag, data: data.unwrap_or(0), payload }
    }

    #[inline(always)]
    pub fn wire_len(&self) -> usize {
        self.payload.len() + self.word.header_len()
    }

    #[inline(always)]
    pub fn header(&self) -> Header {
        Header([self.data.to_le_bytes(), self.tag.to_le_bytes(), self.word.0.to_le_bytes()])
    }
}

/// Side data, tag and word.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct Header([[u8; 8]; 3]);

impl Header {
    /// Stores only what `packet` has.
    #[inline(always)]
    pub fn set(&mut self, packet: &Outgoing<'_>, has_data: bool) {
        if has_data {
            self.0[0] = packet.data.to_le_bytes();
        }
        (self.0[1], self.0[2]) = (packet.tag.to_le_bytes(), packet.word.0.to_le_bytes());
    }

    /// What goes on the wire.
    #[inline(always)]
    pub fn bytes(&self, word: Word) -> &[u8] {
        &self.0.as_flattened()[24 - word.header_len()..]
    }
}

/// A packet that arrived. Its payload stays where the device put it, behind a raw pointer, because
/// a peer that breaks the protocol can still write there.
#[derive(Clone, Copy)]
pub(super) struct Incoming<'a> {
    pub word: Word,
    pub tag: u64,
    pub data: Option<u64>,
    payload: *const u8,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Incoming<'a> {
    /// Reads the packet that ends at `end`, each field once.
    ///
    /// # Safety
    /// The `room` bytes before `end` stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn ending_at(end: *const u8, room: usize) -> Result<Self, Violation> {
        if room < 16 {
            return Err("a packet shorter than its header");
        }
        let field = |back: usize| {
            // SAFETY: each use below has checked that `back` is within `room`.
            u64::from_le(unsafe { end.sub(back).cast::<Unaligned>().read_volatile().0 })
        };
        let (word, tag) = (Word(field(8)), field(16));
        let total = word.len() + word.header_len();
        if word.len() > SEGMENT || total > room {
            return Err("a packet longer than its buffer");
        }
        let data = word.has_data().then(|| field(24));
        Ok(Self { word, tag, data, payload: end.wrapping_sub(total), memory: PhantomData })
    }

    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Violation> {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::ending_at(bytes.as_ptr_range().end, bytes.len()) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.word.len()
    }

    /// Copies as much of the payload as fits.
    #[inline(always)]
    pub fn copy_to(&self, buffer: &mut [u8]) {
        // SAFETY: the slice is writable.
        unsafe { self.copy_to_raw(buffer.as_mut_ptr(), buffer.len()) }
    }

    /// # Safety
    /// `room` bytes at `to` are writable, and are not the packet's.
    #[inline(always)]
    pub unsafe fn copy_to_raw(&self, to: *mut u8, room: usize) {
        // SAFETY: `ending_at` checked the payload's bounds; the rest is the caller's contract.
        unsafe { copy(self.payload, to, self.len().min(room)) }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.reserve_exact(self.len());
        // SAFETY: the spare capacity has room for the payload, which then initialises it.
        unsafe {
            self.copy_to_raw(bytes.as_mut_ptr().add(bytes.len()), self.len());
            bytes.set_len(bytes.len() + self.len());
        }
    }

    pub fn signal(&self) -> Result<Signal, Violation> {
        let mut body = [0; Signal::LEN];
        if self.len() != body.len() {
            return Err("a control packet of the wrong length");
        }
        self.copy_to(&mut body);
        Signal::decode(self.word.kind(), &body).ok_or("a packet of an unknown kind")
    }
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned(u64);
