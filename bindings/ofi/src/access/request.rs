//! A request on the wire, and the reasons to refuse one.
//!
//! ```text
//! │ key 8 │ offset 8 │ length 8 │ action 1 │ datatype 1 │ operation 1 │ zeros 5 │ payload │
//! ```

use std::fmt;

use super::atomic::{Atomic, Family};

/// The longest request. It is one packet, so the target never waits for the rest of one.
pub const PACKET: usize = eagerlink::Endpoint::EAGER_LIMIT;
const HEADER: usize = 32;
/// The most bytes that travel with a request, and that a reply takes from memory in one step.
pub const INLINE: usize = PACKET - HEADER;

const WRITE: u8 = 1;
const LONG_WRITE: u8 = 2;
const READ: u8 = 3;
const UPDATE: u8 = 4;
const FETCH: u8 = 5;
const COMPARE: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub key: u64,
    /// From the start of the region.
    pub offset: u64,
    /// How many bytes of the region it touches.
    pub len: usize,
    pub action: Action<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action<'a> {
    Write(&'a [u8]),
    /// Its bytes follow in a message of their own.
    LongWrite,
    Read,
    /// With its operands and the values to compare, each empty if the operation has none.
    Atomic(Atomic, &'a [u8], &'a [u8]),
}

impl<'a> Request<'a> {
    /// Replaces what `packet` holds.
    pub fn encode(&self, packet: &mut Vec<u8>) {
        let (kind, payload): ([u8; 3], [&[u8]; 2]) = match self.action {
            Action::Write(bytes) => ([WRITE, 0, 0], [bytes, &[]]),
            Action::LongWrite => ([LONG_WRITE, 0, 0], [&[], &[]]),
            Action::Read => ([READ, 0, 0], [&[], &[]]),
            Action::Atomic(atomic, operands, compares) => {
                let action = match atomic.family() {
                    Family::Update => UPDATE,
                    Family::Fetch => FETCH,
                    Family::Compare => COMPARE,
                };
                let [datatype, operation] = atomic.numbers();
                ([action, datatype, operation], [operands, compares])
            }
        };
        let kind = u64::from_le_bytes([kind[0], kind[1], kind[2], 0, 0, 0, 0, 0]);
        let header = [self.key, self.offset, self.len as u64, kind].map(u64::to_le_bytes);
        packet.clear();
        packet.extend_from_slice(header.as_flattened());
        payload.iter().for_each(|part| packet.extend_from_slice(part));
    }

    /// Takes only what [`Request::encode`] writes for a request whose parts have its length.
    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        let (header, payload) = packet.split_first_chunk::<HEADER>()?;
        let &[key, offset, len, kind] = header.as_chunks::<8>().0 else { return None };
        let len = isize::try_from(u64::from_le_bytes(len)).ok()? as usize;
        let [action, datatype, operation, 0, 0, 0, 0, 0] = kind else { return None };
        let atomic = |family| {
            let atomic = Atomic::new(family, datatype.into(), operation.into())?;
            let fits = len.is_multiple_of(atomic.size()) && len <= atomic.most_bytes(INLINE);
            let [operands, compares] = fits.then(|| atomic.inputs(len))?;
            let parts = payload.split_at_checked(operands).filter(|it| it.1.len() == compares)?;
            Some(Action::Atomic(atomic, parts.0, parts.1))
        };
        let action = match (action, datatype, operation) {
            (WRITE, 0, 0) if payload.len() == len => Action::Write(payload),
            (LONG_WRITE, 0, 0) if payload.is_empty() => Action::LongWrite,
            (READ, 0, 0) if payload.is_empty() => Action::Read,
            (UPDATE, ..) => atomic(Family::Update)?,
            (FETCH, ..) => atomic(Family::Fetch)?,
            (COMPARE, ..) => atomic(Family::Compare)?,
            _ => return None,
        };
        Some(Self { key: u64::from_le_bytes(key), offset: u64::from_le_bytes(offset), len, action })
    }
}

impl Action<'_> {
    /// Whether the reply carries bytes of the region.
    pub fn reads(&self) -> bool {
        match self {
            Self::Atomic(atomic, ..) => atomic.family() != Family::Update,
            action => *action == Self::Read,
        }
    }

    pub fn writes(&self) -> bool {
        match self {
            Self::Atomic(atomic, ..) => atomic.writes(),
            action => *action != Self::Read,
        }
    }
}

/// Why a target did not carry out a request. It travels as the reply's side data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed = 1,
    Unsupported,
    UnknownKey,
    Forbidden,
    OutOfBounds,
}

impl Refusal {
    pub fn from_number(number: u64) -> Self {
        let known = [Self::Unsupported, Self::UnknownKey, Self::Forbidden, Self::OutOfBounds];
        known.into_iter().find(|&refusal| refusal as u64 == number).unwrap_or(Self::Malformed)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Malformed => "the two ends do not understand each other",
            Self::Unsupported => "its endpoint was opened without the capability",
            Self::UnknownKey => "no open memory region has that key",
            Self::Forbidden => "the memory region was registered without that access",
            Self::OutOfBounds => "the bytes are not all inside the memory region",
        })
    }
}
