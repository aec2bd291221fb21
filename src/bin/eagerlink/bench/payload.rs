//! What a rank does with its messages' bytes: nothing, `--touch` or `--verify`.

use std::{collections::HashMap, hint::black_box};

use eagerlink::{PeerId, Status};

use super::round::Round;

/// Writes and reads one rank's messages, and counts those that it received in this round.
#[derive(Default)]
pub struct Payloads {
    touch: bool,
    verify: bool,
    /// They run on across rounds, so that no payload is an earlier round's.
    to: HashMap<PeerId, Route>,
    from: HashMap<PeerId, Route>,
    /// What `--touch` wrote last.
    filler: u8,
    received: u64,
    corrupt: u64,
}

/// The messages from one rank to another.
struct Route {
    /// The same at both ends.
    id: u64,
    messages: u64,
}

impl Route {
    fn next_number(&mut self) -> u64 {
        self.messages += 1;
        self.messages
    }
}

impl Payloads {
    /// `peers` are by rank.
    pub fn new(own: usize, peers: &[PeerId]) -> Self {
        let route =
            |from: usize, to: usize| Route { id: (from as u64) << 32 | to as u64, messages: 0 };
        let ranks = || peers.iter().copied().zip(0..);
        Self {
            to: ranks().map(|(peer, rank)| (peer, route(own, rank))).collect(),
            from: ranks().map(|(peer, rank)| (peer, route(rank, own))).collect(),
            ..Self::default()
        }
    }

    pub fn prepare(&mut self, round: &Round) {
        (self.touch, self.verify) = (round.touches(), round.verify);
        (self.received, self.corrupt) = (0, 0);
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn corrupt(&self) -> u64 {
        self.corrupt
    }

    #[inline(always)]
    pub fn are_touched(&self) -> bool {
        self.touch
    }

    #[inline(never)]
    pub fn write(&mut self, message: &mut [u8], peer: PeerId) {
        if self.verify {
            let route = self.to.get_mut(&peer).expect("messages go to ranks");
            fill(message, route.id, route.next_number());
        } else {
            self.filler = self.filler.wrapping_add(1);
            message.fill(self.filler);
        }
    }

    /// `message` is the whole receive buffer.
    #[inline(always)]
    pub fn read(&mut self, message: &[u8], status: &Status) {
        self.received += 1;
        if self.touch || status.len != message.len() {
            self.examine(message, status.peer, status.len);
        }
    }

    #[inline(never)]
    fn examine(&mut self, message: &[u8], peer: PeerId, len: usize) {
        let intact = if self.verify {
            let check = |route: &mut Route| is_intact(message, route.id, route.next_number());
            self.from.get_mut(&peer).is_some_and(check)
        } else {
            let (words, rest) = message.as_chunks();
            let words = words.iter().copied().map(u64::from_ne_bytes);
            black_box(words.chain(rest.iter().copied().map(u64::from)).fold(0, u64::wrapping_add));
            true
        };
        self.corrupt += u64::from(!intact || len != message.len());
    }
}

/// The words of message `number` on `route`, from which a stale, shifted or misrouted byte stands
/// out. Within a run of 256 messages no byte repeats at its place, and no word within a message.
fn words(route: u64, number: u64) -> impl Iterator<Item = [u8; 8]> {
    let step = u64::from_ne_bytes([number as u8; 8]);
    let seed = mix(mix(route) ^ number >> 8);
    (0..).map(move |index: u64| (mix(seed.wrapping_add(index)) ^ step).to_le_bytes())
}

/// A bijection that spreads every bit over the word.
fn mix(word: u64) -> u64 {
    let product = word.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

fn fill(message: &mut [u8], route: u64, number: u64) {
    for (chunk, word) in message.chunks_mut(8).zip(words(route, number)) {
        chunk.copy_from_slice(&word[..chunk.len()]);
    }
}

fn is_intact(message: &[u8], route: u64, number: u64) -> bool {
    message.chunks(8).zip(words(route, number)).all(|(chunk, word)| *chunk == word[..chunk.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_byte_left_from_an_earlier_message_is_caught() {
        let (mut earlier, mut message) = ([0; 21], [0; 21]);
        fill(&mut earlier, 1, 6);
        fill(&mut message, 1, 70);
        assert!(is_intact(&message, 1, 70) && !is_intact(&message, 2, 70));
        for index in 0..message.len() {
            let mut torn = message;
            torn[index] = earlier[index];
            assert!(!is_intact(&torn, 1, 70), "byte {index}");
        }
    }
}
