use super::{
    rogue::{Forgery, Route},
    scene::{MOST_IN_FLIGHT, Scene, Setup},
};
use crate::{
    Envelope,
    fuzz::{Choices, run_scripts},
    transport::wire::{Announcement, RemoteMemory, SEGMENT, Signal, Terms},
};

const RC: Setup = Setup { rogue_wants_rc: true, shared_receives: true, datagrams_only: false };
const UD: Setup = Setup { rogue_wants_rc: false, ..RC };

#[test]
fn a_peer_that_breaks_the_protocol_harms_nobody_else() {
    run_scripts(0..60, 1000, super::wire);
}

#[test]
fn forged_control_packets_harm_nobody_else() {
    run_scripts(0..30, 400, super::handshake);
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
        let failure = failure_by(setup, false, &Forgery::eager(SEGMENT));
        assert!(failure.contains("flood"), "{failure}");
    }
}

#[test]
fn a_peer_that_asks_and_takes_no_answers_fails() {
    for question in [Signal::Shrink, Signal::RingSuspend] {
        let failure = failure_by(RC, true, &Forgery::signal(question));
        assert!(failure.contains("answers"), "{failure}");
    }
}

/// A receive that times out gives such a message up without waiting for reads.
#[test]
fn a_peer_that_offers_a_key_for_a_send_that_commits_fails() {
    let source = Some(RemoteMemory { addr: 0, rkey: 1 });
    let announcement = Announcement { serial: 0, len: 1 << 30, source, terms: Terms::COMMITS };
    let mut scene = Scene::new(RC);
    scene.connect();
    scene.flood(&Forgery::signal(Signal::Announce(announcement)), Route::Channel, 1);
    scene.exchange();
    assert!(scene.failure().unwrap().to_string().contains("impossible announcement"));
}

#[test]
fn a_write_with_an_immediate_does_not_pass_for_what_its_receive_last_held() {
    let mut scene = Scene::new(RC);
    scene.connect();
    let slot = scene.suspects()[0].slot();
    scene.rogue.adapter.write_with_immediate(slot);
    (0..3).for_each(|_| scene.exchange());
    let failure = scene.failure().expect("the peer has failed").to_string();
    assert!(failure.contains("no packet of its own"), "{failure}");
}

#[test]
fn only_the_endpoint_itself_shakes_hands_in_its_name() {
    let mut scene = Scene::new(RC);
    let own = scene.endpoint.address();
    scene.rogue.caller.address.key = own.key;
    let hello = scene.rogue.caller.first_hello();
    scene.rogue.call(&hello);
    scene.exchange();
    let endpoint = &mut scene.endpoint;
    assert_eq!(endpoint.counters().rejected_packets, 1);

    endpoint.add_peer(&own).unwrap();
    let window = endpoint.create_window(8).unwrap();
    let remote = endpoint.remote_window(&window.key()).unwrap();
    assert_eq!([5, 0].map(|by| endpoint.fetch_add(&remote, 0, by).unwrap()), [0, 5]);
}

#[test]
fn the_key_of_a_send_from_registered_memory_reaches_its_bytes_alone_and_only_until_it_ends() {
    const LEN: usize = 40_000;
    for (offset, has_ended) in [(-1, false), (LEN as i64, false), (0, true)] {
        let mut scene = Scene::new(RC);
        scene.connect();
        let (peer, buffer) = (scene.suspects()[0], scene.endpoint.alloc(3 * LEN).unwrap());
        #[allow(unsafe_code)]
        // SAFETY: the buffer is left alone, and outlives the request.
        let send =
            unsafe { scene.endpoint.start_send_raw(Envelope::new(peer, 0), &buffer[LEN], LEN) };
        (0..2).for_each(|_| scene.exchange());
        let announced = scene.rogue.announced[0];
        let source = announced.source.unwrap();
        let at = |offset| RemoteMemory { addr: source.addr.wrapping_add_signed(offset), ..source };
        assert!(
            [0, LEN as i64 - 1].iter().all(|&offset| scene.rogue.adapter.can_read(at(offset), 1))
        );
        if has_ended {
            let done = Forgery::signal(Signal::Done { serial: announced.serial, way: None });
            scene.rogue.send(&done, Route::Channel, &mut Choices(&[]));
            scene.endpoint.wait(send, None).unwrap().result.unwrap();
        }
        assert!(!scene.rogue.adapter.can_read(at(offset), 1), "at {offset}");
    }
}
