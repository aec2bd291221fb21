//! The provider against a peer that is a bare endpoint, and sends what it likes.

use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use eagerlink::{Config, Envelope, Match, PeerId, Status};

use super::{Access, Operation};
use crate::{
    access::{Action, PACKET, Refusal, Region, Request},
    endpoint::{Endpoint, Flags},
    offer::{ACCESSES_PER_PEER, Attributes, tags},
    owned::Owned,
    resources::{AddressVector, CompletionQueue},
    state::State,
    sys::*,
};

const KEY: u64 = 5;
const LEN: usize = 100_000;

struct Scene {
    state: State,
    rogue: eagerlink::Endpoint,
    provider: PeerId,
    region: Arc<Region>,
    /// The region is its middle third.
    memory: Vec<u8>,
}

impl Scene {
    fn new() -> Self {
        let (mut state, mut memory) = (State::default(), vec![0u8; 3 * LEN]);
        let mut endpoint = Endpoint::open(&Attributes::BLANK.answer().unwrap(), None).unwrap();
        let mut rogue = eagerlink::Endpoint::open(Config::default()).unwrap();
        let provider = rogue.add_peer(&endpoint.port.transport.address()).unwrap();
        let mut vector = AddressVector::default();
        vector.insert(Some(rogue.address()));
        endpoint.port.peers.vector = Some(state.resources.vectors.insert(vector));
        let queue = state.resources.queues.insert(Owned::new(CompletionQueue::new(0)));
        endpoint.port.outputs.bind_queue(queue, FI_SEND | FI_RECV).unwrap();
        endpoint.port.enable().unwrap();
        state.add_endpoint(endpoint);
        let start = memory.as_mut_ptr().expose_provenance() + LEN;
        let region = Arc::new(Region { start, len: LEN, is_readable: true, is_writable: true });
        state.resources.regions.insert(KEY, region.clone()).unwrap();
        Self { state, rogue, provider, region, memory }
    }

    fn until<T>(&mut self, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            self.state.poll_fully();
            self.rogue.progress();
            if let Some(found) = look(self) {
                return found;
            }
            assert!(Instant::now() < deadline, "it did not happen");
            std::thread::yield_now();
        }
    }

    fn send(&mut self, tag: u64, bytes: Vec<u8>) {
        self.rogue.start_send(Envelope::new(self.provider, tag), bytes);
    }

    fn ask(&mut self, number: u64, len: usize, action: Action<'_>) {
        let mut packet = Vec::new();
        Request { key: KEY, offset: 0, len, action }.encode(&mut packet);
        self.send(tags::REQUEST | number, packet);
    }

    fn receive(&mut self, tag: u64) -> Status {
        let request = self.rogue.start_recv(Match::any().tag(tag), vec![0; LEN]);
        self.until(|scene| scene.rogue.test(request).unwrap()).result.unwrap()
    }

    fn refusal(&mut self, number: u64) -> Option<Refusal> {
        self.receive(tags::REPLY | number).data.map(Refusal::from_number)
    }

    fn transfers_of_region(&self) -> usize {
        Arc::strong_count(&self.region) - 2
    }
}

#[test]
fn damaged_requests_and_data_are_refused_and_stay_inside_the_region() {
    let mut scene = Scene::new();
    let mut write = Vec::new();
    Request { key: KEY, offset: 0, len: 4, action: Action::Write(&[1; 4]) }.encode(&mut write);
    let damaged = [vec![], write[..35].to_vec(), [&write[..], &[1]].concat(), vec![1; PACKET + 1]];
    for packet in damaged {
        scene.send(tags::REQUEST, packet);
        assert_eq!(scene.refusal(0), Some(Refusal::Malformed));
    }
    for sent in [LEN - 1, LEN + 1, 2 * LEN] {
        scene.ask(1, LEN, Action::LongWrite);
        scene.send(tags::DATA | 1, vec![2; sent]);
        assert_eq!(scene.refusal(1), Some(Refusal::Malformed));
    }
    assert!(scene.memory[..LEN].iter().chain(&scene.memory[2 * LEN..]).all(|&byte| byte == 0));
    scene.send(tags::REQUEST, write);
    assert_eq!((scene.refusal(0), &scene.memory[LEN..][..5]), (None, &[1, 1, 1, 1, 2][..]));
}

#[test]
fn a_write_whose_data_never_comes_holds_up_neither_other_requests_nor_the_close_of_its_region() {
    let mut scene = Scene::new();
    scene.ask(0, LEN, Action::LongWrite);
    scene.ask(1, 8, Action::Read);
    assert_eq!((scene.refusal(1), scene.transfers_of_region()), (None, 1));

    scene.state.withdraw_region(KEY, &scene.region);
    scene.until(|scene| (Arc::strong_count(&scene.region) == 1).then_some(()));
    scene.send(tags::DATA, vec![1; LEN]);
    assert_eq!(scene.refusal(0), Some(Refusal::UnknownKey));
    assert!(scene.memory.iter().all(|&byte| byte == 0));
}

#[test]
fn a_peer_that_never_ends_its_accesses_has_only_so_many() {
    let mut scene = Scene::new();
    for number in 0..6 * ACCESSES_PER_PEER as u64 {
        scene.ask(number, LEN, Action::LongWrite);
    }
    // This comes after the requests, and then they are all served.
    scene.send(1, Vec::new());
    scene
        .until(|scene| scene.state.endpoints[0].port.transport.probe(Match::any().tag(1)).unwrap());
    scene.until(|scene| {
        (scene.state.endpoints[0].port.transport.unexpected_bytes() < 1000).then_some(())
    });
    assert_eq!(scene.transfers_of_region(), 4 * ACCESSES_PER_PEER);
}

#[test]
fn a_reply_of_the_wrong_length_fails_its_read_and_overruns_nothing() {
    let mut scene = Scene::new();
    for (number, replied) in [(0, 7), (1, 9)] {
        let mut buffer = [0; 9];
        let read = (Operation::Read { into: buffer.as_mut_ptr() }, 8);
        let State { endpoints, resources, .. } = &mut scene.state;
        let access = Access::new(read, [0, 0, KEY], ptr::null_mut());
        // SAFETY: the buffer outlives the read, whose failure is awaited below.
        unsafe { endpoints[0].access(access, Flags::Default, resources) }.unwrap();
        scene.receive(tags::REQUEST | number);
        scene.send(tags::REPLY | number, vec![1; replied]);
        let (_, failure) = scene.until(|scene| scene.state.resources.queues[0].take_failure());
        assert_eq!((failure.errno.0, buffer[8]), (libc::EIO, 0));
    }
}
