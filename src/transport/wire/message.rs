//! What names a peer, describes a message and selects one.

use std::fmt;

/// A peer of one endpoint, from [`Endpoint::add_peer`](crate::Endpoint::add_peer) or a [`Status`].
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(u64);

impl PeerId {
    /// Stands for "any peer" in a [`Match`]. No peer has it.
    pub(in crate::transport) const ANY: Self = Self(u64::MAX);

    #[inline(always)]
    pub(in crate::transport) fn slot(self) -> u32 {
        self.0 as u32
    }

    /// A small number for indexing tables. It is given out again after
    /// [`remove_peer`](crate::Endpoint::remove_peer).
    #[inline]
    pub fn index(self) -> usize {
        self.slot() as usize
    }

    /// The id as a number, to carry it through C.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The id that gave these bits. An endpoint refuses an id that it did not issue.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits.min(u64::MAX - 1))
    }

    /// As [`PeerId::from_bits`], for an id that is only looked up.
    #[inline(always)]
    pub(in crate::transport) fn to_look_up(bits: u64) -> Self {
        Self(bits)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ANY => f.write_str("any peer"),
            _ => write!(f, "peer {}", self.index()),
        }
    }
}

/// Where a message goes and what it carries besides its bytes.
///
/// ```
/// # use eagerlink::{Config, Endpoint, Envelope, Match};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let me = endpoint.add_peer(&endpoint.address())?;
/// endpoint.send_with(Envelope::new(me, 7).data(42), b"hello", None)?;
/// let status = endpoint.recv(Match::any(), &mut [0; 8])?;
/// assert_eq!((status.peer, status.tag, status.data, status.len), (me, 7, Some(42), 5));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Envelope {
    pub(in crate::transport) peer: PeerId,
    pub(in crate::transport) tag: u64,
    pub(in crate::transport) data: Option<u64>,
    pub(in crate::transport) mode: Mode,
}

/// What a send waits for, besides its buffer being free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::transport) enum Mode {
    Standard,
    Acknowledged,
    Synchronous,
}

impl Envelope {
    /// A message for `peer` with `tag`.
    #[inline]
    pub fn new(peer: PeerId, tag: u64) -> Self {
        Self { peer, tag, data: None, mode: Mode::Standard }
    }

    /// Adds 64 bits that take no part in matching and arrive in [`Status::data`].
    #[inline]
    #[must_use]
    pub fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// The send completes only once a receive has matched it.
    #[inline]
    #[must_use]
    pub fn synchronous(self) -> Self {
        Self { mode: Mode::Synchronous, ..self }
    }

    /// The send completes only once the peer has the whole message, which takes a call of the peer's.
    /// Like any send of up to `rendezvous_threshold` it needs no receive, unless the peer is flooded.
    ///
    /// One with a timeout completes when the peer has asked for its bytes and the last has left.
    #[inline]
    #[must_use]
    pub fn acknowledged(self) -> Self {
        if self.mode == Mode::Standard { Self { mode: Mode::Acknowledged, ..self } } else { self }
    }

    #[inline(always)]
    pub(in crate::transport) fn is_standard(&self) -> bool {
        self.mode == Mode::Standard
    }

    /// A copy that is made here, so that the original can stay in registers until then.
    #[inline(always)]
    pub(in crate::transport) fn copy(&self) -> Self {
        Self { peer: self.peer, tag: self.tag, data: self.data, mode: self.mode }
    }

    #[inline(always)]
    pub(in crate::transport) fn status(&self, len: usize) -> Status {
        Status { peer: self.peer, tag: self.tag, data: self.data, len }
    }
}

/// Which messages a receive or a probe takes. Of those that fit, it takes the one that came first.
///
/// ```
/// # use eagerlink::{Config, Endpoint, Match};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let me = endpoint.add_peer(&endpoint.address())?;
/// for tag in [0x101, 0x207, 0x303] {
///     endpoint.send(me, tag, b"")?;
/// }
/// assert_eq!(endpoint.recv(Match::peer(me).tag(0x303), &mut [])?.tag, 0x303);
/// assert_eq!(endpoint.recv(Match::any().masked_tag(7, 0xff), &mut [])?.tag, 0x207);
/// assert_eq!(endpoint.recv(Match::any(), &mut [])?.tag, 0x101);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Match {
    pub(in crate::transport) peer: PeerId,
    /// Zero outside the mask.
    pub(in crate::transport) tag: u64,
    pub(in crate::transport) mask: u64,
}

impl Match {
    /// Every message.
    #[inline]
    pub fn any() -> Self {
        Self::peer(PeerId::ANY)
    }

    /// Every message from `peer`.
    #[inline]
    pub fn peer(peer: PeerId) -> Self {
        Self { peer, tag: 0, mask: 0 }
    }

    /// Only messages with exactly this tag.
    #[inline]
    #[must_use]
    pub fn tag(self, tag: u64) -> Self {
        self.masked_tag(tag, u64::MAX)
    }

    /// Only messages whose tag equals `tag` in the bits that are set in `mask`.
    #[inline]
    #[must_use]
    pub fn masked_tag(self, tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask, ..self }
    }

    #[inline]
    pub(in crate::transport) fn source(&self) -> Option<PeerId> {
        (self.peer != PeerId::ANY).then_some(self.peer)
    }

    #[inline]
    pub(in crate::transport) fn accepts(&self, peer: PeerId, tag: u64) -> bool {
        tag & self.mask == self.tag && (self.peer == peer || self.peer == PeerId::ANY)
    }
}

/// A message that was sent, received or found by a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The other end.
    pub peer: PeerId,
    /// The whole tag, bits that the receive ignored included.
    pub tag: u64,
    /// What [`Envelope::data`] set.
    pub data: Option<u64>,
    /// The message's true length in bytes, even if the receive buffer was shorter.
    pub len: usize,
}

/// What an error says to code, besides its kind.
#[derive(Clone, Copy)]
struct Subject(PeerId, Option<Status>);

impl crate::Error {
    /// The message that a failed receive had matched. After
    /// [`Truncated`](crate::ErrorKind::Truncated) it gives the true length.
    pub fn status(&self) -> Option<Status> {
        self.attachment::<Subject>()?.1
    }

    /// The peer that an endpoint's error is about, if it is about one.
    pub fn peer(&self) -> Option<PeerId> {
        self.attachment::<Subject>().map(|subject| subject.0).filter(|&peer| peer != PeerId::ANY)
    }

    pub(in crate::transport) fn about_peer(&self, peer: PeerId) -> Self {
        self.attach(Subject(peer, None))
    }

    pub(in crate::transport) fn about_message(&self, status: Status) -> Self {
        self.attach(Subject(status.peer, Some(status)))
    }
}
