//! The bytes that `--touch` and `--verify` write and read.

use std::hint::black_box;

/// Writes all of message `number` on `route`.
#[inline(never)]
pub fn write(message: &mut [u8], verify: bool, route: u64, number: u64) {
    if verify { fill(message, route, number) } else { message.fill(number as u8) }
}

/// Reads all of it. Only with `verify` can it be found wrong.
#[inline(never)]
pub fn read(message: &[u8], verify: bool, route: u64, number: u64) -> bool {
    if verify {
        return is_intact(message, route, number);
    }
    let (words, rest) = message.as_chunks();
    let words = words.iter().copied().map(u64::from_ne_bytes);
    black_box(words.chain(rest.iter().copied().map(u64::from)).fold(0, u64::wrapping_add));
    true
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
