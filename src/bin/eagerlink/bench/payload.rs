//! Contents for `--verify`, from which a stale, shifted or misrouted byte stands out.

/// The words of message `number` on `route`. Within a run of 256 messages no byte
/// repeats at its place, and no word repeats within a message.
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

pub fn fill(message: &mut [u8], route: u64, number: u64) {
    for (chunk, word) in message.chunks_mut(8).zip(words(route, number)) {
        chunk.copy_from_slice(&word[..chunk.len()]);
    }
}

pub fn is_intact(message: &[u8], route: u64, number: u64) -> bool {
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
