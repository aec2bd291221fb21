//! Entry points for the targets in `fuzz/`. They are no part of the public interface.

#[cfg(fuzzing)]
pub use crate::{
    exchange::fuzz as greeting,
    link::fuzz::link_handshake,
    transport::testing::{handshake, wire},
};

/// The bytes from here up make the choices that may break a protocol.
const RARE: u8 = 0xf0;

/// A fuzzer's bytes, read as choices. Past their end every choice is the first, which is always the
/// tamest, so that a short input is a short, honest run.
pub(crate) struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    pub fn flip(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    /// True for one byte in sixteen, so that random input seldom ends a connection at once.
    pub fn rarely(&mut self) -> bool {
        self.byte() >= RARE
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// `usual`, or rarely a neighbour of it, a limit of some type, or any number.
    pub fn number(&mut self, usual: u64) -> u64 {
        match self.byte() {
            ..RARE => usual,
            RARE..0xf4 => usual.wrapping_add_signed((self.byte() as i8).into()),
            0xf4..0xf8 => self.byte().into(),
            0xf8..0xfc => u64::MAX >> self.below(64),
            0xfc.. => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    /// Rarely flips bits in `bytes`, cuts them short, lengthens them or replaces them.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        while self.rarely() {
            // Counted from the end, where a packet has its header.
            let at = bytes.len().saturating_sub(1 + usize::from(self.byte()));
            match self.below(8) {
                0 => bytes.truncate(at),
                1 => drop(bytes.drain(..at)),
                2 => bytes.extend(self.bytes()),
                3 => *bytes = self.bytes().into(),
                _ => bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= self.byte()),
            }
        }
    }

    fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}

/// Random bytes, the same for each `seed`: a fuzzer's first inputs, and the tests' only ones.
/// Seeds differ in how often they make a rare choice, so that some runs are wild and some are long.
pub fn script(seed: u64, len: usize) -> Vec<u8> {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let byte = |at| {
        let [byte, dice, ..] = hasher.hash_one((seed, at)).to_le_bytes();
        let is_tamed = byte >= RARE && dice.trailing_zeros() < seed as u32 % 6;
        if is_tamed { byte - RARE } else { byte }
    };
    (0..len).map(byte).collect()
}

/// Runs `target` on the scripts of `seeds`, and names the one that fails.
#[cfg(test)]
pub(crate) fn run_scripts(seeds: std::ops::Range<u64>, len: usize, target: fn(&[u8])) {
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| target(&script(seed, len)));
        assert!(outcome.is_ok(), "failed on the script of seed {seed}");
    }
}
