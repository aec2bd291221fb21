//! One queue pair of a round, and what has passed through it.

use eagerlink::{
    Result,
    verbs::{Completion, Inline, RemoteMemory},
};
use smallvec::SmallVec;

use super::{
    memory::{CONTROLS, Memory},
    mode::{Any, Mode},
    queue::{How, Queue, fetch},
};
use crate::bench::flags::{MAX_QPS, Op};

/// An immediate with this bit is a [`Notice`]. Any other is the low bits of a message's number.
const NOTICE: u32 = 1 << 31;
const BARRIER: u32 = 1 << 30;
const COUNT: u32 = BARRIER - 1;

/// An id is the lane's index, plus in a stream this times the count that its completion makes.
const ONE_REQUEST: u64 = MAX_QPS;

/// The usual lists need no allocation.
type List<T> = SmallVec<[T; 64]>;

/// An empty message to the other rank.
#[derive(Clone, Copy)]
pub enum Notice {
    /// It has the count of messages whose receives have been replaced.
    Credit,
    Barrier,
}

pub struct Lane {
    pub queue: Queue,
    index: u64,
    /// The first of the places in the other rank's memory, one for each request under way.
    pub remote: RemoteMemory,
    /// The next request's place, the end of the last one, and how often each was used before.
    place: u64,
    end: u64,
    uses: u64,
    until_signal: u64,
    pub posted: u64,
    pub completed: u64,
    pub received: u64,
    /// The last credit that was sent, and that came.
    pub granted: u64,
    pub credited: u64,
    pub barriers_said: u64,
    pub barriers_heard: u64,
    /// Those that have yet to complete.
    pub notices: u32,
    pub credits_sent: u64,
    pub doorbells_spared: u64,
}

/// Accounts for a completion of the send queue.
#[inline(always)]
pub fn sent<M: Mode>(
    lanes: &mut [Lane],
    completion: Completion,
    memory: &mut Memory,
) -> Result<()> {
    completion.result()?;
    let (id, buffer) = (completion.id(), completion.into_buffer());
    let (index, count) = (id % ONE_REQUEST, id / ONE_REQUEST);
    if let Some(buffer) = buffer {
        memory.give_back::<M>(buffer, index, count - 1);
    }
    match count {
        0 => lanes[index as usize].notices -= 1,
        _ => lanes[index as usize].completed = count,
    }
    Ok(())
}

impl Lane {
    pub fn new(
        index: u64,
        mut queue: Queue,
        memory: &Memory,
        remote: RemoteMemory,
    ) -> Result<Self> {
        for _ in 0..memory.depths.receive {
            match memory.receive_buffer() {
                Some(buffer) => queue.receive(index, buffer)?,
                None => queue.receive(index, ())?,
            }
        }
        let [start, end] =
            [index, index + 1].map(|at| remote.address().wrapping_add(memory.offset(at, 0) as u64));
        Ok(Self {
            queue,
            index,
            remote: RemoteMemory::new(start, memory.round.size, remote.rkey()),
            place: start,
            end,
            uses: 0,
            until_signal: memory.round.signal_every,
            posted: 0,
            completed: 0,
            received: 0,
            granted: 0,
            credited: 0,
            barriers_said: 0,
            barriers_heard: 0,
            notices: 0,
            credits_sent: 0,
            doorbells_spared: 0,
        })
    }

    /// Counts the one request of a ping-pong.
    #[inline(always)]
    pub fn next_alone<M: Mode>(&mut self, memory: &Memory) -> How {
        let number = self.posted;
        self.posted += 1;
        let immediate = (!M::IS_PLAIN && memory.has_immediates).then_some(number as u32 & COUNT);
        How { immediate, ..How::alone(M::op(&memory.round), self.remote, number) }
    }

    /// Counts a request of a stream.
    #[inline(always)]
    fn next<M: Mode>(&mut self, memory: &Memory, is_signalled: bool) -> How {
        let (place, old) = (self.place, self.uses);
        let how = self.next_alone::<M>(memory);
        if how.op != Op::Send {
            self.place = place.wrapping_add(memory.stride);
            if self.place == self.end {
                (self.place, self.uses) = (self.remote.address(), old + 1);
            }
        }
        let remote = RemoteMemory::new(place, self.remote.len(), self.remote.rkey());
        How { id: self.posted * ONE_REQUEST + self.index, remote, old, is_signalled, ..how }
    }

    /// Whether the next request of a stream asks for a completion.
    #[inline(always)]
    fn signals(&mut self, memory: &Memory, is_last: bool) -> bool {
        self.until_signal -= 1;
        let signals = self.until_signal == 0 || is_last;
        if signals {
            self.until_signal = memory.round.signal_every;
        }
        signals
    }

