//! Forged control packets for an endpoint, or with an odd first byte, for a link.
#![no_main]

use eagerlink::fuzz::{handshake, link_handshake, script};
use eagerlink_fuzz::sow;

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| {
    match input {
        [first, rest @ ..] if first % 2 == 1 => link_handshake(rest),
        [_, rest @ ..] => handshake(rest),
        [] => {}
    }
});

fn seeds() -> Vec<Vec<u8>> {
    (0..200).map(|seed| script(seed, 600)).collect()
}
