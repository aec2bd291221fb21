//! What a one-sided request asks for.

use crate::transport::wire::Envelope;

/// A run of bytes that a [`Batch`] moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    /// Where it starts in the window.
    pub remote: usize,
    /// Where it starts in the request's buffer.
    pub local: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// Scattered puts or gets between one buffer and one window, which are one request.
///
/// Its blocks move in no order, so those that are written must not overlap.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    pub(in crate::transport) is_put: bool,
    pub(in crate::transport) blocks: Vec<Block>,
    pub(in crate::transport) notice: Option<Envelope>,
}

impl Batch {
    /// From the buffer to the window.
    pub fn put(blocks: impl IntoIterator<Item = Block>) -> Self {
        Self { is_put: true, blocks: blocks.into_iter().collect(), notice: None }
    }

    /// From the window to the buffer.
    pub fn get(blocks: impl IntoIterator<Item = Block>) -> Self {
        Self { is_put: false, ..Self::put(blocks) }
    }

    /// Sends the window's owner an empty message once every block has moved, and never otherwise. The
    /// request then completes as that send, with its status.
    pub fn notice(self, envelope: Envelope) -> Self {
        Self { notice: Some(envelope), ..self }
    }
}

/// A change to one word of a window, which must be aligned to its size in the owner's memory. The
/// value that it held before is the [`data`](crate::Status::data) of the request's status.
///
/// Adapters have only 64-bit atomics. A 32-bit one swaps the 64-bit word around it, which must lie
/// in the window too, and tries again until nobody else has changed that meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Atomic {
    /// Adds, and wraps.
    FetchAdd(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap { expected: u64, new: u64 },
    /// As [`Atomic::FetchAdd`].
    FetchAdd32(u32),
    /// As [`Atomic::CompareSwap`].
    CompareSwap32 { expected: u32, new: u32 },
}

impl Atomic {
    #[inline(always)]
    pub(in crate::transport) fn width(self) -> usize {
        if matches!(self, Self::FetchAdd(_) | Self::CompareSwap { .. }) { 8 } else { 4 }
    }

    /// What it finds at `address` in the 64-bit `word` around that, and the word that it leaves.
    #[inline(always)]
    pub(in crate::transport) fn apply(self, address: u64, word: u64) -> (u64, u64) {
        let (mut halves, at): ([u32; 2], _) = (bytemuck::cast(word), address as usize / 4 % 2);
        let old = halves[at];
        halves[at] = match self {
            Self::FetchAdd(value) => return (word, word.wrapping_add(value)),
            Self::CompareSwap { expected, new } => {
                return (word, if word == expected { new } else { word });
            }
            Self::FetchAdd32(value) => old.wrapping_add(value),
            Self::CompareSwap32 { expected, new } => {
                if old == expected {
                    new
                } else {
                    old
                }
            }
        };
        (old.into(), bytemuck::cast(halves))
    }
}
