//! An endpoint whose connected peer sends and writes what the input says.
#![no_main]

use eagerlink::fuzz::{script, wire};
use eagerlink_fuzz::sow;

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| wire(input));

fn seeds() -> Vec<Vec<u8>> {
    (0..200).map(|seed| script(seed, 1000)).collect()
}
