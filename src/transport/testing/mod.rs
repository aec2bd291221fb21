//! A real endpoint on `sim`, with one honest peer and one that does what a fuzzer says.
//!
//! The rogue has queue pairs and no worker. Left to the first choice everywhere it keeps the
//! protocol, so that an input can go deep before it breaks a rule.

mod adapter;
mod rogue;
mod scene;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::{
    rogue::Route,
    scene::{Scene, Setup},
};
use super::{
    control::fuzz::check_decoder,
    lane::DatagramHeader,
    wire::{Incoming, SEGMENT},
};
use crate::fuzz::Choices;

/// Lengths on both sides of the inline limit, a fragment, a packet and the registration threshold.
const LENGTHS: [usize; 12] =
    [8, 0, 1, 32, 100, 200, 1000, 4080, SEGMENT, SEGMENT + 1, 3 * SEGMENT, 40_000];
/// From one round trip to past the time after which an idle ring is taken back.
const PAUSES: [Duration; 4] = [
    Duration::from_micros(10),
    Duration::from_millis(5),
    Duration::from_millis(110),
    Duration::from_millis(700),
];
/// Tags are few, so that messages and receives meet.
const TAGS: usize = 3;

/// A connected peer sends and writes what `input` says.
pub fn wire(input: &[u8]) {
    check_decoders(input);
    let choices = &mut Choices(input);
    let mut scene = Scene::new(Setup::choose(choices));
    let dies_in_silence = choices.rarely();
    scene.connect();
    while !choices.is_empty() && !scene.is_spent() && scene.failure().is_none() {
        match choices.below(16) {
            0..6 => {
                let (packet, route) = (scene.rogue.forge(choices), Route::choose(choices));
                scene.rogue.send(&packet, route, choices);
            }
            6 if choices.rarely() => {
                let (packet, route) = (scene.rogue.forge(choices), Route::choose(choices));
                scene.flood(&packet, route, 2 * usize::from(choices.byte()));
            }
            7 if choices.rarely() => scene.rogue.scribble(choices),
            8 if choices.rarely() => scene.rogue.hoards_credits ^= true,
            9 if choices.rarely() => scene.call(choices),
            9 => scene.converse(choices),
            6..9 => scene.exchange(),
            _ => scene.work(choices),
        }
    }
    scene.finish(dies_in_silence);
}

/// A holder of the endpoint's address sends the control packets that `input` says.
pub fn handshake(input: &[u8]) {
    check_decoder(input);
    let choices = &mut Choices(input);
    let mut scene = Scene::new(Setup::choose(choices));
    let dies_in_silence = choices.rarely();
    while !choices.is_empty() && !scene.is_spent() {
        match choices.below(16) {
            0..6 => scene.call(choices),
            6 => scene.add_the_rogue(),
            7 => scene.remove_a_suspect(choices),
            8 => scene.rogue.is_polite ^= true,
            9 => {
                let packet = scene.rogue.forge(choices);
                scene.rogue.send(&packet, Route::Channel, choices);
            }
            10..12 => scene.exchange(),
            _ => scene.work(choices),
        }
    }
    scene.finish(dies_in_silence);
}

fn check_decoders(bytes: &[u8]) {
    if let Some((header, fragment)) = DatagramHeader::decode(bytes) {
        assert_eq!([&header.encode(), fragment].concat(), bytes);
    }
    let Ok(packet) = Incoming::parse(bytes) else { return };
    let mut payload = Vec::new();
    assert!(packet.append_to(&mut payload));
    assert!(bytes[..bytes.len() - packet.word.header_len()].ends_with(&payload));
    if let Ok(signal) = packet.signal() {
        let again = rogue::Forgery::signal(signal).bytes();
        assert_eq!(Incoming::parse(&again).and_then(|packet| packet.signal()), Ok(signal));
    }
}