    /// Posts a request of a stream that is not its last.
    #[inline(always)]
    pub fn post_next<M: Mode>(&mut self, memory: &mut Memory) -> Result<()> {
        // Each branch gets the code for its own kind of request.
        if self.signals(memory, false) {
            let how = self.next::<M>(memory, true);
            self.post::<M>(memory, how, false)
        } else {
            let how = self.next::<M>(memory, false);
            self.post::<M>(memory, how, false)
        }
    }

    /// Posts the request that was counted last. With `flags`, a write's last byte is its flag.
    #[inline(always)]
    pub fn post<M: Mode>(&mut self, memory: &mut Memory, how: How, flags: bool) -> Result<()> {
        let (index, number) = (self.index, self.posted - 1);
        if how.op.fetches() {
            fetch(self.queue.reliable(), memory.sink::<M>(), how)?;
        } else if M::is_inline(&memory.round) {
            self.queue.post(Inline(memory.inline_payload::<M>(index, number, flags)), how)?;
        } else {
            self.queue.post(memory.payload::<M>(index, number, flags), how)?;
        }
        Ok(())
    }

    /// The last request is signalled, or the next list might never find room.
    #[inline(never)]
    pub fn post_list(&mut self, memory: &mut Memory, count: u64) -> Result<()> {
        let (index, numbers) = (self.index, self.posted..self.posted + count);
        self.doorbells_spared += count - 1;
        let how = |nth| {
            let is_signalled = self.signals(memory, nth == count);
            self.next::<Any>(memory, is_signalled)
        };
        let hows: List<_> = (1..=count).map(how).collect();
        if memory.round.op.fetches() {
            self.queue.fetch_list(numbers.map(|_| memory.sink::<Any>()).zip(hows))?;
        } else if Any::is_inline(&memory.round) {
            self.queue.post_list(memory.inline_payloads(index, numbers).map(Inline).zip(hows))?;
        } else {
            let payloads = numbers.map(|number| memory.payload::<Any>(index, number, false));
            self.queue.post_list(payloads.zip(hows))?;
        }
        Ok(())
    }

    #[inline(never)]
    pub fn notify(&mut self, notice: Notice) -> Result<()> {
        debug_assert!(self.notices < CONTROLS);
        let word = match notice {
            Notice::Credit => {
                (self.granted, self.credits_sent) = (self.received, self.credits_sent + 1);
                self.granted as u32 & COUNT
            }
            Notice::Barrier => {
                self.barriers_said += 1;
                BARRIER
            }
        };
        self.notices += 1;
        let (id, immediate) = (self.index, Some(NOTICE | word));
        self.queue.post((), How { id, immediate, ..How::alone(Op::Send, self.remote, 0) })
    }

    /// Accounts for a completion of the receive queue, and replaces the receive.
    #[inline(always)]
    pub fn arrived<M: Mode>(&mut self, completion: Completion, memory: &mut Memory) -> Result<()> {
        completion.result()?;
        let (immediate, len) = (completion.immediate(), completion.byte_len());
        let buffer = completion.into_buffer();
        match immediate {
            Some(word) if word & NOTICE != 0 => self.hear(word),
            _ => {
                if !M::IS_PLAIN {
                    // After a loss, its own number still tells which bytes it should have.
                    let number = immediate.map_or(self.received, |it| widened(it, self.received));
                    memory.check_arrival(buffer.as_ref(), len, self.index, number)?;
                }
                self.received += 1;
            }
        }
        match buffer {
            Some(buffer) => self.queue.receive(self.index, buffer)?,
            None => self.queue.receive(self.index, ())?,
        }
        Ok(())
    }

    #[cold]
    fn hear(&mut self, word: u32) {
        match word & BARRIER {
            0 => self.credited = self.credited.max(widened(word, self.credited)),
            _ => self.barriers_heard += 1,
        }
    }
}

/// The count nearest to `near` that has the low bits in `word`.
fn widened(word: u32, near: u64) -> u64 {
    let ahead = (word.wrapping_sub(near as u32) << COUNT.leading_zeros()) as i32;
    near.saturating_add_signed((ahead >> COUNT.leading_zeros()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_recovered_from_its_low_bits_on_either_side_of_a_wrap() {
        for near in [5, (1 << 30) - 1, 1 << 30, 7 << 40] {
            for count in [near - 5, near, near + 70_000] {
                assert_eq!(widened(NOTICE | count as u32 & COUNT, near), count);
            }
        }
    }
}
