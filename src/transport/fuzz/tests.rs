use super::{
    rogue::{Forgery, Route},
    scene::{MOST_IN_FLIGHT, Scene, Setup},
};
use crate::{
    fuzz::run_scripts,
    transport::wire::{SEGMENT, Signal, kind},
};

const RC: Setup = Setup { rogue_wants_rc: true, shared_receives: true, datagrams_only: false };
const UD: Setup = Setup { rogue_wants_rc: false, ..RC };

#[test]
fn a_peer_that_breaks_the_protocol_harms_nobody_else() {
    run_scripts(0..120, 1000, super::wire);
}

#[test]
fn forged_control_packets_harm_nobody_else() {
    run_scripts(0..60, 400, super::handshake);
}

/// Why the endpoint gives up on a peer that sends `packet` over and over.
fn failure_by(setup: Setup, hoards_credits: bool, packet: &Forgery) -> String {
    let mut scene = Scene::new(setup);
    scene.connect();
    scene.rogue.hoards_credits = hoards_credits;
    scene.flood(packet, Route::Ring, 3 * MOST_IN_FLIGHT);
    let failure = scene.failure().expect("the peer has failed").to_string();
    scene.finish(false);
    failure
}

#[test]
fn a_peer_that_ignores_a_flood_fails() {
    for setup in [RC, UD] {
        let failure = failure_by(setup, false, &Forgery::new(kind::EAGER, 0, SEGMENT));
        assert!(failure.contains("flood"), "{failure}");
    }
}

#[test]
fn a_peer_that_asks_and_takes_no_answers_fails() {
    for question in [Signal::Shrink, Signal::RingResume] {
        let failure = failure_by(RC, true, &Forgery::signal(question));
        assert!(failure.contains("answers"), "{failure}");
    }
}
