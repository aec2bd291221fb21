//! One request's accesses to a window: checking them, and cutting them into pieces.

use std::{sync::Arc, vec};

use crate::{
    Error, Result,
    transport::{
        memory::{Pinned, RemoteWindow, Rights},
        op::{Atomic, Block, OpId},
    },
    verbs::raw::{self, AtomicTarget, RdmaTarget, SendWr, opcode},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Put,
    Get,
    Atomic(Atomic),
}

impl Verb {
    #[inline(always)]
    pub fn needs(self) -> raw::Access {
        match self {
            Self::Put => raw::Access::REMOTE_WRITE,
            Self::Get => raw::Access::REMOTE_READ,
            Self::Atomic(_) => raw::Access::REMOTE_ATOMIC,
        }
    }
}

/// When an access's operation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Once all its bytes have moved.
    Complete,
    /// Once its memory is not needed any more. A flush tells of a put that is lost after that.
    Early,
    /// Once it has sent its notice after that.
    Notice,
}

pub struct Access {
    pub op: OpId,
    pub window: RemoteWindow,
    pub verb: Verb,
    pub ending: Ending,
    /// What is left of the block under way, and the blocks after it.
    pub(super) block: Block,
    rest: vec::IntoIter<Block>,
    /// The window's start on the rail that it takes.
    pub(super) start: RdmaTarget,
    /// The key by which the device reaches the operation's memory, where that beats copying.
    pub(super) direct: Option<(u32, Option<Arc<Pinned>>)>,
    /// What a 32-bit atomic expects the 64-bit word to hold.
    pub(super) guess: u64,
}

impl Access {
    /// Moves `block`. An atomic's block names its word.
    pub fn new(
        op: OpId,
        window: &RemoteWindow,
        (verb, ending): (Verb, Ending),
        block: Block,
    ) -> Self {
        let (window, (rest, start)) = (*window, Default::default());
        Self { op, window, verb, ending, block, rest, start, direct: None, guess: 0 }
    }

    pub fn followed_by(self, rest: vec::IntoIter<Block>) -> Self {
        Self { rest, ..self }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> {
        [&self.block].into_iter().chain(self.rest.as_slice())
    }

    /// Checks all that is known here, given the length of the operation's memory. Returns the bytes
    /// that it moves.
    pub fn check(&self, room: usize) -> Result<usize> {
        let (window, mut total) = (&self.window, 0usize);
        if self.verb != Verb::Get && window.rights() == Rights::ReadOnly {
            return Err(Error::invalid(format!("this window of {} is read-only", window.peer())));
        }
        for &Block { remote, local, len } in self.blocks() {
            window.check(remote, len)?;
            total = total.saturating_add(len);
            if let Verb::Atomic(_) = self.verb {
                check_word(window, remote, len)?;
            } else if local.checked_add(len).is_none_or(|end| end > room) {
                let message =
                    format!("{len} bytes at offset {local} do not fit a buffer of {room} bytes");
                return Err(Error::invalid(message));
            }
        }
        Ok(total)
    }

    /// Where the block under way is.
    pub(super) fn address(&self) -> u64 {
        self.start.remote_addr.wrapping_add(self.block.remote as u64)
    }

    /// Counts `len` bytes of the block as moved. Returns whether they were the last of all.
    pub(super) fn pass(&mut self, len: usize) -> bool {
        let Block { remote, local, len: left } = self.block;
        self.block = Block { remote: remote + len, local: local + len, len: left - len };
        self.block.len == 0 && self.rest.next().map(|next| self.block = next).is_none()
    }

    /// For the start of the block under way.
    pub(super) fn request(&self) -> SendWr {
        let (remote_addr, rkey) = (self.address(), self.start.rkey);
        let atomic = |code, compare_add, swap| {
            let mut wr = SendWr::new(code);
            wr.target.atomic =
                AtomicTarget { remote_addr: remote_addr & !7, compare_add, swap, rkey };
            wr
        };
        let mut wr = match self.verb {
            Verb::Put => SendWr::new(opcode::WRITE),
            Verb::Get => SendWr::new(opcode::READ),
            Verb::Atomic(Atomic::FetchAdd(value)) => return atomic(opcode::FETCH_ADD, value, 0),
            Verb::Atomic(Atomic::CompareSwap { expected, new }) => {
                return atomic(opcode::COMPARE_SWAP, expected, new);
            }
            Verb::Atomic(half) => {
                return atomic(
                    opcode::COMPARE_SWAP,
                    self.guess,
                    half.apply(remote_addr, self.guess).1,
                );
            }
        };
        wr.target.rdma = RdmaTarget { remote_addr, rkey };
        wr
    }

    /// What an atomic has found, given the `word` that the device returned. `None` if it must try again.
    pub(super) fn outcome(&mut self, atomic: Atomic, word: u64) -> Option<u64> {
        let (old, new) = atomic.apply(self.address(), word);
        let was_right = std::mem::replace(&mut self.guess, word) == word;
        (atomic.width() == 8 || was_right || new == word).then_some(old)
    }
}

fn check_word(window: &RemoteWindow, offset: usize, width: usize) -> Result<()> {
    let start = window.target(false).or(window.target(true)).unwrap_or_default().remote_addr;
    let lead = (start as usize).wrapping_add(offset) % 8;
    if !lead.is_multiple_of(width) {
        let odd = match start % 8 {
            0 => String::new(),
            odd => format!(", in a window that starts {odd} bytes past one of 8"),
        };
        return Err(Error::invalid(format!(
            "an atomic needs an offset that is a multiple of {width}, not {offset}{odd}"
        )));
    }
    if offset.checked_sub(lead).is_none_or(|word| !window.covers(word, 8)) {
        let message = format!(
            "the 64-bit word around the atomic at offset {offset} is not all in the window"
        );
        return Err(Error::invalid(message));
    }
    Ok(())
}
